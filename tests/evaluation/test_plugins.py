"""A user's evaluation: the one in the docs, as a package of one file, and mistakes in writing one."""

import importlib
import json
import re
import sys

import numpy as np
import pytest
from scipy import special, stats

import ambilm
from ambilm import Evaluation, Metric, Scores, UserError
from tests.corpora import WORDS
from tests.evaluation.references import encode, next_token_loss
from tests.evaluation.test_commands import ambilm as cli
from tests.paths import ROOT
from tests.studies.samples import make_study, write_study
from tests.test_interface import command

CHOICES = ["a cat", "the river", "birds"]
ROWS = [{"context": f"The {w} sees", "choices": CHOICES, "answer": CHOICES[len(w) % 3]} for w in WORDS[:5]]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Installed beside a plugin that cannot be imported. The questions lie in the working folder."""
    page = (ROOT / "docs/guides/extending/evaluation.md").read_text()
    (tmp_path / "my_evaluations.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "unfinished.py").write_text("class Draft(")
    (info := tmp_path / "my_evaluations-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-evaluations\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[ambilm.evaluations]\nbrier = my_evaluations:Brier\ndraft = unfinished:Draft\n"
    )
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    yield tmp_path
    sys.modules.pop("my_evaluations", None)


def brier(model, temperature=1, r_bidir=0):
    """From dense passes, without ambilm's scorer."""
    errors = []
    for row in ROWS:
        first = len(encode(row["context"]))
        texts = [encode(f"{row['context']} {choice}") for choice in CHOICES]
        losses = np.array([next_token_loss(model, tokens, first, r_bidir * first) for tokens in texts])
        truth = np.equal(CHOICES, row["answer"])
        errors.append(((special.softmax(-losses / temperature) - truth) ** 2).sum())
    return {"brier": np.mean(errors), "brier_stderr": stats.sem(errors)}


def test_the_command_and_python_on_two_ranks_give_the_same_right_result(package, model_of):
    model, flags = model_of("nxtpre"), ["--data=questions.jsonl", "--temperature=9"]
    by_name, by_path = (
        json.loads(cli("eval", name, model.stored.name, *flags, "--json")[1])
        for name in ("brier", "my_evaluations:Brier")
    )
    assert by_name == by_path and by_name["metrics"] == pytest.approx(brier(model, 9), rel=1e-4)
    assert (by_name["kind"], by_name["higher_is_better"]) == ("exact", {"brier": False})
    assert by_name["settings"] == {"data": str(package / "questions.jsonl"), "temperature": 9}

    config = importlib.import_module("my_evaluations").Brier(data=package / "questions.jsonl", temperature=9)
    found = ambilm.evaluate(model.stored.name, config, nproc=2)
    assert found == by_name | {"metrics": pytest.approx(by_name["metrics"], rel=1e-5)}

    title, _, legend = cli("eval", "brier", model.stored.name, *flags)[1].splitlines()
    assert title == f"{by_name['name']}: 5 items, by an exact likelihood"
    assert legend == "± is half of the 95% interval over questions."


def test_the_base_class_sweeps_and_states_the_kind(package, model_of):
    model, evaluation = model_of("nxtpre"), importlib.import_module("my_evaluations").Brier
    result = ambilm.evaluate(model, evaluation(data="questions.jsonl", r_bidir="0,1", temperature=9))
    for share in (0, 1):
        assert result["metrics"][f"r_bidir_{share}/brier"] == pytest.approx(
            brier(model, 9, share)["brier"], 1e-4
        )
        assert result["higher_is_better"][f"r_bidir_{share}/brier"] is False
    assert ambilm.evaluate(model_of("mskbi"), evaluation(data="questions.jsonl"))["kind"] == "given_length"


def test_a_study_runs_it_and_the_lowest_score_leads(package, corpus):
    entry = {"method": "brier", "data": "questions.jsonl", "temperature": 9}
    faster = {"optimizer.lr": 0.03}
    keys = {"objectives": ["nxtuni", {"faster": ["nxtuni", faster]}], "evaluations": {"calibration": entry}}
    file = write_study(package, corpus, **keys)
    for arguments in (["submit", file], ["status", file], ["report", file]):
        done, messages, imported = command(*arguments)
        assert done.returncode == 0, messages
        assert "torch" not in imported or arguments[0] == "submit"  # whose local jobs do import it
    assert "torch" not in command("submit", write_study(package, corpus, **keys, seeds=[1]), "--dry-run")[2]

    study = make_study(package, corpus, **keys)
    values = [cell.run.evaluations()[0].metrics["brier"].value for cell in study.cells]
    expected = [brier(ambilm.load(cell.run.path), 9)["brier"] for cell in study.cells]
    assert values == pytest.approx(expected, rel=1e-4)
    latex = (study.folder / "report/table.tex").read_text()
    assert r"brier $\downarrow$" in latex and f"{min(values):.3f}" != f"{max(values):.3f}"
    [verdict] = ambilm.report(study).verdicts
    assert verdict["a"] == study.cells[values.index(min(values))].objective
    assert verdict["difference"] == pytest.approx(min(values) - max(values))
    assert verdict["verdict"] == "undecided" and r"\textbf" not in latex  # five questions are too few


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"method": "brier", "data": "absent.jsonl"}, "absent.jsonl, which does not exist"),
        ({"method": "brier", "data": "bad.jsonl"}, "In the evaluation 'mine': .*line 1: the answer is not"),
        ({"method": "brier"}, "data: Field required"),
        ({"method": "draft"}, "In the evaluation 'mine': cannot import 'unfinished'"),
        ({"method": "briar"}, "Did you mean 'brier'"),
    ],
)
def test_a_study_checks_it_before_any_training(package, corpus, entry, message):
    (package / "bad.jsonl").write_text(json.dumps(ROWS[0] | {"answer": "dogs"}))
    with pytest.raises(UserError, match=message):
        ambilm.submit(make_study(package, corpus, evaluations={"mine": entry}))
    assert not list(package.glob("runs/jobs/*/*"))


def test_help_lists_plugins_even_beside_a_broken_one_and_imports_no_torch(package, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for arguments, code, expected in (
        ("--help", 0, ["How well the model's probabilities", "Unusable: cannot import", "zeroshot"]),
        ("brier --help", 0, ["--temperature", "Divides the log-likelihoods", "--r-bidir", "--nproc"]),
        ("brier RUN --data q --temperature 0", 2, ["temperature: Input should be greater than 0"]),
        ("draft RUN --any flag", 2, ["error: cannot import 'unfinished'"]),
        ("perplexty RUN", 2, ["Did you mean 'perplexity'"]),
    ):
        done, messages, imported = command("eval", *arguments.split())
        assert (done.returncode, "torch" in imported) == (code, False)
        assert all(text in done.stdout + "".join(messages) for text in expected), arguments
    assert not command("--help")[2] & {"pydantic", "numpy", "my_evaluations"}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda: Scores({"brier": 0.3}), "'brier' does not say whether higher is better"),
        (lambda: {"brier": Metric(0.3, higher_is_better=False)}, "must return Scores"),
        (lambda: Scores({}), "must return Scores"),
        (lambda: Scores({"a_stderr": Metric(1, higher_is_better=True)}), "cannot be a metric's name"),
        (lambda: Scores({"a": Metric(1, higher_is_better=True)}, {"step": 3}), "ambilm itself stores 'step'"),
        (lambda: Scores({"a": Metric.mean([], higher_is_better=True)}), "one number for each"),
    ],
)
def test_a_mistake_in_what_score_returns_is_named(model_of, returned, message):
    class Mistaken(Evaluation):
        def score(self, model, inputs):
            return returned()

    with pytest.raises(UserError, match=message):
        ambilm.evaluate(model_of("nxtuni"), Mistaken())


def test_a_field_cannot_take_a_name_that_a_command_or_a_study_uses():
    with pytest.raises(TypeError, match="uses the name 'format'"):

        class Clashing(Evaluation):
            format: str = "csv"


def test_a_loaded_model_cannot_go_with_more_processes(model_of, data):
    with pytest.raises(UserError, match="Give its path"):
        ambilm.perplexity(model_of("nxtuni"), ambilm.PerplexityConfig(data=data), nproc=2)
