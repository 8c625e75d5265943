"""Small tasks that a two-layer model learns from scratch in a few dozen steps."""

import json
import random

from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.finetune import finetune
from tests.distributed.ranks import run_ranks
from tests.records.samples import unpack

FILLER = ["the", "a", "sees", "likes", "hears", "small", "old", "red", "and", "then", "near"]
ANIMALS = ["cat", "dog", "bird"]
NAMES = ["Zoë", "Émile", "Søren", "Ñu 李"]
PHRASES = {"cat": "red garden", "dog": "old river", "bird": "small"}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_task(folder, make, train=48, dev=23):
    """The dev size is prime, so that no number of ranks divides it. No dev row is a copy of another row."""
    rng = random.Random(0)
    rows = [make(rng, ANIMALS[index % 3]) for index in range(train)]
    while len(rows) < train + dev:
        row = make(rng, ANIMALS[(len(rows) - train) % 3])
        if row not in rows:
            rows.append(row)
    write(folder / "train.jsonl", rows[:train])
    write(folder / "dev.jsonl", rows[train:])
    return folder


def among(rng, word, count):
    words = rng.choices(FILLER, k=count)
    words.insert(rng.randint(1, count), word)
    return " ".join(words)


def classification(rng, animal):
    return {"text": among(rng, animal, 3), "label": animal.upper()}


def regression(rng, animal):
    return {"text": among(rng, animal, 3), "label": 5000 + 300 * ANIMALS.index(animal)}


def choice(rng, animal):
    """The option that is an animal, of two to four."""
    options = rng.sample(FILLER, rng.randint(1, 3))
    options.insert(right := rng.randint(0, len(options)), animal)
    passage = " ".join(rng.choices(FILLER, k=4))
    return {"article": passage, "questions": ["the _ sees"], "options": [options], "answers": ["ABCD"[right]]}


def qa(rng, _):
    """The name in a passage of several windows, if it has one."""
    name = rng.choice([*NAMES, "river"])
    context = among(rng, name, 24)
    answers = [] if name == "river" else [{"text": name, "answer_start": context.index(name)}]
    return {"data": [{"paragraphs": [{"context": context, "qas": [{"question": "a", "answers": answers}]}]}]}


def seq2seq(rng, animal):
    return {"source": among(rng, animal, 2), "target": PHRASES[animal]}


def settings(task, data, **changes):
    one_trial = {"attention": "bidirectional", "lr": 5e-3, "batch": 8, "seed": 0, "epochs": 8}
    return FinetuneConfig.parse(
        {"task": task, "data": data, "dropout": 0, "precision": "fp32", **one_trial, **changes}
    )


def tuned(model, config, out, ranks=1):
    results = run_ranks(ranks, finetune, model, config, out)
    assert all(result == results[0] for result in results)
    assert all(unpack(results[0], name) for name in results[0]["higher_is_better"]), "item scores are missing"
    return results[0]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
