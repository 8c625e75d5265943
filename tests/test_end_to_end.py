"""A user's whole path through the real command. `make test-oldest` runs it on the oldest allowed versions."""

import json
import math

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from tests.corpora import make_texts, write_jsonl
from tests.studies.samples import command
from tests.training.runs import results

pytestmark = pytest.mark.slow


def test_prepare_train_resume_evaluate_and_export(tmp_path):
    def ambilm(*arguments):
        return command(*arguments, cwd=tmp_path)

    write_jsonl(tmp_path / "texts.jsonl", make_texts(300))
    ambilm("prepare", "texts.jsonl", "--out=data", "--tokenizer=train:300", "--seq-len=48")
    settings = ("train.steps=6", "train.log_every=1", "train.precision=fp32", "checkpoint.every=3")
    train = ("train", "tiny", "nxtuni", "--data=data", "--out=run", *(f"--set={each}" for each in settings))
    ambilm(*train)
    run = Run(tmp_path / "run")
    uninterrupted = results(run)
    assert uninterrupted[-1]["loss"] < uninterrupted[0]["loss"] and (tmp_path / "mlflow.db").exists()

    complete_checkpoints(run)[-1].path.rename(tmp_path / "lost")
    assert "step-000000003" in ambilm(*train, "--nproc=2").stderr
    for line, expected in zip(results(run), uninterrupted, strict=True):
        assert line == pytest.approx(expected, rel=1e-4)

    text = next(each for each in make_texts(20) if len(each.split()) < 12)
    write_jsonl(tmp_path / "one.jsonl", [text])
    result = json.loads(ambilm("eval", "perplexity", "run", "--data=one.jsonl", "--json").stdout)
    ambilm("export", "run", "--out=exported")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "exported")
    ids = tokenizer(text, return_tensors="pt")["input_ids"]  # with the start token
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")(ids, labels=ids).loss
    assert result["metrics"]["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-3)
