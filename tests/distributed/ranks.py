"""Real ranks for tests: gloo on CPUs, and NCCL where there is a GPU for each."""

import os
import pickle
import socket
import time
import traceback

import pytest
import torch

from ambilm.models.fast import regions
from tests import fork_server

COMPILE = "AMBILM_TEST_COMPILE"


class Ranks:
    """Starts `work(*arguments)`, a module-level function, on each of `size` ranks."""

    def __init__(self, size, work, *arguments):
        if 0 < torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs, or none")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        context = fork_server.context()
        self.processes, self._pipes = [], []
        for rank in range(size):
            place = job | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            environment = dict(os.environ) | {name: str(value) for name, value in place.items()}
            ours, theirs = context.Pipe(duplex=False)
            self.processes.append(context.Process(target=_main, args=(theirs, environment, work, arguments)))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def outcomes(self, timeout=300, until=None):
        """Each rank's result or exception; None for one that died. `until` ends the wait early."""
        found, waiting, deadline = {}, dict(enumerate(self._pipes)), time.monotonic() + timeout
        try:
            while waiting and not (until and until(found)):
                assert time.monotonic() < deadline, f"ranks {list(waiting)} hang"
                for rank, pipe in list(waiting.items()):
                    if pipe.poll(0.02):
                        found[rank] = _receive(waiting.pop(rank))
        finally:
            self.kill()
        return [found.get(rank) for rank in range(len(self._pipes))]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def run_ranks(size, work, *arguments):
    """Every rank's result. The first exception on any of them is raised here."""

    def failed(found):
        return any(isinstance(outcome, Exception) for outcome in found.values())

    outcomes = Ranks(size, work, *arguments).outcomes(until=failed)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def _receive(pipe):
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _main(pipe, environment, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    # With more ranks than cores, gloo's thread would interrupt the one that holds its lock, and then spin.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if COMPILE not in os.environ:  # so that no compiler is needed: a region's code runs as it stands
        regions.compile_region = lambda function: function
    try:
        outcome = work(*arguments)
    except Exception as error:
        error.add_note(f"on rank {os.environ['RANK']}:\n{traceback.format_exc()}")
        outcome = error
    pipe.send_bytes(pickle.dumps(outcome))  # `send` would share tensors with a process that is about to end
    if not isinstance(outcome, Exception):
        time.sleep(300)  # until it is killed: leaving early could break a collective that others are still in
