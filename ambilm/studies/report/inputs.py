"""All that a report, `results()` and MLflow's curves take from a study and its folder, as plain typed values.

Only this module knows how a study holds its runs and their state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.models.parameters import count_without_embeddings
from ambilm.objectives import Objective
from ambilm.objectives.combined.schedule import Schedule
from ambilm.objectives.combined.variants import Variant
from ambilm.records.provenance import Wanted
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.runs.stuck import is_stuck
from ambilm.studies.cells import Cell
from ambilm.studies.config import StudyConfig
from ambilm.studies.design import measured_costs, mixed_rules, obstacles_between
from ambilm.studies.diff import StudyDiff
from ambilm.studies.graph import Study
from ambilm.studies.jobs.status import JobStatus, statuses
from ambilm.studies.outcomes import Outcome
from ambilm.studies.planning.plan import as_written
from ambilm.studies.planning.workload import Workloads, unequal_repeats
from ambilm.studies.report.corpora import CorpusSizes
from ambilm.studies.report.history import (
    History,
    Spent,
    lines_with_trunk,
    phase_ends,
    read_losses,
    require_spent_by,
    spent_by,
)
from ambilm.studies.report.listing import FinalModel, ListedRun, Listing
from ambilm.studies.report.scores import (
    Amounts,
    EvaluationLabel,
    RunLabel,
    Scale,
    Score,
    ScoreTable,
    group_by,
    scores_in,
    with_control,
)
from ambilm.studies.study import read_difference
from ambilm.studies.tuning.cautions import tuning_warnings
from ambilm.studies.tuning.choices import Choice


@dataclass(frozen=True)
class Spending:
    """What one seed of an objective had and spent at one scale. An ending's includes its trunk's."""

    scale: Scale
    objective: str
    amounts: Amounts
    parameters_without_embeddings: int
    passes: float | None
    """The passes over the corpus, or None if the corpus cannot be read."""


@dataclass(frozen=True)
class StudyInputs:
    """A study as its report sees it."""

    config: StudyConfig
    table: ScoreTable
    jobs: Sequence[JobStatus]
    """The status of every job, the trials' included."""
    histories: Mapping[str, History]
    """Each run's training, by the run's name."""
    spending: Sequence[Spending]
    choices: Mapping[str, Choice]
    """What the trials chose, by objective."""
    cautions: Sequence[str]
    glossary: Sequence[Mapping[str, str]]
    """What each objective's label stands for, and then what each evaluation's does."""
    corpora: set[str]
    """The fingerprints of the corpora that the runs read."""
    tracked: bool
    """Whether the study has runs in MLflow."""

    @property
    def predict(self) -> dict[str, float]:
        """The counts at which the laws are to predict the score."""
        return self.config.predict.model_dump(exclude_none=True) if self.config.predict else {}


def read_inputs(diff: StudyDiff) -> StudyInputs:
    """Gather what a report shows. Finished work that the study's file now contradicts is refused."""
    study = diff.study
    jobs = statuses(diff)
    if all(job.state in ("new", "not applicable") for job in jobs):
        raise UserError(f"Nothing has been submitted in {study.folder}. Start with `ambilm submit`.")
    spending = _spending(study, diff.outcomes)
    repeats = unequal_repeats((str(each.scale), each.objective, each.passes) for each in spending)
    histories = {}
    corpora = set()
    for cell in study.cells:
        record = diff.snapshot.run(cell.name).saved
        outcome = diff.outcomes.get(cell.name)
        histories[cell.name] = History(
            losses=read_losses(cell.run),
            switches=_switches(cell, record) if record else [],
            stuck=outcome is not None and _is_stuck(cell, outcome.record, outcome.record.step),
        )
        if record and record.data:
            corpora |= {corpus.fingerprint for corpus in record.data}
    started = any(diff.snapshot.run(cell.name).exists for cell in study.cells)
    return StudyInputs(
        config=study.config,
        table=_score_table(diff),
        jobs=jobs,
        histories=histories,
        spending=spending,
        choices={name: study.choices[name] for name in study.searches if name in study.choices},
        cautions=[*_stuck_runs(histories), *repeats, *tuning_warnings(study), *mixed_rules(study)],
        glossary=_glossary(study),
        corpora=corpora,
        tracked=study.cells[0].config.tracking.enabled and started,
    )


def read_scores(study: Study) -> ScoreTable:
    """Read every metric of every finished evaluation. A result that no longer stands is refused."""
    return _score_table(read_difference(study, queue=False))


def listing_of(diff: StudyDiff) -> Listing:
    """Describe the study for its evaluations' jobs."""
    study = diff.study
    evaluations = [each for each in _evaluation_labels(diff) if each.share == 1]
    return Listing(
        study=study.name,
        experiment=study.cells[0].config.tracking.experiment,
        evaluations=evaluations,
        runs=[_listed(diff, cell, [each.name for each in evaluations]) for cell in study.cells],
        controls=[_listed(diff, control, list(control.beside)) for control in study.controls],
    )


def _listed(diff: StudyDiff, cell: Cell, labels: Sequence[str]) -> ListedRun:
    outcome = diff.outcomes.get(cell.name)
    saved = diff.snapshot.run(cell.name).saved
    controls = {label: diff.study.control_of(cell, label) for label in labels}
    return ListedRun(
        label=_run_label(diff.study, cell),
        wanted={label: _wanted(diff, cell, label) for label in labels},
        final=FinalModel.of(outcome.record) if outcome else None,
        saved_step=saved.step if saved else 0,
        controls={label: control.name for label, control in controls.items() if control},
    )


def _wanted(diff: StudyDiff, cell: Cell, label: str) -> Wanted:
    """Describe the result that a job is to make. A second model that has yet to finish is left unknown."""
    wanted = diff.wanted(cell, label)
    second = diff.study.second_run(cell, label)
    if second is None or second.name in diff.outcomes:
        return wanted
    key = str(diff.study.evaluations[label].config.second_model_key)
    provenance = replace(wanted.provenance, inputs={**wanted.provenance.inputs, key: None})
    return replace(wanted, provenance=provenance)


def _score_table(diff: StudyDiff) -> ScoreTable:
    diff.require_unchanged()
    study = diff.study
    evaluations = {each.name: each for each in _evaluation_labels(diff)}
    sizes = CorpusSizes()
    of_controls = {control.name: _scores_of(diff, control, evaluations, sizes) for control in study.controls}
    scores = []
    for cell in study.cells:
        for name, own in _scores_of(diff, cell, evaluations, sizes).items():
            base = evaluations[name].base
            control = study.control_of(cell, base)
            scores += with_control(own, of_controls[control.name].get(base, [])) if control else own
    _warn_of_mixed_provenance(scores)
    costs = measured_costs(diff)
    return ScoreTable(
        runs=[_run_label(study, cell) for cell in study.cells],
        evaluations=list(evaluations.values()),
        scores=scores,
        design_obstacles=cache(partial(obstacles_between, study, costs=costs)),
        costs=costs,
    )


def _scores_of(
    diff: StudyDiff, cell: Cell, evaluations: Mapping[str, EvaluationLabel], sizes: CorpusSizes
) -> dict[str, list[Score]]:
    """Make the scores of one run or control, by evaluation. One that has not finished has none."""
    outcome = diff.outcomes.get(cell.name)
    if outcome is None:
        return {}
    run = _run_label(diff.study, cell)
    corpora = () if cell.control else sizes.of_run(cell.config, outcome.record)
    final = replace(FinalModel.of(outcome.record).amounts, corpora=corpora)
    stuck_at = cache(partial(_is_stuck, cell, outcome.record))
    scores = {}
    for name, result in sorted(outcome.results.items()):
        assert result.step is not None, "a run's results have their step"
        amounts = final
        if evaluations[name].share < 1:
            amounts = Amounts(final.parameters, *require_spent_by(cell.run, result.step), corpora)
        scores[name] = scores_in(result, run, evaluations[name], amounts, stuck_at(result.step))
    return scores


def _is_stuck(cell: Cell, record: CheckpointRecord, step: int) -> bool:
    """Tell whether a run was stuck at `step`. Its trunk's lines count too, if that had the same loss."""
    trunk = cell.trunk if cell.trunk and cell.trunk.config.objective == cell.config.objective else None
    return is_stuck(lines_with_trunk(cell.run, trunk.run if trunk else None, record.fork_step), step)


def _stuck_runs(histories: Mapping[str, History]) -> list[str]:
    names = ", ".join(name for name, history in histories.items() if history.stuck)
    if not names:
        return []
    return [f"These runs ended stuck at the unigram loss, so no verdict rests on them: {names}."]


def _warn_of_mixed_provenance(scores: Sequence[Score]) -> None:
    for name, own in group_by(scores, lambda score: score.evaluation.name).items():
        if len({score.result.provenance.by_content for score in own}) > 1:
            say(
                f"warning: some results of '{name}' are from a release that kept no provenance, so they may "
                "not compare with the rest. Remove those, and submit again."
            )


def _run_label(study: Study, cell: Cell) -> RunLabel:
    return RunLabel(
        name=cell.name,
        size=cell.size,
        objective=_control_label(study, cell) if cell.control else cell.objective,
        seed=cell.seed,
        budget=cell.budget,
        competes=cell.competes and not cell.control,
        law=_law_of(cell),
        earlier_rules=cell.earlier_rules,
        superseded=cell.earlier_recipe or cell.tuning.superseded,
        inherits_tuning=bool(cell.tuning.inherited),
        # The batch is never widened: on equal tokens, a smaller one is nearly always better for every side.
        tuned_to_edge=tuple(key for key in study.keys_at_edge(cell) if key != "train.global_batch"),
    )


def _control_label(study: Study, control: Cell) -> str:
    """Call a control what it is. Where its size has several, add the objective that it is read like."""
    label = "untrained" if control.control == "an untrained model" else "starting model"
    is_alone = sum(each.size == control.size for each in study.controls) == 1
    return label if is_alone else f"{label} as {control.objective}"


def _law_of(cell: Cell) -> str:
    """An ending that changes only the budget is one more point of its trunk's law."""
    trunk = cell.trunk
    if trunk is None or cell.competes:
        return cell.objective
    same = cell.config.objective == trunk.config.objective and cell.config.optimizer == trunk.config.optimizer
    return trunk.objective if same else cell.objective


def _evaluation_labels(diff: StudyDiff) -> list[EvaluationLabel]:
    """A point along training does not apply to a run that has neither its score nor its checkpoint."""

    def applies(cell: Cell, name: str) -> bool:
        outcome = diff.outcomes.get(cell.name)
        is_lost = outcome is not None and name in outcome.unkept and name not in outcome.results
        return not (is_lost or diff.study.refusal(cell, name))

    labels = []
    for name, entry in diff.study.evaluations.items():
        runs = frozenset(cell.name for cell in diff.study.cells if applies(cell, name))
        labels.append(EvaluationLabel(name, entry.base, entry.share, entry.shown, runs))
    return labels


def _spending(study: Study, finished: Mapping[str, Outcome]) -> list[Spending]:
    workloads = Workloads(study.config, needs_data=False, warn=False)
    cells = [cell for cell in study.cells if cell.name in finished]
    spending = []
    groups = group_by(cells, lambda cell: (Scale(cell.size, cell.budget), cell.objective))
    for (scale, objective), seeds in groups.items():
        record = finished[seeds[0].name].record
        amounts = FinalModel.of(record).amounts
        passes = workloads.passes(seeds[0].config, record.step)
        spending.append(Spending(scale, objective, amounts, count_without_embeddings(record.spec), passes))
    return spending


def _switches(cell: Cell, record: CheckpointRecord) -> list[Spent]:
    switches = []
    objective = cell.config.objective
    if cell.trunk and cell.trunk.config.objective != objective:
        at_fork = spent_by(cell.trunk.run, record.fork_step)
        if at_fork:
            switches.append(at_fork)
    if isinstance(objective, Schedule):
        switches += phase_ends(cell.run, objective, record.step)
    return switches


def _glossary(study: Study) -> list[dict[str, str]]:
    """Explain the labels to a reader who has the page and not the study's file."""
    objectives = {cell.objective: _describe(cell.config.objective) for cell in study.cells}
    evaluations = {}
    for name, entry in study.evaluations.items():
        if entry.share == 1:
            settings = [f"{key}={value}" for key, value in entry.values.items()]
            evaluations[name] = ", ".join([entry.method, *settings])
    return [objectives, evaluations]


def _describe(objective: Objective) -> str:
    if not isinstance(objective, Variant) or objective.final_mask_rate is not None:
        return str(as_written(objective))
    only_masks = objective.predict == "masks" or objective.attention == "bidirectional"
    targets = [] if only_masks else ["next tokens"]
    if objective.mask_rate:
        targets.append(f"{objective.mask_rate:.0%} masked tokens")
    kind = objective.attention
    attention = "a bidirectional prefix" if kind == "prefix" else f"{kind} attention"
    return f"predicts {' and '.join(targets)}, with {attention}"
