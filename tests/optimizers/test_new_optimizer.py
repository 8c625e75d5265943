"""The optimizer of docs/guides/extending/optimizer.md, added as one file."""

import json
import runpy
import shutil
from signal import SIGUSR1

import pytest
import torch

from ambilm.changes import MayChange, forbidden_changes
from ambilm.errors import Interrupted, UserError
from ambilm.models.weights import initial_weights
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.runs.checkpoints import RECORD, checkpoint_path
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.studies.planning.plan import plan
from ambilm.training.pretrain import train
from tests.extending import installed, run_ranks_with
from tests.paths import ROOT
from tests.reference import reference_loss
from tests.studies.samples import make_study
from tests.training.runs import _train_with_signal, assert_same, assert_same_run, small, tensors

TOY = {"optimizer": {"name": "rmsprop", "rho": 0.5, "lr": 0.05, "schedule": "constant", "warmup": 0}}


@pytest.fixture
def toy(tmp_path):
    with installed("optimizer", tmp_path / "source"):
        yield


def trained(config, out, ranks=1):
    run_ranks_with("optimizer", out.parent / "source", ranks, train, config, out)
    return Run(out)


def stopped_at(step, config, out, ranks=1):
    with pytest.raises(Interrupted):
        run_ranks_with(
            "optimizer", out.parent / "source", ranks, _train_with_signal, config, out, step, SIGUSR1
        )


def in_plain_torch(corpus, config):
    data = CorpusMix([(Corpus.open(corpus), 1.0)])
    loader = Loader(data, config.objective, seed=0, global_batch=6, total_steps=5, lanes=range(6))
    weights = {name: w.requires_grad_() for name, w in initial_weights(config.model_spec(301, 32), 0).items()}
    squares, lines = {name: torch.ones_like(w) for name, w in weights.items()}, []
    for rows in loader.steps():
        loss = reference_loss(weights, config.model, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.15)
        lines.append({"loss": loss.item(), "grad_norm": norm.item()})
        for name, w in weights.items():
            squares[name] = 0.5 * squares[name] + 0.5 * w.grad**2
            decay = 0.1 if w.ndim == 2 else 0
            w.data, w.grad = w.data - 0.05 * (decay * w.data + w.grad / squares[name].sqrt()), None
    state = {f"model.{name}": w.data for name, w in weights.items()}
    return lines, state | {f"optimizer.mean_square.{name}": each for name, each in squares.items()}


@pytest.mark.parametrize(
    ("first", "then"),
    [({"zero": 3}, {"tensor": 2}), ({"pipeline": 2}, {"zero": 2, "offload": True})],
    ids=["zero3 to tensor", "pipeline to zero2"],
)
def test_it_matches_plain_torch_across_a_change_of_layout(toy, corpus, tmp_path, first, then):
    stopped_at(2, small(corpus, TOY, {"parallel": first}), tmp_path / "run", ranks=2)
    run = trained(small(corpus, TOY, {"parallel": then}), tmp_path / "run", ranks=2)
    assert_same(run, *in_plain_torch(corpus, small(corpus, TOY)), tolerance=1e-5)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_it_resumes_bit_for_bit(toy, corpus, tmp_path, zero):
    config = small(corpus, TOY, parallel__zero=zero)
    stopped_at(2, config, tmp_path / "stopped", ranks=2)
    assert_same_run(trained(config, tmp_path / "stopped", 2), trained(config, tmp_path / "straight", 2))


def test_a_head_that_a_fork_adds_gets_the_declared_initial_state(toy, corpus, tmp_path):
    parent = trained(small(corpus, TOY, train__steps=1), tmp_path / "parent")
    fork = trained(
        small(corpus, TOY, "spanbert", train__steps=2, fork_from=str(parent.path)), tmp_path / "fork"
    )
    square = tensors(fork)["optimizer.mean_square.heads.boundary.first.dense.weight"]
    torch.testing.assert_close(square, torch.full_like(square, 0.5), atol=0.01, rtol=0)


def test_a_run_goes_on_only_under_its_own_optimizer(toy, corpus, tmp_path):
    run = trained(small(corpus, train__steps=1), tmp_path / "adamw")
    with pytest.raises(UserError, match=r"optimizer\.name: was adamw, now rmsprop"):
        train(small(corpus, TOY), run.path)
    with pytest.raises(UserError, match=r"fork must keep.*\n  optimizer\.name: was adamw, now rmsprop"):
        train(small(corpus, TOY, fork_from=str(run.path)), tmp_path / "fork")

    # Even if the names agree, as they do when one of an optimizer's keys changes its state.
    parent = shutil.copytree(checkpoint_path(run, 1), tmp_path / "renamed")
    record = json.loads((parent / RECORD).read_text())
    record["config"]["optimizer"]["name"] = "rmsprop"
    (parent / RECORD).write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"holds the optimizer state \['exp_avg', 'exp_avg_sq'\]"):
        trained(small(corpus, TOY, fork_from=str(parent)), tmp_path / "fork")


def test_a_stored_run_that_names_no_optimizer_used_adamw(toy):
    stored = load_config("125m").model_dump(mode="json")
    del stored["optimizer"]["name"]
    assert forbidden_changes(stored, load_config("125m"), MayChange.ALWAYS) == []
    other = load_config("125m", overrides={"optimizer.name": "rmsprop"})
    assert forbidden_changes(stored, other, MayChange.IN_A_FORK) == [("optimizer.name", "adamw", "rmsprop")]


_UPDATE = 'state["mean_square"].lerp_(gradient.square(), 1 - group["rho"])'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"mean_square": 1.0}', "{}", r"keeps the state \['mean_square'\], but declares \[\]"),
        ("    def initial_state", "    counts_steps = True\n\n    def initial_state", "declares.*'step'"),
        ('{"mean_square": 1.0}', '{"mean_square": 0.0}', "other results"),
        (_UPDATE, f'state["mean_square"] = {_UPDATE.replace("lerp_", "lerp")}', "other results"),
        ("gradient.square()", "gradient.square().mean()", "other results"),
        (_UPDATE, f'{_UPDATE}; group["rho"] *= 0.9', "other results"),
    ],
    ids=["undeclared", "unused", "initial value", "not in place", "not by element", "hidden in a group"],
)
def test_one_that_would_resume_wrongly_is_refused(corpus, tmp_path, old, new, message):
    with installed("optimizer", tmp_path / "source", lambda code: code.replace(old, new)):
        with pytest.raises(UserError, match=message):
            trained(small(corpus, TOY), tmp_path / "run")
        assert not Run(tmp_path / "run").metrics()


def test_naming_another_drops_the_earlier_ones_own_keys_and_keeps_the_shared(toy):
    assert load_config("bert-base", overrides={"optimizer.name": "adamw"}).optimizer.betas == (0.9, 0.999)
    optimizer = load_config(
        "bert-base", overrides={"optimizer.rho": 0.5, "optimizer.name": "rmsprop"}
    ).optimizer
    assert (optimizer.name, optimizer.lr, optimizer.rho) == ("rmsprop", 1e-4, 0.5)
    back = load_config("bert-base", TOY, {"optimizer": {"name": "adamw"}}).optimizer
    assert (back.lr, back.betas) == (0.05, (0.9, 0.98))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"name": "rmsprop", "betas": [0.9, 0.9]}], "optimizer: unknown key 'betas'"),
        ([{"lrr": 1}, {"name": "rmsprop"}], "unknown key 'lrr'"),
        ([{"name": "rmsprop", "rho": 2}], r"optimizer\.rho: .*less than 1"),
        ([{"name": "adam"}], "unknown optimizer 'adam'. Did you mean 'adamw'"),
        ([{"name": ["adamw"]}, {"lr": 1}], "unknown optimizer"),
        (["adamw"], "optimizer: give a section"),
    ],
)
def test_mistakes_are_named(toy, layers, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", *({"optimizer": layer} for layer in layers))


def test_the_planner_and_the_reference_follow_from_the_file(toy, corpus, tmp_path):
    objectives = ["nxtuni", {"other": ["nxtuni", {"optimizer.name": "rmsprop"}]}]
    adamw, other = plan(make_study(tmp_path, corpus, objectives=objectives)).runs
    assert 2 * adamw.disk == 3 * other.disk
    assert adamw.memory - other.memory == pytest.approx(4 * adamw.parameters, rel=0.05)
    page = runpy.run_path(str(ROOT / "docs/generate.py"))["page"]()
    assert "| `optimizer.rho` | number | `0.9` | The decay rate of the mean square. |" in page


@pytest.mark.parametrize("labels", [("adam", "rms"), ("rms", "adam")])
def test_the_plan_lists_the_keys_of_both_optimizers_in_either_order(toy, tmp_path, labels):
    entries = {"adam": ["nxtuni"], "rms": ["nxtuni", {"optimizer.name": "rmsprop"}]}
    study = make_study(tmp_path, objectives=[{label: entries[label]} for label in labels])
    assert set(plan(study).differences["objectives"]) == {
        f"optimizer.{key}" for key in ("name", "rho", "betas", "eps")
    }
