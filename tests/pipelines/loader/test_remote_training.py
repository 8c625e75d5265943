"""Whole runs, with a loader worker, from servers that drop connections and cut replies short."""

from functools import partial
from itertools import cycle, islice

import pytest

from ambilm.errors import Interrupted, UserError
from ambilm.io import storage
from ambilm.pipelines.loader.loader import Loader
from ambilm.records.location import Location
from ambilm.runs.folder import Run
from ambilm.training.pretrain import train
from tests.corpora import make_corpus
from tests.distributed.ranks import run_ranks
from tests.pipelines.servers import FAULTS, serve, serve_s3
from tests.training.runs import assert_same_run, is_last_rank, small, trained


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


def train_until_the_server_goes(config, out):
    """From step 3, the last rank's reads fail. Every batch that it had asked for by then has arrived."""
    steps = Loader.steps

    def failing(loader, start=0):
        yield from islice(steps(loader, start), 3)
        storage._BACKOFF = (0,)
        storage.read(Location(config.data.sources[0].path) / "busy", expected=b"any")

    if is_last_rank():
        Loader.steps = failing
        storage._fetch = partial(unless_busy, storage._fetch)
    train(config, out)


def unless_busy(fetch, url, span):
    if url.name == "busy":
        raise ConnectionRefusedError
    return fetch(url, span)


def test_an_outage_saves_and_stops_and_the_run_goes_on_after_it(served, from_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(storage, "_BACKOFF", (0,))
    with serve(served) as server:
        config, run = small(f"{server.url}/corpus"), Run(tmp_path / "run")
        with pytest.raises(Interrupted, match="step 3"):
            run_ranks(2, train_until_the_server_goes, config, run.path)
        server.faults = cycle(["busy"])
        with pytest.raises(Interrupted, match="once the server answers"):
            train(config, run.path)
        with pytest.raises(UserError, match="Cannot read"):  # for a new run, the address may be wrong
            train(config, tmp_path / "new")
        server.faults = cycle([None])
        assert_same_run(trained(config, run.path), from_disk, tolerance=1e-5)
