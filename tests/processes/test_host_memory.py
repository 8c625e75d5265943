import psutil
import pytest

from ambilm.processes.host_memory import available_memory

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
LAYOUTS = {
    "no cgroups": ({}, 8000 * 1024),
    "v2, limited above the task": (
        {
            "proc/self/cgroup": "0::/job_7/task_0\n",
            f"{V2}/job_7/task_0/memory.max": "max\n",
            f"{V2}/job_7/memory.max": "5000\n",
            f"{V2}/job_7/memory.stat": "anon_thp 7\nanon 1000\nfile 3500\n",
        },
        4000,
    ),
    "v1, in a container that sees only its own group": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n",
            f"{V1}/memory.limit_in_bytes": "5000\n",
            f"{V1}/memory.stat": "rss 5\ntotal_cache 2500\ntotal_rss 2000\n",
        },
        3000,
    ),
}


@pytest.mark.parametrize(("files", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_counts_and_cached_files_do_not(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemFree:  10 kB\nMemAvailable:    8000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == expected


def test_this_machine_has_some():
    assert 0 < available_memory() <= psutil.virtual_memory().total
