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
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm import __version__
from ambilm.diagnostics.check import Check, merged
from ambilm.diagnostics.network import check_bandwidth, check_transport, nccl_log
from ambilm.distributed.launch import launcher_variables
from ambilm.errors import UserError, without_secrets
from ambilm.io.units import in_bytes
from ambilm.runs.mlflow_store import connect

if TYPE_CHECKING:
    from ambilm.cluster.profile import Cluster
    from ambilm.distributed.world import World

_LIBRARIES = ("torch", "megatron-core", "deepspeed", "mlflow", "transformers")
_SECONDS_TO_MEET = 120
_SUMMED = 2**20


def doctor(
    paths: Sequence[str | Path] = (".",),
    tracking_uri: str | None = None,
    *,
    cluster: "Cluster | None" = None,
    size: str | None = None,
    nodes: int | None = None,
) -> list[Check]:
    """Under srun or torchrun, call it on every rank. Each gets all the ranks' answers, if they can meet.

    With a `cluster`, submit a job that makes these checks on `nodes` nodes and then trains the preset `size`
    for a few steps, and wait for it.
    """
    if cluster:
        from ambilm.diagnostics.submission import examine_cluster

        return examine_cluster(cluster, paths, tracking_uri, size, nodes)
    if size is not None or nodes is not None:
        raise UserError("--size and --nodes describe the job that --cluster submits. Give --cluster too.")
    with redirect_stdout(sys.stderr), nccl_log() as log:
        own = [_try("versions", _versions), _try("stack", _stack), met := _try("collective", _collective)]
        own += [_try("device", _device), _try("driver", _driver)]
        if met.ok:
            own.append(_try("transport", lambda: check_transport(_world(), log)))
            own.append(_try("bandwidth", lambda: check_bandwidth(_world())))
        own += [_try(f"write {path}", partial(_write, Path(path))) for path in dict.fromkeys(paths)]
        own.append(
            _try("tracking", partial(_tracking, tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")))
        )
    own = [replace(check, ranks=(int(launcher_variables()["RANK"]),)) for check in own]
    checks = merged(chain(*_world().gather(own)) if met.ok else own)
    versions = [check for check in checks if check.name == "versions"]
    if len(versions) > 1:
        versions = [replace(each, ok=False, detail=f"the ranks differ: {each.detail}") for each in versions]
    return versions + checks[len(versions) :]


def _try(name: str, trial: Callable[[], str | Check]) -> Check:
    try:
        finding = trial()
    except Exception as error:  # any failure is a finding, and the other checks must still run
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return Check(name, False, without_secrets(message).strip().splitlines()[0][:400])
    return finding if isinstance(finding, Check) else Check(name, True, finding)


def _world() -> "World":
    from ambilm.distributed.world import join

    return join(_SECONDS_TO_MEET)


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

    world = _world()
    values = torch.full((_SUMMED,), world.rank + 1.0, device=world.device)
    dist.all_reduce(values)
    if not bool((values == world.size * (world.size + 1) / 2).all()):
        raise ArithmeticError("an all-reduce gave a wrong sum")
    dist.broadcast(values, 0)  # NCCL may sum inside an NVSwitch, which logs no connection for `transport`
    hosts = len(set(world.gather(socket.gethostname())))
    return f"{dist.get_backend()} all-reduce over {world.size} rank(s) on {hosts} host(s)"


def _device() -> str:
    import torch

    from ambilm.distributed.device import claim_device

    if (device := claim_device()).type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread(s)"
    ones = torch.ones(8, 8, device=device)
    if (ones @ ones).sum().item() != 8**3:
        raise ArithmeticError("a matrix product gave a wrong result")
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {in_bytes(gpu.total_memory)}, CUDA {torch.version.cuda}"


def _driver() -> str:
    from ambilm.distributed.device import describe_driver

    return describe_driver()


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
    connect(uri).search_experiments(max_results=1)
    return f"{without_secrets(uri)} answers"
