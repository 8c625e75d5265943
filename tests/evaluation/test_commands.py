"""The commands: on one rank or several, what they print, and where results are kept."""

import contextlib
import io
import json
import os
import subprocess
import sys

import pytest

from ambilm.cli.main import main
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, perplexity
from ambilm.inference.model import load
from ambilm.runs import tracking
from tests.corpora import WORDS, make_corpus
from tests.distributed.ranks import run_ranks
from tests.records.samples import unpack
from tests.stats.reference import jackknife_interval
from tests.training.runs import small, trained


def ambilm(*arguments):
    """The exit code, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setattr(sys, "argv", ["ambilm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
    return ended.value.code, out.getvalue(), err.getvalue()


def all_of(commands):
    return [ambilm(*command) for command in commands]


@pytest.fixture(scope="module")
def commands(model_of, data, tmp_path_factory):
    """Five documents and five questions, so that no count of ranks divides them evenly."""
    questions = tmp_path_factory.mktemp("questions") / "q.jsonl"
    rows = [{"context": f"The {word}", "choices": ["sees a cat", "hears"], "answer": 1} for word in WORDS[:5]]
    questions.write_text("\n".join(map(json.dumps, rows)))
    cases = [
        ("perplexity", "hybpre", data, "--suffix=0.5", "--r-bidir=0,1", "--window=8"),
        *(("perplexity", preset, data, "--suffix=0.3") for preset in ("mskbi", "unilm", "xlnet-base")),
        ("perplexity", "diffusion", data, "--samples=3"),
        ("perplexity", "nxtuni", data, "--stream", "--window=16"),
        ("perplexity", "nxtuni", data, "--limit=1"),
        ("infill", "hybpre", data, "--gaps=4", "--scoring=full", "--top-k=8"),
        ("infill", "mskbi", data, "--gaps=99"),
        ("zeroshot", "diffusion", questions, "--shots=1", "--samples=2"),
    ]
    return [
        ["eval", name, model_of(preset).stored.name, "--data", file, "--json", *flags]
        for name, preset, file, *flags in cases
    ]


@pytest.fixture(scope="module")
def expected(commands):
    return [json.loads(out) for _, out, _ in all_of(commands)]


def assert_same(outcomes, expected):
    for (code, out, err), result in zip(outcomes, expected, strict=True):
        assert code == 0, err
        found = json.loads(out)
        assert found["metrics"] == pytest.approx(result["metrics"], rel=1e-4)
        for metric in result["higher_is_better"]:
            ours, theirs = unpack(found, metric), unpack(result, metric)
            assert ours.totals == pytest.approx(theirs.totals, rel=1e-4)
            assert (ours.ids == theirs.ids).all() and (ours.counts == theirs.counts).all()
        assert [found.get(key) for key in ("name", "tokens", "items")] == [
            result.get(key) for key in ("name", "tokens", "items")
        ]


def test_scores_do_not_depend_on_the_batch(commands, expected):
    assert_same(all_of([[*command, "--batch-tokens=1"] for command in commands]), expected)


def test_scores_do_not_depend_on_the_ranks_and_only_one_prints(commands, expected, data):
    refused = [*commands[0][:3], "--data", data, "--kind=bound"]
    first, *others = run_ranks(3, all_of, [*commands, refused])
    assert_same(first[:-1], expected)
    assert first[-1][0] == 2 and "Use --kind exact" in first[-1][2]
    for outcomes in others:
        assert outcomes == [(0, "", "")] * len(commands) + [(2, "", "")]


def test_nproc_starts_the_ranks(commands, expected):
    command = [sys.executable, "-m", "ambilm", *map(str, commands[0]), "--nproc=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert_same([(done.returncode, done.stdout, done.stderr)], expected[:1])


def test_a_run_keeps_its_results_in_json_and_in_mlflow(tmp_path):
    uri, corpus = f"sqlite:///{tmp_path}/mlflow.db", make_corpus(tmp_path / "data")
    run = trained(small(corpus, tracking__enabled=True, tracking__uri=uri), tmp_path / "run")
    results = [json.loads(ambilm("eval", "perplexity", run.path, "--json")[1]) for _ in range(2)]
    results.append(json.loads(ambilm("eval", "perplexity", run.path, "--suffix=0.2", "--json")[1]))
    assert results[0] == results[1] and results[0]["name"] == "perplexity" != results[2]["name"]
    assert (
        sorted((each.as_dict() for each in run.evaluations()), key=lambda result: result["name"])
        == results[1:]
    )

    client = tracking.connect(uri)
    [found] = client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    assert found.info.status == "FINISHED"
    for result in results[1:]:
        assert "perplexity_stderr" in result["metrics"]
        for name, value in result["metrics"].items():
            history = client.get_metric_history(found.info.run_id, f"eval/{result['name']}/{name}")
            assert [(point.step, point.value) for point in history] == [(5, pytest.approx(value))]

    (run.path / "evaluations").rename(run.path / "earlier")
    (run.path / "evaluations").touch()
    code, out, err = ambilm("eval", "infill", run.path, "--json")
    assert code == 0 and json.loads(out)["items"] and "cannot store the result" in err


def test_the_table_names_the_kind_and_the_error(model_of, data):
    result = perplexity(model_of("mskbi"), PerplexityConfig(data=data))
    title, line, *_, legend = ambilm("eval", "perplexity", model_of("mskbi").stored.name, "--data", data)[
        1
    ].splitlines()
    assert title.endswith(
        f"{result['tokens']} tokens, by a within-word pseudo-likelihood, told the answer's length"
    )
    value, items = (
        result["metrics"]["within_word_pseudo_perplexity"],
        unpack(result, "within_word_pseudo_perplexity"),
    )
    low, high = jackknife_interval(items.totals[0], items.counts)
    half = value * (high - low) / 2
    assert line.split()[:4] == ["within_word_pseudo_perplexity", f"{value:.4f}", "±", f"{half:.4f}"]
    assert line.endswith("(chance baseline 301.0000)")
    assert legend == "± is half of the 95% interval over documents."
    assert result["higher_is_better"] == dict.fromkeys(
        ["within_word_pseudo_perplexity", "within_word_pseudo_bits_per_byte", "within_word_pseudo_loss"],
        False,
    )
    assert result["log_scale"] == ["within_word_pseudo_perplexity"]


def test_generate_prints_what_python_returns(model_of):
    model = model_of("hybpre")
    text = model.generate("The cat", max_tokens=4, temperature=1, seed=2)
    flags = ["--text=The cat", "--max-tokens=4", "--temperature=1", "--seed=2"]
    assert ambilm("generate", model.stored.name, *flags)[:2] == (0, f"{text}\n")
    found = json.loads(ambilm("generate", model.stored.name, "--text=The <mask> sees", "--json")[1])
    assert found["text"] == model.generate("The <mask> sees")
    assert [tuple(each.values()) for each in found["masks"][0]] == model.fill("The <mask> sees")[0]


def test_loading_leaves_no_rank_in_the_environment(model_of, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    load(model_of("nxtuni").stored.name)
    assert "RANK" not in os.environ


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval perplexity /no/such/run", "There is no model at"),
        ("eval perplexity MODEL --data /no/such/file", "/no/such/file"),
        ("eval perplexity MODEL --data EMPTY", "no text"),
        ("eval perplexity MODEL --data DATA --suffix 0.2 --r-bidir 2", "r_bidir"),
        ("eval perplexity MODEL --data DATA --limit 0", "limit"),
        ("eval perplexity MODEL --data DATA --nproc 0", "--nproc"),
        ("eval infill MODEL --data DATA", "never learnt to fill a mask"),
        ("eval zeroshot MODEL --data DATA", "no known benchmark"),
        ("eval zeroshot MODEL --data EMPTY", "no questions"),
        ("eval zeroshot MODEL --data DATA --tasks piqa", "either --data or --tasks"),
        ("generate MODEL --text <mask>", "never learnt to fill a mask"),
        ("generate MODEL --text a --top-k 3", "Add --temperature"),
    ],
)
def test_a_mistake_exits_2_with_one_message(model_of, data, tmp_path, arguments, message):
    (tmp_path / "empty.jsonl").touch()
    names = {"MODEL": model_of("nxtuni").stored.name, "DATA": data, "EMPTY": tmp_path / "empty.jsonl"}
    code, out, err = ambilm(*(names.get(word, word) for word in arguments.split()), "--json")
    assert (code, out, err.count("error: ")) == (2, "", 1)
    assert message in err
