"""An unset micro-batch follows the device's memory, and stays on resume."""

import pytest

from ambilm.distributed.memory import GIB, USABLE
from ambilm.distributed.world import World
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.studies.planning.memory import Hardware, choose_layout
from ambilm.studies.planning.workload import Workload
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks
from tests.training.runs import assert_same_run, small, stopped_at, trained


@pytest.mark.parametrize(("size", "ranks"), [("125m", 1), ("1.3b", 32), ("6.7b", 128)])
def test_training_picks_what_the_plan_does_and_more_on_a_larger_card(size, ranks):
    config = load_config(size)
    spec = config.model_spec(50_258, 1024)
    footprint, found = config.footprint(spec, 1024, ranks, gpu=True), []
    for gib in (50, 79, 139):
        planned = choose_layout(config, Workload(spec, 1024, None), Hardware(ranks, 8, True, gib))
        found.append(footprint.largest_micro_batch(gib * GIB))
        assert found[-1] == planned.micro_batch and planned.memory <= 0.9 * gib * GIB
    assert found == sorted(found) and found[-1] <= 64 and (found[0] < found[-1] or size == "125m")


def train_with_room_for(rows, config, out):
    footprint = config.footprint(config.model_spec(301, 32), 32, 1, gpu=False)
    World.memory = lambda _: (footprint.peak(rows) + 1) / USABLE
    train(config, out)


def test_a_resumed_run_keeps_its_micro_batch_while_that_fits(corpus, tmp_path):
    given, unset = (small(corpus, model__dropout=0.1, train__micro_batch=rows) for rows in (4, None))
    whole, kept, shrunk = (Run(tmp_path / name) for name in ("whole", "kept", "shrunk"))
    trained(given, whole.path)
    for run, room in ((kept, 6), (shrunk, 2)):
        stopped_at(2, given, run.path)
        run_ranks(1, train_with_room_for, room, unset, run.path)
    assert_same_run(kept, whole)
    assert [run.record().train.micro_batch for run in (kept, shrunk)] == [4, 2]
    assert "the micro-batch was 4 and is now 2" in (shrunk.logs / "train.log").read_text()
