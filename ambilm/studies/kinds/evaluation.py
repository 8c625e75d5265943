"""The job that makes one of a study's evaluations on one run. Its program is `studies/evaluate.py`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.cluster.job import JobId, Launch
from ambilm.errors import error_prefix
from ambilm.records import migrate
from ambilm.studies.cells import Cell
from ambilm.studies.evaluations import STEP, Entry, stored_entry
from ambilm.studies.kinds.base import KINDS, Conflict, Facts, JobSpec, Output, Site
from ambilm.studies.kinds.training import advice_to_tune_anew
from ambilm.studies.mounts import corpus_mounts, hub_cache, model_mounts
from ambilm.studies.outcomes import Outcome, wanted_of
from ambilm.studies.runs import StudyRuns


@KINDS.register("evaluate")
@dataclass(frozen=True, kw_only=True, eq=False)
class Scoring(JobSpec):
    """One evaluation or fine-tuning of one run."""

    cell: Cell
    entry: Entry
    second_run: Cell | None
    """The run that the evaluation uses as its second model, if it names an objective of the study."""

    @classmethod
    def jobs_of(cls, study: StudyRuns) -> Iterator[JobSpec]:
        for cell in (*study.trials, *study.cells, *study.controls):
            for label, entry in study.evaluations_of(cell).items():
                second = study.second_run(cell, label)
                needs = [cell.training, second.training] if second else [cell.training]
                yield cls(
                    id=JobId(cell.name, label),
                    cell=cell,
                    needs=tuple(dict.fromkeys(needs)),
                    inapplicable=cell.refusal(entry),
                    entry=entry,
                    second_run=second,
                )

    def launch(self, site: Site) -> Launch:
        config, entry = site.runs[self.cell.name].config, self.entry
        with error_prefix(f"In the evaluation '{entry.label}' of {self.cell.name}"):
            given = site.cluster.evaluation.ranks if site.cluster else None
            ranks = entry.ranks(config.model, given, site.nproc)
        command = [
            "ambilm.studies.evaluate",
            str(site.study.files(self.id).settings),
            str(self.cell.run.path),
        ]
        if ranks > 1 and not site.cluster:
            command.append(str(ranks))
        mounts = corpus_mounts(config)
        if not self.second_run:
            mounts += model_mounts(entry.second_model())
        if entry.config.uses_hub():
            mounts += hub_cache()
        for path in entry.paths():
            # A benchmark's file may need others beside it: a task's own code, or the answers.
            mounts.append(path.parent if entry.method == "zeroshot" and path.is_file() else path)
        return Launch(command=command, ranks=ranks, mounts=mounts, saves=entry.saves)

    def inputs(self) -> dict[str, Any]:
        """The job may import the modules of the user's own objectives, since the study's file names them."""
        modules = set()
        for cell in filter(None, (self.cell, self.second_run)):
            modules.update(re.findall(r'"name":"([\w.]+):\w+"', cell.config.objective.model_dump_json()))
        return self.entry.stored(self.second_run.run.path if self.second_run else None, modules)

    def settings(self, site: Site) -> dict[str, Any]:
        step = site.runs[self.cell.name].scored_steps.get(self.entry.label)
        return self.inputs() | ({STEP: step} if step else {})

    def names(self) -> list[str]:
        return [*super().names(), self.entry.base]

    def output(self, facts: Facts) -> Output:
        outcome, label = facts.outcomes.get(self.cell.name), self.entry.label
        if outcome is None:
            return Output("missing")
        if label in outcome.outdated:
            if self._has_weights_to_score(outcome, facts):
                return Output("outdated", outcome.outdated[label])
            return Output("done", f"outdated, and its weights are gone: {outcome.outdated[label]}")
        if label in outcome.results:
            return Output("done")
        if label in outcome.stale:
            return Output("stale", outcome.stale[label])
        if label in outcome.unkept:
            return Output("impossible", "The run did not keep that checkpoint.")
        return Output("missing")

    def conflict(self, facts: Facts, under_way: bool) -> Conflict | None:
        stored = facts.snapshot.job(self.id).record.settings
        changes = self._changed_settings(stored, facts) if stored is not None else []
        if changes and (under_way or not self._has_result_of_an_earlier_job(stored or {}, facts)):
            fix = (
                advice_to_tune_anew(self.cell, facts) if self.trial_of else "give the evaluation a new label"
            )
            return Conflict.of(changes, fix)
        if self.second_run and not under_way and not facts.snapshot.run(self.second_run.name).exists:
            gone = f"came from {self.second_run.name}, which is gone."
            return Conflict(f"{gone} Remove its result in {self.cell.run.results} too.", is_edit=False)
        return None

    def _has_weights_to_score(self, outcome: Outcome, facts: Facts) -> bool:
        second = facts.outcomes.get(self.second_run.name) if self.second_run else None
        return outcome.can_score(self.entry) and (second is None or second.has_weights)

    def _has_result_of_an_earlier_job(self, stored: Mapping[str, Any], facts: Facts) -> bool:
        """Tell whether a result stands that the last submission, with its `stored` settings, did not make.

        That submission was then for another budget, from which the run has gone back.
        """
        outcome = facts.outcomes.get(self.cell.name)
        result = outcome.results.get(self.entry.label) if outcome else None
        if result is None:
            return False
        submitted = stored_entry(facts.study.files(self.id).settings, stored)
        stale = result.why_stale(wanted_of(submitted, self.second_run, facts.snapshot))
        return stale is not None and stale.cause in ("evaluation", "settings")

    def _changed_settings(self, stored: Mapping[str, Any], facts: Facts) -> list[Change]:
        """List the changes that would move its result. Input files may move, since it knows their content."""
        now = self.entry
        if {key: value for key, value in stored.items() if key != STEP} == self.inputs():
            return []
        if stored.get("method") != now.method:
            return [Change("method", stored.get("method"), now.method)]
        before = stored_entry(facts.study.files(self.id).settings, stored)
        values = before.config.model_dump(mode="json")
        if self.second_run and Path(before.second_model() or "").name == self.second_run.name:
            values[str(now.config.second_model_key)] = now.second_model()  # it was given that run's folder
        for key, location in now.config.input_locations().items():
            old = values.get(key)
            if old and old != location and self._may_have_moved(key, old, location, stored, facts):
                values[key] = location
        return forbidden_changes(values, now.config, MayChange.ALWAYS)

    def _may_have_moved(self, key: str, old: str, new: str, stored: Mapping[str, Any], facts: Facts) -> bool:
        snapshot = facts.snapshot
        if not wanted_of(self.entry, self.second_run, snapshot).provenance.inputs.get(key):
            return False  # nothing is at the new place
        run = snapshot.run(self.cell.name)
        step = stored.get(STEP, run.finished.step if run.finished else 0)
        result = run.results.get((self.entry.label, step))
        if result and result.provenance.by_content:
            return True  # and if its content is another, the result is stale
        return migrate.has_moved(old, new, old_exists=snapshot.lookups.exists(Path(old)))
