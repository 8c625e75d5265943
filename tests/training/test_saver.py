"""Checkpoints written in the background, beside those that training waits for."""

import os
import signal
import threading
import time

import pytest

from ambilm.errors import AmbilmError, Diverged, Interrupted
from ambilm.models.fast import paths
from ambilm.runs.checkpoints import checkpoint_paths, complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.training import saver
from ambilm.training.engine import state
from ambilm.training.pretrain import train
from tests.distributed.ranks import Ranks, run_ranks
from tests.training.runs import assert_same_run, before_step, is_last_rank, small, tensors, trained
from tests.training.test_failures import train_until_the_disk_is_full, train_with_nan
from tests.training.test_resume import NOISY, kill_repeatedly

NAME = "checkpoints written in the background"


def in_background(work, *arguments):
    """Within a rank: `work`, with this fast path alone, since some of the others need a compiler."""

    def forced(self, engine, tokenizer, _):
        make(self, engine, tokenizer, True)

    make, saver.Saver.__init__ = saver.Saver.__init__, forced
    return work(*arguments)


def config_of(corpus, *layers, **overrides):
    return small(corpus, *layers, train__fast_paths=False, **overrides)


def slow_disk(wait):
    """Within a rank: the last one calls `wait` before it writes a file."""
    write = state.write_part

    def late(*arguments):
        wait()
        return write(*arguments)

    if is_last_rank():
        state.write_part = late


def steps_saved(run):
    return [int(path.name[-9:]) for path in checkpoint_paths(run)]


def train_while_step_2_is_written(config, out):
    """Return the checkpoints on disk as each step begins. The disk hangs until step 4, and is then quick."""
    disk, seen, busy = threading.Event(), [], saver.Saver.busy

    def busy_only_while_it_hangs(self):
        while disk.is_set() and busy(self):
            time.sleep(0.01)
        return busy(self)

    saver.Saver.busy = busy_only_while_it_hangs
    slow_disk(disk.wait)
    before_step([4], lambda _: disk.set())
    before_step(range(100), lambda _: seen.append(steps_saved(Run(out))))
    train(config, out)
    return dict(enumerate(seen, 1))


@pytest.mark.parametrize("parallel", [{"zero": 1}, {"pipeline": 2}], ids=["DP2", "PP2"])
def test_training_goes_on_and_the_files_are_those_of_the_step_that_was_saved(corpus, tmp_path, parallel):
    config = config_of(corpus, {"parallel": parallel}, checkpoint__milestones=[2], train__steps=6)
    seen, _ = run_ranks(2, in_background, train_while_step_2_is_written, config, tmp_path / "behind")
    assert seen[4] == [] and seen[6] == [2]

    behind, waited = Run(tmp_path / "behind"), trained(config, tmp_path / "waited", 2)
    records = [[each.record for each in complete_checkpoints(run)] for run in (behind, waited)]
    assert len(records[0]) == 2 and records[0] == records[1]  # counters, Adam's count and every checksum
    assert_same_run(behind, waited)
    assert NAME in (behind.logs / "train.log").read_text()
    assert NAME not in (waited.logs / "train.log").read_text()


def train_and_watch_pruning(config, out):
    """Return the checkpoints on disk whenever a file is about to be written."""
    seen = []
    slow_disk(lambda: seen.append(steps_saved(Run(out))) or time.sleep(0.02))
    train(config, out)
    return seen


def test_a_save_waits_for_the_one_before_and_prunes_only_once_it_is_whole(corpus, tmp_path):
    config = config_of(corpus, checkpoint__every=1, checkpoint__keep=1)
    [seen] = run_ranks(1, in_background, train_and_watch_pruning, config, tmp_path)
    assert list(dict.fromkeys(map(tuple, seen))) == [(), (1,), (2,), (3,), (4,)]
    assert [path.name for path in Run(tmp_path).checkpoints.iterdir()] == ["step-000000005"]


def on_a_slow_disk(work, *arguments):
    slow_disk(lambda: time.sleep(0.1))
    in_background(work, *arguments)


def train_until_signal(config, out):
    before_step([3], lambda _: is_last_rank() and os.kill(os.getpid(), signal.SIGUSR1))
    train(config, out)


def test_a_stop_signal_waits_for_both_the_pending_checkpoint_and_its_own(corpus, tmp_path):
    config = config_of(corpus, checkpoint__every=2)
    outcomes = Ranks(2, on_a_slow_disk, train_until_signal, config, tmp_path).outcomes()
    assert all(isinstance(each, Interrupted) for each in outcomes)
    assert [each.step for each in complete_checkpoints(Run(tmp_path))] == [2, 3]


def test_a_run_that_diverges_keeps_the_checkpoint_that_it_was_writing(corpus, tmp_path):
    config = config_of(corpus, checkpoint__every=2, train__max_skipped=1)
    with pytest.raises(Diverged):
        run_ranks(1, on_a_slow_disk, train_with_nan, config, tmp_path, [3])
    assert steps_saved(Run(tmp_path)) == [2]
    assert all(value.isfinite().all() for value in tensors(Run(tmp_path)).values())


def fail_to_commit_step_4(config, out):
    def full(*_):
        raise OSError("File too large")

    before_step([4], lambda _: setattr(state, "join_parts", full))
    train(config, out)


@pytest.mark.parametrize("work", [train_until_the_disk_is_full, fail_to_commit_step_4])
def test_a_failed_write_is_raised_on_every_rank_and_prunes_nothing(corpus, tmp_path, work):
    config = config_of(corpus, checkpoint__every=1, checkpoint__keep=1)
    for error in Ranks(2, in_background, after_each_save_ends, work, config, tmp_path).outcomes():
        assert isinstance(error, AmbilmError) and "step-000000004: " in str(error)
        assert "File too large" in str(error)
    assert [path.name for path in Run(tmp_path).checkpoints.iterdir()] == ["step-000000003"]
    assert [line["step"] for line in trained(config, tmp_path).metrics()] == [1, 2, 3, 4, 5]


def after_each_save_ends(work, config, out):
    """Hold step 4 back until step 3 is safe, so that it is certain which save the disk fails."""

    def save(self, path, *arguments, **keywords):
        start(self, path, *arguments, **keywords)
        if path.name.endswith("3"):
            self.wait()

    start, saver.Saver.save = saver.Saver.save, save
    work(config, out)


def crash_while_writing(config, out):
    """Return the threads that are still writing once `train` has raised."""
    before_step([3], lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        on_a_slow_disk(train, config, out)
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("checkpoint")]


def test_a_crash_leaves_no_thread_writing_to_the_unlocked_folder(corpus, tmp_path):
    assert run_ranks(1, crash_while_writing, config_of(corpus, checkpoint__every=2), tmp_path) == [[]]
    assert steps_saved(Run(tmp_path)) == []


@pytest.mark.parametrize(
    ("ranks", "moments"), [(1, 2), pytest.param(2, 20, marks=pytest.mark.slow)], ids=["few", "twenty"]
)
def test_sigkill_at_random_moments_changes_nothing(corpus, tmp_path, ranks, moments):
    config = config_of(corpus, NOISY, train__steps=15 * moments, checkpoint__every=3)
    killed = tmp_path / "killed"
    assert kill_repeatedly(config, killed, ranks, moments, seed=0, work=(in_background, train)) > 0
    run_ranks(ranks, in_background, train, config, killed)
    assert_same_run(Run(killed), trained(config, tmp_path / "whole", ranks))


def train_with_free_memory(free, config, out):
    """The last rank alone is short of it. Return what was said."""
    said = []
    paths.say = said.append
    if is_last_rank():
        saver.available_memory = lambda: free
    in_background(train, config, out)
    return said


def test_a_host_without_the_memory_makes_every_rank_wait_for_its_saves(corpus, tmp_path):
    config = config_of(corpus, train__steps=1)
    stored = sum(value.nbytes for value in tensors(trained(config, tmp_path / "any")).values())
    for name, free in (("short", 2 * stored - 1), ("enough", 4 * stored)):
        said, _ = run_ranks(2, train_with_free_memory, free, config, tmp_path / name)
        assert [f"without {NAME}, which failed its check on rank 1" in each for each in said] == (
            [True] if name == "short" else []
        )
        run = Run(tmp_path / name)
        assert (NAME in (run.logs / "train.log").read_text()) == (name == "enough")
        assert steps_saved(run) == [1]
