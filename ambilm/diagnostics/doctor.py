"""Trying, on the machines that will train, everything that a run depends on."""

import importlib
import os
import platform
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ambilm import __version__
from ambilm.distributed.launch import launcher_variables
from ambilm.io.storage import without_secrets
from ambilm.io.units import in_bytes
from ambilm.runs import tracking

_LIBRARIES = ("torch", "megatron-core", "deepspeed", "mlflow", "transformers")
_SECONDS_TO_MEET = 120
_SUMMED = 2**20


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    ranks: tuple[int, ...]
    """The ranks that gave this answer."""


def doctor(paths: Sequence[str | Path] = (".",), tracking_uri: str | None = None) -> list[Check]:
    """Under srun or torchrun, call it on every rank. Each gets all the ranks' answers, if they can meet."""
    rank = int(launcher_variables()["RANK"])
    trials: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "stack": _stack,
        "collective": _collective,
        "device": _device,
        **{f"write {path}": partial(_write, Path(path)) for path in paths},
        "tracking": partial(_tracking, tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")),
    }
    with redirect_stdout(sys.stderr):
        own = {name: _try(trial) for name, trial in trials.items()}
    answers = {rank: own}
    if own["collective"][0]:
        from ambilm.distributed.world import join

        answers = dict(enumerate(join(_SECONDS_TO_MEET).gather(own)))
    checks = []
    for name in trials:
        groups: dict[tuple[bool, str], list[int]] = {}
        for each, answer in answers.items():
            groups.setdefault(answer[name], []).append(each)
        agree = name != "versions" or len(groups) == 1
        for (ok, detail), ranks in groups.items():
            checks.append(
                Check(name, ok and agree, detail if agree else f"the ranks differ: {detail}", tuple(ranks))
            )
    return checks


def _try(trial: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, trial()
    except Exception as error:  # any failure is a finding, and the other checks must still run
        return False, without_secrets(f"{type(error).__name__}: {error}").strip().splitlines()[0][:400]


def _versions() -> str:
    found = {
        "ambilm": __version__,
        "Python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
    }
    return ", ".join(f"{name} {number}" for name, number in found.items())


def _stack() -> str:
    importlib.import_module("ambilm.training.rank")
    return "Megatron and DeepSpeed import"


def _collective() -> str:
    import torch
    import torch.distributed as dist

    from ambilm.distributed.world import join

    world = join(_SECONDS_TO_MEET)
    values = torch.full((_SUMMED,), world.rank + 1.0, device=world.device)
    dist.all_reduce(values)
    if not bool((values == world.size * (world.size + 1) / 2).all()):
        raise ArithmeticError("an all-reduce gave a wrong sum")
    hosts = len(set(world.gather(socket.gethostname())))
    return f"{dist.get_backend()} all-reduce over {world.size} rank(s) on {hosts} host(s)"


def _device() -> str:
    import torch

    if not torch.cuda.is_available():
        if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            raise RuntimeError(
                "SLURM gave this job GPUs, but torch sees none. Check the driver and the torch build"
            )
        return f"CPU, {torch.get_num_threads()} thread(s)"
    ones = torch.ones(8, 8, device="cuda")
    if (ones @ ones).sum().item() != 8**3:
        raise ArithmeticError("a matrix product gave a wrong result")
    gpu = torch.cuda.get_device_properties(ones.device)
    return f"{gpu.name}, {in_bytes(gpu.total_memory)}, CUDA {torch.version.cuda}"


def _write(path: Path) -> str:
    """A folder that does not exist yet is judged by the one that it would be made in."""
    folder = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(b"ambilm")
        file.flush()
        os.fsync(file.fileno())
    return f"{in_bytes(shutil.disk_usage(folder).free)} free"


def _tracking(uri: str | None) -> str:
    if not uri:
        return "no server is set (MLFLOW_TRACKING_URI), so runs log to an mlflow.db beside them"
    # Not /health, which answers even when the server refuses this host name.
    tracking.connect(uri).search_experiments(max_results=1)
    return f"{without_secrets(uri)} answers"
