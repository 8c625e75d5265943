import contextlib
import math
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from ambilm.errors import AmbilmError, Diverged, UserError
from ambilm.io.yaml import dump_yaml
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.training.pretrain import train
from tests.distributed.ranks import Ranks, run_ranks
from tests.training.runs import before_step, is_last_rank, small, tensors, trained


def train_with_nan(config, out, steps):
    """One gradient on one rank turns to NaN in each of `steps`."""
    hooks = []

    def poison(engine):
        weight = engine.model.layers["1"].mlp.linear_fc2.weight
        hooks.append(weight.register_hook(lambda gradient: gradient * math.nan))

    if is_last_rank():
        before_step(steps, poison)
        before_step(range(100), lambda _: hooks and hooks.pop().remove())
    train(config, out)


@pytest.mark.parametrize(
    ("ranks", "precision", "parallel"),
    [
        (2, "fp32", {"pipeline": 2}),
        (2, "bf16", {"tensor": 2}),
        (2, "bf16", {"zero": 2}),
        (2, "fp32", {"zero": 3}),
    ],
)
def test_a_non_finite_gradient_skips_the_step_everywhere(corpus, tmp_path, ranks, precision, parallel):
    settings = {"parallel": parallel, "checkpoint": {"every": 1, "keep": 3}}
    run_ranks(
        ranks,
        train_with_nan,
        small(corpus, settings, train__steps=3, train__precision=precision),
        tmp_path,
        [2],
    )
    run = Run(tmp_path)
    assert [(line["grad_norm"] is None, line["skipped"]) for line in run.metrics()] == [
        (0, 0),
        (1, 1),
        (0, 1),
    ]
    first, second, third = (tensors(run, index) for index in range(3))
    for name, value in first.items():
        assert value.equal(second[name]) and third[name].isfinite().all()
    assert not first["model.words.weight"].equal(third["model.words.weight"])
    assert complete_checkpoints(run)[-1].record.adam_steps == 2


def test_a_run_of_non_finite_gradients_ends_the_job(corpus, tmp_path):
    with pytest.raises(Diverged, match="2 steps in a row, up to step 4"):
        run_ranks(1, train_with_nan, small(corpus, train__max_skipped=2), tmp_path, [1, 3, 4])
    assert "not finite" in Run(tmp_path).first_error()


def train_until_the_disk_is_full(config, out):
    def fill(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    if is_last_rank():
        before_step([4], fill)
    train(config, out)


def test_a_failed_write_on_one_rank_leaves_the_last_checkpoint_whole(corpus, tmp_path):
    config = small(corpus, checkpoint__every=2, checkpoint__keep=1)
    for error in Ranks(2, train_until_the_disk_is_full, config, tmp_path).outcomes():
        assert isinstance(error, AmbilmError) and "File too large" in str(error)
    assert [path.name for path in Run(tmp_path).checkpoints.iterdir()] == ["step-000000002"]
    assert trained(config, tmp_path).metrics()[-1]["step"] == 5


def train_until(config, out, event):
    def strike(_):
        if event == "raise":
            raise ZeroDivisionError("the real cause")
        os.kill(os.getpid(), event)

    if is_last_rank():
        before_step([2], strike)
    train(config, out)


def test_the_first_real_error_is_found_among_its_echoes(corpus, tmp_path):
    outcomes = Ranks(2, train_until, small(corpus), tmp_path, "raise").outcomes()
    assert all(isinstance(outcome, Exception) for outcome in outcomes)
    assert "rank 1" in Run(tmp_path).first_error() and "the real cause" in Run(tmp_path).first_error()
    assert trained(small(corpus), tmp_path).first_error() is None


@pytest.mark.parametrize("event", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_rank_ends_the_job(corpus, tmp_path, event):
    config = small(corpus, parallel__pipeline=2, parallel__timeout=10)
    job = Ranks(2, train_until, config, tmp_path, event)
    job.outcomes(timeout=120, until=lambda found: 0 in found)
    expected = "No progress for 10 s" if event == signal.SIGSTOP else "rank 0"
    assert expected in Run(tmp_path).first_error()


@contextlib.contextmanager
def command(config, folder, *flags):
    (folder / "settings.yaml").write_text(dump_yaml(config.model_dump(mode="json")))
    arguments = [
        sys.executable,
        "-m",
        "ambilm",
        "train",
        folder / "settings.yaml",
        "--out",
        folder / "run",
        *flags,
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while not Run(folder / "run").metrics():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_every_rank_and_a_second_job_is_refused_meanwhile(corpus, tmp_path):
    config = small(corpus, train__steps=100_000, train__log_every=5, data__workers=1)
    with command(config, tmp_path, "--nproc", "2") as process:
        with pytest.raises(UserError, match="is in use by process"):
            trained(config, tmp_path / "run")
        os.killpg(process.pid, signal.SIGINT)
        messages = process.stderr.read()
        assert process.wait() == 75
    run = Run(tmp_path / "run")
    assert messages.count("Saved and stopped") == 1 and "Traceback" not in messages
    assert complete_checkpoints(run)[-1].step == run.metrics()[-1]["step"]
    assert run.first_error() is None
