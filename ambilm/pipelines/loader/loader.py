"""From prepared corpora to the rows of each step.

`order` says which row of which block a lane reads. Threads fetch those blocks ahead of need. The objective
masks each document of the row with a generator seeded by (seed, step, lane), and the examples are packed
end to end. Workers share out the lanes, not the steps, so that no two read the same block.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice, pairwise

import numpy as np

from ambilm.document import Row
from ambilm.errors import UserError
from ambilm.example import Example, pack
from ambilm.io.storage import without_secrets
from ambilm.objectives import Context, Objective
from ambilm.objectives.combined.mixture import prefixed
from ambilm.objectives.masked.xlnet import SHORTEST_WINDOW, XLNet
from ambilm.objectives.rearrangement import Rearranged
from ambilm.objectives.validation import built_in, check_terms, draw
from ambilm.pipelines.corpus.block import Block
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.order import CorpusShape, Order, Turn
from ambilm.pipelines.loader.workers import in_lockstep

_FETCH_THREADS = 8
_BLOCKS_AHEAD = 256
"""Of the next turn, per worker. All lanes change block at once, so without a limit memory would double."""


def check_compatible(data: CorpusMix, objective: Objective, isolate_documents: bool = True) -> None:
    """Refuse corpora that the objective cannot train on."""
    check_terms(objective)
    needs = objective.needs()
    for corpus in data.corpora:
        where = without_secrets(corpus.location)
        if needs.memory and corpus.packing != "stream":
            raise UserError(
                f"XLNet's memory needs continuous text, but {where} is packed by document. "
                "Prepare it with `--packing stream`, or set objective.memory=false."
            )
    if needs.memory and not isinstance(objective, XLNet):
        raise UserError(f"The objective {objective.name} asks for memory, which only xlnet can have.")
    if needs.memory and data.seq_len < SHORTEST_WINDOW:
        raise UserError(f"XLNet's memory needs a --seq-len of {SHORTEST_WINDOW} or more, not {data.seq_len}.")
    if needs.isolation and not isolate_documents:
        raise UserError(
            f"{objective.name} needs the documents of a row kept apart, so set data.isolate_documents=true. "
            "Only the six variants and gpt2, alone or combined, can see earlier documents."
        )


class Loader:
    """The rows of `lanes`, a part of `range(global_batch)`, at each step of a run.

    Each of `workers` processes runs up to `prefetch` steps
    ahead; with none, rows are masked on demand. Neither changes any row.
    """

    def __init__(
        self,
        data: CorpusMix,
        objective: Objective,
        *,
        seed: int,
        global_batch: int,
        total_steps: int,
        lanes: range,
        isolate_documents: bool = True,
        workers: int = 0,
        prefetch: int = 2,
    ) -> None:
        check_compatible(data, objective, isolate_documents)
        if not lanes or min(lanes) < 0 or max(lanes) >= global_batch:
            raise ValueError(f"{lanes} is not a part of a batch of {global_batch} rows")
        if not 0 <= seed < 2**32 or workers < 0 or prefetch < 1:
            raise UserError(
                "The seed must be from 0 to 2^32 - 1, workers at least 0 and prefetch at least 1."
            )
        self._corpora = data.corpora
        self._objective, self._isolate = objective, isolate_documents
        self._total_steps, self._lanes = total_steps, lanes
        self._workers, self._prefetch = min(workers, len(lanes)), prefetch
        self._streams = objective if isinstance(objective, XLNet) and objective.memory else None
        sources = [CorpusShape(c.blocks("train"), c.rows_per_block, weight) for c, weight in data.weighted]
        if self._streams:  # Windows overlap by half, so a block holds nearly two for each row.
            sources = [replace(source, rows=2 * source.rows - 1) for source in sources]
        self._order = Order(sources, seed, global_batch)

    def steps(self, start: int = 0) -> Generator[list[Example], None, None]:
        """One row per lane, for each step from `start` to the last. Closing it stops the workers."""
        if not self._workers:
            yield from self._steps(start, self._lanes)
            return
        edges = [len(self._lanes) * worker // self._workers for worker in range(self._workers + 1)]
        jobs = [partial(self._steps, start, self._lanes[low:high]) for low, high in pairwise(edges)]
        with closing(in_lockstep(jobs, self._prefetch)) as steps:
            for parts in steps:
                yield [row for part in parts for row in part]

    def holdout(self, rows: int, share: tuple[int, int] = (0, 1), progress: float = 0.0) -> list[Example]:
        """Every `share[1]`th of the first `rows` held-out rows, starting with number `share[0]`.

        Masks depend only on the row. Under a mixture, an example holds the row once for each part, masked
        as that part alone would mask it, so that no term depends on the luck of the draw. Under a schedule,
        only the terms of the phase at `progress` have targets.
        """
        tasks = self._objective.tasks(progress)
        examples = []
        for row, context, seed in islice(self._held_out_rows(rows), share[0], None, share[1]):
            parts = []
            for task in tasks:
                within, rng = replace(context, progress=task.progress), np.random.default_rng(seed)
                parts.append(prefixed(task.prefix, self._mask(task.objective, row, within, rng)))
            examples.append(pack(parts))
        return examples

    def _held_out_rows(self, rows: int) -> Iterator[tuple[Row, Context, list[int]]]:
        """Each corpus gives its weight's share of `rows`, or all that it has."""
        weights = np.cumsum([0, *(source.weight for source in self._order.sources)])
        edges = [round(rows * float(weight / weights[-1])) for weight in weights]
        for corpus, context, (low, high) in zip(self._corpora, self._contexts, pairwise(edges), strict=True):
            yield from islice(_held_out(corpus, context), high - low)

    @cached_property
    def _contexts(self) -> list[Context]:
        return [Context(corpus.vocabulary, unigram=corpus.unigram()) for corpus in self._corpora]

    def _steps(self, start: int, lanes: range) -> Generator[list[Example], None, None]:
        if start >= self._total_steps:
            return
        length = self._order.turn_steps
        pool = ThreadPoolExecutor(_FETCH_THREADS)
        blocks: dict[tuple[int, int], Future[Block]] = {}
        coming = self._order.turn(start // length, lanes)
        try:
            for number in count(start // length):
                turn, coming = coming, self._order.turn(number + 1, lanes)
                first, left = max(start - number * length, 0), self._total_steps - number * length
                wanted = _blocks_of(turn, first, left)
                wanted += _blocks_of(coming, 0, max(left - length, 0))[:_BLOCKS_AHEAD]
                blocks = {key: blocks[key] for key in wanted if key in blocks}
                blocks |= {
                    key: pool.submit(self._read, *key) for key in dict.fromkeys(wanted) if key not in blocks
                }
                for at in range(first, min(length, left)):
                    places = (part[at].tolist() for part in (turn.source, turn.block, turn.row, turn.earlier))
                    step = number * length + at
                    seeds = np.array([(self._order.seed, step, lane) for lane in lanes], np.uint32)
                    rngs = [np.random.default_rng(seed) for seed in seeds]  # twice as fast in one go
                    yield [
                        self._row(step, lane, rng, source, blocks[source, block].result(), *place)
                        for lane, rng, source, block, *place in zip(lanes, rngs, *places, strict=True)
                    ]
                if left <= length:
                    return
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _read(self, source: int, block: int) -> Block:
        return self._corpora[source].read_block("train", block)

    def _row(
        self,
        step: int,
        lane: int,
        rng: np.random.Generator,
        source: int,
        block: Block,
        row: int,
        earlier: int,
    ) -> Example:
        shared = self._contexts[source]
        context = Context(shared.vocabulary, block, shared.unigram, step / self._total_steps)
        if self._streams is None:
            return self._mask(self._objective, block.row(row), context, rng)
        reverse = self._streams.bidirectional_data and (lane + step // self._order.turn_steps) % 2 == 1
        stream, seq_len = block.stream(context.vocabulary.end), self._corpora[source].seq_len
        return self._streams.window(stream, row, earlier, seq_len, context, rng, reverse=reverse)

    def _mask(self, objective: Objective, row: Row, context: Context, rng: np.random.Generator) -> Example:
        if len(row) > 1 and self._isolate and isinstance(objective, Rearranged) and built_in(objective):
            return objective.packed(row, context, rng)
        examples = [draw(objective, document, context, rng) for document in row]
        if len(examples) == 1:
            return examples[0]
        return pack(examples) if self._isolate or not examples else _run_on(examples)


def _blocks_of(turn: Turn, start: int, stop: int) -> list[tuple[int, int]]:
    """The (source, block) pairs of some steps of a turn, in the order of first use."""
    source, block = turn.source[start:stop], turn.block[start:stop]
    new = np.diff(block, axis=0, prepend=-1) != 0
    return list(zip(source[new].tolist(), block[new].tolist(), strict=True))


def _held_out(corpus: Corpus, context: Context) -> Iterator[tuple[Row, Context, list[int]]]:
    """The rows that are not empty, each with its context and the seed of its masks."""
    for block in range(corpus.blocks("holdout")):
        rows = corpus.read_block("holdout", block).rows()
        within = replace(context, others=[document for row in rows for document in row])
        yield from ((row, within, [block, index]) for index, row in enumerate(rows) if row)


def _run_on(examples: Sequence[Example]) -> Example:
    """Pack examples as one document: each sees all of those before it, and positions run on."""
    row, lengths = pack(examples), [len(example) for example in examples]
    ranks = np.repeat(np.cumsum([0, *(example.horizon.max() + 1 for example in examples[:-1])]), lengths)
    return replace(
        row,
        positions=row.positions + np.repeat(np.cumsum([0, *lengths[:-1]]), lengths),
        document=np.zeros(len(row), np.int64),
        reveal=row.reveal + ranks,
        horizon=row.horizon + ranks,
    )
