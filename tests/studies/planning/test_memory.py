"""The plan's memory against the resident peak of real runs."""

import multiprocessing
import sys

import pytest
import torch

from ambilm import prepare
from ambilm.studies.planning.plan import plan
from tests.corpora import make_corpus, make_texts, make_tokenizer, write_jsonl
from tests.studies.samples import make_study, size
from tests.training.runs import trained

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="measures a CPU rank under Linux"
)
CASES = {
    "weights": (size(768, 4), 1, {}),
    "activations": (size(128, 12), 48, {}),
    "tensor": pytest.param(size(768, 8), 8, {"tensor": 2}, marks=pytest.mark.slow),
    "pipeline": pytest.param(size(768, 8), 8, {"pipeline": 2}, marks=pytest.mark.slow),
}


@pytest.fixture(autouse=True)
def cold_ranks(monkeypatch):
    """Ranks start as a user's do, since a fork of the server would also count all that it has loaded."""
    monkeypatch.setattr("tests.fork_server.context", lambda: multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def full_rows(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("memory") / "data", seq_len=128, documents=1000)


def planned_and_measured(tmp_path, full_rows, model, rows, parallel):
    settings = {"train.steps": 2, "train.global_batch": rows, "train.micro_batch": rows, "parallel": parallel}
    study = make_study(tmp_path, full_rows, sizes={"s": model}, set=settings)
    (planned,), (cell,) = plan(study).runs, study.cells
    peak = trained(cell.config, cell.run.path, planned.ranks).metrics()[-1]["peak_memory"]
    print(f"planned {planned.memory / 2**30:.2f} GiB, measured {peak / 2**30:.2f}")
    return planned.memory, peak


@pytest.mark.parametrize(("model", "rows", "parallel"), CASES.values(), ids=CASES)
def test_the_estimate_is_near_the_measured_peak(tmp_path, full_rows, model, rows, parallel):
    planned, peak = planned_and_measured(tmp_path, full_rows, model, rows, parallel)
    assert planned == pytest.approx(peak, rel=0.2)


@pytest.mark.slow
def test_a_run_that_recomputes_stays_within_the_estimate(tmp_path, full_rows):
    """Without recomputation, its activations alone would exceed the estimate."""
    planned, peak = planned_and_measured(tmp_path, full_rows, size(256, 12), 96, {"recompute": True})
    assert 0.7 * planned < peak < planned


def test_xlnet_over_long_rows_stays_near_the_estimate(tmp_path):
    source = write_jsonl(tmp_path / "long.jsonl", [" ".join(make_texts(300))])
    prepare(
        source,
        tmp_path / "data",
        tokenizer=make_tokenizer(),
        seq_len=8192,
        packing="stream",
        holdout=0,
        quiet=True,
    )
    model = {"model": {"layers": 1, "width": 16, "heads": 1, "positions": "relative"}, "objective": "xlnet"}
    study = make_study(
        tmp_path, tmp_path / "data", objectives={"x": model}, set={"train.steps": 1, "train.global_batch": 1}
    )
    (cell,) = study.cells
    line = trained(cell.config, cell.run.path).metrics()[-1]
    assert line["tokens"] > 8000 and line["peak_memory"] < 1.5 * plan(study).runs[0].memory
