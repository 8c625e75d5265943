"""Memory and work that must not grow with the size of the input. Each is counted, and none is timed."""

import random
import tracemalloc

import pytest

import ambilm
from ambilm.evaluation import texts
from ambilm.models.attention import relative
from ambilm.pipelines import encoder, tokenizer
from ambilm.pipelines.prepare import parts, shard_writer
from ambilm.pipelines.readers.sources import find_sources
from ambilm.studies.report.history import read_losses
from tests.corpora import make_texts, make_tokenizer, write_jsonl
from tests.models.small import small_model, text
from tests.models.test_transformer import total_loss
from tests.studies.samples import make_study, pretend_trained


def peak_mib(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_a_plan_keeps_no_sampled_row(tmp_path):
    study = make_study(tmp_path, assume={"seq_len": 16_384, "vocab_size": 300})
    assert peak_mib(lambda: ambilm.plan(study)) < 20  # its hundred rows would take 100


def test_a_training_curve_reads_only_what_it_can_show(tmp_path):
    pretend_trained(study := make_study(tmp_path), study.cells[0])
    run = study.cells[0].run
    run.metrics_file.write_text(
        "".join(f'{{"step": {n}, "tokens": {n}, "loss": 1.5}}\n' for n in range(100_000))
    )
    assert peak_mib(lambda: read_losses(run)) < 4
    assert len(points := read_losses(run)) == 2500 and points[[0, -1], 0].tolist() == [0, 99_999]


def test_a_brace_range_is_refused_before_it_is_built():
    def refused():
        with pytest.raises(ambilm.UserError, match="1,000,000"):
            find_sources(["s{0..9999999}.txt"])

    assert peak_mib(refused) < 1


def test_unbroken_text_is_encoded_in_bounded_segments_to_the_same_tokens(monkeypatch):
    letters, trained = "".join(random.Random(0).choices("acgt", k=20_000)), make_tokenizer()
    expected = trained.encode(letters).tolist()
    monkeypatch.setattr(encoder, "_SEGMENT", 500)
    monkeypatch.setattr(encoder, "_LONGEST_SEGMENT", 2000)
    assert (
        max(map(len, trained._encoder._segments(letters))) <= 2000
        and trained.encode(letters).tolist() == expected
    )
    words = list(tokenizer._short_words([letters]))
    assert "".join(words) == letters and max(map(len, words)) == 1024


@pytest.mark.parametrize("jobs", [1, 4])
def test_the_pieces_that_the_merge_reads_grow_slower_than_the_corpus(tmp_path, monkeypatch, jobs):
    """Every shard reads a piece of every spill file, so with fixed sizes they would grow with its square."""
    monkeypatch.setattr(parts, "BATCH_CHARACTERS", 100)
    monkeypatch.setattr(parts, "SPILL_TOKENS", 200)
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 200)
    monkeypatch.setattr(shard_writer, "MOST_SHARDS", 4)
    read_slices, pieces = shard_writer.read_slices, []

    def counted(spills, start, end):
        pieces.append(int((end > start)[:, 0].sum()))
        return read_slices(spills, start, end)

    monkeypatch.setattr(shard_writer, "read_slices", counted)
    options = {"tokenizer": make_tokenizer(), "seq_len": 32, "holdout": 0, "workers": 1, "quiet": True}

    def pieces_for(documents):
        pieces.clear()
        source = write_jsonl(tmp_path / f"{documents}.jsonl", make_texts(documents))
        out = tmp_path / str(documents)
        for index in range(jobs):
            ambilm.prepare(source, out, part=(index, jobs), **options)
        assert ambilm.prepare(source, out, **options).train.documents == documents
        return sum(pieces)

    few, many = pieces_for(200), pieces_for(1800)
    assert 0 < few < many < 4.5 * few  # for nine times the text


@pytest.mark.parametrize(
    "config",
    [ambilm.PerplexityConfig(suffix=0.5), ambilm.InfillConfig(scoring="full", top_k=2)],
    ids=["ppl", "infill"],
)
def test_the_held_out_split_is_scored_a_part_at_a_time_to_the_same_result(
    model_of, corpus, monkeypatch, config
):
    model, config = model_of("hybpre"), config.model_copy(update={"data": str(corpus)})
    whole = ambilm.evaluate(model, config)
    monkeypatch.setattr(texts, "_CHUNK_TOKENS", 60)
    assert len(list(texts.read_documents(model.stored, config)())) > 5
    assert ambilm.evaluate(model, config) == whole | {
        key: pytest.approx(whole[key]) for key in ("metrics", "perplexity") if key in whole
    }


def test_relative_attention_gives_the_same_without_keeping_its_indices(monkeypatch):
    model, example = small_model("xlnet"), text(12, types=[0] * 5 + [1] * 7)
    kept = total_loss(model, example)
    monkeypatch.setattr(relative, "_PAIRS_KEPT", 0)
    assert total_loss(model, example) == kept
