"""From items to examples, with no model."""

import itertools
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from ambilm.errors import UserError
from ambilm.finetuning.items import Item
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.finetuning.tasks import Setup, task_class
from ambilm.objectives import objective_from
from ambilm.pipelines.tokenizer import Tokenizer
from tests.corpora import make_tokenizer
from tests.finetuning.test_reading import needs_shared
from tests.paths import PUBLIC_DATA

BYTES = make_tokenizer()
PASSAGE = "  Le 🙂 garçon voit Zoë près du café à São Paulo et 李雷 boit un thé glacé"


def word_pieces():
    """As uncased BERT's: it strips accents and white space, so its tokens do not spell the text."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    special = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=50, special_tokens=special, show_progress=False)
    backend.train_from_iterator([PASSAGE], trainer)
    return Tokenizer(backend)


def task_for(name, items, objective="bert", tokenizer=BYTES, max_length=32, **setup):
    setup = Setup(task=name, texts=len(items[0].texts), max_length=max_length, **setup)
    return task_class(name)(setup, tokenizer, objective_from(objective).abilities()).fitted(items)


def example_of(task, item, attention="bidirectional", seed=0):
    return task.example(task.encode([item]).rows[0][0], attention, np.random.default_rng(seed))


def pointed_at(task, window):
    """The text that a model would answer if it were sure of the window's own labels."""
    first, last = np.eye(len(window.tokens) + 1)[list(window.answer)]
    _, start, end = task._best_span(window, first, last)
    return window.passage[start:end].strip()


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
@pytest.mark.parametrize("objective", ["nxtuni", "mskbi", "bert", "spanbert", "unilm", "xlnet", "diffusion"])
def test_the_head_reads_a_special_slot_that_sees_the_whole_pair(objective, attention):
    item = Item("here", ("the cat <mask> sees " * 9, "a dog"), ("entailment",))
    task = task_for("rte", [item], objective)
    example = example_of(task, item, attention)
    ((slot,),), everything = example.targets["classifier"].at, np.ones((32, 32), bool)
    assert np.array_equal(example.visible(), np.tril(everything) if attention == "causal" else everything)
    assert example.visible()[slot].all() and example.tokens[slot] in BYTES.vocabulary.special
    assert "a dog" in BYTES.decode(example.tokens) and BYTES.vocabulary.mask not in example.tokens
    assert list(task.encode([item, replace(item, texts=("a", "a"))]).warnings("dev", task.setup)) == [
        "warning: 1 of 2 dev items are cut to fit 32 tokens."
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Good", "bad", "good"], "row 2: the label 'good' would be another class than 'Good'"),
        (["1", "0", "1.0"], "'1.0' would be another class than '1'"),
        (["a", "a"], "Every training item has the label 'a'"),
        ([f"{i}.5" for i in range(30)], "30 different labels.*regression"),
    ],
)
def test_labels_that_are_probably_a_mistake_are_refused(labels, message):
    with pytest.raises(UserError, match=message):
        task_for("classification", [Item(f"row {i}", ("a",), (label,)) for i, label in enumerate(labels)])


def test_a_dev_item_must_be_like_the_training_items():
    task = task_for("classification", [Item("row", ("a",), (label,)) for label in ("good", "bad")])
    with pytest.raises(UserError, match=r"dev 3: the label 'god'.*Did you mean 'good'"):
        task.encode([Item("dev 3", ("a",), ("god",))])
    with pytest.raises(UserError, match="dev 3: it has 2 texts"):
        task.encode([Item("dev 3", ("a", "b"), ("good",))])


def test_options_fill_the_blank_survive_a_cut_and_do_not_see_one_another():
    item = Item("here", ("the cat sees " * 20, "a _ likes"), ("B",), ("dog", "small bird"))
    task = task_for("choice", [item])
    example = example_of(task, item, "causal")
    (at,), texts = example.targets["choice"].at, [example.tokens[example.document == i] for i in (0, 1)]
    passages, statements = zip(*(BYTES.decode(text).split("</s>")[:2] for text in texts), strict=True)
    assert statements == ("a dog likes", "a small bird likes") and passages[0] == passages[1]
    assert np.array_equal(example.visible()[at], example.document == np.array([[0], [1]]))
    assert max(map(len, texts)) == 32 and example.targets["choice"].label == [1]
    assert task.encode([item]).cuts == {"text": 1}


def test_an_option_at_the_start_of_a_long_question_survives_the_cut():
    item = Item("here", ("the cat sees " * 20, "a _ likes" + " the old river" * 20), ("B",), ("dog", "bird"))
    [[row]] = task_for("choice", [item]).encode([item]).rows
    assert [BYTES.decode(tokens).split()[0] for tokens in row.statements] == ["dog", "bird"]


def test_a_model_that_was_saved_without_that_rule_keeps_the_end_of_a_long_question():
    item = Item("here", ("the cat sees " * 20, "a _ likes" + " the old river" * 20), ("B",), ("dog", "bird"))
    task = task_for("choice", [item])
    stored = Setup(**task.setup.model_dump(exclude={"keeps_option"}))
    [[row]] = type(task)(stored, task.tokenizer, task.abilities).encode([item]).rows
    assert all(BYTES.decode(tokens).endswith("old river") for tokens in row.statements)


def test_options_that_tie_are_not_chosen_by_their_place():
    items = [Item("here", ("a", "b"), ("A",), options) for options in (("cat", "dog"), ("dog", "cat"))]
    task = task_for("choice", items)
    letters = [task._prediction(rows, np.zeros((1, 2)))["prediction"] for rows in task.encode(items).rows]
    assert sorted(letters) == ["A", "B"]


@pytest.mark.parametrize("objective", ["nxtuni", "bert", "xlnet"])
def test_under_causal_attention_both_ends_of_an_answer_are_judged_after_it_was_read(objective):
    item = Item("here", (PASSAGE, "who"), ("São Paulo",), start=PASSAGE.index("São"))
    task = task_for("qa", [item], objective, max_length=100).under("causal")
    example = example_of(task, item, "causal")
    start, end = example.targets["start"], example.targets["end"]
    first, last = start.at[0, start.label[0]], end.at[0, end.label[0]]
    assert BYTES.decode(example.tokens[first : last + 1]).strip() == "São Paulo"
    assert start.at[0, 0] == last and example.visible()[last, : last + 1].all()
    assert "who" in BYTES.decode(example.tokens[:first])


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("tokenizer", [BYTES, word_pieces()], ids=["bytes", "word pieces"])
def test_every_answer_comes_back_from_every_window_that_holds_it(tokenizer, form):
    passage = unicodedata.normalize(form, PASSAGE)
    words = passage.split()
    answers = [*words, *(" ".join(pair) for pair in itertools.pairwise(words[2:]))]
    items = [
        Item("here", (passage, "a"), (answer,), start=f"{passage} ".index(f" {answer} ") + 1)
        for answer in answers
    ]
    task = task_for("qa", items, tokenizer=tokenizer, max_length=28, stride=3)
    encoded = task.encode(items)
    assert not encoded.cuts
    for answer, windows in zip(answers, encoded.rows, strict=True):
        holding = [window for window in windows if window.answer[0]]
        assert {pointed_at(task, window) for window in holding} == {answer}
        for window in holding:
            example = task.example(window, "causal")
            first, last = (
                example.targets[head].at[0, example.targets[head].label[0]] for head in ("start", "end")
            )
            assert np.array_equal(
                example.tokens[first : last + 1], window.tokens[window.answer[0] - 1 : window.answer[1]]
            )
            assert len(example) <= 28
    assert not encoded.rows[0][-1].answer[0] and not encoded.rows[-1][0].answer[0]


@needs_shared
def test_squads_answers_are_found_or_counted_as_lost():
    items = ItemReader("qa").read(str(PUBLIC_DATA / "squad" / "xquad.en.json"))[:400]
    task = task_for("qa", items, max_length=160)
    encoded, lost = task.encode(items), 0
    for item, windows in zip(items, encoded.rows, strict=True):
        found = {pointed_at(task, window) for window in windows if window.answer[0]}
        assert all(item.answers[0] in text and len(text) <= len(item.answers[0]) + 3 for text in found)
        lost += not found
    assert 0 < lost == encoded.cuts["window"] < 40


def test_an_offset_in_bytes_is_refused():
    item = Item("q7", ("café au lait", "a"), ("lait",), start=9)
    with pytest.raises(
        UserError, match="q7: the answer 'lait' has the answer_start 9, but it first occurs at 8"
    ):
        task_for("qa", [item])


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
@pytest.mark.parametrize(
    "objective", ["nxtuni", "hybpre", "mskbi", "bert", "unilm", "xlnet", "mntp", "diffusion"]
)
def test_no_seq2seq_target_sees_itself_or_what_follows(objective, attention):
    item = Item("here", ("the cat sees",), ("a small bird hears",))
    task = task_for("seq2seq", [item], objective)
    (row,), stops = task.encode([item]).rows[0], 0
    for seed in range(8):
        example = example_of(task, item, attention, seed)
        targets, visible = example.targets["token"], example.visible()
        first = example.inputs - len(row.target)
        assert visible[0, 1] == (attention == "bidirectional") and not visible[:first, first:].any()
        for (slot,), label in zip(targets.at, targets.label, strict=True):
            seen, index = example.tokens[first:][visible[slot, first:]], row.target.tolist().index(label)
            assert visible[slot, :first].all() and not set(seen) & set(row.target[index:])
        stops += row.target[-1] in targets.label
    assert stops and row.target[-1] in BYTES.vocabulary.special


def test_a_cut_target_is_counted_and_does_not_teach_stopping():
    item = Item("here", ("the cat sees " * 20,), ("a small bird hears",))
    task = task_for("seq2seq", [item], "nxtuni", max_answer=2)
    assert task.encode([item]).cuts == {"text": 1, "answer": 1}
    assert BYTES.decode(example_of(task, item).targets["token"].label) == "a small"
