"""Each size takes steps in the layout that `plan` picks, with torch's real allocator and compiler."""

import sys

import pytest
import torch

import ambilm
from ambilm.distributed.memory import GIB, RUNTIME
from ambilm.models.fast.paths import FastPath
from ambilm.models.fast.regions import graphs_compiled
from ambilm.studies.planning.memory import Hardware, choose_layout
from ambilm.studies.planning.workload import Workload
from simulator import counters
from simulator.full_size import first_rank
from simulator.library import environment
from tests.cuda.processes import process
from tests.paths import ROOT

STEPS = 4


def steps_as_planned(size, ranks):
    """In a process without values: the planned bytes, and what was seen at start-up and after each step."""
    sys.path.append(str(ROOT / "benchmarks"))
    from rehearsal.rows import SEQ_LEN, VOCAB_SIZE, made_up_rows

    config = ambilm.load_config(size, "hybpre")
    spec = config.model_spec(VOCAB_SIZE, SEQ_LEN)
    layout = choose_layout(config, Workload(spec, SEQ_LEN, None), Hardware(ranks, 8, True, 79))
    train = config.train.model_copy(update={"micro_batch": layout.micro_batch})
    engine = first_rank(config.model_copy(update={"parallel": layout.parallel, "train": train}), spec, ranks)
    share = len(engine.lanes)
    rows = made_up_rows(config.objective, share + 3 * STEPS, 500)
    batches = [rows[3 * step :][:share] for step in range(STEPS + 1)]
    graphs, waits = [graphs_compiled()], []
    for step in range(STEPS):
        before = counters.waits()
        engine.prepare(batches[step + 1], step + 1)
        engine.step(batches[step], step, 1e-4)
        waits.append(counters.waits() - before)
        graphs.append(graphs_compiled())
    engine.evaluate(rows[:3])
    return layout, engine.fast, [*graphs, graphs_compiled()], waits, torch.cuda.memory_stats()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "ranks"), [("125m", 8), ("125m", 128), ("355m", 8), ("1.3b", 32), ("2.7b", 64), ("6.7b", 128)]
)
def test_a_size_stays_within_its_planned_memory_and_compiles_nothing_after_start_up(size, ranks):
    with process(**environment(values=False)) as executor:
        layout, fast, graphs, waits, memory = executor.submit(steps_as_planned, size, ranks).result()
    allocated, reserved = memory["allocated_bytes.all.peak"], memory["reserved_bytes.all.peak"]
    print(
        f"GiB: {allocated / GIB:.1f} used, {reserved / GIB:.1f} reserved, {layout.memory / GIB:.1f} planned"
    )
    assert {FastPath.FLEX_ATTENTION, FastPath.COMPILED_LAYERS, FastPath.COMPILED_LOSS} <= fast
    assert len(set(graphs)) == 1
    assert waits == [2] * STEPS
    assert allocated + RUNTIME["cuda"] <= layout.memory
    assert reserved + RUNTIME["cuda"] <= 79 * GIB and memory["num_alloc_retries"] == 0
