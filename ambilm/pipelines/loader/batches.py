"""The two ends of the loader's pipeline: reading blocks in order, and making batches of them.

Neither needs torch, so `plan` and `submit` can sample real batches on a login node.
"""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ambilm.example import Example
from ambilm.objectives.base import Cursor
from ambilm.pipelines.corpus.block import Block, untar
from ambilm.pipelines.loader.masker import Masker
from ambilm.pipelines.loader.order import Order, Turn

BlockId = tuple[int, int]
"""The number of a corpus in the mix, and of a block in its training split."""

_READ_THREADS = 8
_BLOCKS_AHEAD = 256
"""The most blocks of the next turn that are read early. All lanes change block at once, so without a limit
memory would double."""


class BatchStream:
    """The rows of some `lanes` at `steps`, which run up to the last step of the run."""

    def __init__(self, masker: Masker, seed: int, global_batch: int, steps: range, lanes: range) -> None:
        self._masker, self._steps, self._lanes = masker, steps, lanes
        self._corpora = masker.data.corpora
        self._order = Order(masker.corpus_shapes(), seed, global_batch)

    def read_blocks(self) -> Iterator[dict[str, Any]]:
        """Each block that `make_batches` will ask for, as the open tar that webdataset's expander takes."""
        pool = ThreadPoolExecutor(_READ_THREADS)
        reads: deque[Future[bytes]] = deque()  # at the start of a turn, the early reads of its first blocks
        try:
            for now, coming in pairwise(chain(self._blocks_to_read(), [[]])):
                for corpus, block in now[len(reads) :] + coming[:_BLOCKS_AHEAD]:
                    reads.append(pool.submit(self._corpora[corpus].block_bytes, "train", block))
                for block_id in now:
                    yield {"url": block_id, "stream": io.BytesIO(reads.popleft().result())}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def make_batches(self, samples: Iterator[dict[str, Any]]) -> Iterator[list[Example]]:
        """For each step, the masked row of each lane. `samples` are the blocks of `read_blocks`, untarred."""
        blocks: dict[BlockId, Block] = {}
        for number, steps, turn, needed in self._turns():
            blocks = {block_id: blocks[block_id] for block_id in needed if block_id in blocks}
            may_reverse = [(lane + number) % 2 == 1 for lane in self._lanes]
            for step in steps:
                at = step % self._order.turn_steps
                block_ids = list(zip(turn.corpus[at].tolist(), turn.block[at].tolist(), strict=True))
                for block_id in block_ids:
                    if block_id not in blocks:
                        sample = next(samples)
                        assert sample["__url__"] == block_id
                        blocks[block_id] = Block(sample, self._corpora[block_id[0]].rows_per_block)
                # Making the generators in one go is twice as fast as making each between two rows.
                seeds = np.array([(self._order.seed, step, lane) for lane in self._lanes], np.uint32)
                rngs = [np.random.default_rng(seed) for seed in seeds]
                cursors = map(Cursor, turn.row[at].tolist(), turn.steps_in_block[at].tolist(), may_reverse)
                progress, mask = step / self._steps.stop, self._masker.training_row
                lanes = zip(block_ids, cursors, rngs, strict=True)
                yield [mask(key[0], blocks[key], cursor, rng, progress) for key, cursor, rng in lanes]

    def without_torch(self) -> Iterator[list[Example]]:
        """The same batches as the loader's, with the standard library's `tarfile` in webdataset's place."""
        return self.make_batches(
            {"__url__": block["url"], **untar(block["stream"])} for block in self.read_blocks()
        )

    def _blocks_to_read(self) -> Iterator[list[BlockId]]:
        """For each turn, the blocks that it needs and that the turn before does not leave in memory."""
        held: Iterable[BlockId] = ()
        for *_, needed in self._turns():
            yield [block_id for block_id in needed if block_id not in held]
            held = set(needed)

    def _turns(self) -> Iterator[tuple[int, range, Turn, list[BlockId]]]:
        """For each turn (see `order`): its number, steps and plan, and its blocks in order of first use."""
        length, start, stop = self._order.turn_steps, self._steps.start, self._steps.stop
        numbers = range(start // length, (stop - 1) // length + 1) if self._steps else range(0)
        for number, turn in zip(numbers, self._order.turns(numbers, self._lanes), strict=True):
            steps = range(max(number * length, start), min((number + 1) * length, stop))
            first = steps.start % length
            corpus, block = turn.corpus[first : first + len(steps)], turn.block[first : first + len(steps)]
            changed = np.diff(block, axis=0, prepend=-1) != 0
            needed = zip(corpus[changed].tolist(), block[changed].tolist(), strict=True)
            yield number, steps, turn, list(dict.fromkeys(needed))
