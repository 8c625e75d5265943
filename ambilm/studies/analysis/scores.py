"""Every metric of a study's stored results, with the run that it belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.models.parameters import count_parameters
from ambilm.records.corpus_id import CorpusId
from ambilm.records.result import Result
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.studies.cells import Cell
from ambilm.studies.edits import refuse_changes
from ambilm.studies.evaluations import Entry
from ambilm.studies.job import TRAIN
from ambilm.studies.outcomes import outcomes
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Score:
    """One metric of one run's evaluation. An ending's tokens and FLOPs include its trunk's."""

    run: str
    size: str
    objective: str
    seed: int
    parameters: int
    tokens: int
    flops: int
    evaluation: str
    kind: str
    metric: str
    value: float
    stderr: float | None
    higher_is_better: bool | None
    """None if the result does not say."""
    log_scale: bool
    scale: str
    """Its size, and any budget."""
    budget: float | None
    share: float
    """Of the run's budget that had been spent."""
    result: Result = field(repr=False, compare=False)

    @property
    def baseline(self) -> float | None:
        """What a model that ignores the context gets on the same items."""
        return found[0] if (found := self.result.metrics[self.metric].baseline) else None

    @property
    def baseline_name(self) -> str | None:
        return found[1] if (found := self.result.metrics[self.metric].baseline) else None

    @property
    def has_items(self) -> bool:
        return self.result.metrics[self.metric].has_items


def read_scores(study: Study) -> list[Score]:
    """Every metric of every finished evaluation, with each one's headline first."""
    scores, finished = list[Score](), outcomes(study)
    checked: dict[str, set[bool]] = {}
    corpora: dict[object, tuple[str, list[CorpusId]]] = {}  # by the study's sources, a run and what it read
    for cell in study.cells:
        if not (outcome := finished.get(cell.name)):
            continue
        refuse_changes(study, cell, TRAIN)
        final = outcome.record
        if (
            final.data
            and (first := corpora.setdefault(cell.config.data.sources, (cell.name, final.data)))[1]
            != final.data
        ):
            raise UserError(
                f"{first[0]} and {cell.name} were trained on different preparations of one corpus."
            )
        for label in (*outcome.stale, *outcome.results):
            refuse_changes(study, cell, label)
        for label, reason in outcome.stale.items():
            raise UserError(
                f"The evaluation '{label}' of {cell.name} is stale: {reason}. Submit the study again."
            )
        for label, result in outcome.results.items():
            checked.setdefault(label, set()).add(result.provenance.by_content)
        for label, result in sorted(outcome.results.items()):
            scores += _scores_in(result, cell, study.evaluations[label], final)
    for label in (label for label, kinds in checked.items() if len(kinds) > 1):
        say(
            f"warning: some results of '{label}' are from a release that kept no provenance, so they may "
            "not compare with the rest. Remove those, and submit again."
        )
    return scores


def _scores_in(result: Result, cell: Cell, entry: Entry, final: CheckpointRecord) -> Iterator[Score]:
    spent = cell.run.line_at(result.step or 0) if entry.share < 1 else final.counters.model_dump()
    if not spent:
        raise UserError(f"{cell.run.metrics_file} has no line for step {result.step}. Restore it.")
    parameters = count_parameters(final.spec)
    for name, metric in result.metrics.items():
        yield Score(
            run=cell.name,
            size=cell.size,
            objective=cell.objective,
            seed=cell.seed,
            parameters=parameters,
            tokens=spent["tokens"],
            flops=spent["flops"],
            evaluation=entry.label,
            kind=result.kind,
            metric=name,
            value=metric.value,
            stderr=metric.stderr,
            higher_is_better=metric.higher_is_better,
            log_scale=metric.log_scale,
            scale=cell.scale,
            budget=cell.budget,
            share=entry.share,
            result=result,
        )
