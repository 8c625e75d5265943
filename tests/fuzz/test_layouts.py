"""Benchmarks' and fine-tuning's rows, with any one value replaced by any other."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.embeddings.beir import read_collection
from ambilm.evaluation.embeddings.pairs import read_pairs
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.io.text import is_unicode
from tests.fuzz.limits import AWKWARD_VALUES, json_values, read_or_refused, texts_of

_LISTED = [{"label": "A", "text": "a"}, {"label": "B", "text": "b"}]
_COLUMNS = {"label": ["A", "B"], "text": ["a", "b"]}
_STORY = {f"InputSentence{n}": "s" for n in "1234"} | {f"RandomFifthSentenceQuiz{n}": n for n in "12"}
_RECORD = {
    "passage": {"text": "Ann met Bo", "entities": [{"start": 0, "end": 2}]},
    "qas": [{"query": "@placeholder left", "answers": [{"text": "Ann"}]}],
}
_HELLASWAG = {"activity_label": "l", "ctx_a": "a", "ctx_b": "b", "endings": ["c", "d"], "label": 0}
_SQUAD = {"id": 1, "question": "q", "answers": [{"text": "c", "answer_start": 0}]}
BENCHMARKS = [
    {"id": "Mercury_1", "question": {"stem": "q", "choices": _LISTED}, "answerKey": "A"},
    {"id": "1", "question": "q", "question_concept": "c", "choices": _COLUMNS, "answerKey": "A"},
    {"question_stem": "q", "choices": _COLUMNS, "answerKey": "A"},
    {"Question Stem": "q", "Choices": "(A) a (B) b", "Answer Key": "A"},
    {"sentence_good": "a", "sentence_bad": "b", "UID": "task"},
    {"goal": "g", "sol1": "a", "sol2": "b", "label": 0},
    {"sentence": "a _ b", "option1": "c", "option2": "d", "answer": "1"},
    {"context_options": ["a", "b"], "continuation": "c", "gold": 0},
    _HELLASWAG,
    _STORY | {"AnswerRightEnding": 1},
    _RECORD,
    {"passage": "Ann met Bo", "query": "@placeholder", "entities": ["Ann"], "answers": ["Ann"]},
    {"passage": "p", "question": "q", "label": True},
    {"premise": "p.", "question": "cause", "choice1": "a", "choice2": "b", "label": 0},
    {f"distractor{n}": n for n in "123"} | {"correct_answer": "a", "support": "s", "question": "q"},
    {"context": "c", "question": "q", "answerA": "a", "answerB": "b", "answerC": "c", "label": 1},
    {"question": "q", "subject": "s", "choices": ["a", "b"], "answer": 0},
    {"context": "c", "continuation": "word"},
    {"query": "Question: q", "choices": ["a", "b"], "gold": 0},
    {"text": "the last word"},
]
ROWS = [
    *(("zeroshot", row) for row in BENCHMARKS),
    ("choice", {"id": 1, "article": "p", "questions": ["q"], "options": [["a", "b"]], "answers": ["A"]}),
    ("choice", {"question": "q", "choices": ["a", "b"], "label": 0}),
    ("qa", {"data": [{"paragraphs": [{"context": "c", "qas": [_SQUAD]}]}]}),
    ("qa", {"context": "c", "question": "q", "answers": {"text": ["c"], "answer_start": [0]}}),
    ("tagging", {"id": 1, "tokens": ["Ann", "left"], "ner_tags": [1, "O"]}),
    ("contrastive", {"anchor": "a", "positive": "b", "negative": "c"}),
    ("seq2seq", {"instruction": "i", "input": "a", "output": ["b"]}),
    ("classification", {"text": "a", "label": "b"}),
    ("regression", {"text": "a", "label": 1.5}),
    ("mnli", {"premise": "a", "hypothesis": "b", "label": 0}),
    ("similarity", {"sentence1": "a", "sentence2": "b", "score": 1.5}),
]


def texts_in(task, path):
    """All that reading gives a tokenizer."""
    if task == "zeroshot":
        questions = read_questions(path)[1]
        assert all(0 <= right < len(each.options) for each in questions for right in each.right)
        return [text for each in questions for option in each.options for text in option]
    if task == "similarity":
        return [text for pair in read_pairs(path, (), None, None) for text in pair.texts]
    items = ItemReader(task, tags=("O", "B-PER"), tell=len).read(path)
    return [text for item in items for text in (*item.texts, *item.answers, *item.options)]


def replaced(row, value):
    """Each copy of `row` in which one value, at any depth, is `value` or is missing."""
    for key in row if isinstance(row, dict) else range(len(row)) if isinstance(row, list) else ():
        for inner in (value, *replaced(row[key], value)):
            copy = row.copy()
            copy[key] = inner
            yield copy
        copy = row.copy()
        del copy[key]
        yield copy


@pytest.mark.parametrize(("task", "row"), ROWS)
def test_each_row_is_read_before_it_is_changed(save, task, row):
    assert texts_in(task, save("lambada.jsonl", json.dumps(row)))


@settings(max_examples=settings().max_examples * 4)
@given(st.sampled_from(ROWS), json_values, st.randoms(use_true_random=True))
def test_a_changed_row_is_read_or_refused(save, case, value, rng):
    task, row = case
    rows = [row, rng.choice(list(replaced(row, value)))]
    rng.shuffle(rows)
    with read_or_refused():
        assert all(map(is_unicode, texts_in(task, save("lambada.jsonl", "\n".join(map(json.dumps, rows))))))


_PIECES = ["\n", "\n", "\n\n", "\t", "\t", " ", ",", '"', "a", "# ", "=", "-DOCSTART-", "\xa0", "\ufeff"]


@given(texts_of(*_PIECES, "a\tO\n", *(each for each in AWKWARD_VALUES if isinstance(each, str)), size=12))
def test_any_columns_are_read_or_refused(save, text):
    for task in ("tagging", "cola", "similarity"):
        with read_or_refused():
            assert all(map(is_unicode, texts_in(task, save("a.txt", text))))


words = st.text(st.characters(codec="utf-8", categories=["L", "N", "P"]), min_size=1, max_size=4)
sentences = st.lists(st.tuples(words, st.sampled_from(["O", "B-PER", "I-PER"])), min_size=1, max_size=4)


@given(st.lists(sentences, min_size=1, max_size=3), st.sampled_from(["\t", " "]))
def test_conll_gives_back_its_words_and_tags(save, written, separator):
    text = "\n\n".join("\n".join(map(separator.join, sentence)) for sentence in written)
    items = ItemReader("tagging").read(save("a.conll", f"-DOCSTART-{separator}O\n\n{text}"))
    assert [list(zip(item.words, item.answers, strict=True)) for item in items] == written


@given(st.sampled_from(["corpus", "queries", "qrels/test"]), json_values, st.randoms(use_true_random=True))
def test_a_changed_collection_is_read_or_refused(save, changed, value, rng):
    rows = {
        "qrels/test": {"query-id": "q", "corpus-id": "d", "score": 1},
        "corpus": {"_id": "d", "title": "t", "text": "a"},
        "queries": {"_id": "q", "text": "b"},
    }
    rows[changed] = rng.choice(list(replaced(rows[changed], value)))
    paths = [save(f"{name}.jsonl", json.dumps(row)) for name, row in rows.items()]
    with read_or_refused():
        collection = read_collection(paths[-1].rpartition("/")[0], "test", None, None)
        assert all(float(gain) > 0 for query in collection.queries for gain in query.gains.values())


_SPANS = [{"start": 0, "end": end} for end in range(20_000)]
_MANY = {f"field {number}": 0 for number in range(20_000)}
RUNAWAYS = {
    "open brackets": ("zeroshot", _HELLASWAG | {"ctx_a": "[" * 300_000}),
    "long entities": (
        "zeroshot",
        _RECORD
        | {
            "passage": {
                "text": "Ann " * 50_000,
                "entities": [{"start": n, "end": 10**6} for n in range(20_000)],
            }
        },
    ),
    "many blanks": (
        "zeroshot",
        {
            "passage": "p",
            "query": "@placeholder" * 20_000,
            "entities": ["a" * 200_000],
            "answers": ["a" * 200_000],
        },
    ),
    "many queries": (
        "zeroshot",
        {"passage": {"text": "Ann " * 500, "entities": _SPANS[:2000]}, "qas": _RECORD["qas"] * 5000},
    ),
    "many questions and fields": (
        "choice",
        _MANY | {"questions": ["q"] * 5000, "options": [["a", "b"]] * 5000, "answers": ["A"] * 5000},
    ),
    "a long number as a tag": ("tagging", {"tokens": ["a"], "tags": ["9" * 5000]}),
}


@pytest.mark.parametrize("case", RUNAWAYS)
def test_a_small_row_cannot_ask_for_endless_work(save, case):
    task, row = RUNAWAYS[case]
    with read_or_refused():
        assert texts_in(task, save("a.jsonl", json.dumps(row)))
