"""Which results of an earlier release are outdated, and how their folders go on."""

import json
import shutil
from dataclasses import replace

import pytest

from ambilm.evaluation.results import Metric
from ambilm.finetuning.finetune import finetune
from ambilm.finetuning.predictor import Predictor
from ambilm.finetuning.tasks.choice import Choice
from ambilm.finetuning.tasks.tagging import Tagging
from ambilm.records.result import Result
from tests.distributed.ranks import run_ranks
from tests.finetuning.samples import lines, settings, write
from tests.finetuning.test_grid import counting_steps
from tests.finetuning.test_placebos import write_rows
from tests.records.samples import result_of


def earlier(values, task="sst2", attention="causal", seeds=1, reported="test", **fields):
    """A result with these scores on dev at the rates 1, 2 and so on."""
    grid = [
        {
            "attention": attention,
            "lr": rate,
            "metrics": {"score": value, "score_stderr": 0.02},
            "seeds": dict.fromkeys(range(seeds), value),
        }
        for rate, value in sorted(enumerate(values, 1), key=lambda pair: -pair[1])
    ]
    metrics = {"score": Metric(max(values), higher_is_better=True, baseline=0.5)}
    details = {"task": task, "grid": grid, "reported": reported}
    return result_of("finetune", 1, metrics, details=details, **{"scorer_revision": 0} | fields)


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (earlier([0.8], reported="dev"), "trained on"),
        (earlier([0.8], seeds=3), "trained on"),
        (earlier([0.6, 0.8, 0.7]), "trained on"),
        (earlier([0.8], task="qa", attention="bidirectional"), "trained on"),
        (earlier([0.6, 0.8, 0.7], reported="dev"), "chosen on the items"),
        (earlier([0.8], seeds=3, reported="dev"), "chosen on the items"),
        (earlier([0.8], task="qa"), "before it had read"),
        (earlier([0.8], task="tagging"), "before it had read"),
        (earlier([0.6, 0.7, 0.8]), "learning rates"),
        (earlier([0.4, 0.52, 0.5]), "learning rates"),
        (earlier([0.79, 0.8, 0.78]), "learning rates"),
    ],
)
def test_every_earlier_result_is_outdated_by_the_first_fault_that_it_may_have(result, fault):
    assert fault in result.outdated


def test_a_result_that_left_copies_out_stands():
    result = earlier([0.8])
    assert replace(result, details=result.details | {"left_out": {"dev": 0}}).outdated is None


def finetune_at_first_tokens(model, config, out):
    """Within a rank: tag each word at its first token, and leave the folder as 0.1.0 did."""
    Tagging.under = lambda task, _: task
    finetune(model, config, out)
    forget_parts(out)


def forget_parts(out):
    for file in out.glob("trials/*.json"):
        record = json.loads(file.read_text())
        del record["parts"]
        file.write_text(json.dumps(record))


def test_an_earlier_causal_tagger_predicts_as_it_was_trained_and_its_trial_runs_again(
    barely_trained, tmp_path
):
    write_rows(tmp_path, "tagging", learnable=True)
    model, out = barely_trained("nxtuni"), tmp_path / "out"
    config = settings("tagging", tmp_path, attention="causal", epochs=1, batch=32)
    run_ranks(1, finetune_at_first_tokens, model, config, out)
    before = shutil.copytree(out, tmp_path / "before")
    assert Predictor(out).predict_file(tmp_path / "dev.jsonl")["predictions"] == lines(
        out / "predictions.jsonl"
    )
    assert not Predictor(out)._task.setup.at_end

    [(result, steps)] = run_ranks(1, counting_steps, model, config, out)
    assert steps == 2 and Predictor(out)._task.setup.at_end and not Result.from_dict(result).outdated
    for file in [*before.glob("trials/*"), before / "result.json", before / "model/checkpoint.json"]:
        assert (out / "earlier/first-token" / file.relative_to(before)).read_bytes() == file.read_bytes()


def choose_with_the_earlier_cut(model, config, out):
    """Within a rank: keep the ends of long questions, and leave the folder as 0.1.0 did after all ties."""
    Choice.fitted = lambda task, _: task
    finetune(model, config, out)
    forget_parts(out)
    for file in out.glob("trials/*.jsonl"):
        tie = {"prediction": "A", "probabilities": {"A": 0.5, "B": 0.5}}
        write(file, [line | tie for line in lines(file)])


@pytest.mark.parametrize("tail", ["", " the old river" * 20], ids=["whole", "cut"])
def test_earlier_choices_lose_their_ties_and_run_again_only_if_an_option_was_cut(
    barely_trained, tmp_path, tail
):
    for name in ("train", "dev"):
        rows = [
            {"article": f"{name} {index}", "question": f"a _{tail}", "options": options, "answer": "A"}
            for index, options in enumerate([["cat", "dog"], ["dog", "cat"]] * 2)
        ]
        write(tmp_path / f"{name}.jsonl", rows)
    model, out = barely_trained("nxtuni"), tmp_path / "out"
    config = settings("choice", tmp_path, attention="bidirectional", epochs=1, batch=4)
    run_ranks(1, choose_with_the_earlier_cut, model, config, out)
    before = {file.name: file.read_bytes() for file in out.glob("trials/*")}

    [(result, steps)] = run_ranks(1, counting_steps, model, config, out)
    kept = out / "earlier/cut-options" if tail else out
    assert {file.name: file.read_bytes() for file in kept.glob("trials/*")} == before
    assert (steps, Predictor(out)._task.setup.keeps_option) == ((1, True) if tail else (0, False))
    if not tail:
        assert result["metrics"]["accuracy"] == 0.5
