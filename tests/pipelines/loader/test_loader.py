import pickle
import shutil
import threading
import traceback
import tracemalloc
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pytest
import torch

from ambilm.errors import UserError
from ambilm.example import MEMORY, Example
from ambilm.objectives import Needs, Objective, objective_from
from ambilm.pipelines.corpus.block import PIECE, Block, encode_block
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader import loader as loader_module
from ambilm.pipelines.loader.batches import BatchStream
from ambilm.pipelines.loader.loader import Loader
from ambilm.pipelines.loader.masker import Masker, check_compatible
from ambilm.pipelines.prepare.preparation import prepare
from tests.corpora import make_corpus, make_texts, make_tokenizer, write_jsonl
from tests.objectives.samples import make_document
from tests.objectives.test_every_objective import PLAIN

XLNET = {"name": "xlnet", "memory": True, "memory_length": 24, "bidirectional_data": True}
SCHEDULE = {"name": "schedule", "phases": [{"objective": o, "share": 0.5} for o in ("nxtuni", "unilm")]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus.open(make_corpus(tmp_path_factory.mktemp("corpus"), seq_len=64, documents=120))


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return Corpus.open(make_corpus(tmp_path_factory.mktemp("stream"), documents=300, packing="stream"))


def loader(corpus, objective="hybpre", batch=6, lanes=None, **settings):
    corpora = corpus if isinstance(corpus, list) else [(corpus, 1.0)]
    settings = {"seed": 0, "total_steps": 40, "lanes": lanes or range(batch), **settings}
    return Loader(CorpusMix(corpora), objective_from(objective), global_batch=batch, **settings)


def content(row):
    """All of an example, in a form that `==` compares."""
    arrays = [row.tokens, row.positions, row.types, row.document, row.reveal, row.horizon, row.keep]
    targets = [(k, t.at.tolist(), t.label.tolist(), t.weight.tolist()) for k, t in row.targets.items()]
    return [array.tolist() for array in arrays], targets


def contents(steps):
    return [[content(row) for row in rows] for rows in steps]


def text_of(row, vocabulary):
    """The unmasked tokens of a row of one of the six variants."""
    tokens, targets = row.tokens.copy(), row.targets["token"]
    masks = tokens[targets.at[:, 0]] == vocabulary.mask
    tokens[targets.at[masks, 0]] = targets.label[masks]
    tokens = tokens[np.lexsort((row.positions, row.document))]
    return tuple(tokens[tokens != vocabulary.end].tolist())


def stored_rows(corpus, split):
    rows = (row for block in range(corpus.blocks(split)) for row in corpus.read_block(split, block).rows())
    return [tuple(token for document in row for token in document.tokens.tolist()) for row in rows if row]


@pytest.mark.parametrize("objective", ["bert", XLNET])
def test_a_batch_depends_on_neither_ranks_nor_workers(stream, objective):
    assert len(stream.manifest.train) == 1
    alone = contents(loader(stream, objective, 8, total_steps=9).steps(0))
    ranks = [
        contents(loader(stream, objective, 8, lanes, total_steps=9, workers=workers).steps(0))
        for lanes, workers in ((range(4), 4 if objective == "bert" else 1), (range(4, 8), 0))
    ]
    assert [first + second for first, second in zip(*ranks, strict=True)] == alone and len(alone) == 9


@pytest.mark.parametrize("objective", ["hybpre", SCHEDULE, XLNET])
def test_any_step_can_come_first(stream, objective):
    whole = contents(loader(stream, objective, 40, range(30, 33), total_steps=24).steps(0))
    for start in (1, 4, 11, 12, 23, 24):
        assert (
            contents(loader(stream, objective, 40, range(30, 33), total_steps=24).steps(start))
            == whole[start:]
        )


def test_documents_do_not_depend_on_the_objective_and_an_epoch_has_each_once(corpus):
    steps = corpus.blocks("train") * corpus.rows_per_block
    causal, masked = (
        [
            text_of(row, corpus.vocabulary)
            for (row,) in loader(corpus, name, 1, total_steps=steps).steps(0)
            if row
        ]
        for name in ("nxtuni", "hybpre")
    )
    assert causal == masked != stored_rows(corpus, "train")
    assert sorted(causal) == sorted(stored_rows(corpus, "train"))


@pytest.mark.parametrize("objective", PLAIN)
def test_rows_fit_and_hold_no_padding(corpus, objective):
    padding = corpus.tokenizer().vocabulary.special[1]
    assert corpus.tokenizer().token(padding) == "<pad>"
    needs = objective_from(objective).needs()
    longest = needs.room(61)
    assert longest == 64 or objective in ("fim", "ul2")
    for rows in loader(corpus, objective, total_steps=8).steps(0):
        for row in rows:
            # Each further document of a row may take its own extra slots, and one for rounding.
            more = row.document.max(initial=0) * (needs.extra_slots + 1) if longest > 64 else 0
            assert row.inputs <= longest + more and row.positions.max(initial=0) < longest
            assert padding not in row.tokens
            assert all(padding not in t.label for term, t in row.targets.items() if "sentence" not in term)


def test_one_repeated_document_gets_new_masks_in_every_row_and_epoch(tmp_path):
    source = write_jsonl(tmp_path / "same.jsonl", [" ".join(make_texts(3))] * 8)
    prepare(
        source, tmp_path / "data", tokenizer=make_tokenizer(), seq_len=256, holdout=0, workers=1, quiet=True
    )
    rows = [
        row
        for rows in loader(Corpus.open(tmp_path / "data"), "mskbi", total_steps=8).steps(0)
        for row in rows
    ]
    masks = [tuple(row.positions.tolist()) for row in rows if len(row)]
    assert len(set(masks)) == len(masks) > 16


def test_without_isolation_documents_see_earlier_ones_and_positions_run_on(corpus):
    apart, joined = (next(loader(corpus, batch=20, isolate_documents=on).steps(0)) for on in (True, False))
    assert max(row.document.max(initial=0) for row in apart) > 1
    for one, other in zip(apart, joined, strict=True):
        earlier = one.document[None, :] < one.document[:, None]
        assert np.array_equal(other.visible(), one.visible() | earlier)
        assert np.array_equal(other.positions, one.positions + earlier.sum(axis=1))
        assert content(one)[1] == content(other)[1]


@pytest.mark.parametrize("batch", [4, 400])
def test_memory_is_what_the_lane_kept_or_nothing(stream, batch):
    stored = (
        row for block in range(stream.blocks("train")) for row in stream.read_block("train", block).rows()
    )
    pieces = [[*piece.tokens, *[stream.vocabulary.end] * piece.ends] for row in stored for piece in row]
    whole = np.concatenate(pieces).astype(np.uint16).tobytes()
    kept, resets, directions = [np.zeros(0)] * 4, 0, Counter()
    for rows in loader(stream, XLNET, batch, range(batch - 4, batch), total_steps=30).steps(0):
        for lane, row in enumerate(rows):
            tokens, memory = row.tokens.copy(), row.tokens == MEMORY
            if memory.any():
                tokens[memory] = kept[lane]
                step = int(row.positions[1] - row.positions[0])
                text = tokens[: memory.sum() + 10][::step]
                assert text.astype(np.uint16).tobytes() in whole
                directions[step] += 1
            resets += not memory.any()
            kept[lane] = tokens[row.keep]
    assert 4 < resets < 60 and directions.keys() == {1, -1}


def test_corpora_are_mixed_by_weight(corpus, tmp_path):
    other = Corpus.open(make_corpus(tmp_path, seq_len=64, documents=600, seed=1))
    assert other.rows_per_block != corpus.rows_per_block
    mixed, theirs = (
        loader([(corpus, 1), (other, 3)], "nxtuni", 8, total_steps=16),
        stored_rows(other, "train"),
    )
    rows = [row for rows in mixed.steps(0) for row in rows]
    assert np.mean([bool(row) and text_of(row, other.vocabulary) in theirs for row in rows]) == pytest.approx(
        0.75, abs=0.03
    )
    held_out = [text_of(row, other.vocabulary) for row in mixed.holdout(8, (0, 1))]
    assert held_out == stored_rows(corpus, "holdout")[:2] + stored_rows(other, "holdout")[:6]


def test_held_out_rows_come_once_with_fixed_masks(corpus):
    whole = loader(corpus).holdout(10**9, (0, 1))
    assert [text_of(row, corpus.vocabulary) for row in whole] == stored_rows(corpus, "holdout")
    for rank in range(7):
        part = loader(corpus, batch=7, lanes=range(rank, rank + 1), seed=5).holdout(5, (rank, 7))
        assert contents([part]) == contents([whole[:5][rank::7]])


def test_held_out_masks_do_not_follow_a_mask_rate_that_moves(corpus):
    moving = loader(corpus, {"name": "mskbi", "mask_rate": 0.5, "final_mask_rate": 0.0})
    steady = loader(corpus, {"name": "mskbi", "mask_rate": 0.25}).holdout(4, (0, 1))
    for progress in (0.0, 0.3, 1.0):
        for row, expected in zip(moving.holdout(4, (0, 1), progress), steady, strict=True):
            assert np.array_equal(row.tokens, expected.tokens)


def test_each_part_of_a_mixture_is_held_out_as_it_would_be_alone(corpus):
    parts = {"a": {"objective": "mskbi", "weight": 0.001}, "b": {"objective": "spanbert"}}
    mixed = loader(corpus, {"name": "mixture", "parts": parts}).holdout(3, (0, 1))
    for label, part in parts.items():
        for both, alone in zip(mixed, loader(corpus, part["objective"]).holdout(3, (0, 1)), strict=True):
            assert both.targets[f"{label}/token"].label.tolist() == alone.targets["token"].label.tolist()


def test_held_out_terms_are_those_of_the_phase(corpus):
    scheduled = loader(corpus, SCHEDULE)
    early, late = (set(scheduled.holdout(1, (0, 1), progress)[0].targets) for progress in (0.49, 1.0))
    assert early == {"phase1/token"} and early | late == objective_from(SCHEDULE).terms().keys()


def test_held_out_rows_have_no_memory(stream):
    rows = loader(stream, XLNET).holdout(6, (0, 1))
    assert len(rows) == 6 and not any(MEMORY in row.tokens or len(row.keep) for row in rows)


def test_what_cannot_work_is_refused(corpus, stream, tmp_path):
    other = Corpus.open(make_corpus(tmp_path, seq_len=64, documents=20, vocab_size=300))
    for corpora, objective, isolate, message in [
        ([], "nxtuni", True, "no corpus"),
        ([(corpus, 0)], "nxtuni", True, "weight"),
        ([(corpus, 1)], XLNET, True, "--packing stream"),
        ([(corpus, 1), (stream, 1)], "nxtuni", True, "same --seq-len"),
        ([(corpus, 1), (other, 1)], "nxtuni", True, "same --tokenizer"),
        ([(corpus, 1)], "bert", False, "isolate_documents"),
        ([(corpus, 1)], SCHEDULE, False, "isolate_documents"),
    ]:
        with pytest.raises(UserError, match=message):
            check_compatible(CorpusMix(corpora), objective_from(objective), isolate)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_block_stops_the_run_with_its_name(corpus, tmp_path, workers):
    shard = shutil.copytree(corpus.location, tmp_path / "copy") / "train" / "00000.tar"
    shard.write_bytes(b"x" + shard.read_bytes()[1:])
    with pytest.raises(UserError, match=r"\ACannot read block 0 of .*00000\.tar.*\Z"):
        list(loader(Corpus.open(tmp_path / "copy"), batch=40, workers=workers).steps(0))


class TooLong(Objective):
    def example(self, document, context, rng):
        return Example.of(np.full(len(document) + 4, 10))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_example_of_a_users_objective_is_refused_in_one_line(corpus, workers):
    with pytest.raises(UserError, match=r"\AThe objective .*TooLong made a bad example.*\Z"):
        next(loader(corpus, TooLong(), workers=workers).steps(0))


def test_memory_is_refused_to_other_objectives_and_in_short_rows(stream, tmp_path):
    class Greedy(TooLong):
        def needs(self):
            return Needs(memory=4)

    with pytest.raises(UserError, match="only xlnet"):
        check_compatible(CorpusMix([(stream, 1)]), Greedy())
    short = Corpus.open(make_corpus(tmp_path, seq_len=9, documents=20, packing="stream"))
    with pytest.raises(UserError, match="10 or more, not 9"):
        check_compatible(CorpusMix([(short, 1)]), objective_from(XLNET))


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_global_generator_is_left_alone(corpus, workers):
    before = torch.get_rng_state()
    assert len(list(loader(corpus, total_steps=2, workers=workers).steps(0))) == 2
    assert torch.get_rng_state().equal(before)


def test_without_workers_too_rows_come_through_webdataset_and_the_dataloader(corpus, monkeypatch):
    callers, group = [], loader_module.group_by_keys

    def watched(files):
        for sample in group(files):
            callers.append({frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)})
            yield sample

    monkeypatch.setattr(loader_module, "group_by_keys", watched)
    next(loader(corpus, batch=3).steps(0))
    assert len(callers) == 3 and {"webdataset.pipeline", "torch.utils.data.dataloader"} <= callers[0]


@pytest.mark.parametrize("objective", ["hybpre", XLNET])
def test_the_planners_sample_without_torch_has_the_loaders_batches(stream, objective):
    masker = Masker(CorpusMix([(stream, 1)]), objective_from(objective))
    sample = BatchStream(masker, 0, 6, range(40), range(6)).without_torch()
    assert contents(sample) == contents(loader(stream, objective).steps(0))


class Counting(Corpus):
    """Counts its reads, and stands for a corpus of any size by serving its own blocks again and again."""

    def __init__(self, corpus, blocks):
        super().__init__(corpus.location, corpus.manifest)
        self.real, self.claimed, self.reads = corpus, blocks, []

    def blocks(self, split):
        return self.claimed

    def block_bytes(self, split, index):
        self.reads.append(index)
        return self.real.block_bytes(split, index % self.real.blocks(split))


def test_a_rank_reads_only_its_own_blocks_and_each_once(corpus):
    ranks = [Counting(corpus, 1_500_000) for _ in range(2)]
    tracemalloc.start()
    for rank, counting in enumerate(ranks):
        last = 20_000 * corpus.rows_per_block
        steps = loader(counting, "nxtuni", 2048, range(8 * rank, 8 * rank + 8), total_steps=last)
        assert len(list(steps.steps(last - 3 * corpus.rows_per_block + 1))) == 3 * corpus.rows_per_block - 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ranks[0].reads + ranks[1].reads) == len({*ranks[0].reads, *ranks[1].reads}) == 2 * 8 * 3
    assert peak < 3_000_000  # A permutation of the blocks alone would take 12 MB.


def test_lanes_that_share_a_block_share_one_read(corpus):
    counting = Counting(corpus, 3)
    assert len(list(islice(loader(counting, "nxtuni", 16).steps(0), 10))) == 10
    assert sorted(counting.reads) == [0, 1, 2]


def test_blocks_are_fetched_together_and_a_turn_ahead(corpus):
    together = threading.Barrier(6, timeout=60)

    class Waiting(Counting):
        def block_bytes(self, split, index):
            together.wait()
            return super().block_bytes(split, index)

    steps = loader(Waiting(corpus, 100), "nxtuni", 3).steps(0)
    assert len(next(steps)) == 3 and not together.broken
    steps.close()


def test_a_worker_reads_the_same_rows_over_http(corpus):
    handler = partial(SimpleHTTPRequestHandler, directory=corpus.location)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            remote = Corpus.open(f"http://127.0.0.1:{server.server_port}")
            fetched = contents(loader(remote, total_steps=6, workers=1).steps(0))
        finally:
            server.shutdown()
    assert fetched == contents(loader(corpus, total_steps=6).steps(0))


@pytest.mark.parametrize(("dtype", "first"), [("<u2", 60_000), ("<u4", 70_000)])
def test_a_block_gives_back_its_documents_from_few_bytes(dtype, first):
    rows = [
        [make_document(13, 1), make_document(700, 2, first=first, ends=False)],
        [],
        [make_document(1)],
        [],
    ]
    documents = [document for row in rows for document in row]
    pieces = np.array([(k, d.id, 0, len(d), d.ends) for k, row in enumerate(rows) for d in row], PIECE)
    tokens, *starts = (
        np.concatenate([getattr(d, name) for d in documents])
        for name in ("tokens", "word_start", "sentence_start")
    )
    block = Block(encode_block(pieces, tokens.astype(dtype), *starts), len(rows))

    def fields(row):
        return [[np.asarray(value).tolist() for value in vars(document).values()] for document in row]

    assert list(map(fields, block.rows())) == list(map(fields, rows))
    assert fields(block) == fields(documents)
    assert len(pickle.dumps(block)) < 714 * (np.dtype(dtype).itemsize + 0.25) + 1000
