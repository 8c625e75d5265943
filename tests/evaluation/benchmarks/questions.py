"""Made-up questions in each benchmark's own layout, and the same as the hub gives them to lm-eval."""

import csv
import json
from pathlib import Path

import lm_eval

from tests.corpora import WORDS

_TASK_FILES = {
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "storycloze": "storycloze/storycloze_2016.yaml",
    "record": "super_glue/record/default.yaml",
}
BENCHMARKS = [*_TASK_FILES]
COUNT = 12


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    return path


def write_benchmark(folder, name):
    """The publisher's file, and a task that is lm-eval's own but for reading the hub's rows from disk."""
    published, hub = zip(*(_ROWS[name](index, *_phrases(index)) for index in range(COUNT)), strict=True)
    file = write_rows(folder / f"{name}.{'csv' if name == 'storycloze' else 'jsonl'}", published)
    if name == "piqa":
        (folder / "piqa-labels.lst").write_text("".join(f"{row['label']}\n" for row in hub))
    rows = str(write_rows(folder / f"{name}-hub.jsonl", hub))
    files = dict.fromkeys(("train", "validation", "test"), rows)
    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / _TASK_FILES[name]),
        "task": name,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task))
    return str(file), str(folder / f"{name}.yaml")


def _phrases(index):
    def phrase(k):
        return " ".join(WORDS[(index * (k + 2) + 3 * k + j) % len(WORDS)] for j in range(1 + (index + k) % 3))

    return f"{WORDS[index]} {phrase(0)}", [phrase(k) + "s" * (k - 1) for k in range(1, 5)]


def _piqa(index, stem, options):
    row = {"goal": stem, "sol1": options[0], "sol2": options[1]}
    return row, row | {"label": index % 2}


def _winogrande(index, stem, options):
    row = {"sentence": f"{stem} so _ sees it.", "option1": options[0], "option2": options[1]}
    return (row | {"answer": str(1 + index % 2)},) * 2


def _openbookqa(index, stem, options):
    choices = [{"text": text, "label": label} for text, label in zip(options, "ABCD", strict=True)]
    answer = {"answerKey": "ABCD"[index % 4]}
    hub = {"question_stem": stem, "choices": {"text": options, "label": [*"ABCD"]}}
    return {"question": {"stem": stem, "choices": choices}} | answer, hub | answer


def _hellaswag(index, stem, options):
    endings = [f"{option} [title] and [step] then" for option in options]
    row = {"activity_label": "Cat", "ctx_a": f"[header] {stem}", "ctx_b": "the DOG", "endings": endings}
    return row | {"label": index % 4}, row | {"label": str(index % 4)}


def _storycloze(index, stem, options):
    story, answer = [f"{stem}.", "A cat, old.", "A dog.", "Then."], 1 + index % 2
    published = {f"InputSentence{n + 1}": sentence for n, sentence in enumerate(story)}
    published |= {f"RandomFifthSentenceQuiz{n + 1}": options[n] for n in range(2)}
    hub = {f"input_sentence_{n + 1}": sentence for n, sentence in enumerate(story)}
    hub |= {f"sentence_quiz{n + 1}": options[n] for n in range(2)}
    return published | {"AnswerRightEnding": answer}, hub | {"answer_right_ending": answer}


def _record(index, stem, options):
    names, query = ["Cats", "Dog", "Bird"], f"@placeholder {options[0]}"
    text = f"Cats {stem} Dog\n@highlight\nBird and Dog"
    spans = [{"start": text.index(name), "end": text.index(name) + len(name) - 1} for name in names]
    answers = [names[index % 3], names[index % 2]]
    questions = [{"query": query, "answers": [{"text": answer} for answer in answers]}]
    hub = {"passage": text, "query": query, "entities": names, "answers": answers}
    return {"passage": {"text": text, "entities": spans}, "qas": questions}, hub


_ROWS = dict(
    zip(BENCHMARKS, (_piqa, _winogrande, _openbookqa, _hellaswag, _storycloze, _record), strict=True)
)
