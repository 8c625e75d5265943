"""The number of workers that a rank gets when the user sets none."""

import os

import pytest

from ambilm.changes import MayChange, forbidden_changes
from ambilm.models.parameters import count_parameters
from ambilm.pipelines.loader import workers
from ambilm.pipelines.loader.workers import core_allowances, default_workers, share_of_cores
from ambilm.runs.presets import load_config


def on_gpus(monkeypatch, size, cores=64, ranks_on_node=1, replica_ranks=1):
    monkeypatch.setattr(workers, "core_allowances", lambda: {"node": cores})
    parameters = count_parameters(load_config(size, "bert").model_spec(50257, 1024))
    return default_workers(
        on_gpu=True,
        parameters=parameters,
        replica_ranks=replica_ranks,
        gather=lambda own: [own] * ranks_on_node,
    )


@pytest.mark.parametrize(("size", "count"), [("tiny", 4), ("125m", 3), ("355m", 1), ("6.7b", 1)])
def test_a_gpu_gets_the_documented_number_for_its_size(monkeypatch, size, count):
    assert on_gpus(monkeypatch, size) == count


def test_gpus_that_share_a_model_read_its_rows_faster(monkeypatch):
    assert on_gpus(monkeypatch, "1.3b", replica_ranks=8) > on_gpus(monkeypatch, "1.3b")


@pytest.mark.parametrize(("cores", "count"), [(4, 1), (16, 1), (24, 2), (31, 2), (32, 3), (200, 3)])
def test_eight_ranks_share_a_node_and_each_keeps_a_core_for_training(monkeypatch, cores, count):
    assert on_gpus(monkeypatch, "125m", cores, ranks_on_node=8) == count


def test_a_cpu_gets_one_and_waits_for_no_other_rank():
    assert default_workers(on_gpu=False, parameters=10**6, replica_ranks=1, gather=None) == 1


@pytest.fixture
def rank(monkeypatch, tmp_path):
    """Give the allowances of a process with these cores, on this host and with these variables of SLURM."""

    def allowances(cores=range(64), host="a", **slurm):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in slurm.items()})
            patch.setattr(os, "sched_getaffinity", lambda _: set(cores), raising=False)
            patch.setattr(workers.socket, "gethostname", lambda: host)
            return core_allowances(tmp_path)

    return allowances


def shares(ranks):
    return [share_of_cores(own, ranks) for own in ranks]


def test_ranks_share_only_the_cores_that_they_have_in_common(rank):
    assert shares([rank(range(8))] * 4) == [2] * 4
    assert shares([rank(range(8)), rank(range(8, 12))]) == [8, 4]
    assert shares([rank(range(8)), rank(range(8)), rank(range(8), host="b")]) == [4, 4, 8]


def test_slurms_grant_holds_where_it_binds_no_cores(rank):
    step = {"CPUS_PER_TASK": 6, "CPUS_ON_NODE": 12, "STEP_NUM_TASKS": 2}
    assert shares([rank(PROCID=0, **step), rank(PROCID=1, **step)]) == [6, 6]
    assert shares([rank(PROCID=0, **step)] * 2) == [3, 3]  # torchrun inside one task
    assert shares([rank(PROCID=0, CPUS_PER_TASK=6, CPUS_ON_NODE=24)] * 4) == [6] * 4  # --nproc, without srun


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/job/task", {"job/cpu.max": "900000 100000", "job/task/cpu.max": "max 100000"}, 4),
        ("0::/hidden/by/the/container", {"cpu.max": "600000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        (
            "3:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "50000"},
            2,
        ),
        (
            "3:cpu,cpuacct:/\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            32,
        ),
    ],
)
def test_two_ranks_share_a_cgroups_quota(rank, tmp_path, listing, files, cores):
    contents = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert shares([rank(), rank()]) == [cores, cores]


def test_a_process_that_is_bound_to_one_core_has_one():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert min(core_allowances().values()) <= 1
    finally:
        os.sched_setaffinity(0, before)


def test_a_run_that_stored_the_released_default_is_unchanged():
    stored = load_config("tiny", "bert", {"data": {"workers": 1}}).model_dump(mode="json", by_alias=True)
    now = load_config("tiny", "bert")
    assert now.data.workers is None
    assert forbidden_changes(stored, now, MayChange.ALWAYS) == []
