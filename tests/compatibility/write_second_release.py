"""Write `second_release/` and `expected/second_release.json`, with the code of commit c5c86df.

They record a release, so a failing test is never a reason to write them again. To add a case, run this from
the repository's root with that commit first on the path, and commit only what is new:

    git worktree add ../second c5c86df
    PYTHONPATH=../second python tests/compatibility/write_second_release.py
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

from ambilm.evaluation.item_scores import unpack

import ambilm
from ambilm.finetuning.trainer import Trainer
from ambilm.runs.folder import Run

# The released checkout has a `tests` package of its own, which would hide this one.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.compatibility import programs, second_programs
from tests.compatibility.snapshots import (
    EXPECTED,
    PLACEHOLDER,
    RELEASED,
    SECOND_RELEASE,
    replace_in_text_files,
)


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_sources(root):
    """Take the first release's, and make the other kinds of input from them."""
    for name in ("texts.jsonl", "questions.jsonl"):
        shutil.copy(RELEASED / name, root)
    shutil.copytree(RELEASED / "labelled", root / "labelled")
    labelled = read_jsonl(root / "labelled" / "train.jsonl")
    write_jsonl(root / "test.jsonl", [row | {"text": f"Then {row['text']}"} for row in labelled[:9]])
    texts = [row["text"] for row in labelled]
    pairs = [{"sentence1": texts[i], "sentence2": texts[i + 1], "score": i % 5} for i in range(10)]
    write_jsonl(root / "pairs.jsonl", pairs)

    (root / "search" / "qrels").mkdir(parents=True)
    documents = sorted(set(texts))[:14]
    write_jsonl(root / "search/corpus.jsonl", [{"_id": f"d{i}", "text": t} for i, t in enumerate(documents)])
    write_jsonl(
        root / "search/queries.jsonl", [{"_id": f"q{i}", "text": documents[i][:14]} for i in range(8)]
    )
    judgments = "".join(f"q{i}\td{i}\t1\n" for i in range(8))
    (root / "search/qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgments}")


@contextlib.contextmanager
def stopped_at_call(owner, method, count):
    """Send the signal that SLURM sends before a time limit, as `method` is called for that time."""
    original, calls = getattr(owner, method), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == count:
            signal.raise_signal(signal.SIGUSR1)
        return original(*arguments)

    with mock.patch.object(owner, method, counted), contextlib.suppress(ambilm.Interrupted):
        yield
        sys.exit("It finished in spite of the signal.")


def write_files(root):
    write_sources(root)
    programs.prepare(root, "documents", root / "documents")
    options = {"seq_len": 32, "holdout": 0.1, "workers": 1, "quiet": True}
    ambilm.prepare(root / "test.jsonl", root / "others", tokenizer=root / "documents/tokenizer", **options)
    for name in second_programs.RUNS:
        ambilm.train(second_programs.run_config(root, name), root / name)
        for config in second_programs.evaluations(root).values():
            result = ambilm.evaluate(root / name, config)
            if (name, config.name) == ("fork", "perplexity"):
                (root / "printed.json").write_text(json.dumps(result) + "\n")
    ambilm.evaluate(root / "finished", second_programs.Lengths(name="plugin"))
    with stopped_at_call(Run, "append_metrics", 5):
        ambilm.train(second_programs.run_config(root, "stopped"), root / "stopped")
    second_programs.finetune(root, "tuned")
    with stopped_at_call(Trainer, "step", 8 + 3):
        second_programs.finetune(root, "half-tuned")
    second_programs.overlap(root, root / "overlap.json")


def store(root):
    """Copy `root` to `second_release/`, without the name of this machine or of any folder on it."""
    shutil.rmtree(SECOND_RELEASE, ignore_errors=True)
    shutil.copytree(root, SECOND_RELEASE)
    replace_in_text_files(SECOND_RELEASE, str(root), PLACEHOLDER)
    host = socket.gethostname()
    for lock in SECOND_RELEASE.rglob(".lock"):
        lock.write_text(lock.read_text().replace(host, "released"))
    local = [str(each) for each in (root.parent, Path(ambilm.__file__).parents[1], sys.prefix)]
    for file in filter(Path.is_file, SECOND_RELEASE.rglob("*")):
        for text in local:
            if text.encode() in file.read_bytes():
                sys.exit(f"{file} names {text}.")


def item_scores(file):
    """Every item score of a stored result, as that release read it."""
    result, found = json.loads(file.read_text()), {}
    for metric in result["higher_is_better"]:
        scores = vars(unpack(result, metric))
        found[metric] = {key: getattr(value, "tolist", lambda v=value: v)() for key, value in scores.items()}
    return found


def write_expected(root):
    files = [*sorted(root.glob("*/evaluations/*.json")), root / "tuned/result.json", root / "printed.json"]
    ambilm.train(second_programs.run_config(root, "stopped"), root / "uninterrupted")
    values = {
        "corpora": {name: programs.inspect(root / name) for name in ("documents", "others")},
        "item scores": {str(file.relative_to(root)): item_scores(file) for file in files},
        "comparisons": {
            name: ambilm.compare(root / "finished", root / name) for name in ("fork", "printed.json")
        },
        "answers": {
            "uninterrupted": programs.metrics(root / "uninterrupted"),
            "predict": second_programs.predict(root),
        },
    }
    groups = []
    for group, entries in values.items():
        lines = ",".join(f"\n    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        groups.append(f"  {json.dumps(group)}: {{{lines}\n  }}")
    text = "{\n" + ",\n".join(groups) + "\n}\n"
    (EXPECTED / "second_release.json").write_text(text.replace(str(root), PLACEHOLDER))


if __name__ == "__main__":
    if ambilm.__version__ != "0.1.0":
        sys.exit("Put commit c5c86df first on the path.")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "files").resolve()
        folder.mkdir()
        write_files(folder)
        store(folder)
        write_expected(folder)
