"""Small study files and profiles, and run folders with chosen results."""

import json

from ambilm.cluster.job import JobId
from ambilm.cluster.profile import Cluster
from ambilm.io.yaml import dump_yaml
from ambilm.runs import checkpoints
from ambilm.studies.job_record import Budget, JobRecord
from ambilm.studies.study import load_study
from tests.commands import AMBILM, command  # noqa: F401

SMALL = {
    "data.workers": 0,
    "train": {"steps": 10, "global_batch": 4, "precision": "fp32", "log_every": 1, "validate_rows": 0},
    "tracking.enabled": False,
}


def size(width, layers=2):
    return {"model": {"layers": layers, "width": width, "heads": 2}}


def write_study(folder, data="nowhere", **keys):
    """`set` adds to the settings in `SMALL`."""
    values = {
        "out": str(folder / "runs"),
        "data": str(data),
        "sizes": {"s": size(16)},
        "objectives": "nxtuni",
    }
    file = folder / "study.yaml"
    file.write_text(dump_yaml(values | keys | {"set": SMALL | keys.get("set", {})}))
    return file


def make_study(folder, data="nowhere", **keys):
    return load_study(write_study(folder, data, **keys))


def make_cluster(**keys):
    return Cluster.parse(keys)


def pretend_submitted(study, cell, task, steps=None, **runner):
    """Leave what `submit` leaves for a job that has yet to start. `steps` replaces a training's own."""
    files = study.files(job := JobId(cell.name, task))
    if task == "train":
        settings = cell.config.model_dump(mode="json")
        settings["train"]["steps"] = steps = steps or cell.config.train.steps
        budgets = (*JobRecord.read(files).budgets, Budget(steps, cell.matched))
        record = JobRecord(settings=settings, budgets=budgets, **runner)
    else:
        record = JobRecord(settings=study.jobs[job].inputs(), **runner)
    record.write(files)
    files.settings.write_text(dump_yaml(record.settings))
    return files


def pretend_failed(study, cell, task, log):
    """Leave what a job leaves that crashed on another machine."""
    files = pretend_submitted(study, cell, task, host="elsewhere", pid=1)
    files.log.write_text(log)
    files.exits.write_text("1\n")


def pretend_trained(study, cell, *, tokens=1000, flops=10**9, steps=10):
    """Leave what a finished run leaves, but for the weights."""
    settings = JobRecord.read(pretend_submitted(study, cell, "train", steps)).settings
    path = checkpoints.checkpoint_path(cell.run, steps)
    path.mkdir(parents=True)
    cell.run.config_file.write_text(dump_yaml(settings))
    cell.run.append_metrics({"step": steps, "loss": 3.0, "tokens": tokens, "seconds_per_step": 2.0})
    record = {
        "format": checkpoints.FORMAT,
        "step": steps,
        "files": {},
        "model": cell.config.model_spec(301, 32).model_dump(mode="json"),
        "config": settings,
        "counters": {"tokens": tokens, "flops": flops},
    }
    (path / checkpoints.RECORD).write_text(json.dumps(record))
