"""Tagging: its files, its scorer against seqeval, its windows, and its export."""

import gzip
import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from seqeval import metrics as seqeval

import ambilm
from ambilm.finetuning.catalogue import TASKS, find_files
from ambilm.finetuning.items import Item
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.finetuning.tasks import Setup, task_class
from ambilm.models.config import HeadConfig
from ambilm.objectives import Abilities
from tests.finetuning.samples import FILLER, lines, settings, tuned, write
from tests.models.samples import MODERNBERT, QWEN3
from tests.pipelines.test_tokenizer import KINDS, build
from tests.runs.stored import checkpoint

SENTENCES = [
    (["#", "Zoë", '"', "Ng"], ["O", "B-PER", "O", "B-PER"]),
    (["New", "York", ","], ["B-LOC", "I-LOC", "O"]),
]
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def conll(sentences, line="{}\t{}", between=""):
    blocks = ("".join(line.format(*pair) + "\n" for pair in zip(*each, strict=True)) for each in sentences)
    return f"{between}\n".join(blocks)


def read(path, **options):
    return [
        (list(item.words), list(item.answers)) for item in ItemReader("tagging", **options).read(str(path))
    ]


@pytest.mark.parametrize(
    "content",
    [
        conll(SENTENCES).encode(),
        conll(SENTENCES, between="\t").encode(),
        conll(SENTENCES, between="\n \n").rstrip().replace("\n", "\r\n").encode("utf-16"),
        ("-DOCSTART- -X- -X- O\n\n" + conll(SENTENCES, "{} NNP B-NP {} ")).encode("utf-8-sig"),
        ("# id 1\tdomain=en\n" + conll(SENTENCES, "{} _ _ {}", "\n# text = New York O")).encode(),
        gzip.compress(conll(SENTENCES, "{}   {}").encode(), mtime=0),
    ],
)
@pytest.mark.parametrize("name", ["train.conll", "train.tsv"])
def test_conll_as_it_is_published(tmp_path, content, name):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == SENTENCES


def test_the_hubs_rows_with_named_or_numbered_tags(tmp_path):
    import datasets

    named = write(tmp_path / "named.jsonl", [{"tokens": words, "tags": tags} for words, tags in SENTENCES])
    rows = [
        {"tokens": words, "ner_tags": [*map(NAMES.index, tags)]} for words, tags in [([], []), *SENTENCES]
    ]
    table = datasets.Dataset.from_list(rows).cast_column(
        "ner_tags", datasets.Sequence(datasets.ClassLabel(names=NAMES))
    )
    table.to_parquet(tmp_path / "hub.parquet")
    table.save_to_disk(tmp_path / "saved")
    numbered = write(tmp_path / "numbered.jsonl", rows)
    assert read(named) == read(tmp_path / "hub.parquet") == read(tmp_path / "saved") == SENTENCES
    assert read(numbered, tags=NAMES) == SENTENCES
    with pytest.raises(ambilm.UserError, match=r"line 2: the tag 0 is a number.*--tags"):
        read(numbered)
    with pytest.raises(ambilm.UserError, match="line 3: it has the tag 3, but --tags names only 3"):
        read(numbered, tags=NAMES[:3])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"a\tO\nb\n", "line 2: it has 1 columns, and line 1 has 2"),
        (b"a\tO\n\nb\tPER\n", "line 3: 'PER' is not a tag"),
        (b"a\nb\n", "line 1: it has no label"),
        (b"a\tO\nZo\xeb\tO\n", "line 2: the text is not valid UTF-8"),
        (b"1\ta\tB-X\tO\n2\tb\tO\tO\n", "line 1: the first column counts the words"),
        (b'{"tokens": ["a", "b"], "tags": ["O"]}\n', "line 1: it has 2 words and 1 tags"),
        (b"0\ta\tB-X\n1\tb\tO\n", "line 1: the first column counts the words"),
        (b"Word,Tag\na,O\nb,B-X\n", "commas between its columns"),
        (b"a\tB-X 0.9\n", "line 1: 'B-X 0.9' is not a tag"),
        (b"a\tB-X,B-Y\n", "line 1: 'B-X,B-Y' is not a tag"),
        (b"\n\n", "There are no items"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, problem):
    (tmp_path / "train").write_bytes(content)
    with pytest.raises(ambilm.UserError, match=problem):
        read(tmp_path / "train")


def test_columns_by_number_and_files_by_a_word_in_their_name(tmp_path):
    for name in ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated", "constrain.txt"):
        (tmp_path / name).write_text("1\ta\tB-X\tO\n2\tb\tO\tO\n")
    train, dev = find_files("tagging", str(tmp_path), None)
    assert (train, dev) == (str(tmp_path / "wnut17train.conll"), {"": str(tmp_path / "emerging.dev.conll")})
    (other := tmp_path / "biobert").mkdir()
    for name in ("train.tsv", "train_dev.tsv", "devel.tsv"):
        (other / name).touch()
    assert find_files("tagging", str(other), None) == (
        str(other / "train.tsv"),
        {"": str(other / "devel.tsv")},
    )
    assert read(train, text_fields=("2",), label_field="3") == [(["a", "b"], ["B-X", "O"])]


@pytest.mark.parametrize("letters", ["BI", "BIES"])
def test_the_scores_are_seqevals_also_for_tags_out_of_order(letters):
    rng, tags = (
        random.Random(0),
        ["O", "O", *(f"{letter}-{kind}" for letter in letters for kind in ("x", "y-z"))],
    )
    right = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(300)]
    given = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in each] for each in right]
    for name, metric in TASKS["tagging"].metrics.items():
        assert metric.measure(given, right).value == pytest.approx(
            getattr(seqeval, f"{name}_score")(right, given)
        )
    samples = np.random.default_rng(0).integers(300, size=(100, 300))
    with warnings.catch_warnings(action="ignore"):
        spread = np.std([seqeval.f1_score([right[i] for i in s], [given[i] for i in s]) for s in samples])
    assert TASKS["tagging"].metrics["f1"].measure(given, right).stderr == pytest.approx(spread, rel=0.2)
    nothing_found = TASKS["tagging"].metrics["precision"].measure([["O"]], [["B-x"]])
    assert (nothing_found.value, nothing_found.stderr) == (0, 0)


@pytest.mark.parametrize("stride", [None, 1, 10])
@pytest.mark.parametrize("kind", KINDS)
def test_each_word_is_tagged_once_at_its_first_token(kind, stride):
    tokenizer, rng = build(kind), random.Random(0)
    words = rng.choices(["uncat", "a", "é", "the", "!", "x" * 25], k=40)
    tags = [f"B-{index}" for index in range(40)]
    item = Item("here", (" ".join(words),), tuple(tags), words=tuple(words))
    task = task_class("tagging")(
        Setup(task="tagging", texts=1, max_length=12, stride=stride), tokenizer, Abilities()
    )
    task = task.fitted([item])
    [rows], found = task.encode([item]).rows, []
    for example in (task.example(row, "bidirectional") for row in rows):
        assert len(example) <= 12
        targets = example.targets["tag"]
        found += zip(example.tokens[targets.at[:, 0]].tolist(), targets.label.tolist(), strict=True)
    assert [task.setup.labels[label] for _, label in found] == tags
    whole = tokenizer._backend.encode(item.texts[0], add_special_tokens=False)
    assert [token for token, _ in found] == [whole.ids[whole.word_ids.index(word)] for word in range(40)]


@pytest.mark.parametrize("stride", [None, 1, 10])
@pytest.mark.parametrize("kind", KINDS)
def test_under_causal_attention_each_word_is_tagged_once_when_it_has_been_read(kind, stride):
    tokenizer, rng = build(kind), random.Random(0)
    words = rng.choices(["uncat", "a", "é", "the", "!", "x" * 25], k=40)
    item = Item("here", (" ".join(words),), tuple(f"B-{index}" for index in range(40)), words=tuple(words))
    setup = Setup(task="tagging", texts=1, max_length=12, stride=stride)
    task = task_class("tagging")(setup, tokenizer, Abilities()).fitted([item]).under("causal")
    whole, tagged = tokenizer._backend.encode(item.texts[0], add_special_tokens=False), []
    for row in task.encode([item]).rows[0]:
        example = task.example(row, "causal")
        assert len(example) <= 12
        for [slot], label in zip(example.targets["tag"].at, example.targets["tag"].label, strict=True):
            tagged.append(int(task.setup.labels[label][2:]))
            pieces = [id for id, word in zip(whole.ids, whole.word_ids, strict=True) if word == tagged[-1]][
                -10:
            ]
            assert example.tokens[: slot + 1][-len(pieces) :].tolist() == pieces
    assert tagged == list(range(40))


def test_a_word_that_the_tokenizer_drops_is_counted():
    item = Item("here", ("a \u200b b",), ("O", "O", "B-x"), words=("a", "\u200b", "b"))
    task = task_class("tagging")(
        Setup(task="tagging", texts=1, max_length=12), build("wordpiece"), Abilities()
    )
    encoded = task.fitted([item]).encode([item])
    assert encoded.cuts == {"word": 1} and encoded.rows[0][0].words.tolist() == [0, 2]


def sentence(rng, scheme):
    words, tags = [], []
    for _ in range(rng.randint(1, 12)):
        more = rng.choice([[rng.choice(FILLER)]] * 3 + [["dog"], ["river", "garden"]])
        words += more
        tags += scheme.get(more[0], ["O"])
    return words, tags


@pytest.mark.parametrize(("objective", "attention"), [("bert", "bidirectional"), ("nxtuni", "causal")])
def test_it_is_learnt_and_the_export_gives_the_same_tags(barely_trained, tmp_path, objective, attention):
    rng, bio = random.Random(0), {"dog": ["B-PET"], "river": ["B-LOC", "I-LOC"]}
    bioes = {"dog": ["S-PET"], "river": ["B-LOC", "E-LOC"]}
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text(conll([sentence(rng, bio) for _ in range(40)]))
    (data / "dev.txt").write_text(conll(dev := [sentence(rng, bioes) for _ in range(23)]))
    trained_on = [words for words, _ in read(data / "train.txt")]
    config = settings("tagging", data, attention=attention, epochs=4, max_length=16)
    result = tuned(barely_trained(objective), config, tmp_path / "out", ranks=1 + (objective == "bert"))
    predicted = [line["prediction"] for line in lines(tmp_path / "out/predictions.jsonl")]
    unseen = [
        (tags, ours) for (words, tags), ours in zip(dev, predicted, strict=True) if words not in trained_on
    ]
    assert result["metrics"]["f1"] == pytest.approx(seqeval.f1_score(*map(list, zip(*unseen, strict=True))))
    assert result["metrics"]["f1"] > 0.9

    alone = ambilm.Predictor(tmp_path / "out").predict("the river garden sees a dog")
    assert [(each["type"], each["text"]) for each in alone["entities"]] == [
        ("LOC", "river garden"),
        ("PET", "dog"),
    ]
    exported = ambilm.export(tmp_path / "out", tmp_path / "hf")
    assert exported.architecture.endswith("ForTokenClassification") and not exported.left_out
    inputs = transformers.AutoTokenizer.from_pretrained(exported.path)(
        " ".join(alone["words"]), return_tensors="pt"
    )
    model = transformers.AutoModelForTokenClassification.from_pretrained(exported.path)
    with torch.no_grad():
        chosen = model(**inputs).logits[0].argmax(1).tolist()
    spans, card = map(inputs.word_to_tokens, range(6)), (exported.path / "README.md").read_text()
    slots = [span.end - 1 if attention == "causal" else span.start for span in spans]
    assert [model.config.id2label[chosen[at]] for at in slots] == alone["prediction"]
    assert ("its last token" in card) == ("pipeline_tag" not in card) == (attention == "causal")


@pytest.mark.parametrize(
    ("presets", "attention", "architecture"),
    [
        (["bert-base"], "causal", "Bert"),
        (["nxtuni"], "bidirectional", "MegatronBert"),
        (["mskbi"], "causal", "GPT2"),
        (
            ["nxtuni", {"model": {"positions": "rotary", "norm": "rms", "activation": "swiglu"}}],
            "causal",
            "Llama",
        ),
        (
            ["mskbi", {"model": {"positions": "rotary", "norm": "rms", "activation": "swiglu"}}],
            "bidirectional",
            "EuroBert",
        ),
        ([QWEN3], "bidirectional", "Qwen3"),
        ([MODERNBERT], "bidirectional", "ModernBert"),
        (["xlnet-base"], "bidirectional", "XLNet"),
    ],
)
def test_every_family_exports_a_tagger_that_can_be_read_back(tmp_path, presets, attention, architecture):
    """`export` itself compares each token's logits with transformers'."""
    finetuned = {"attention": attention, "setup": {"task": "tagging", "labels": NAMES}}
    stored = checkpoint(
        tmp_path / "ours", *presets, heads={"tag": HeadConfig(kind="tag", classes=5)}, finetuned=finetuned
    )
    first = ambilm.export(stored, tmp_path / "hf")
    again = ambilm.export(first.path, tmp_path / "again")
    assert first.architecture == again.architecture == f"{architecture}ForTokenClassification"
    assert transformers.AutoConfig.from_pretrained(again.path).id2label == dict(enumerate(NAMES))
