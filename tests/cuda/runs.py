"""Short runs on the simulated GPU, and their comparison with the plain path in fp32 on a CPU."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import pytest

import ambilm
from ambilm.runs.folder import Run
from ambilm.training.engine.engine import Engine
from tests.training.runs import results, tensors

SEQ_LEN = 96
SMALL = {
    "model": {"layers": 2, "width": 64, "heads": 4, "max_positions": 2 * SEQ_LEN},
    "data": {"workers": 0},
    "train": {"steps": 3, "global_batch": 4, "micro_batch": 2, "log_every": 1, "validate_rows": 3},
    "optimizer": {"lr": 3e-4, "eps": 1e-6, "warmup": 0, "schedule": "linear"},
    "tracking": {"enabled": False},
}
# Devices draw other masks. At a rate that drops next to nothing the same kernels run, and the values agree.
FAINT_DROPOUT = {"model": {"dropout": 1e-7}}
# As shares of a loss, and of the norm of a gradient. Those of bf16 are what the CPU's own tests allow it.
TOLERANCES = {"fp32": (1e-5, 2e-4), "bf16": (2e-3, 2e-2)}
_FEW_ELEMENTS = 256  # smaller tensors are compared as one, since the error of a few numbers is mostly luck


def small(corpora, *layers, **overrides):
    """The presets among `layers` come before the small size, and the mappings after it."""
    presets = [layer for layer in layers if isinstance(layer, str)]
    merged = *presets, SMALL, *(layer for layer in layers if not isinstance(layer, str))
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    has_memory = ambilm.load_config(*merged).objective.needs().memory
    return ambilm.load_config(
        *merged, data=corpora["stream" if has_memory else "documents"], overrides=dotted
    )


def trained(config, out):
    ambilm.train(config, out)
    return Run(out)


def on_the_cpu(cpu, config, out, precision="fp32"):
    """Start the reference run, and return a future of it."""
    plain = {"train.precision": precision, "train.fast_paths": False}
    values = config.model_dump(mode="json", exclude={"parallel"}, exclude_unset=True)
    values["objective"] = config.model_dump(mode="json")["objective"]
    return cpu.submit(trained, ambilm.load_config(values, overrides=plain), out)


def fast_paths(run):
    """The fast paths that the run's latest job took, which must have been on a GPU."""
    log = (run.logs / "train.log").read_text()
    assert "× cuda" in log
    return set(re.findall("Fast paths: (.*)", log)[-1].split(", "))


def assert_like(run, reference, precision="bf16", rounded=None):
    """Compare each step's figures, and Adam's first moments, which are a mean of the steps' gradients.

    A sentence task's gradient is a sum of a few terms that nearly cancel, so rounding alone can move it far.
    `rounded` is the CPU's run in bf16, and each gradient is then also allowed twice the error of that one's.
    """
    of_loss, of_gradient = TOLERANCES[precision]
    for line, expected in zip(results(run), results(reference), strict=True):
        assert line.keys() == expected.keys()
        for key, value in expected.items():
            share = of_gradient if key == "grad_norm" else of_loss if "loss" in key else 0
            assert line[key] == pytest.approx(value, rel=share, abs=0), f"{key} at step {line['step']}"
    errors = _gradient_errors(run, reference)
    of_rounding = _gradient_errors(rounded, reference) if rounded else dict.fromkeys(errors, 0)
    too_far = {
        name: error for name, error in errors.items() if not error < of_gradient + 2 * of_rounding[name]
    }
    assert errors and not too_far, too_far


def _gradient_errors(run, reference):
    """Return the norm of each gradient's error, as a share of its own norm."""
    found, expected = tensors(run), tensors(reference)
    assert found.keys() == expected.keys()
    errors, sizes = {}, {}
    for name, value in expected.items():
        if name.startswith(("optimizer.exp_avg.", "optimizer.momentum.")):
            group = name if value.numel() >= _FEW_ELEMENTS else "the small tensors"
            errors[group] = errors.get(group, 0) + (found[name] - value).square().sum().item()
            sizes[group] = sizes.get(group, 0) + value.square().sum().item()
    return {name: (errors[name] / (sizes[name] + 1e-30)) ** 0.5 for name in errors}


@contextmanager
def at_each_step(read):
    """Yield a list that gains `read()` as each training step begins."""
    readings, step = [], Engine.step

    def read_and_step(*arguments):
        readings.append(read())
        return step(*arguments)

    with patch.object(Engine, "step", read_and_step):
        yield readings
