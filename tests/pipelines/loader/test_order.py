import tracemalloc
from collections import Counter

import numpy as np
import pytest

from ambilm.pipelines.loader.order import CorpusShape, Order, apportion, shuffled


def places(order, turns, lanes=None):
    """[steps, lanes, 3]: corpus, block and row."""
    plans = order.turns(turns, lanes or range(order.global_batch))
    return np.concatenate([np.stack([plan.corpus, plan.block, plan.row], axis=-1) for plan in plans])


def counted(found):
    return Counter(map(tuple, found.reshape(-1, 3).tolist()))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, np.full(size, 7, np.uint64))) == list(range(size))


def test_a_slot_is_equally_likely_to_go_anywhere():
    keys = np.random.default_rng(0).integers(2**63, size=20_000).astype(np.uint64)
    first, second = (shuffled(np.full(len(keys), slot), 5, keys) for slot in (0, 1))
    pairs = np.bincount(first * 5 + second).reshape(-1)
    assert pairs[pairs > 0] == pytest.approx([1000] * 20, rel=0.1)


@pytest.mark.parametrize(("blocks", "batch"), [(12, 4), (7, 3), (3, 8), (1, 5), (5, 5), (2, 40)])
def test_every_row_is_read_once_an_epoch(blocks, batch):
    found = places(Order([CorpusShape(blocks, 8)], 0, batch), range(blocks))  # `batch` epochs
    assert counted(found) == {(0, block, row): batch for block in range(blocks) for row in range(8)}


@pytest.mark.parametrize(("blocks", "batch"), [(7, 3), (3, 8), (1, 8), (2, 16), (5, 30)])
def test_a_batch_repeats_no_row_while_the_corpus_has_enough(blocks, batch):
    for step in places(Order([CorpusShape(blocks, 8)], 0, batch), range(12)):
        assert len(counted(step)) == batch


def test_a_small_corpus_is_read_through_before_any_row_returns():
    assert len(counted(places(Order([CorpusShape(2, 64)], 0, 8), range(1))[:16])) == 128


def test_seeds_and_epochs_shuffle_differently():
    orders = [
        places(Order([CorpusShape(50, 1)], seed, 50), range(epoch, epoch + 1))[0, :, 1]
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert len({tuple(order) for order in orders}) == 4


def test_the_order_never_changes_between_releases():
    (turn,) = Order([CorpusShape(1000, 64)], 0, 4).turns(range(1), range(4))
    assert turn.block[0].tolist() == [700, 626, 617, 918]


@pytest.mark.parametrize(
    "sources", [[CorpusShape(9, 4)], [CorpusShape(9, 4, 0.7), CorpusShape(5, 3, 0.2), CorpusShape(2, 8, 0.1)]]
)
def test_a_lane_does_not_depend_on_its_neighbours(sources):
    order = Order(sources, 3, 6)
    alone = [places(order, range(9), range(lane, lane + 1)) for lane in range(6)]
    assert np.array_equal(np.concatenate(alone, axis=1), places(order, range(9)))


def test_a_turn_does_not_depend_on_those_planned_with_it():
    order = Order([CorpusShape(9, 4, 0.7), CorpusShape(5, 3, 0.3)], 3, 100)
    alone = [places(order, range(turn, turn + 1)) for turn in range(2, 15)]
    assert np.array_equal(np.concatenate(alone), places(order, range(2, 15)))


def test_draws_are_dealt_by_weight_at_every_point():
    weights = [0.55, 3, 1.2, 0.25]
    for weight, (mine, before) in zip(weights, apportion(np.arange(5000), weights), strict=True):
        assert before.tolist() == list(range(len(mine)))
        assert np.abs((mine + 0.5) * weight / 5 - (before + 0.5)).max() < 2


def test_mixed_sources_keep_their_weights_and_their_epochs():
    sources = [CorpusShape(50, 8, 3), CorpusShape(7, 3, 1)]
    found = places(Order(sources, 0, 6), range(40))
    assert (found[..., 0] == 1).mean() == 0.25
    for index, source in enumerate(sources):
        reads = [count for (which, _, _), count in counted(found).items() if which == index]
        assert len(reads) == source.blocks * source.rows and max(reads) - min(reads) <= 1


def test_nothing_grows_with_the_corpus_or_the_step():
    tracemalloc.start()
    (turn,) = Order([CorpusShape(10**10, 64)], 0, 2048).turns(range(10**7, 10**7 + 1), range(64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(np.unique(turn.block)) == 64 and peak < 10**6
