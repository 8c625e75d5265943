import os

import pytest

from tests.studies.private_slurm import obstacle, private_slurm


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A private two-node cluster. AMBILM_REQUIRE_SLURM=1 turns the skip into a failure."""
    if reason := obstacle():
        (pytest.fail if os.environ.get("AMBILM_REQUIRE_SLURM") == "1" else pytest.skip)(reason)
    with private_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster
