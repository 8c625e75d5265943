"""A blocking C call stands in for NCCL: it never notices that a peer has gone."""

import ctypes
import os
import signal
import socket
import time

import pytest

from ambilm.distributed import lifeline as module
from ambilm.distributed.lifeline import lifeline
from ambilm.distributed.world import join
from ambilm.errors import Diverged, Interrupted, UserError
from ambilm.runs.folder import Run
from ambilm.training.pretrain import train
from tests.distributed.ranks import Ranks, run_ranks
from tests.training.runs import before_step, is_last_rank, small

GRACE = 0.3


def stuck():
    while True:
        ctypes.CDLL(None).pause()


def one_rank_ends(folder, victim, how):
    module._SECONDS_OF_GRACE, world = GRACE, join()
    with lifeline(world, (folder / str(world.rank)).write_text):
        world.gather(None)
        if world.rank != victim:
            stuck()
        time.sleep(GRACE)  # until the others are stuck
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise how("on this rank alone")


@pytest.mark.parametrize(("victim", "how"), [(0, "killed"), (2, "killed"), (1, MemoryError), (0, UserError)])
def test_stuck_peers_end_and_name_the_rank_that_was_lost(tmp_path, victim, how):
    job = Ranks(3, one_rank_ends, tmp_path, victim, how)
    outcomes = job.outcomes(timeout=60)
    assert outcomes[victim] is None if how == "killed" else isinstance(outcomes[victim], how)
    for rank in {0, 1, 2} - {victim}:
        assert outcomes[rank] is None and f"closed by rank {victim}," in (tmp_path / str(rank)).read_text()
    assert not (tmp_path / str(victim)).exists()


def all_end_but_one_dawdles(slow, error):
    module._SECONDS_OF_GRACE, world = GRACE, join()
    with lifeline(world, print):
        try:
            if error:
                world.fail(error)
        finally:
            time.sleep(4 * GRACE if world.rank == slow else 0)
    return "done"


@pytest.mark.parametrize(
    ("slow", "error"),
    [(0, None), (1, None), (0, Interrupted("saved")), (1, UserError("no")), (2, Diverged("nan"))],
)
def test_an_orderly_end_leaves_a_slow_rank_its_own_outcome(slow, error):
    outcomes = Ranks(3, all_end_but_one_dawdles, slow, error).outcomes()
    assert list(map(repr, outcomes)) == [repr(error or "done")] * 3


def carry_on_despite(trouble):
    module._SECONDS_OF_GRACE, world = GRACE, join()
    connect, links = socket.create_connection, []

    def refuse(*_, **__):
        raise OSError("a firewall")

    def connect_after_a_stranger(*arguments):
        with connect(*arguments) as stranger:
            stranger.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        connect(*arguments).close()
        links.append(connect(*arguments))
        return links[0]

    socket.create_connection = refuse if trouble == "no route" else connect_after_a_stranger
    if trouble == "no port":
        socket.create_server = refuse
    with lifeline(world, print):
        world.gather(None)
        if trouble == "reset" and links:  # on Linux, connecting to no address aborts a TCP connection
            assert ctypes.CDLL(None).connect(links[0].fileno(), ctypes.create_string_buffer(16), 16) == 0
        time.sleep(4 * GRACE)
        return world.sum([1])


@pytest.mark.parametrize("trouble", ["no port", "no route", "strangers", "reset"])
def test_a_healthy_job_survives_trouble_with_the_lifeline_itself(trouble):
    assert run_ranks(2, carry_on_despite, trouble) == [[2], [2]]


def train_with_a_stuck_rank(config, out):
    module._SECONDS_OF_GRACE = GRACE
    before_step([2], lambda _: 1 / 0 if is_last_rank() else stuck())
    train(config, out)


def test_in_training_the_first_error_stays_the_real_one(corpus, tmp_path):
    job = Ranks(2, train_with_a_stuck_rank, small(corpus), tmp_path)
    job.processes[0].join(120)
    assert job.processes[0].exitcode == 1 and isinstance(job.outcomes()[1], ZeroDivisionError)
    assert "ZeroDivisionError" in Run(tmp_path).first_error()
    assert any("closed by rank 1" in file.read_text() for file in Run(tmp_path).logs.glob("error-*"))
