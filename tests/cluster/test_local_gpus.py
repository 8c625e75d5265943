"""Which GPUs local jobs get. The runner is the real one; the count of GPUs and the jobs' program are not."""

import json
import os
import sys
import time
from functools import partial
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest

from ambilm.cluster import local
from ambilm.cluster.job import JobFiles, JobId, Launch
from ambilm.processes.children import call_in_children


def note_gpus(*_, **__):
    began = time.monotonic()
    time.sleep(0.5)
    seen = os.environ.get("CUDA_VISIBLE_DEVICES")
    Path(sys.argv[1]).write_text(json.dumps([seen and seen.split(","), began, time.monotonic()]))


def run(jobs, width, count):
    sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: count))
    local._SHARED_IMPORTS, local.runpy.run_module = (), note_gpus
    local._run_all(jobs, width)


def schedule(folder, nprocs, width, count):
    """Each job's GPUs, and those of every pair of jobs that ran at the same time."""
    jobs = []
    for number, ranks in enumerate(nprocs):
        files = JobFiles("s", folder, JobId(str(number), "train"))
        files.log.parent.mkdir(parents=True)
        jobs.append(local.LocalJob(files, Launch(["program", str(folder / str(number))], ranks), []))
    call_in_children({"runner": partial(run, jobs, width, count)})
    notes = [json.loads(Path(each.launch.command[1]).read_text()) for each in jobs]
    pairs = [(a[0], b[0]) for a, b in combinations(notes, 2) if a[1] < b[2] and b[1] < a[2]]
    return [each[0] for each in notes], pairs


@pytest.mark.parametrize(("visible", "names"), [(None, "012"), ("5, 7,3", "573"), ("a,b,c,invalid", "abc")])
def test_jobs_that_run_together_share_no_gpu(tmp_path, monkeypatch, capfd, visible, names):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus, pairs = schedule(tmp_path, [2, 2, 1, 1, 4], width=4, count=3)
    assert list(map(len, gpus)) == [2, 2, 1, 1, 3] and set().union(*gpus) == set(names)
    assert pairs and not any(set(first) & set(second) for first, second in pairs)
    assert "fewer than 4 jobs may run at once" in capfd.readouterr().err


def test_without_gpus_only_the_width_limits_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert schedule(tmp_path, [2, 2], width=2, count=0) == (["", ""], [("", "")])
