"""Any sequence of edits to a study, with `submit` between them, against a plain model of what has run.

The folder, `submit` and the going back of runs are real. The jobs are stand-ins that save no tensors.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ambilm import PerplexityConfig
from ambilm.errors import UserError
from ambilm.evaluation.provenance import wanted_by
from ambilm.evaluation.results import Metric
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import RECORD, CheckpointRecord, checkpoint_path, last_saved, note_saved
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.studies.job_record import JobRecord
from ambilm.studies.jobs import submit as submitting
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import read_difference
from ambilm.training.preflight import resolve_config
from ambilm.training.restart import keep_shorter_run
from tests.records.samples import result_of
from tests.studies.samples import make_study, size

COST = {"nxtuni": 2e6, "mskbi": 1e6}
"""The FLOPs of a step."""


@dataclass(frozen=True)
class File:
    """What the study's file says."""

    schedule: str
    match: str = "flops"
    steps: int = 10
    lr: float = 1e-3
    objectives: tuple = ("nxtuni", "mskbi")
    limit: int = 1

    def steps_of(self, objective):
        cheaper = COST[self.objectives[0]] / COST[objective] if self.match == "flops" else 1
        return round(self.steps * cheaper)

    def study(self, folder, corpus):
        changed = {"train.steps": self.steps, "optimizer": {"lr": self.lr, "schedule": self.schedule}}
        keys = {"objectives": list(self.objectives), "match": self.match, "sizes": {"s": size(8, layers=1)}}
        return make_study(
            folder, corpus, set=changed, evaluations={"perplexity": {"limit": self.limit}}, **keys
        )


def signature(steps, lr, limit):
    """The score that a stand-in gives, from which one can tell what it was made with."""
    return steps + lr + limit / 1e6


class Jobs:
    """Stands in for the local runner. `stop_at` is the job during which the user cancels the study."""

    def __init__(self):
        self.stop_at, self.clock, self.finished = None, 0, set()

    def __call__(self, jobs, width):
        for number, job in enumerate(jobs):
            is_cut_short = number == self.stop_at
            run, values = Run(job.files.folder / job.files.id.run), JobRecord.read(job.files).settings
            if job.files.id.task == "train":
                self.train(run, load_config(values), is_cut_short)
            elif not is_cut_short:
                saved = last_saved(run)
                value = signature(saved.step, saved.config.optimizer.lr, values["limit"])
                metrics = {"loss": Metric(value, higher_is_better=False)}
                provenance = wanted_by(PerplexityConfig(limit=values["limit"])).provenance
                run.record_evaluation(result_of("perplexity", saved.step, metrics, provenance=provenance))
            job.files.exits.write_text("75\n" if is_cut_short else "0\n")
            if is_cut_short:
                return

    def train(self, run, config, is_cut_short):
        resolved = resolve_config(config, run, 1)
        steps, values = resolved.steps, resolved.config.model_dump(mode="json")
        assert (run.path, steps) not in self.finished, "a finished run is trained again"
        if resolved.plateau is not None:
            keep_shorter_run(run, resolved.plateau)
        start = saved.step if (saved := last_saved(run)) else 0
        (run.path / "tokenizer").mkdir(parents=True, exist_ok=True)
        RunRecord.of(values).write(run.config_file)
        run.rewind_metrics(start)
        end = min(start + 3, steps - 1) if is_cut_short else steps
        for step in range(start + 1, end + 1):
            self.clock += 1
            run.append_metrics({"step": step, "time": self.clock})
            if step in (end, *resolved.milestones):
                model, data = resolved.spec.model_dump(mode="json"), resolved.data.identity()
                record = CheckpointRecord(step=step, seq_len=32, config=values, model=model, data=data)
                (path := checkpoint_path(run, step)).mkdir(parents=True)
                (path / RECORD).write_text(json.dumps(record.model_dump(mode="json")))
                note_saved(run, path)
        if end == steps:
            self.finished.add((run.path, steps))


EDITS = st.one_of(
    st.fixed_dictionaries({"steps": st.sampled_from([10, 20, 30])}),
    st.fixed_dictionaries({"steps": st.sampled_from([10, 20, 30])}),
    st.fixed_dictionaries({"lr": st.sampled_from([1e-3, 2e-3])}),
    st.fixed_dictionaries({"limit": st.sampled_from([1, 2])}),
    st.fixed_dictionaries({"match": st.sampled_from(["tokens", "flops"])}),
    st.fixed_dictionaries({"objectives": st.sampled_from([("nxtuni",), ("mskbi",), ("nxtuni", "mskbi")])}),
)
STEPS = st.lists(st.tuples(EDITS, st.none() | st.integers(0, 2)), min_size=2, max_size=5)
THERE_AND_BACK = [({}, None), ({"steps": 30}, 1), ({"steps": 10}, None), ({"steps": 30}, None)]


@settings(max_examples=12)
@given(st.sampled_from(["wsd", "linear"]), STEPS)
@example("wsd", THERE_AND_BACK)
@example("linear", THERE_AND_BACK)
def test_no_edit_loses_work_or_passes_it_off_as_other_work(tmp_path_factory, corpus, schedule, steps):
    folder, jobs = tmp_path_factory.mktemp("edits"), Jobs()
    accepted, completed = File(schedule), set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(submitting, "run_locally", jobs)
        patch.setattr(Workloads, "flops_per_step", lambda _, config: COST[config.objective.name])
        for edit, jobs.stop_at in steps:
            file = replace(accepted, **edit)
            study, before = file.study(folder, corpus), saved_files(folder)
            try:
                submitting.submit(study)
            except UserError as error:
                assert " ran with " in str(error), "only an edit that contradicts finished work is refused"
                assert file not in completed or "/perplexity ran with limit" in str(error)
                assert saved_files(folder) == before
                continue
            accepted, diff = file, read_difference(study)
            diff.require_unchanged()
            for cell in study.cells:
                outcome = diff.outcomes.get(cell.name)
                for result in outcome.results.values() if outcome else ():
                    wanted = signature(file.steps_of(cell.objective), file.lr, file.limit)
                    assert result.metrics["loss"].value == wanted
            assert {path.name for path in before} <= {path.name for path in saved_files(folder)}
            if jobs.stop_at is None:
                assert {each.state for each in diff.jobs.values()} == {"done"}
                assert submitting.submit(study, dry_run=True) == []
                completed.add(file)


@pytest.mark.parametrize("schedule", ["wsd", "linear"])
def test_a_budget_and_an_evaluation_that_changed_together_go_back_together(
    tmp_path, corpus, monkeypatch, schedule
):
    monkeypatch.setattr(submitting, "run_locally", Jobs())
    first = File(schedule, match="tokens", objectives=("nxtuni",))
    second = replace(first, steps=20, limit=2)
    for file in (first, second):
        submitting.submit(file.study(tmp_path, corpus))
    for file in (first, second, first):
        study = file.study(tmp_path, corpus)
        assert submitting.submit(study) == []
        diff = read_difference(study)
        diff.require_unchanged()
        [outcome] = diff.outcomes.values()
        wanted = signature(file.steps, file.lr, file.limit)
        assert outcome.results["perplexity"].metrics["loss"].value == wanted
    with pytest.raises(UserError, match="/perplexity ran with limit"):
        submitting.submit(replace(first, limit=3).study(tmp_path, corpus))


def saved_files(folder):
    """The checkpoints and results of all the runs, wherever they have been moved to."""
    return {*Path(folder).glob("runs/s-*/**/step-*"), *Path(folder).glob("runs/s-*/**/*-step-*.json")}
