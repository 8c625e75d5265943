import os

import pytest

from tests.studies.private_slurm import obstacle, private_slurm
from tests.studies.stored.archives import unpack


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A private two-node cluster. AMBILM_REQUIRE_SLURM=1 turns the skip into a failure."""
    if reason := obstacle():
        (pytest.fail if os.environ.get("AMBILM_REQUIRE_SLURM") == "1" else pytest.skip)(reason)
    with private_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpack the studies that a commit stored into the working folder, and return what it said of them."""
    monkeypatch.chdir(tmp_path)
    return lambda commit: unpack(commit, tmp_path)
