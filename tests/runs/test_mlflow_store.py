"""Which store and which MLflow run a folder logs to, and what a sync costs."""

import shutil

import pytest

from ambilm import UserError, load_config, sync
from ambilm.io.yaml import dump_yaml
from ambilm.runs import tracking
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import connect


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/server.db"


def logged(folder, steps=3, **settings):
    (run := Run(folder)).path.mkdir()
    config = load_config("tiny", {"tracking": settings})
    run.config_file.write_text(dump_yaml(config.model_dump(mode="json")))
    add(run, range(1, steps + 1))
    return run


def add(run, steps, loss=1.0, at=1000.0):
    for step in steps:
        run.append_metrics({"step": step, "loss": loss, "time": at + step})


def history(uri, id):
    return sorted((point.step, point.value) for point in connect(uri).get_metric_history(id, "loss"))


def test_a_sync_reads_neither_the_servers_history_nor_the_files(uri, tmp_path, monkeypatch):
    id = sync((run := logged(tmp_path / "run", uri=uri)).path)
    run.metrics_file.write_text(run.metrics_file.read_text().replace('{"step": 1,', "not to be read"))
    add(run, [4])
    with monkeypatch.context() as patch:
        patch.delattr("mlflow.MlflowClient.get_metric_history")
        sync(run.path)
    assert history(uri, id) == [(step, 1.0) for step in range(1, 5)]


def test_a_replayed_step_is_sent_only_if_it_has_changed(uri, tmp_path):
    id = sync((run := logged(tmp_path / "run", uri=uri)).path)
    run.rewind_metrics(1)
    add(run, [2], at=2000.0)
    sync(run.path)
    add(run, [3, 4], loss=0.5, at=2000.0)
    sync(run.path)
    assert history(uri, id) == [(1, 1.0), (2, 1.0), (3, 0.5), (3, 1.0), (4, 0.5)]


def test_a_moved_run_stays_one_and_a_copy_becomes_another(uri, tmp_path):
    id = sync(logged(tmp_path / "run", uri=uri).path)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert sync(moved) == id
    copy = sync(shutil.copytree(moved, tmp_path / "copy"))
    assert copy != id == sync(moved) and history(uri, copy) == history(uri, id)


def test_a_run_remembers_the_server_of_its_environment(uri, tmp_path, monkeypatch):
    run = logged(tmp_path / "run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with tracking.mirroring(run):
        pass
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert len(history(uri, sync(run.path))) == 3 and not (tmp_path / "mlflow.db").exists()


def test_any_tag_can_be_sent(uri, tmp_path):
    tags = {"who?": "me", "../up": "x" * 9000, "/a//b/": "c"}
    found = connect(uri).get_run(sync(logged(tmp_path / "run", uri=uri, tags=tags).path)).data.tags
    assert (found["who_"], found["_/a/_/b/_"], len(found["_/up"])) == ("me", "c", 5000)


def test_a_deleted_experiment_comes_with_the_way_out(uri, tmp_path):
    client = connect(uri)
    client.delete_experiment(id := client.create_experiment("old"))
    with pytest.raises(
        UserError, match=f"experiments restore --experiment-id {id}`, or set tracking.experiment"
    ):
        sync(logged(tmp_path / "run", uri=uri, experiment="old").path)


def test_val_loss_has_the_tokens_and_the_compute_as_steps_also_if_a_release_sent_it_without(uri, tmp_path):
    run, client = logged(tmp_path / "run", steps=0, uri=uri), connect(uri)
    id = sync(run.path)
    for step in range(1, 7):
        line = {"step": step, "tokens": 500 * step, "flops": 10**23 * step, "time": 1000.0 + step}
        run.append_metrics(line | ({} if step % 2 else {"val_loss": 12 / step}))
        if step == 2:  # as an earlier release left it
            client.log_metric(id, "val_loss", 6.0, step=2)
            client.set_tag(id, "ambilm.sent", "2 1002.0")
        elif step > 3:
            sync(run.path)
    for key, unit in (("val_loss", 1), ("val_loss_by/tokens", 500), ("val_loss_by/MFLOPs", 10**17)):
        points = sorted((point.step, point.value) for point in client.get_metric_history(id, key))
        assert points == [(pytest.approx(unit * step), 12 / step) for step in (2, 4, 6)]
