"""Training text is found however it is divided and whichever run read it, and a partial search says so."""

import json
import shutil

import pytest

import ambilm
from ambilm import PerplexityConfig, UserError
from ambilm.evaluation import training_search
from ambilm.evaluation.results import Scores
from ambilm.evaluation.texts import read_documents
from ambilm.pipelines.prepare import shard_writer
from ambilm.runs.checkpoints import RECORD
from ambilm.runs.folder import Run
from ambilm.runs.stored_model import open_model
from tests.corpora import write_jsonl
from tests.evaluation.test_baselines import trained_on
from tests.evaluation.test_copies import prepared, stripped

LONG = [f"The old dog number {n} sees a small bird and then the river." for n in range(600)]
UNSEEN = [text.replace("dog", "cat") for text in LONG]
PARAGRAPHS = [f"A short line, number {n}.\nAnd another short one, beneath it." for n in range(4)]


def search(folder, data):
    model, config = open_model(folder), PerplexityConfig(data=data)
    return training_search.find_trained_on(model, config.data, read_documents(model, config))


def details(found):
    return found.stated_in(Scores({})).details


def started_from(folder, key, parent):
    record = json.loads((folder / RECORD).read_text())
    record["config"][key] = str(parent)
    (folder / RECORD).write_text(json.dumps(record))
    return folder


def test_lines_and_paragraphs_count_by_their_share_unless_they_are_short(tmp_path):
    corpus = prepared(tmp_path / "data", [*LONG[:4], *PARAGRAPHS, f" {LONG[4]} ", "Yes."], holdout=0)
    model, file = trained_on(tmp_path / "model", {corpus.name: 1}), tmp_path / "t.txt"
    for texts, joint, share in [
        ([*LONG[:2], *UNSEEN[:6]], "\n", 0.25),
        ([*LONG[:2], *UNSEEN[:2]], "\n\n", 0.5),
        ([f" {LONG[4]} ", f" {LONG[0]}"], "\n", 1),
        (PARAGRAPHS, "\n\n", 1),
        (["Yes.", UNSEEN[0]], "\n", 0),
    ]:
        file.write_text(joint.join(texts) + "\n")
        found = search(model, file)
        assert found.share == pytest.approx(share, abs=0.04)
        assert details(found) == {"trained_on": int(share > 0)}


def test_the_corpora_of_parents_are_searched_as_far_as_they_open(tmp_path):
    first, own = prepared(tmp_path / "first", LONG[:20], 0), prepared(tmp_path / "own", UNSEEN[:20], 0.3)
    grandparent = trained_on(tmp_path / "grandparent", {first.name: 1})
    parent = started_from(trained_on(tmp_path / "parent", {own.name: 1}), "init_from", grandparent)
    model = started_from(trained_on(tmp_path / "model", {own.name: 1}), "fork_from", parent)
    data = write_jsonl(tmp_path / "t.jsonl", LONG[:3])
    assert details(search(model, data)) == {"trained_on": 3}
    assert details(search(model, None)) == {"trained_on": 0}
    shutil.rmtree(grandparent)
    assert details(search(model, data)) == {"trained_on": None, "trained_on_searched": 0}


def test_a_holdout_that_a_parent_run_trained_on_is_refused_though_its_checkpoints_are_gone(tmp_path):
    first, own = prepared(tmp_path / "first", LONG[:20], 0), prepared(tmp_path / "own", LONG[:20], 0.3)
    settings = {
        "model": {"layers": 1, "width": 16, "heads": 2},
        "data": {"workers": 0},
        "train": {"steps": 1, "global_batch": 2},
        "tracking": {"enabled": False},
    }
    parent = Run(tmp_path / "parent")
    ambilm.train(ambilm.load_config(settings, data=first.name), parent.path)
    [checkpoint] = parent.checkpoints.glob("step-*")
    shutil.rmtree(checkpoint)
    model = started_from(trained_on(tmp_path / "model", {own.name: 1}), "init_from", checkpoint)
    with pytest.raises(UserError, match="was trained on about 100% of what"):
        search(model, None)


def test_a_large_corpus_is_searched_where_the_text_would_lie(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 2000)
    monkeypatch.setattr(training_search, "_SEARCHED_TOKENS", 1)  # so one shard is read
    corpus = prepared(tmp_path / "data", LONG, holdout=0.05)
    model, last = trained_on(tmp_path / "model", {corpus.name: 1}), len(corpus.manifest.train) - 1
    assert last > 4

    def found_in(texts):
        return search(model, write_jsonl(tmp_path / "t.jsonl", texts))

    in_last = stripped(corpus.documents("train", last))[:5]
    few = found_in(in_last)
    assert few.documents == 5 and few.searched > 0.8

    clean = details(found_in(UNSEEN))
    assert clean["trained_on"] is None and clean["trained_on_searched"] < 0.4
    assert found_in(stripped(corpus.documents("train"))).share == pytest.approx(1, abs=0.2)

    # The last shard is the one that is read, and its one match stands for itself alone.
    stray = found_in([in_last[0]] * 50 + UNSEEN[:150])
    assert stray.share == pytest.approx(0.25, abs=0.02) and stray.searched < 0.6
