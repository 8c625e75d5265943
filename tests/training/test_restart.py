"""A run that is trained longer, or that has lost checkpoints, loses neither its model nor its record."""

import shutil

import pytest

from ambilm.errors import UserError
from ambilm.runs import mlflow_store
from ambilm.runs.checkpoints import checkpoint_path, complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.runs.saved import SavedWork
from ambilm.runs.stored_model import open_model
from ambilm.training.preflight import resolve_config
from ambilm.training.restart import keep_shorter_run, restore_version
from tests.records.samples import store
from tests.training.runs import assert_same_run, results, small, trained

# With no warm-up, a plateau's steps are the same under any budget.
WSD = {"optimizer": {"schedule": "wsd", "warmup": 0, "decay": 0.4}, "checkpoint": {"every": 1, "keep": 1}}


@pytest.fixture(scope="module")
def original(corpus, tmp_path_factory):
    run = trained(small(corpus, WSD), tmp_path_factory.mktemp("finished") / "run")
    store(run, "score", 5, {"metrics": {"accuracy": 0.5}})
    return run


@pytest.fixture
def finished(original, tmp_path):
    return Run(shutil.copytree(original.path, tmp_path / "run"))


def steps(run):
    return [each.step for each in complete_checkpoints(run)]


def clear_optimizer(run):
    for file in run.checkpoints.glob("*/optimizer-*"):
        file.unlink()


def test_a_longer_run_goes_back_to_its_plateau_and_keeps_the_shorter_one(
    corpus, original, finished, tmp_path
):
    longer = small(corpus, WSD, train__steps=10)
    assert_same_run(trained(longer, finished.path), trained(longer, tmp_path / "from the start"))
    assert_same_run(kept := finished.earlier(5), original)
    assert (kept.evaluations(), finished.evaluations()) == (original.evaluations(), [])
    assert open_model(kept.path).run == kept


def test_without_a_plateau_it_goes_on_and_the_finished_model_is_never_pruned(corpus, tmp_path):
    run = trained(small(corpus, checkpoint__every=1, checkpoint__keep=1), tmp_path / "run")
    store(run, "score", 5, {"metrics": {"accuracy": 0.5}})
    trained(small(corpus, checkpoint__every=1, checkpoint__keep=1, train__steps=8), run.path)
    assert steps(run) == [5, 8] and run.evaluation("score", 5)


def test_a_run_that_lost_its_last_checkpoint_resumes_from_an_earlier_one(corpus, original, finished):
    shutil.rmtree(checkpoint_path(finished, 5))
    assert_same_run(trained(small(corpus, WSD), finished.path), original)
    assert "checkpoint of step 5 is gone" in (finished.logs / "train.log").read_text()
    assert [line["step"] for line in finished.dropped_metrics()] == [5, 4]
    assert not finished.evaluations() and (finished.results / "replaced" / "score-step-5.json").exists()


@pytest.mark.parametrize("released", [False, True], ids=["with a record", "as the first release left it"])
def test_a_run_that_lost_every_checkpoint_does_not_start_again(corpus, original, finished, released):
    shutil.rmtree(finished.checkpoints)
    if released:
        finished.saved_file.unlink()
    with pytest.raises(UserError, match="has saved before"):
        trained(small(corpus, WSD, optimizer__lr=0.1), finished.path)
    assert results(finished) == results(original) and finished.evaluations()


def test_a_finished_run_needs_no_optimizer_state_until_it_is_to_train_on(corpus, finished):
    clear_optimizer(finished)
    trained(small(corpus, WSD), finished.path)
    assert steps(finished) == [3, 5] and len(open_model(finished.path).weights()["words.weight"]) == 301
    with pytest.raises(UserError, match="must go back to step 3"):
        resolve_config(small(corpus, WSD, train__steps=10), finished, 1)
    with pytest.raises(UserError, match="no optimizer state"):
        fork = small(corpus, WSD, fork_from=str(checkpoint_path(finished, 3)))
        resolve_config(fork, Run(finished.path.with_name("fork")), 1)


def test_the_shorter_run_keeps_its_place_in_mlflow(corpus, tmp_path):
    run = trained(small(corpus, WSD, tracking__enabled=True), tmp_path / "run")
    trained(small(corpus, WSD, tracking__enabled=True, train__steps=6), run.path)
    client = mlflow_store.connect(f"sqlite:///{tmp_path}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    lengths = {
        each.data.params["train.steps"]: len(client.get_metric_history(each.info.run_id, "loss"))
        for each in found
    }
    assert lengths == {"5": 5, "6": 6}


def test_a_budget_that_is_left_twice_is_kept_twice(corpus, original, finished):
    keep_shorter_run(finished, 3)  # as a longer run does before it is killed
    trained(small(corpus, WSD), finished.path)
    assert keep_shorter_run(finished, 3).path.name == "5-steps-2"
    assert_same_run(finished.earlier(5), original)


def test_a_budget_comes_back_with_the_steps_that_it_shares_with_a_third(corpus, finished):
    def restore(budget):
        restore_version(finished, SavedWork.read(finished).version_to_restore(budget))

    trained(small(corpus, WSD, train__steps=10), finished.path)
    store(finished, "score", 6, {"metrics": {"accuracy": 0.6}})
    checkpoints, lines = steps(finished), results(finished)
    trained(small(corpus, WSD, train__steps=15), finished.path)
    restore(5)  # the plateau of 10 steps, which ends at step 6, goes aside with the run of 15
    assert not finished.result_file("score", 6).exists()
    restore(10)
    assert steps(finished) == checkpoints and 6 in checkpoints
    assert results(finished) == lines and finished.result_file("score", 6).exists()
    restore(15)
    assert {6, 15} <= set(steps(finished)) and finished.result_file("score", 6).exists()
