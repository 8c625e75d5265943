"""The job that trains a run, and those that make a trial and a control."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.cluster.job import Launch
from ambilm.records.run import RunRecord
from ambilm.runs.config import BUDGETS
from ambilm.runs.saved import Version
from ambilm.studies.cells import Cell
from ambilm.studies.job_record import Budget, JobRecord
from ambilm.studies.kinds.base import KINDS, Conflict, Facts, JobSpec, Output, Site
from ambilm.studies.mounts import corpus_mounts, model_mounts
from ambilm.studies.outcomes import Outcome, matched_budget_at, steps_wanted
from ambilm.studies.runs import StudyRuns
from ambilm.studies.state import Snapshot
from ambilm.studies.tuning.choices import FILE

_BUDGET_KEYS = {f"train.{unit}" for unit in BUDGETS}
_CORPUS_PATH = re.compile(r"data\.sources\[\d+\]\.path")


@KINDS.register("train")
@dataclass(frozen=True, kw_only=True, eq=False)
class Training(JobSpec):
    """The training of one of the study's own runs."""

    cell: Cell
    trains = True

    @classmethod
    def jobs_of(cls, study: StudyRuns) -> Iterator[JobSpec]:
        for cell in study.cells:
            yield cls(id=cell.training, cell=cell, needs=(cell.trunk.training,) if cell.trunk else ())

    def launch(self, site: Site) -> Launch:
        run = site.runs[self.cell.name]
        command = [
            "ambilm",
            "train",
            str(site.study.files(self.id).settings),
            "--out",
            str(self.cell.run.path),
        ]
        if run.ranks > 1 and not site.cluster:
            command += ["--nproc", str(run.ranks)]
        return Launch(
            command=command,
            ranks=run.ranks,
            nodes=run.nodes,
            mounts=[*corpus_mounts(run.config), *model_mounts(run.config.init_from)],
            saves=True,
            progress_file=self.cell.run.saved_file,
        )

    def inputs(self) -> dict[str, Any]:
        """Only the settings that move a result count, and of those only the ones that are not defaults."""
        changes = forbidden_changes({"model": {}, "train": {}}, self.cell.config, MayChange.ALWAYS)
        inputs = {change.key: change.now for change in changes}
        inputs["data.sources"] = [source.weight for source in self.cell.config.data.sources]  # they may move
        return inputs | {"match": str(self.cell.matched)}

    def settings(self, site: Site) -> dict[str, Any]:
        settings = site.runs[self.cell.name].config.model_dump(mode="json")
        settings["tracking"]["tags"] |= site.study.tags(self.cell, site.mlflow_parent)
        return settings

    def record(self, site: Site, earlier: JobRecord) -> JobRecord:
        budget = Budget(site.runs[self.cell.name].steps, self.cell.matched)
        budgets = (*(each for each in earlier.budgets if each != budget), budget)
        record = super().record(site, earlier)
        return record.updated(budgets=budgets, earlier_rules=self.cell.name in site.study.earlier)

    def output(self, facts: Facts) -> Output:
        version = self.version_to_restore(facts.snapshot)
        if version:
            steps = version.record.total_steps
            return Output("set aside", f"has had another budget since that of {steps:,} steps")
        outcome = facts.outcomes.get(self.cell.name)
        if outcome is None:
            return Output("partial" if facts.snapshot.run(self.cell.name).saved else "missing")
        if outcome.has_weights:
            return Output("done")
        if outcome.damage:
            return Output("damaged" if outcome.can_resume else "done", outcome.damage)
        # Deleted weights are trained again only if a checkpoint allows it, and a score still needs them.
        if outcome.can_resume and not self._is_fully_scored(facts.study, outcome):
            return Output("partial")
        return Output("done", "its weights are deleted")

    def version_to_restore(self, snapshot: Snapshot) -> Version | None:
        """Find the run as it was under the budget that it has now, if it has had another since."""
        steps = steps_wanted(self.cell, snapshot)
        return snapshot.run(self.cell.name).work.version_to_restore(steps) if steps else None

    def conflict(self, facts: Facts, under_way: bool) -> Conflict | None:
        retuning = self._retuning(facts)
        if retuning:
            return retuning
        record = facts.snapshot.job(self.id).record
        if record.settings is not None:
            stored = RunRecord.of(record.settings)
            changes = self._changed_settings(stored, facts.snapshot)
            if not changes and under_way and self._has_another_budget(record, stored):
                return Conflict("is under way with another budget. Let it finish, or cancel the study.")
            changes += self._changed_budget(facts.snapshot)
            if changes:
                return Conflict.of(changes, self._fix(facts))
        trunk = self.cell.trunk
        has_saved = facts.snapshot.run(self.cell.name).saved is not None
        if trunk and self.cell.is_ending and has_saved and not facts.snapshot.run(trunk.name).exists:
            gone = f"came from {trunk.name}, which is gone. Remove {self.cell.run.path} too."
            return Conflict(gone, is_edit=False)
        return None

    def _is_fully_scored(self, study: StudyRuns, outcome: Outcome) -> bool:
        labels = {label for label in study.evaluations_of(self.cell) if not study.refusal(self.cell, label)}
        labels -= outcome.unkept
        return bool(labels) and labels <= outcome.results.keys()

    def _retuning(self, facts: Facts) -> Conflict | None:
        """An objective cannot be tuned, or tuned anew, once its runs have started."""
        study = facts.study
        undecided = [label for label in self.cell.tuning.sources.values() if label not in study.choices]
        if not undecided or not facts.snapshot.run(self.cell.name).saved:
            return None
        label = min(undecided, key=list(study.searches).index)
        search, recorded = study.searches[label], facts.snapshot.choices.get(label)
        if recorded:
            cause = f"was tuned with {recorded.difference(search.identity(), search.base)}"
        else:
            cause = f"has trained, and {study.folder / FILE} has no choice for {label}"
        return Conflict(f"{cause}. Change the study back, or give the objective a new label.")

    def _changed_settings(self, stored: RunRecord, snapshot: Snapshot) -> list[Change]:
        """List the changes that would move its result. A corpus may move, and the budget is judged apart."""
        ignored = {"fork_from", *self._free_budget_keys()}  # `submit` works out the fork from the rest
        if stored.fork_from:
            ignored.add("init_from")
        if self.cell.is_ending and self.cell.matched:  # its matched budget has the decay
            ignored.add("optimizer.decay")
        saved = snapshot.run(self.cell.name).saved
        changes = []
        for change in forbidden_changes(stored.values, self.cell.config, MayChange.ALWAYS):
            if saved and saved.data and _CORPUS_PATH.fullmatch(change.key):
                corpus = snapshot.lookups.corpus(change.now)
                if corpus is None or corpus.is_among(saved.data):  # a report needs no corpus
                    continue
            if change.key not in ignored:
                changes.append(change)
        return changes

    def _free_budget_keys(self) -> set[str]:
        return _BUDGET_KEYS

    def _has_another_budget(self, record: JobRecord, stored: RunRecord) -> bool:
        matched, train = record.budgets[-1].matched if record.budgets else None, self.cell.config.train
        if matched or self.cell.matched:
            return matched != self.cell.matched
        return (stored.train.steps, stored.train.tokens) != (train.steps, train.tokens)

    def _changed_budget(self, snapshot: Snapshot) -> list[Change]:
        """A budget may grow, or go back to one that the run has had. What counts is what it has saved."""
        run, now = snapshot.run(self.cell.name), self.cell.matched
        saved = run.saved or run.finished
        if saved is None or self.version_to_restore(snapshot):
            return []
        before, steps = (
            matched_budget_at(self.cell, saved.total_steps, snapshot),
            steps_wanted(self.cell, snapshot),
        )
        if before == now and (now or steps is None or steps >= saved.total_steps):
            return []
        if now and (now.exceeds(before) or (before and steps == saved.total_steps)):
            return []
        if before or now:
            return [Change("match", before and str(before), now and str(now))]
        return [Change("train.steps", saved.total_steps, steps)]

    def _fix(self, facts: Facts) -> str:
        return "give the changed size or objective a new label"


@KINDS.register("trial")
@dataclass(frozen=True, kw_only=True, eq=False)
class Trial(Training):
    """The training of a short run that helps to choose settings. Its budget can never change."""

    @classmethod
    def jobs_of(cls, study: StudyRuns) -> Iterator[JobSpec]:
        for cell in study.trials:
            yield cls(id=cell.training, cell=cell)

    def conflict(self, facts: Facts, under_way: bool) -> Conflict | None:
        """Its settings are not known until the trials before it have chosen."""
        is_ready = facts.study.searches[str(self.trial_of)].is_ready
        return super().conflict(facts, under_way) if is_ready else None

    def _free_budget_keys(self) -> set[str]:
        return _BUDGET_KEYS if self.cell.matched else set()

    def _changed_budget(self, snapshot: Snapshot) -> list[Change]:
        """A stretched schedule is no fair trial."""
        before, now = matched_budget_at(self.cell, None, snapshot), self.cell.matched
        return [] if before == now else [Change("match", before and str(before), now and str(now))]

    def _fix(self, facts: Facts) -> str:
        return advice_to_tune_anew(self.cell, facts)


@KINDS.register("control")
@dataclass(frozen=True, kw_only=True, eq=False)
class Control(Training):
    """The job that stores a control's weights."""

    @classmethod
    def jobs_of(cls, study: StudyRuns) -> Iterator[JobSpec]:
        for cell in study.controls:
            yield cls(id=cell.training, cell=cell)

    def _changed_settings(self, stored: RunRecord, snapshot: Snapshot) -> list[Change]:
        """It learns nothing, so how it would have trained is of no account."""
        changes = super()._changed_settings(stored, snapshot)
        return [change for change in changes if not change.key.startswith(("train.", "optimizer."))]

    def _fix(self, facts: Facts) -> str:
        return f"remove {self.cell.run.path}"


def advice_to_tune_anew(trial: Cell, facts: Facts) -> str:
    siblings = [cell.name for cell in facts.study.trials if cell.trial_of == trial.trial_of]
    begun = [name for name in siblings if facts.snapshot.run(name).exists]
    return f"to tune it anew remove these from {facts.study.folder}: {', '.join(begun)}"
