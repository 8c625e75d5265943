"""Each command works in a new interpreter. Other tests start them warm, which would hide a missing import."""

import shlex
import subprocess

import pytest
import typer

from ambilm.cli.main import app
from tests.commands import AMBILM, command
from tests.corpora import make_texts, write_jsonl
from tests.studies.samples import write_study

FINETUNE = "--task=sst2 --data=task --attention=causal --lr=1e-3 --batch=8 --seed=0 --epochs=1"
TRAIN = "tiny nxtuni --set=train.steps=2 --set=data.workers=0 --set=train.validate_rows=0"
# Each command's arguments, and something that it prints only when it has done its work.
COMMANDS = {
    "cancel": ("study.yaml", "Cancelled 0"),
    "compare": ("run other", "perplexity"),
    "embed": ("run --data=texts.jsonl --out=vectors.npy", "vectors.npy"),
    "eval": ("perplexity run --suffix=0.5", "perplexity"),
    "export": ("run --out=exported", "exported"),
    "finetune": (f"run {FINETUNE} --out=tuned-again", "accuracy"),
    "fit": ("points.csv", "alpha"),
    "generate": ("run --text='The cat' --max-tokens=2", "The cat"),
    "inspect": ("data", "documents"),
    "overlap": ("data --against=texts.jsonl", "texts.jsonl"),
    "plan": ("study.yaml", "FLOPs"),
    "predict": ("tuned --text='The cat'", "prediction"),
    "prefetch": ("study.yaml", "needs nothing"),
    "prepare": ("texts.jsonl --out=data-again --tokenizer=train:300 --seq-len=48", "documents"),
    "report": ("study.yaml", "index.html"),
    "show": ("hybpre --text='The cat sat'", "hybpre"),
    "status": ("study.yaml", "s-nxtuni-s0"),
    "submit": ("new/study.yaml", "s-nxtuni-s0"),
    "sync": ("run", "up to date"),
    "train": (f"{TRAIN} --data=data --out=again", "step 2/2"),
}
COLD_ELSEWHERE = {"doctor", "demo"}  # in diagnostics/test_submission.py and studies/test_demo.py


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with what the commands read."""
    folder = tmp_path_factory.mktemp("cold")
    write_jsonl(folder / "texts.jsonl", make_texts(100))
    (folder / "task").mkdir()
    rows = [f"{text}\t{int('cat' in text)}\n" for text in make_texts(32)]
    for name, own in (("train", rows[:16]), ("dev", rows[16:])):
        (folder / f"task/{name}.tsv").write_text("".join(["sentence\tlabel\n", *own]))
    points = ["parameters,tokens,loss"]
    for parameters in (1e7, 1e8, 1e9):
        for tokens in (1e9, 1e10, 1e11):
            points.append(f"{parameters},{tokens},{1.7 + 400 / parameters**0.34 + 410 / tokens**0.28}")
    (folder / "points.csv").write_text("\n".join(points))
    (folder / "new").mkdir()
    for each in (folder, folder / "new"):
        write_study(each, folder / "data", evaluations=["perplexity"])

    for line in (
        "prepare texts.jsonl --out=data --tokenizer=train:300 --seq-len=48 --holdout=0.2",
        f"train {TRAIN} --data=data --out=run",
        f"train {TRAIN} --data=data --out=other --set=train.seed=1",
        "eval perplexity run",
        "eval perplexity other",
        f"finetune run {FINETUNE} --out=tuned",
        "submit study.yaml",
    ):
        command(*shlex.split(line), cwd=folder)
    return folder


def test_no_command_is_left_out():
    assert set(typer.main.get_command(app).commands) == COMMANDS.keys() | COLD_ELSEWHERE


@pytest.mark.system
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_starts_cold(folder, name):
    arguments, expected = COMMANDS[name]
    done = subprocess.run(
        [*AMBILM, name, *shlex.split(arguments)], cwd=folder, capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    assert expected in said and "Traceback" not in said
