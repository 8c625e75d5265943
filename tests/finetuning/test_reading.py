import json

import pytest

from ambilm.errors import UserError
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.finetuning.reading.splits import draw, read_splits
from tests.finetuning.samples import write
from tests.paths import PUBLIC_DATA

needs_shared = pytest.mark.skipif(
    not PUBLIC_DATA.is_dir(), reason="the public data files are not beside the repository"
)


def splits(task, data, told=None, **changes):
    config = FinetuneConfig.parse({"task": task, "data": data, **changes})
    return read_splits(config, ([] if told is None else told).append)


def contents(items):
    return [(*item.texts, *item.answers) for item in items]


@needs_shared
@pytest.mark.parametrize(
    ("task", "header", "columns"),
    [("CoLA", 0, (3, 1)), ("SST-2", 1, (0, 1)), ("RTE", 1, (1, 2, 3)), ("STS-B", 1, (7, 8, 9))],
)
def test_glues_files_are_read_as_a_split_at_tabs_reads_them(task, header, columns):
    found = splits(task, PUBLIC_DATA / "glue")
    for name, items in (("train", found.train), ("dev", found.dev[""])):
        text = (PUBLIC_DATA / "glue" / task / f"{name}.tsv").read_text(encoding="utf-8-sig")
        rows = [line.split("\t") for line in text.rstrip("\n").split("\n")[header:]]
        expected = [tuple(row[column].strip() for column in columns) for row in rows]
        if task == "STS-B":
            expected = [(*texts, repr(float(number))) for *texts, number in expected]
        assert contents(items) == expected


@needs_shared
def test_a_lone_squad_file_is_split_between_passages():
    told = []
    found = splits("squad", PUBLIC_DATA / "squad" / "xquad.en.json", told)
    train, dev = found.train, found.dev[""]
    assert len({item.id for item in train + dev}) == len(train) + len(dev) == 1190
    assert not {item.texts[0] for item in train} & {item.texts[0] for item in dev}
    assert f"{len(dev)} of 1,190 items are held out" in told[0]


MNLI = "index\tpromptID\tpairID\tgenre\tp1\tp2\tp3\tp4\tsentence1\tsentence2\tlabel1\tgold_label"


@pytest.mark.parametrize(
    ("task", "header", "row", "label"),
    [
        ("MRPC", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", "1\t7\t8\t{}\t{}", "1"),
        ("QQP", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", "0\t1\t2\t{}\t{}\t0", "0"),
        ("QNLI", "index\tquestion\tsentence\tlabel", "0\t{}\t{}\tentailment", "entailment"),
        ("WNLI", "index\tsentence1\tsentence2\tlabel", "0\t{}\t{}\t1", "1"),
        ("MNLI", MNLI, "0\t1\t1n\tfiction\t(\t(\t(\t(\t{}\t{}\tentailment\tneutral", "neutral"),
    ],
)
def test_the_other_glue_layouts_with_their_unpaired_quotation_marks(tmp_path, task, header, row, label):
    pairs = [('"No, he said', "b"), ("c", 'so." Then'), ('"Yes," I said', "null")]
    text = "\n".join([header, *(row.format(*pair) for pair in pairs)]) + "\n"
    for name in ("train", "dev_matched", "dev_mismatched") if task == "MNLI" else ("train", "dev"):
        (tmp_path / f"{name}.tsv").write_text(text)
    (tmp_path / "dev_ids.tsv").write_text("1\t2\n")  # GLUE's download script leaves one beside MRPC
    found = splits(task, tmp_path)
    assert list(found.dev) == (["", "mismatched/"] if task == "MNLI" else [""])
    for items in (found.train, *found.dev.values()):
        assert contents(items) == [(*pair, label) for pair in pairs]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", 'text,label\n"Café, ""bon""",2.5\n007,-1\n', "utf-8"),
        ("a.csv", 'Text;LABEL\r\n"Café, ""bon""";2,5\r\n;\r\n007;-1\r\n', "utf-8-sig"),
        ("a.txt", 'Reviews, 2024\n\nscore\tsentence\n2.50\t"Café, ""bon"""\n -1 \t007\n', "utf-16"),
        ("a.json", '[{"text": "Café, \\"bon\\"", "label": 2.5},\n{"text": "007", "label": "-1"}]', "utf-8"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    found = ItemReader("regression").read(str(tmp_path / name))
    assert contents(found) == [('Café, "bon"', "2.5"), ("007", "-1.0")]


def test_named_columns_and_a_legacy_encoding(tmp_path):
    (file := tmp_path / "a.csv").write_bytes("text,b,a,kind\nx,thé,café,drink\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 2.*cp1252"):
        ItemReader("classification", ("a", "b"), "kind").read(str(file))
    found = ItemReader("classification", ("a", "b"), "kind", "cp1252").read(str(file))
    assert contents(found) == [("café", "thé", "drink")]


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("classification", "review,stars\nx,1\n", "no field 'text'.*'review', 'stars'.*--text-fields"),
        ("classification", "text,stars\nx,1\n", "no field 'label'.*'text', 'stars'.*--label-field"),
        ("classification", "text,label\nx,1\ny,\n", "line 3: it has no label"),
        ("classification", "text,label\nx,y,1\n", "line 2: it has 3 cells"),
        ("classification", "text,label\n", "no items"),
        ("classification", '{"text": null, "label": 1}', "line 1: 'text' is null"),
        ("sst2", "text,label\nx,1\n", "no field 'sentence'.*--task classification"),
        ("regression", "text;label\nx;1,234\n", "line 2: '1,234' has a comma"),
        ("regression", "text;label\nx;1,5\ny;1.234\n", "line 2: '1,5' has a comma"),
        ("regression", "id,text,label\n1,x,2\nTotal,,2\n", "line 3: it has no text"),
        ("regression", "text,label\nx,nan\n", "'nan' is not a number"),
        (
            "choice",
            '{"question": "q", "options": ["a", "b"], "answer": 2}',
            "from A to B, or a number from 0 to 1",
        ),
        ("choice", '{"article": "p", "questions": ["q"], "options": [], "answers": []}', "equally long"),
        ("qa", '{"context": "p", "question": "q"}', "question 'q': it has no label or answer"),
        ("qa", '{"data": [1]}', "each entry of 'data' must be an object"),
    ],
)
def test_a_bad_file_is_refused_by_place(tmp_path, task, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        ItemReader(task).read(str(tmp_path / "rows.csv"))


def test_races_folders_and_flat_rows_give_the_same_items(tmp_path):
    race = {"article": "p", "questions": ["q", "r"], "options": [["a", "b"], ["c", 4]], "answers": ["B", "A"]}
    write(tmp_path / "train" / "high" / "1.txt", [race])
    flat = [
        {"article": "p", "question": "q", "options": ["a", "b"], "answer": "b"},
        {"context": "p", "question": "r", "choices": ["c", "4"], "label": 0},
    ]
    write(tmp_path / "dev" / "middle" / "1.txt", flat)
    found = splits("RACE", tmp_path)
    assert contents(found.train) == contents(found.dev[""]) == [("p", "q", "B"), ("p", "r", "A")]
    assert [item.options for item in found.train] == [item.options for item in found.dev[""]]


def test_squads_nesting_and_flat_rows_give_the_same_items(tmp_path):
    answers = [{"text": "b", "answer_start": 3}, {"text": "a b", "answer_start": 1}]
    qas = [{"id": "1", "question": "q", "answers": answers}, {"id": "2", "question": "r", "answers": []}]
    nested = {"version": "v2.0", "data": [{"title": "t", "paragraphs": [{"context": " a b", "qas": qas}]}]}
    (tmp_path / "train-v2.0.json").write_text(json.dumps(nested, indent=1))
    flat = [
        {
            "id": "1",
            "context": " a b",
            "question": "q",
            "answers": {"text": ["b", "a b"], "answer_start": [3, 1]},
        },
        {"id": "2", "context": " a b", "question": "r", "answers": {"text": [], "answer_start": []}},
    ]
    write(tmp_path / "validation.jsonl", flat)
    found = splits("qa", tmp_path)
    for items in (found.train, found.dev[""]):
        assert contents(items) == [(" a b", "q", "b", "a b"), (" a b", "r", "")]
        assert [(item.id, item.start) for item in items] == [("1", 3), ("2", None)]
    write(tmp_path / "train-v1.1.json", flat)
    with pytest.raises(UserError, match=r"both train-v1.1.json and train-v2.0.json"):
        splits("qa", tmp_path)


def test_a_limit_draws_from_the_whole_file():
    few, more = draw(range(1000), 50), draw(range(1000), 100)
    assert len(few) == 50 and set(few) < set(more) and 15 < sum(index < 500 for index in few) < 35


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"task": "sst3"}, "Did you mean 'sst2'"),
        ({"beams": 2}, "beams is for seq2seq, not for rte"),
        ({"label_field": "y"}, "label_field is for classification"),
        ({"lr": "1e-5,fast"}, "lr.1"),
        ({"seed": []}, "seed"),
    ],
)
def test_settings_that_would_do_nothing_or_make_no_sense_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        FinetuneConfig.parse({"task": "rte", "data": "d", **values})


def test_a_rare_class_is_not_held_out_of_training(tmp_path):
    rows = [{"text": f"t{i}", "label": f"rare {i}" if i < 60 else "common"} for i in range(200)]
    found = splits("classification", write(tmp_path / "all.jsonl", rows))
    assert {item.answers for item in found.dev[""]} == {("common",)}
    assert len(found.train) + len(found.dev[""]) == 200
