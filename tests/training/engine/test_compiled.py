"""With every fast path on, each layout still trains as plain torch does."""

import pytest

from tests.distributed.ranks import COMPILE
from tests.training.engine.test_large_paths import WIDE, long_rows  # noqa: F401
from tests.training.runs import assert_same, small, trained

LAYOUTS = {
    "TP2 with sequence parallelism and recomputation": {"tensor": 2, "sequence": True, "recompute": True},
    "ZeRO 3": {"zero": 3},
    "PP2": {"pipeline": 2},
}


@pytest.mark.parametrize(
    "compiler", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["as written", "compiled"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_regions_match_plain_torch(long_rows, tmp_path, layout, compiler, monkeypatch):  # noqa: F811
    corpus, expected = long_rows
    config = small(corpus, WIDE, parallel=LAYOUTS[layout], train={"fast_paths": True})
    if compiler:
        monkeypatch.setenv(COMPILE, "1")
    run = trained(config, tmp_path, ranks=2)
    assert "compiled layers, compiled loss" in (run.logs / "train.log").read_text()
    assert_same(run, *expected, tolerance=1e-5)
