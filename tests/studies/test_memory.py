"""The plan's memory against the resident peak of real runs."""

import sys

import pytest
import torch

from ambilm.studies.plan import plan
from tests.corpora import make_corpus
from tests.studies.samples import make_study, size
from tests.training.runs import trained

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="measures a CPU rank under Linux"
)
TOO_LOW = pytest.mark.xfail(strict=True, reason="a known miss, given in docs/studies.md")
CASES = {
    "weights": (size(768, 4), 1, {}),
    "activations": (size(128, 12), 48, {}),
    "recomputed": pytest.param(size(256, 12), 96, {"recompute": True}, marks=[pytest.mark.slow, TOO_LOW]),
    "tensor": pytest.param(size(768, 8), 8, {"tensor": 2}, marks=pytest.mark.slow),
    "pipeline": pytest.param(size(768, 8), 8, {"pipeline": 2}, marks=pytest.mark.slow),
}


@pytest.fixture(scope="module")
def full_rows(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("memory") / "data", seq_len=128, documents=1000)


@pytest.mark.parametrize(("model", "rows", "parallel"), CASES.values(), ids=CASES)
def test_the_estimate_is_near_the_measured_peak(tmp_path, full_rows, model, rows, parallel):
    settings = {"train.steps": 2, "train.global_batch": rows, "train.micro_batch": rows, "parallel": parallel}
    study = make_study(tmp_path, full_rows, sizes={"s": model}, set=settings)
    (planned,), (cell,) = plan(study).runs, study.cells
    peak = trained(cell.config, cell.run.path, planned.ranks).metrics()[-1]["peak_memory"]
    print(f"planned {planned.memory / 2**30:.2f} GiB, measured {peak / 2**30:.2f}")
    assert planned.memory == pytest.approx(peak, rel=0.2)
