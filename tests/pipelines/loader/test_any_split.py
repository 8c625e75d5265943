"""However a batch is split over ranks, and wherever a run resumes, the rows are those of one process."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ambilm.objectives import objective_from
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.pipelines.loader.order import CorpusShape, Order

seeds = st.integers(0, 2**32 - 1)
shapes = st.builds(CorpusShape, st.integers(1, 40), st.integers(1, 8), st.floats(0.01, 100))


@st.composite
def splits(draw, most):
    """The lanes of each rank. Their shares may be of any size."""
    batch = draw(st.integers(2, most))
    cuts = draw(st.sets(st.integers(1, batch - 1), min_size=1, max_size=4))
    return [range(low, high) for low, high in pairwise([0, *sorted(cuts), batch])]


def places(order, turns, lanes):
    """[turns, steps, lanes, 4]: the corpus, the block, the row and the steps spent in that block."""
    return np.array([np.stack(list(vars(turn).values()), axis=-1) for turn in order.turns(turns, lanes)])


@given(st.lists(shapes, min_size=1, max_size=3), seeds, splits(200), st.integers(0, 10**6), st.integers(0, 4))
def test_the_order_under_any_split_and_any_restart(corpora, seed, ranks, first, skipped):
    order, turns = Order(corpora, seed, ranks[-1].stop), range(first, first + 5)
    whole = places(order, turns, range(order.global_batch))
    parts = [places(order, turns[skipped:], lanes) for lanes in ranks]
    assert np.array_equal(np.concatenate(parts, axis=2), whole[skipped:])


@given(shapes, seeds, splits(12))
def test_the_ranks_together_read_every_row_once_an_epoch(corpus, seed, ranks):
    batch = ranks[-1].stop
    order, reads = Order([corpus], seed, batch), np.zeros((corpus.blocks, corpus.rows), int)
    for lanes in ranks:
        found = places(order, range(corpus.blocks), lanes)  # as many epochs as the batch has lanes
        np.add.at(reads, (found[..., 1], found[..., 2]), 1)
    assert (reads == batch).all()


@settings(max_examples=settings().max_examples // 5)
@given(st.sampled_from(["hybpre", "bert", "xlnet", "ul2"]), seeds, splits(6), st.integers(0, 200))
def test_the_masked_rows_under_any_split_and_any_restart(corpus, objective, seed, ranks, start):
    def rows(lanes, start):
        data = CorpusMix([(Corpus.open(corpus), 1.0)])
        run = {"seed": seed, "global_batch": ranks[-1].stop, "total_steps": last + 1}
        *_, batch = Loader(data, objective_from(objective), lanes=lanes, **run).steps(start)
        return [(row.tokens.tolist(), row.positions.tolist(), row.reveal.tolist()) for row in batch]

    last = start + 2
    assert [row for lanes in ranks for row in rows(lanes, last)] == rows(range(ranks[-1].stop), start)
