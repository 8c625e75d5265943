"""Write `released/` and `expected/`, with the released code.

They record release 0.1.0 (commit 9eeca77), so a failing test is never a reason to write them again. To add a
case, run this from the repository's root with that commit first on the path, and commit only what is new:

    git worktree add ../released 9eeca77
    PYTHONPATH=../released python tests/compatibility/write_released.py [files] [batches] [interface]

`batches` needs the two imports of private.py changed to that commit's modules, and a list in place of
`CorpusMix`. With no argument it writes all three.
`files` differs each time in clock readings, and may differ in the step at which the runs stop.
"""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import ambilm

# The released checkout has a `tests` package of its own, which would hide this one.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.compatibility import batches, interface, programs
from tests.compatibility.snapshots import EXPECTED, PLACEHOLDER, RELEASED, replace_in_text_files, restore

COMMIT = "9eeca77"
CHECKOUT = Path(ambilm.__file__).resolve().parents[1]
WORDS = "the a cat dog bird sees likes hears small old red and then near river café".split()  # noqa: SIM905
BERT = {
    "objective": "bert",
    "model": {
        "positions": "learned",
        "norm_placement": "post",
        "embedding_norm": True,
        "head_transform": True,
    },
}


def write_files(root):
    root.mkdir()
    write_sources(root)
    for packing in ("documents", "stream"):
        programs.prepare(root, packing, root / packing)
    for name in programs.STOPPED_RUNS:
        stop_half_way(programs.run_config(root, name), root / "stopped" / name)
    run_study(root)
    ambilm.export(root / "study" / programs.STUDY_RUNS[0], root / "export")
    store(root)
    write_json("files", compute_expected(root), root)


def write_sources(root):
    rng = random.Random(0)

    def sentence(words):
        """Each word has two successors, so that a small model learns something."""
        places = [rng.randrange(len(WORDS))]
        while len(places) < words:
            places.append((5 * places[-1] + rng.choice((1, 1, 1, 4))) % len(WORDS))
        return " ".join(WORDS[place] for place in places).capitalize() + "."

    # Several short documents share a row, and a long one is cut between sentences or inside one.
    texts = [sentence(rng.randint(1, 3)) for _ in range(36)]
    texts += [" ".join(sentence(rng.randint(2, 6)) for _ in range(rng.randint(2, 7))) for _ in range(16)]
    texts.append(sentence(40))
    write_jsonl(root / "texts.jsonl", [{"text": text} for text in texts])

    questions = []
    for _ in range(12):
        context, _, last = sentence(4).removesuffix(".").rpartition(" ")
        choices = rng.sample([word for word in WORDS if word != last], 2)
        choices.insert(answer := rng.randrange(3), last)
        questions.append({"context": context, "choices": choices, "answer": answer})
    write_jsonl(root / "questions.jsonl", questions)

    (root / "labelled").mkdir()
    for split, size in (("train", 32), ("dev", 10)):
        sentences = [sentence(5) for _ in range(size)]
        rows = [{"text": text, "label": "cat" if "cat" in text.lower() else "other"} for text in sentences]
        write_jsonl(root / "labelled" / f"{split}.jsonl", rows)


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def stop_half_way(config, run):
    """Send this process the signal that SLURM sends before a time limit."""

    def signal_when_due():
        file = run / "metrics.jsonl"
        while not file.exists() or file.read_text().count("\n") < config.train.steps // 2 - 2:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=signal_when_due, daemon=True).start()
    try:
        ambilm.train(config, run)
    except ambilm.Interrupted:
        return
    sys.exit(f"{run.name} finished before the signal came. Run this again.")


def run_study(root):
    shared = {key: value for key, value in programs.SMALL.items() if key != "model"}
    study = {
        "out": str(root / "study"),
        "data": str(root / "documents"),
        "sizes": {"small": {"model": programs.SMALL["model"]}},
        "objectives": ["hybpre", {"bert": BERT}],
        "set": shared | {"train.steps": 300, "train.log_every": 100, "optimizer.lr": 1e-2},
        "evaluations": programs.evaluation_settings(root),
    }
    (root / "study.yaml").write_text(json.dumps(study, indent=2) + "\n")
    ambilm.submit(ambilm.load_study(root / "study.yaml"))
    states = ambilm.status(ambilm.load_study(root / "study.yaml"))
    if unfinished := [each for each in states if each.state != "done"]:
        sys.exit(f"The study did not finish: {unfinished}")


def store(root):
    """Copy `root` to `released/`, without the name of this machine or of any folder on it."""
    shutil.rmtree(RELEASED, ignore_errors=True)
    shutil.copytree(root, RELEASED)
    host = socket.gethostname()
    replace_in_text_files(RELEASED, str(root), PLACEHOLDER)
    replace_in_text_files(RELEASED, f'"host": "{host}"', '"host": "released"')
    for lock in RELEASED.rglob(".lock"):
        lock.write_text(lock.read_text().replace(host, "released"))
    for log in RELEASED.glob("study/jobs/*/*.log"):  # libraries' warnings name the files that they are in
        lines = log.read_text().splitlines(keepends=True)
        log.write_text(
            "".join(line for line in lines if sys.prefix not in line and str(CHECKOUT) not in line)
        )
    local = [str(each).encode() for each in (root.parent, CHECKOUT, sys.prefix, f"{Path.home()}/")]
    for file in filter(Path.is_file, RELEASED.rglob("*")):
        if leaked := [each for each in local if each in file.read_bytes()]:
            sys.exit(f"{file} names {leaked}.")


def compute_expected(root):
    uninterrupted = {}
    for name in programs.STOPPED_RUNS:
        ambilm.train(programs.run_config(root, name), root / "uninterrupted" / name)
        uninterrupted[name] = programs.metrics(root / "uninterrupted" / name)
    return {
        "corpora": {name: programs.inspect(root / name) for name in ("documents", "stream")},
        "uninterrupted": uninterrupted,
        "report": programs.report(root),
        "predictions": {run: programs.predict(root, run) for run in programs.STUDY_RUNS},
        "answers": {name: programs.ask(root, name) for name in (f"study/{programs.STUDY_RUNS[0]}", "export")},
        "custom objective": programs.train_custom_objective(root, root / "custom"),
    }


def write_batches(root):
    batches.prepare_long_blocks(restore(root))
    write_json("batches", {case: batches.hashes(root, case) for case in batches.CASES}, root)


def write_interface(root):
    write_json("interface", interface.describe(), root)
    defaults = interface.preset_values()
    changes = {
        name: {
            key: value
            for key, value in interface.preset_values(name).items()
            if key.startswith("objective.") or value != defaults[key]
        }
        for name in interface.PRESETS
    }
    shared = {key: value for key, value in defaults.items() if not key.startswith("objective.")}
    write_json("presets", {"defaults": shared, "changes": changes}, root)


def write_json(name, values, root):
    """One line for each entry of each entry, which keeps the file short and its changes readable."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False).replace(str(root), PLACEHOLDER)

    groups = []
    for group, entries in values.items():
        lines = ",".join(f"\n    {dump(key)}: {dump(value)}" for key, value in entries.items())
        groups.append(f"  {dump(group)}: {{{lines}\n  }}")
    EXPECTED.mkdir(exist_ok=True)
    (EXPECTED / f"{name}.json").write_text("{\n" + ",\n".join(groups) + "\n}\n", encoding="utf-8")


def main(parts):
    if subprocess.run(["git", "-C", CHECKOUT, "diff", "--quiet", COMMIT, "--", "ambilm"]).returncode:
        sys.exit(f"The ambilm in {CHECKOUT} is not that of commit {COMMIT}.")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    writers = {"files": write_files, "batches": write_batches, "interface": write_interface}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the study's jobs would import an `ambilm` in the working folder
        os.environ["PYTHONPATH"] = str(CHECKOUT)
        for part in parts or writers:
            writers[part](Path(scratch, part).resolve())


if __name__ == "__main__":
    main(sys.argv[1:])
