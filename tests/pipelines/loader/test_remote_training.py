"""Whole runs, with a loader worker, from servers that drop connections and cut replies short."""

import pytest

from tests.corpora import make_corpus
from tests.pipelines.servers import FAULTS, serve, serve_s3
from tests.training.runs import assert_same_run, small, trained


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("served") / "corpus").parent


@pytest.fixture(scope="module")
def from_disk(served, tmp_path_factory):
    return trained(small(served / "corpus"), tmp_path_factory.mktemp("disk") / "run")


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_training_from_a_faulty_server_equals_training_from_disk(
    protocol, served, from_disk, tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve(served, FAULTS) if protocol == "http" else serve_s3(served, FAULTS, monkeypatch) as server:
        url = f"{server.url if protocol == 'http' else 's3://bucket'}/corpus"
        run = trained(small(url, data__workers=1), tmp_path / "run")
    assert {fault for path, _, fault in server.log if path.endswith("train/00000.tar")} == set(FAULTS)
    assert_same_run(run, from_disk)
