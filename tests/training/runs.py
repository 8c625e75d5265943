"""Small runs through the real `train`, and what they leave on disk."""

import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ambilm.errors import Interrupted
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.training.engine.engine import Engine
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks

SMALL = {
    "model": {"layers": 2, "width": 32, "heads": 4},
    "data": {"workers": 0},
    "train": {"steps": 5, "global_batch": 6, "precision": "fp32", "log_every": 1, "validate_rows": 5},
    "optimizer": {"lr": 1e-3, "eps": 1e-6, "warmup": 0.4, "weight_decay": 0.1, "clip": 1.15},
    "tracking": {"enabled": False},
}
RESULTS = ("step", "loss", "grad_norm", "lr", "tokens", "flops", "skipped", "val_loss")


def small(corpus, *layers, **overrides):
    """`parallel__tensor=2` sets `parallel.tensor`."""
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config(SMALL, "hybpre", *layers, data=corpus, overrides=dotted)


def trained(config, out, ranks=1):
    run_ranks(ranks, train, config, out)
    return Run(out)


def results(run):
    """The metrics that do not depend on the clock."""
    return [
        {key: value for key, value in line.items() if key.split("/")[0] in RESULTS} for line in run.metrics()
    ]


def tensors(run, index=-1):
    """A checkpoint's contents, as stock torch reads them."""
    path = complete_checkpoints(run)[index].path
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def assert_same_run(run, other, tolerance=0.0):
    """Bit for bit, unless there is a tolerance."""
    assert_same(run, results(other), tensors(other), tolerance)


def assert_same(run, lines, state, tolerance):
    found = results(run)
    assert len(found) == len(lines)
    for line, expected in zip(found, lines, strict=True):
        torch.testing.assert_close({key: line[key] for key in expected}, expected, atol=tolerance, rtol=0)
    saved = tensors(run)
    assert saved.keys() == state.keys()
    for name, value in state.items():
        # Moments are far below 1, so an absolute tolerance alone would say nothing about them.
        scale = min(1.0, 10 * value.abs().max().item() + 1e-9) if name.startswith("optimizer") else 1.0
        torch.testing.assert_close(
            saved[name], value, atol=tolerance * scale, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )


def stopped_at(step, config, out, ranks=1, number=signal.SIGUSR1):
    """The last rank alone gets a signal during `step`."""
    with pytest.raises(Interrupted, match=f"step {step}"):
        run_ranks(ranks, _train_with_signal, config, out, step, number)
    return Run(out)


def before_step(steps, action):
    """Within a rank: call `action(engine)` as each step numbered in `steps` begins."""
    take = Engine.step

    def hooked(engine, rows, done, lr):
        if done + 1 in steps:
            action(engine)
        return take(engine, rows, done, lr)

    Engine.step = hooked


def is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _train_with_signal(config, out, step, number):
    if is_last_rank():
        before_step([step], lambda _: os.kill(os.getpid(), number))
    train(config, out)
