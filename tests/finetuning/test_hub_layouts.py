"""Public data sets as the hub gives them: its column names, its numbered classes and its label for none."""

import json

import pytest

from ambilm.errors import UserError
from ambilm.finetuning.reading.reader import ItemReader

PAIR = {"sentence1": "a", "sentence2": "b"}
NLI = {"premise": "a", "hypothesis": "b"}


def read(folder, task, rows, labelled=True, **options):
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    told = []
    items = ItemReader(task, tell=told.append, **options).read(str(file), labelled=labelled)
    return [(*item.texts, *item.answers) for item in items], " ".join(told)


@pytest.mark.parametrize(
    ("task", "row", "answer"),
    [
        ("mrpc", PAIR | {"label": 1}, "1"),
        ("qqp", {"question1": "a", "question2": "b", "label": 0}, "0"),
        ("stsb", PAIR | {"label": 2.5}, "2.5"),
        ("mnli", NLI | {"label": 1}, "neutral"),
        ("mnli", NLI | {"label": 2}, "contradiction"),
        ("qnli", {"question": "a", "sentence": "b", "label": 0}, "entailment"),
        ("rte", PAIR | {"label": 1}, "not_entailment"),
    ],
)
def test_glue(tmp_path, task, row, answer):
    assert read(tmp_path, task, [row | {"idx": 0}]) == ([("a", "b", answer)], "")


@pytest.mark.parametrize(
    ("task", "labels", "kept", "warned"),
    [
        ("classification", [0, 1, 2, -1], 3, "leaving out 1 rows"),
        ("classification", ["entailment", "neutral", "-"], 2, "leaving out 1 rows"),
        ("mnli", [0, -1], 1, "leaving out 1 rows"),
        ("classification", [-1, 0, 1], 3, "-1 in"),
        ("classification", [-1, 1], 2, ""),
        ("classification", [-2, -1, 0, 1, 2], 5, ""),
        ("classification", ["+", "-"], 2, ""),
        ("regression", [-1, 0, 1, 2], 4, ""),
    ],
)
def test_minus_one_is_no_label_among_classes_that_count_from_zero(tmp_path, task, labels, kept, warned):
    items, told = read(tmp_path, task, [NLI | {"label": label} for label in labels])
    assert len(items) == kept and (warned in told if warned else not told)
    assert read(tmp_path, "stsb", [PAIR | {"label": label} for label in (-1.0, 2.0)])[0] == [
        ("a", "b", "2.0")
    ]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sst2", {"sentence": "a", "label": -1}),
        ("stsb", PAIR | {"label": -1.0}),
        ("choice", {"question": "a", "choices": ["b", "c"], "label": -1}),
    ],
)
def test_a_test_file_has_hidden_labels(tmp_path, task, row):
    items, _ = read(tmp_path, task, [row, row], labelled=False)
    assert len(items) == 2 and not any(text.startswith("-1") for text in items[0])
    with pytest.raises(UserError, match="hidden"):
        read(tmp_path, task, [row, row])


def test_an_instruction_is_part_of_the_source(tmp_path):
    rows = [{"instruction": "Say it.", "input": text, "output": "y"} for text in ("a cat", "")]
    assert read(tmp_path, "seq2seq", rows) == ([("Say it.\n\na cat", "y"), ("Say it.", "y")], "")
    mixed = [{"input": "a dog", "output": "y"}, rows[0]], [{"source": "a web site", **rows[0]}]
    assert [read(tmp_path, "seq2seq", each)[0][-1] for each in mixed] == [("Say it.\n\na cat", "y")] * 2
    dolly = {"instruction": "Say it.", "context": "a cat", "response": "y", "category": "x"}
    assert read(tmp_path, "seq2seq", [dolly]) == ([("Say it.\n\na cat", "y")], "")
    assert read(tmp_path, "seq2seq", rows[:1], instructions=False)[0] == [("a cat", "y")]


def test_a_column_that_looks_like_input_is_not_passed_over_in_silence(tmp_path):
    row = {"title": "Dogs", "text": "They bark.", "label": "pets"}
    assert "has 'title', which is not read" in read(tmp_path, "classification", [row])[1]
    assert read(tmp_path, "classification", [row], text_fields=("text",))[1] == ""
