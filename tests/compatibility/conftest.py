import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.compatibility.snapshots import restore


@pytest.fixture
def root(tmp_path):
    """A copy of the released files, which the test may change."""
    return restore(tmp_path.resolve() / "released")


@pytest.fixture(scope="module")
def in_worker():
    """Call a function in one other process, on a CPU as the release ran.

    Training and fine-tuning leave a process group and its environment variables behind, which other tests
    must not inherit.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(os.putenv, "CUDA_VISIBLE_DEVICES", "").result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
