import pytest

from tests.corpora import make_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Its vocabulary of 301 is odd, so that every tensor-parallel layout has to pad it."""
    return make_corpus(tmp_path_factory.mktemp("corpus") / "data")


@pytest.fixture(scope="session")
def stream_corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("stream") / "data", packing="stream")
