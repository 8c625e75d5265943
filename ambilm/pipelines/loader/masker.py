"""Applying an objective to the stored rows of a corpus, for training and for validation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from ambilm.document import Part, Row, in_part
from ambilm.errors import UserError
from ambilm.example import Example, pack
from ambilm.objectives.base import Context, Cursor, Objective
from ambilm.objectives.combined.mixture import prefixed
from ambilm.objectives.validation import check_terms, draw, draw_row
from ambilm.pipelines.corpus.block import Block
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.order import CorpusShape


def check_compatible(data: CorpusMix, objective: Objective, isolate_documents: bool = True) -> None:
    """Refuse corpora that the objective cannot train on."""
    check_terms(objective)
    needs = objective.needs()
    if needs.memory:
        for corpus in data.corpora:
            if corpus.packing != "stream":
                raise UserError(
                    f"XLNet's memory needs continuous text, but {corpus.name} is packed "
                    "by document. Prepare it with `--packing stream`, or set objective.memory=false."
                )
        objective._check_memory(data.seq_len)
    if needs.isolation and not isolate_documents:
        raise UserError(
            f"{objective.name} needs the documents of a row kept apart, so set data.isolate_documents=true. "
            "Only the six variants and gpt2, alone or combined, can see earlier documents."
        )


class Masker:
    """Turns a row of unmasked documents into the one `Example` that the model reads."""

    def __init__(
        self,
        data: CorpusMix,
        objective: Objective,
        isolate_documents: bool = True,
        added_tokens: tuple[str, ...] = (),
    ) -> None:
        """`added_tokens` are the model's, if it has more than the objective's own."""
        check_compatible(data, objective, isolate_documents)
        self._added_tokens = added_tokens or objective.needs().tokens
        self.data, self._objective, self._isolate = data, objective, isolate_documents
        self._has_memory = objective.needs().memory > 0

    def corpus_shapes(self) -> list[CorpusShape]:
        """Each corpus's blocks, rows per block and weight, from which the data order is computed.

        With memory, a block is read in windows that overlap by half, so it has nearly twice as many rows.
        """
        shapes = [CorpusShape(c.blocks("train"), c.rows_per_block, share) for c, share in self.data.weighted]
        return [replace(shape, rows=2 * shape.rows - 1) for shape in shapes] if self._has_memory else shapes

    def training_row(
        self, corpus: int, block: Block, cursor: Cursor, rng: np.random.Generator, progress: float
    ) -> Example:
        """The row at `cursor` in a block of corpus number `corpus`, masked."""
        shared = self._contexts[corpus]
        context = Context(shared.vocabulary, block, shared.unigram, progress, self._added_tokens)
        if not self._has_memory:
            return self._mask(self._objective, block.row(cursor.row), context, rng)
        text, seq_len = block.stream(context.vocabulary.end), self.data.seq_len
        return self._objective._window(text, cursor, seq_len, context, rng)

    def holdout(
        self, rows: int, share: tuple[int, int] = (0, 1), progress: float = 0.0, part: Part = "all"
    ) -> list[Example]:
        """One replica's part of the first `rows` held-out rows. `share` is (its index, how many there are).

        Masks depend only on the row: a mask rate that moves is taken at its middle, so that the loss moves
        only with the weights. Under a mixture, an example holds the row once for each part, masked as that
        part alone would mask it, so that no term depends on the luck of the draw. Under a schedule, only the
        terms of the phase at `progress` have targets. A row keeps only the documents of `part`.
        """
        tasks = self._objective.tasks(progress)
        examples = []
        for row, context, seed in islice(self._held_out_rows(rows, part), share[0], None, share[1]):
            parts = []
            for task in tasks:
                within, rng = replace(context, progress=0.5), np.random.default_rng(seed)
                parts.append(prefixed(task.prefix, self._mask(task.objective, row, within, rng)))
            examples.append(pack(parts))
        return examples

    def _held_out_rows(self, rows: int, part: Part) -> Iterator[tuple[Row, Context, list[int]]]:
        """Each corpus gives its weight's share of `rows`, or all that it has."""
        weights = np.cumsum([0, *(weight for _, weight in self.data.weighted)])
        edges = pairwise(round(rows * float(weight / weights[-1])) for weight in weights)
        for corpus, context, (low, high) in zip(self.data.corpora, self._contexts, edges, strict=True):
            yield from islice(_held_out(corpus, context, part), high - low)

    @cached_property
    def _contexts(self) -> list[Context]:
        return [
            Context(corpus.vocabulary, unigram=corpus.unigram(), added_tokens=self._added_tokens)
            for corpus in self.data.corpora
        ]

    def _mask(self, objective: Objective, row: Row, context: Context, rng: np.random.Generator) -> Example:
        if self._isolate or len(row) < 2:
            return draw_row(objective, row, context, rng)
        return _pack_as_one_document([draw(objective, document, context, rng) for document in row])


def _held_out(corpus: Corpus, context: Context, part: Part) -> Iterator[tuple[Row, Context, list[int]]]:
    """The held-out rows that are not empty, each with its context and the seed of its masks."""
    for block in range(corpus.blocks("holdout")):
        stored = corpus.read_block("holdout", block).rows()
        rows = [[document for document in row if in_part(document.id, part)] for row in stored]
        within = replace(context, others=[document for row in rows for document in row])
        yield from ((row, within, [block, index]) for index, row in enumerate(rows) if row)


def _pack_as_one_document(examples: Sequence[Example]) -> Example:
    """Each example also sees all of those before it, and positions count on from one to the next."""
    row, lengths = pack(examples), [len(example) for example in examples]
    offsets = np.repeat(np.cumsum([0, *(example.horizon.max() + 1 for example in examples[:-1])]), lengths)
    return replace(
        row,
        positions=row.positions + np.repeat(np.cumsum([0, *lengths[:-1]]), lengths),
        document=np.zeros(len(row), np.int64),
        reveal=row.reveal + offsets,
        horizon=row.horizon + offsets,
    )
