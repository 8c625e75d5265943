"""The grid: layouts, stopping and going on, and where the result is kept."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from ambilm.errors import Interrupted, UserError
from ambilm.finetuning.finetune import finetune
from ambilm.io.yaml import dump_yaml
from ambilm.models import transformer
from ambilm.runs.checkpoints import Checkpoint
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import connect, default_uri
from ambilm.runs.tensor_store import read_tensors
from ambilm.training.engine import engine
from ambilm.training.engine.engine import Engine
from tests.distributed.ranks import run_ranks
from tests.finetuning import samples
from tests.finetuning.samples import lines, settings, tuned, write_task
from tests.training.runs import is_last_rank

GRID = {"attention": "causal,bidirectional", "seed": [0, 1], "batch": 8, "epochs": 2, "dropout": 0.1}


def weights(out):
    return dict(read_tensors(Checkpoint.open(out / "model"), "model."))


def scores(result):
    return {key: result[key] for key in ("metrics", "best", "grid")}


def counting_steps(model, config, out, stop_in=None):
    """Within a rank: the result and the steps taken. The last rank alone gets a signal in step `stop_in`."""
    take, steps = Engine.step, []

    def step(*arguments):
        steps.append(None)
        if len(steps) == stop_in and is_last_rank():
            os.kill(os.getpid(), signal.SIGUSR1)
        return take(*arguments)

    Engine.step = step
    return finetune(model, config, out), len(steps)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"), samples.classification, train=17)


@pytest.fixture(scope="module")
def whole(barely_trained, data, tmp_path_factory):
    """Four trials of six steps."""
    out = tmp_path_factory.mktemp("whole")
    return out, tuned(barely_trained("nxtuni"), settings("classification", data, **GRID), out)


@pytest.mark.parametrize(
    ("task", "ranks", "parallel"),
    [
        pytest.param("classification", 3, {"zero": 2}, marks=pytest.mark.slow),
        ("regression", 2, {"zero": 3}),
        pytest.param("choice", 2, {"tensor": 2, "sequence": True}, marks=pytest.mark.slow),
        pytest.param("qa", 2, {"pipeline": 2}, marks=pytest.mark.slow),
        pytest.param("causal qa", 2, {"zero": 3}, marks=pytest.mark.slow),
        ("seq2seq", 4, {"tensor": 2, "pipeline": 2}),
    ],
)
def test_every_layout_equals_one_process(barely_trained, tmp_path, task, ranks, parallel):
    """An epoch's last batch has one item, so some ranks have none. The second trial reuses the engine."""
    attention, _, task = task.rpartition(" ")
    data, model = (
        write_task(tmp_path / "data", getattr(samples, task), train=9, dev=7),
        barely_trained("bert"),
    )
    changes = {"batch": 4, "epochs": 1, "lr": 1e-3, "seed": [0, 1], "attention": attention or "bidirectional"}
    one = tuned(model, settings(task, data, **changes), tmp_path / "one")
    many = tuned(
        model, settings(task, data, **changes, parallel=parallel, micro_batch=1), tmp_path / "many", ranks
    )
    assert many["metrics"] == pytest.approx(one["metrics"], rel=1e-3)
    assert many["best"]["losses"] == pytest.approx(one["best"]["losses"], rel=1e-5)
    torch.testing.assert_close(weights(tmp_path / "many"), weights(tmp_path / "one"), atol=1e-4, rtol=1e-4)
    for name in ("one", "many"):
        assert [line["id"] for line in lines(tmp_path / name / "predictions.jsonl")] == list("0123456")


def test_the_best_trial_is_the_one_that_is_kept(whole):
    out, result = whole
    trials = [json.loads(file.read_text()) for file in out.glob("trials/*.json")]
    assert len({tuple(trial["losses"]) for trial in trials}) == 4
    kept = result["best"]["metrics"]["accuracy"]
    assert kept == max(trial["metrics"]["accuracy"] for trial in trials)
    right = [[line["prediction"]] == line["answers"] for line in lines(out / "predictions.jsonl")]
    assert sum(right) / 23 == kept
    assert Checkpoint.open(out / "model").record.tally["losses"] == result["best"]["losses"]
    assert json.loads((out / "result.json").read_text()) == result


def test_a_stopped_grid_goes_on_from_its_step_and_ends_the_same(barely_trained, data, whole, tmp_path):
    arguments = (barely_trained("nxtuni"), settings("classification", data, **GRID), tmp_path)
    with pytest.raises(Interrupted, match="trial 2/4"):
        run_ranks(1, counting_steps, *arguments, 6 + 4)
    ((result, steps),) = run_ranks(1, counting_steps, *arguments)
    assert steps == 24 - 10 and scores(result) == scores(whole[1])
    assert [file.read_text() for file in sorted(tmp_path.glob("trials/*"))] == [
        file.read_text() for file in sorted(whole[0].glob("trials/*"))
    ]
    assert not list(tmp_path.glob("paused*"))


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_and_another_layout_goes_on(barely_trained, data, tmp_path):
    model, config = barely_trained("nxtuni"), settings("classification", data, batch=8, epochs=2)
    with pytest.raises(Interrupted):
        run_ranks(2, counting_steps, model, config, tmp_path / "out", 2)
    assert run_ranks(1, counting_steps, model, config, tmp_path / "out")[0][1] == 4
    tuned(model, config, tmp_path / "alone")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_grid_can_grow_and_a_lost_model_is_made_again(barely_trained, data, whole, tmp_path):
    model, out = barely_trained("nxtuni"), shutil.copytree(whole[0], tmp_path / "out")
    shutil.rmtree(out / "model")
    ((result, steps),) = run_ranks(1, counting_steps, model, settings("classification", data, **GRID), out)
    assert steps == 6 and scores(result) == scores(whole[1])
    torch.testing.assert_close(weights(out), weights(whole[0]), atol=0, rtol=0)
    grown = settings("classification", data, **GRID | {"batch": [8, 17]})
    ((result, steps),) = run_ranks(1, counting_steps, model, grown, out)
    assert steps == 4 * 2 and len(result["grid"]) == 4


def test_a_grid_that_is_stopped_at_an_added_rate_goes_on_and_leaves_trained_items_out(
    barely_trained, tmp_path
):
    data = write_task(tmp_path / "data", samples.classification)
    dev = samples.write(tmp_path / "dev.jsonl", lines(data / "dev.jsonl") + lines(data / "train.jsonl")[:2])
    config = settings("classification", data, dev=dev, lr=[1e-4, 2e-4], epochs=5, widen=3)
    arguments = (barely_trained("nxtuni"), config, tmp_path / "out")
    with pytest.raises(Interrupted, match="trial 3/3"):
        run_ranks(1, counting_steps, *arguments, 2 * 30 + 4)
    [(result, steps)] = run_ranks(1, counting_steps, *arguments)
    accuracy = {row["lr"]: row["metrics"]["accuracy"] for row in result["grid"]}
    assert steps == 30 * (len(accuracy) - 2) - 4
    assert result["metrics"]["accuracy"] > max(accuracy[1e-4], accuracy[2e-4]) + 0.2
    assert (result["items"], result["left_out"]) == (23, {"dev": 2})
    assert len(lines(tmp_path / "out/predictions.jsonl")) == 25
    assert run_ranks(1, counting_steps, *arguments) == [(result, 0)]
    with pytest.raises(UserError, match="which this grid leaves out"):
        finetune(arguments[0], config.model_copy(update={"widen": 0}), tmp_path / "out")


def test_a_folder_is_never_mixed_or_overwritten(barely_trained, data, whole, tmp_path):
    model, out = barely_trained("nxtuni"), whole[0]
    other = write_task(tmp_path / "other", samples.classification, train=18)
    for start, changes, folder, message in [
        (model, {"epochs": 3}, out, "holds trials with epochs=2"),
        (model, {"data": other}, out, "holds trials with other data"),
        (barely_trained("bert"), {}, out, "holds trials with another model"),
        (model, {"seed": 0}, out, "seed1, which this grid leaves out"),
        (model, {}, other, "is not empty"),
        (model, {}, other / "dev.jsonl" / "out", "dev.jsonl is not a folder"),
        (model, {"max_length": 33}, tmp_path / "new", "reads at most 32 tokens"),
        (model, {"parallel": {"tensor": 2}}, tmp_path / "new", "needs a multiple of 2 processes"),
        (out / "model", {"task": "seq2seq"}, tmp_path / "new", "no head that predicts tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune(start, settings(**{"task": "classification", "data": data} | GRID | changes), folder)
    assert not (tmp_path / "new").exists() and json.loads((out / "result.json").read_text()) == whole[1]


def test_the_result_reaches_the_run_and_mlflow(barely_trained, data, tmp_path):
    run = Run(shutil.copytree(barely_trained("nxtuni"), tmp_path / "run"))
    values = run.record().values
    values["tracking"]["enabled"] = True
    run.config_file.write_text(dump_yaml(values))
    result = finetune(run.path, settings("classification", data, epochs=1, name="mine", max_length=8))
    assert result in [each.as_dict() for each in run.evaluations()]
    assert (run.path / "finetune" / "mine" / "model").is_dir()
    assert result["truncated"]["dev"]["text"] > 0
    client = connect(default_uri(tmp_path, tmp_path))
    (mirrored,) = client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    assert {
        f"eval/mine/{key}": value for key, value in result["metrics"].items()
    }.items() <= mirrored.data.metrics.items()


def without_fast_paths(model, config, out):
    """Within a rank: the setting that each model was built under, and all that was said."""
    asked = []
    engine.model_probes = transformer.model_probes = lambda job: asked.append(job.setting) or {}
    with contextlib.redirect_stderr(io.StringIO()) as said:
        finetune(model, config, out)
    return asked, said.getvalue()


def test_fast_paths_can_be_turned_off_in_a_grid_that_has_begun(barely_trained, data, whole, tmp_path):
    out = shutil.copytree(whole[0], tmp_path / "out")
    more = GRID | {"seed": [0, 1, 2]}
    config = settings("classification", data, **more, fast_paths=False)
    [(asked, said)] = run_ranks(1, without_fast_paths, barely_trained("nxtuni"), config, out)
    assert asked == [False] * 3 and "Fast paths: none" in said and "4 of them already done" in said
    assert config.result_name() == settings("classification", data, **more).result_name()


@pytest.mark.slow
def test_the_commands_with_two_processes(barely_trained, data, tmp_path):
    def ambilm(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "ambilm", *map(str, arguments)], capture_output=True, text=True
        )

    flags = [
        "--attention=causal",
        "--lr=1e-3,5e-3",
        "--widen=0",
        "--batch=8",
        "--seed=0",
        "--set=parallel.tensor=2",
        "--nproc=2",
    ]
    command = [
        "finetune",
        barely_trained("bert"),
        "--task=classification",
        "--data",
        data,
        "--out",
        tmp_path,
        *flags,
    ]
    result = json.loads(ambilm(*command, "--json").stdout)
    predicted = json.loads(ambilm("predict", tmp_path, "--data", data / "dev.jsonl", "--json").stdout)
    assert len(result["grid"]) == 2 and predicted["metrics"] == result["best"]["metrics"]
    refused = ambilm(*command, "--epochs=1")
    assert (
        refused.returncode == 2 and refused.stderr.count("error: ") == 1 and "Traceback" not in refused.stderr
    )
