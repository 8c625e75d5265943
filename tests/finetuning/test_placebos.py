"""Under either attention, each kind of task scores near 1 if its input tells the labels, and else at chance.

The two words that decide differ only in their last token.
"""

import random
import string

import pytest

from ambilm.finetuning.catalogue import TASKS
from tests.finetuning.samples import FILLER, settings, tuned, write

WORDS = ("zq", "zx")
ATTENTIONS = ("causal", "bidirectional")


def padded(rng, *phrases):
    words = [*rng.choices(FILLER[2:], k=3), *phrases]
    rng.shuffle(words)
    return " ".join(["so", *words])


# Each makes a row that shows the word `shown`, and whose label is that of the word `meant`.


def classification(rng, shown, meant):
    return {"text": f"{padded(rng)} {WORDS[shown]}", "label": meant}


def choice(rng, shown, meant):
    options = [WORDS[shown], WORDS[1 - shown]]
    return {"article": padded(rng), "question": "the", "options": options, "answer": meant}


def qa(rng, shown, meant):
    context = padded(rng, *(f"the {word}" for word in WORDS))
    answer = f"the {WORDS[shown != meant]}"
    return {
        "context": context,
        "question": "a",
        "answers": [{"text": answer, "answer_start": context.index(answer)}],
    }


def seq2seq(rng, shown, meant):
    return {"source": f"{padded(rng)} {WORDS[shown]}", "target": ("red", "old")[meant]}


def tagging(rng, shown, meant):
    words = [*padded(rng).split(), WORDS[shown]]
    return {"tokens": words, "tags": [("B-X", "B-Y")[meant] if word in WORDS else "O" for word in words]}


ROWS = {
    "classification": classification,
    "regression": classification,
    "choice": choice,
    "qa": qa,
    "seq2seq": seq2seq,
    "tagging": tagging,
}
CHANCE = dict.fromkeys(ROWS, 0.5) | {"regression": 0.0}


def write_rows(folder, task, learnable):
    rng = random.Random(0)
    for name, count in ("train", 64), ("dev", 120):
        shown = rng.choices((0, 1), k=count)
        meant = shown if learnable else rng.choices((0, 1), k=count)
        write(folder / f"{name}.jsonl", [ROWS[task](rng, *pair) for pair in zip(shown, meant, strict=True)])


def write_pairs(folder, learnable):
    """A pair ends in the same one of ten digits, if it can be learnt. Dev has each digit once."""
    rng = random.Random(0)
    for name, copies in ("train", 16), ("dev", 1):
        rows = []
        for digit in string.digits * copies:
            other = digit if learnable else rng.choice(string.digits)
            anchor, match = rng.sample(FILLER, 2)
            rows.append({"anchor": f"{anchor} z{digit}", "positive": f"{match} z{other}"})
        write(folder / f"{name}.jsonl", rows)


def headlines(model, folder, task, learnable):
    """The headline and its standard error under each attention, and the baseline."""
    write_pairs(folder, learnable) if task == "contrastive" else write_rows(folder, task, learnable)
    epochs = {"seq2seq": 8, "contrastive": 4}.get(task, 6) if learnable else 2
    result = tuned(model, settings(task, folder, attention=ATTENTIONS, epochs=epochs), folder / "out")
    names = [f"{attention}/{TASKS[task].headline}" for attention in ATTENTIONS]
    scores = [(result["metrics"][name], result["metrics"][f"{name}_stderr"]) for name in names]
    return scores, result["baselines"].get(names[0])


def test_no_kind_of_task_is_left_out():
    assert {*ROWS, "contrastive"} == {task.kind for task in TASKS.values()}


@pytest.mark.parametrize("task", [*ROWS, "contrastive"])
def test_labels_that_the_input_tells_are_learnt(barely_trained, tmp_path, task):
    scores, _ = headlines(barely_trained("nxtuni"), tmp_path, task, learnable=True)
    assert min(value for value, _ in scores) > 0.9, scores


@pytest.mark.parametrize("task", [*ROWS, "contrastive"])
def test_labels_that_are_independent_of_the_input_score_no_better_than_chance(barely_trained, tmp_path, task):
    scores, baseline = headlines(barely_trained("nxtuni"), tmp_path, task, learnable=False)
    chance = CHANCE[task] if task in CHANCE else baseline["value"]
    for value, stderr in scores:
        assert value <= chance + 3 * stderr
        if task in ("classification", "regression", "choice"):  # the others may also give no proper answer
            assert value >= chance - 3 * stderr
