"""These tests run on simulated H100s: `make test-cuda` and `make test-cuda-slow`."""

import pytest
import torch

from tests.corpora import make_corpus
from tests.cuda import processes
from tests.cuda.runs import SEQ_LEN


@pytest.fixture(scope="session", autouse=True)
def _simulated():
    if not torch.cuda.is_available() or torch.cuda.get_device_name() != "Simulated H100":
        pytest.exit("These tests need the simulated device. Run `make test-cuda`.", returncode=1)


@pytest.fixture(scope="session")
def cpu():
    """An executor whose process sees no GPU. The GPU's values are compared with its values."""
    with processes.without_gpus() as executor:
        yield executor


@pytest.fixture
def uncompiled():
    """`test_kernels.py` covers what Inductor makes of the regions, which takes it minutes."""
    with processes.regions_as_written():
        yield


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """A corpus for each packing."""
    folder = tmp_path_factory.mktemp("corpora")
    return {
        packing: make_corpus(folder / packing, seq_len=SEQ_LEN, packing=packing)
        for packing in ("documents", "stream")
    }
