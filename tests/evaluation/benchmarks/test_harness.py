"""The adapter and the local layouts, against lm-eval's own tasks and its own Hugging Face model."""

import importlib.util
import json
import math
import random
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

pytest.importorskip("lm_eval", reason="needs the zeroshot extra")

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from ambilm.distributed.world import World
from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.benchmarks import squad, squad_shim
from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.benchmarks.harness import DEFAULT_TASKS, Adapter, load_tasks
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig, zeroshot
from ambilm.inference.model import load
from ambilm.inference.prompts import PromptScorer
from tests.corpora import WORDS, make_texts
from tests.evaluation.benchmarks.questions import BENCHMARKS, COUNT, write_benchmark
from tests.evaluation.references import END, save_gpt2
from tests.finetuning.samples import lines
from tests.records.samples import unpack


@pytest.fixture(scope="module", autouse=True)
def offline():
    """`datasets` would report each load to the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_gpt2(folder, n_positions=64)
    return load(folder), HFLM(str(folder), device="cpu", dtype="float32", batch_size=16, prefix_token_id=END)


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    return {name: write_benchmark(tmp_path_factory.mktemp(name), name) for name in BENCHMARKS}


def requests(kind, *arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


def test_each_item_has_the_log_likelihood_that_lm_evals_own_model_gives(models):
    ours, theirs = models
    texts = [(f"The {word}", ours.generate(f"The {word}", max_tokens=1)) for word in WORDS]
    greedy = [(context, text.removeprefix(context)) for context, text in texts]
    pairs = [("The old", " dog sees"), ("", "A cat"), ("The old ", "dog"), ("a cat " * 70, "sees the river")]
    asked = requests("loglikelihood", *pairs, *greedy)
    found, expected = (
        Adapter(PromptScorer(ZeroshotConfig().scorer(ours))).loglikelihood(asked),
        theirs.loglikelihood(asked),
    )
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-4)
    assert [flag for _, flag in found] == [flag for _, flag in expected]
    assert {flag for _, flag in found} == {False, True}


def test_a_long_text_rolls_through_lm_evals_windows(models):
    ours, theirs = models
    asked = requests("loglikelihood_rolling", ("A cat.",), (" ".join(make_texts(9)),))
    found = Adapter(PromptScorer(ZeroshotConfig().scorer(ours))).loglikelihood_rolling(asked)
    assert found == pytest.approx(theirs.loglikelihood_rolling(asked), abs=1e-3)


def test_generation_stops_where_lm_evals_does(models):
    ours, theirs = models
    adapter = Adapter(PromptScorer(ZeroshotConfig().scorer(ours)))
    (whole,) = adapter.generate_until(requests("generate_until", ("The old dog", {"max_gen_toks": 8})))
    stop = next(letter for letter in reversed(whole) if letter.isalpha() and letter != whole[0])
    asked = requests("generate_until", ("The old dog", {"max_gen_toks": 8, "until": [stop]}))
    assert adapter.generate_until(asked) == theirs.generate_until(asked) == [whole.partition(stop)[0]]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_publishers_file_gives_lm_evals_prompts_and_accuracy(models, benchmarks, name):
    (ours, theirs), (file, task) = models, benchmarks[name]
    expected = evaluate(lm=theirs, task_dict=load_tasks([task]), bootstrap_iters=10)
    layout, questions = read_questions(file)
    prompts = [[(context, f" {rest}") for context, rest in question.options] for question in questions]
    assert (layout, prompts) == (name, [[*map(tuple, s["arguments"])] for s in expected["samples"][name]])

    metrics = zeroshot(ours, ZeroshotConfig(data=file))["metrics"]
    for key, value in expected["results"][name].items():
        if (metric := key.replace("em", "acc").removesuffix(",none")) in metrics:
            assert metrics[metric] == pytest.approx(value), metric
    assert {"acc,none", "em,none"} & expected["results"][name].keys()


@pytest.mark.parametrize("shots", [0, 1])
def test_tasks_through_the_adapter_score_as_through_lm_evals_own_model(models, benchmarks, capsys, shots):
    (ours, theirs), names = models, ["piqa", "record"]
    config = ZeroshotConfig(tasks=[benchmarks[name][1] for name in names], shots=shots, limit=10)
    result = zeroshot(ours, config)
    assert capsys.readouterr().out == ""
    assert (json.loads(json.dumps(result, allow_nan=False))["tasks"], result["items"]) == (names, 20)

    tasks = load_tasks(config.tasks, shots)
    for task in tasks["tasks"].values():
        assert task.config.num_fewshot == shots
        task.set_fewshot_seed(0)
    expected = evaluate(lm=theirs, task_dict=tasks, limit=10, bootstrap_iters=10)["results"]
    piqa, record, metrics = expected["piqa"], expected["record"], result["metrics"]
    assert metrics["piqa/acc_norm"] == pytest.approx(piqa["acc_norm,none"])
    assert metrics["record/f1"] == pytest.approx(record["f1,none"])
    assert metrics["acc"] == pytest.approx((piqa["acc,none"] + record["em,none"]) / 2)
    error = math.hypot(piqa["acc_stderr,none"], record["em_stderr,none"]) / 2
    assert metrics["acc_stderr"] == pytest.approx(error)
    assert all(unpack(result, name).accuracy for name in result["higher_is_better"])
    assert len(unpack(result, "acc").ids) == 20


@pytest.mark.parametrize(
    ("preset", "settings"), [("mskbi", {}), ("diffusion", {}), ("nxtpre", {"r_bidir": 1})]
)
def test_any_kind_of_model_answers_a_task_as_it_answers_the_file(model_of, benchmarks, preset, settings):
    file, task = benchmarks["openbookqa"]
    local, harness = (
        zeroshot(model_of(preset), ZeroshotConfig(**source, **settings))
        for source in ({"data": file}, {"tasks": task})
    )
    assert (harness["kind"], harness["items"]) == (local["kind"], COUNT)
    assert harness["metrics"] == pytest.approx(local["metrics"])
    assert unpack(harness, "acc").totals.tolist() == unpack(local, "acc").totals.tolist()


def test_a_group_counts_once_in_the_mean(models, benchmarks, tmp_path, monkeypatch):
    member = {
        "dataset_path": "json",
        "dataset_kwargs": json.loads(Path(benchmarks["piqa"][1]).read_text())["dataset_kwargs"],
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "goal",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
    }
    members = [member | {"task": name} for name in ("one", "two")]
    means = [{"metric": "acc", "weight_by_size": True}]
    (tmp_path / "both.yaml").write_text(
        json.dumps({"group": "both", "task": members, "aggregate_metric_list": means})
    )
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)  # Groups load only by name.
    monkeypatch.setattr("ambilm.evaluation.benchmarks.harness.TaskManager", lambda **_: manager)
    config = ZeroshotConfig(tasks=["both", benchmarks["openbookqa"][1]])
    metrics = (result := zeroshot(models[0], config))["metrics"]
    assert [len(unpack(result, name).ids) for name in ("both/acc", "acc")] == [2 * COUNT, 3 * COUNT]
    chances = [result["baselines"][name]["value"] for name in ("both/acc", "openbookqa/acc", "acc")]
    assert chances == [0.5, 0.25, 0.375]
    assert metrics["both/acc"] != metrics["openbookqa/acc"]
    assert metrics["acc"] == pytest.approx((metrics["both/acc"] + metrics["openbookqa/acc"]) / 2)


def test_a_task_that_shuffles_its_options_is_repeatable(models, benchmarks, tmp_path):
    (tmp_path / "shuffling.py").write_text(
        "import random\n\ndef choices(doc):\n    return random.sample([doc['sol1'], doc['sol2']], 2)\n"
    )
    task = tmp_path / "task.yaml"
    task.write_text(
        f"include: {benchmarks['piqa'][1]}\ntask: mine\ndoc_to_choice: !function shuffling.choices\n"
    )
    random.seed(1)
    first, second, third = (zeroshot(models[0], ZeroshotConfig(tasks=str(task))) for _ in range(3))
    assert first == second == third
    assert random.random() == random.Random(1).random()


def test_ranks_that_disagree_on_the_prompts_give_no_score(models, monkeypatch):
    monkeypatch.setattr(World, "gather", lambda _, checksum: [checksum, checksum + 1])
    with pytest.raises(AmbilmError, match="different prompts"):
        Adapter(PromptScorer(ZeroshotConfig().scorer(models[0]))).loglikelihood(
            requests("loglikelihood", ("A", " cat"))
        )


def test_answers_are_compared_as_in_squad():
    assert squad.compute_exact("The  U.S. Navy", "us navy") == 1 != squad.compute_exact("theme", "me")
    assert squad.compute_f1("the old old dog", "old cat") == pytest.approx(2 / (2 / 1 + 3 / 1))
    assert (squad.compute_f1("the", ""), squad.compute_f1("dog", "")) == (1, 0)


@pytest.mark.skipif(
    version("transformers").startswith("5.17."), reason="the oldest allowed still has the module"
)
def test_the_stand_in_for_squad_metrics_is_still_needed_and_enough(benchmarks):
    """If either of the first two assertions fails, squad_shim.py can go."""
    assert importlib.util.find_spec(squad_shim.PACKAGE) is None
    sources = [file.read_text("utf-8") for file in Path(lm_eval.__file__).parent.glob("tasks/**/*.py")]
    assert any(squad_shim.PACKAGE in source for source in sources)
    called = {name for source in sources for name in re.findall(r"squad_metrics\.(\w+)\(", source)}
    assert called and called <= vars(squad).keys()
    load_tasks([benchmarks["record"][1]])
    assert not [name for name in sys.modules if name.startswith(squad_shim.PACKAGE)]


def test_each_metric_has_the_direction_that_its_task_gives(models, benchmarks, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def results(doc, scores):\n    return {'odd': scores[0][0]}\n")
    tasks = {
        "choice": "metric_list: [{metric: brier_score}, {metric: acc}]",
        "rolling": "output_type: loglikelihood_rolling\ndoc_to_choice: null\ndoc_to_target: goal\n"
        "metric_list: [{metric: word_perplexity}, {metric: bits_per_byte}]",
        "own": "process_results: !function own.results\nmetric_list: [{metric: acc}]",
    }
    for name, keys in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(f"include: {benchmarks['piqa'][1]}\ntask: {name}\n{keys}\n")
    result = zeroshot(models[0], ZeroshotConfig(tasks=[f"{tmp_path}/{name}.yaml" for name in tasks], limit=4))
    assert result["higher_is_better"] == {
        "choice/brier_score": False,
        "choice/acc": True,
        "rolling/word_perplexity": False,
        "rolling/bits_per_byte": False,
        "own/odd": None,
    }
    assert result["log_scale"] == ["rolling/word_perplexity"]
    assert [name for name in result["higher_is_better"] if unpack(result, name).accuracy] == ["choice/acc"]
    assert [*result["baselines"]] == ["choice/acc", "rolling/word_perplexity", "rolling/bits_per_byte"]
    goals = [row["goal"] for row in lines(Path(benchmarks["piqa"][0]))[:4]]
    nats = sum(len(models[0].encode(goal)) for goal in goals) * math.log(models[1].model.config.vocab_size)
    words, size = len(" ".join(goals).split()), len("".join(goals))
    found = [each["value"] for each in result["baselines"].values()]
    assert found == pytest.approx([0.5, math.exp(nats / words), nats / math.log(2) / size])
    assert "'own' does not say whether a higher odd is better" in capsys.readouterr().err


def test_metrics_that_are_no_means_keep_item_scores_if_they_can(models, benchmarks, tmp_path):
    listed = "{metric: f1}, {metric: mcc}, {metric: acc, aggregation: median, higher_is_better: true}"
    (task := tmp_path / "own.yaml").write_text(
        f"include: {benchmarks['piqa'][1]}\ntask: own\nmetric_list: [{listed}]"
    )
    result = zeroshot(models[0], ZeroshotConfig(tasks=str(task)))
    for name in ("f1", "mcc"):  # the jackknife's standard error, against that of lm-eval's bootstrap
        error = math.hypot(*unpack(result, name).shares()[0])
        assert error == pytest.approx(result["metrics"][f"{name}_stderr"], rel=0.25)
    assert "acc" in result["metrics"] and unpack(result, "acc") is None
    task.write_text(task.read_text().replace("metric: mcc", "metric: bypass"))
    with pytest.raises(UserError, match="`bypass`, which scores nothing"):
        load_tasks([str(task)])


def test_the_questions_of_one_passage_are_one_cluster(models, benchmarks):
    file, task = benchmarks["record"]
    passages = [question.passage for question in read_questions(file)[1]]
    for source, metric in (({"data": file}, "acc"), ({"tasks": task}, "em")):
        clusters = unpack(zeroshot(models[0], ZeroshotConfig(**source)), metric).clusters
        assert len(set(zip(clusters, passages, strict=True))) == len(set(clusters)) == len(set(passages)) > 1


def test_chance_counts_every_right_option(models, benchmarks):
    file, task = benchmarks["record"]
    chance = sum(len({index % 3, index % 2}) / 3 for index in range(COUNT)) / COUNT
    for source, names in (({"data": file}, ("acc", "acc_norm")), ({"tasks": task}, ("em", "f1"))):
        found = zeroshot(models[0], ZeroshotConfig(**source))["baselines"]
        assert found == {name: {"value": pytest.approx(chance), "name": "chance"} for name in names}


def test_a_task_that_cannot_be_loaded_is_refused(tmp_path):
    (tmp_path / "broken.yaml").write_text("task: [")
    for name, message in (("absent.yaml", "no task file"), ("broken.yaml", "could not load")):
        with pytest.raises(UserError, match=message):
            load_tasks([str(tmp_path / name)])


@pytest.mark.slow
def test_the_papers_six_are_among_lm_evals_tasks():
    assert set(DEFAULT_TASKS) <= set(TaskManager().all_tasks)
    with pytest.raises(UserError, match="Did you mean 'piqa'"):
        load_tasks(["piqaa"])
