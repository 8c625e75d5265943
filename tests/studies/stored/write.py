"""Write the archives in this folder: small studies, as the code of an earlier commit left them.

They record what users have stored, so a failing test is never a reason to write them again. This needs root
and SLURM, as the tests on the private cluster do. From the repository's root:

    git worktree add ../released c5c86df
    python -m tests.studies.stored.write c5c86df ../released

Each study is a file NAME.yaml with the folder NAME. `expected.json` has what that commit said of each: the
states of its jobs, its scores, and the jobs that it had in SLURM's queue.
"""

import csv
import json
import os
import random
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.studies.private_slurm import private_slurm
from tests.studies.stored.archives import HOME, PYTHON, replace_text

WORDS = ["the", "a", "cat", "dog", "sees", "likes", "small", "old", "red", "river"]
SETTINGS = {
    "data.workers": 0,
    "train": {"global_batch": 4, "precision": "fp32", "log_every": 1, "validate_rows": 0},
    "optimizer": {"lr": 1e-2, "schedule": "wsd", "warmup": 0, "decay": 0.4},
    "tracking.enabled": False,
}
PERPLEXITY = {"perplexity": {"limit": 3}}
TUNE = {"search": {"optimizer.lr": [1e-3, 2e-3]}, "share": 0.5, "widen": 1}
HELD = {"time": "00:30:00", "directives": ["--hold"]}


class Writer:
    def __init__(self, root, slurm):
        self.root, self.slurm, self.expected = root, slurm, {}

    def ambilm(self, *arguments):
        return self.slurm.run(sys.executable, "-m", "ambilm", *arguments, cwd=self.root).stdout

    def prepare(self):
        rng = random.Random(0)
        texts = [json.dumps({"text": " ".join(rng.choices(WORDS, k=12))}) for _ in range(120)]
        (self.root / "texts.jsonl").write_text("\n".join(texts) + "\n")
        options = ["--tokenizer=train:270", "--seq-len=32", "--holdout=0.3", "--workers=1"]
        self.ambilm("prepare", "texts.jsonl", "--out=data", *options)

    def study(self, name, steps=None, **keys):
        values = {
            "out": name,
            "data": "data",
            "sizes": {"s": {"model": {"layers": 1, "width": 8, "heads": 2}}},
            "objectives": ["nxtuni"],
            "set": SETTINGS | ({"train.steps": steps} if steps else {}),
            "evaluations": PERPLEXITY,
        }
        (self.root / f"{name}.yaml").write_text(json.dumps(values | keys, indent=2) + "\n")

    def run_here(self, name, *options):
        self.ambilm("submit", f"{name}.yaml", *options)
        self.ambilm("report", f"{name}.yaml")
        with (self.root / name / "report/scores.csv").open(encoding="utf-8-sig") as lines:
            rows = [row for row in csv.DictReader(lines) if row["value"]]
        scores = [[row["run"], row["evaluation"], row["metric"], float(row["value"])] for row in rows]
        for file in (self.root / name / "report").iterdir():
            file.unlink()
        self.expected.setdefault(name, {})["scores"] = scores
        self.note_states(name)
        return scores

    def queue(self, name, **profile):
        """Its jobs stay in the queue, since the profile has SLURM hold them."""
        (self.root / f"{name}-profile.yaml").write_text(json.dumps(HELD | profile) + "\n")
        self.ambilm("submit", f"{name}.yaml", f"--cluster={name}-profile.yaml")
        self.note_states(name)
        listing = self.slurm.run("squeue", "--noheader", "--sort=i", "--format=%i|%j|%E").stdout
        rows = [line.split("|") for line in listing.splitlines()]
        self.expected[name]["queue"] = [row for row in rows if row[1].startswith(f"{name}/")]
        self.slurm.run("scancel", *(row[0] for row in rows))

    def note_states(self, name):
        states = json.loads(self.ambilm("status", f"{name}.yaml", "--json"))
        rows = [[each["run"], each["task"], each["state"]] for each in states]
        self.expected.setdefault(name, {})["states"] = rows


def write_with_9eeca77(writer):
    writer.study("matched", steps=10, match="flops", objectives=["nxtuni", "mskbi"])
    writer.run_here("matched")
    writer.study("matched", steps=10, match="flops", objectives=["nxtuni", "mskbi", "hybuni"])
    writer.queue("matched")


def write_with_c5c86df(writer):
    keys = {"match": "flops", "objectives": ["nxtuni", "mskbi"], "endings": {"nxtuni": ["mskbi"]}}
    writer.study("lengthened", steps=10, **keys)
    shorter = writer.run_here("lengthened")
    writer.study("lengthened", steps=15, **keys)
    writer.run_here("lengthened")
    writer.expected["lengthened"]["scores at 10 steps"] = shorter

    writer.study("tuned", steps=10, tune=TUNE)
    writer.run_here("tuned")

    along = {"perplexity": {"limit": 3, "at": 0.5}}
    writer.study("budgets", budgets=[2e7, 4e7], evaluations=along)
    writer.run_here("budgets", "--only=*-2e7-*")
    writer.queue("budgets", max_jobs=3)

    writer.study("tuning", steps=10, tune=TUNE)
    writer.queue("tuning")


def main(commit, checkout):
    write = {"9eeca77": write_with_9eeca77, "c5c86df": write_with_c5c86df}[commit]
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(checkout))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cluster:
        root = Path(scratch).resolve()
        with private_slurm(Path(cluster)) as slurm:
            writer = Writer(root, slurm)
            writer.prepare()
            write(writer)
        (root / "expected.json").write_text(json.dumps(writer.expected) + "\n")
        store(root, checkout, Path(__file__).with_name(f"{commit}.tar.xz"))


def store(root, checkout, archive):
    """Pack `root` without the name of this machine or of any folder on it."""
    replace_text(root, str(root), HOME)
    replace_text(root, sys.executable, PYTHON)
    replace_text(root, f'"host": "{socket.gethostname()}"', '"host": "released"')
    for log in root.rglob("*.log"):  # the libraries' warnings name the files that they are in
        lines = log.read_text().splitlines(keepends=True)
        log.write_text("".join(each for each in lines if ".py" not in each))
    for lock in root.rglob(".lock"):
        lock.write_text("")
    local = [str(each).encode() for each in (root, checkout, sys.prefix)]
    for file in filter(Path.is_file, root.rglob("*")):
        if any(each in file.read_bytes() for each in local):
            sys.exit(f"{file.relative_to(root)} names a folder of this machine.")
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(root, ".")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
