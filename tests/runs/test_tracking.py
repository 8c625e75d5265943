import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from ambilm.runs import tracking
from ambilm.runs.folder import Run
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks
from tests.records.samples import store
from tests.training.runs import before_step, small, stopped_at, trained

MIRRORED = ("loss", "grad_norm", "lr", "tokens", "flops", "tokens_per_s")


def assert_mirrored(lines, uri):
    client = tracking.connect(uri)
    [found] = client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    for key in MIRRORED:
        history = sorted(
            (point.step, point.value) for point in client.get_metric_history(found.info.run_id, key)
        )
        assert history == [(line["step"], pytest.approx(line[key])) for line in lines]
    assert found.info.status == "FINISHED"
    return found


@contextlib.contextmanager
def mlflow_server(folder, port):
    store = f"sqlite:///{folder}/server.db"
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(
        [*command, "--backend-store-uri", store], cwd=folder, env=env, process_group=0, **quiet
    )
    try:
        while True:
            assert server.poll() is None
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.2)
        yield server
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def train_as_the_server_freezes(config, out, server):
    tracking._SECONDS_FOR_LAST_SYNC["remote"] = 1.0
    before_step([4], lambda _: os.killpg(server, signal.SIGSTOP))
    train(config, out)


def test_one_mlflow_run_across_a_new_layout_and_a_dead_server(corpus, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    uri, run = f"http://127.0.0.1:{port}", Run(tmp_path / "run")
    settings = {"tracking": {"enabled": True, "uri": uri}}
    stopped_at(1, small(corpus, settings), run.path)  # nothing listens yet
    with mlflow_server(tmp_path, port) as server:
        stopped_at(2, small(corpus, settings), run.path)
        resumed = small(corpus, settings, parallel__tensor=2)
        run_ranks(2, train_as_the_server_freezes, resumed, run.path, server.pid)
        assert run.metrics()[-1]["step"] == 5
        os.killpg(server.pid, signal.SIGCONT)
        tracking.sync(run)
        found = assert_mirrored(run.metrics(), uri)
    assert (found.data.params["parallel.tensor"], found.data.tags["resumed.parallel.tensor"]) == ("1", "2")


def test_the_default_is_a_database_beside_the_run_and_replayed_steps_appear_once(corpus, tmp_path):
    config = small(corpus, tracking__enabled=True, checkpoint__every=3)
    run = trained(config, tmp_path / "run")
    first = run.metrics()
    (run.checkpoints / "step-000000005" / "model-words.distcp").unlink()
    trained(config, run.path)
    store(run, "infill", 5, {"metrics": {"accuracy": 0.25}})
    tracking.mirror_once(run)
    found = assert_mirrored(first, f"sqlite:///{tmp_path}/mlflow.db")
    assert (
        found.data.params["objective.name"] == "hybpre" and found.data.metrics["eval/infill/accuracy"] == 0.25
    )


def test_a_folder_keeps_the_slurm_jobs_that_trained_it_for_a_later_sync(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "99")
    stopped_at(2, small(corpus), tmp_path / "run")
    for id in ("100", "101"):  # the last finds nothing left to do
        monkeypatch.setenv("SLURM_JOB_ID", id)
        run = trained(small(corpus), tmp_path / "run")
    found = tracking.connect(tracking.uri_of(run)).get_run(tracking.sync(run))
    assert found.data.tags["slurm.train"] == "99, 100"


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "true"), ({"MLFLOW_DISABLE_TELEMETRY": "false"}, "false")]
)
def test_telemetry_is_off_unless_the_user_turns_it_on(given, expected):
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_DISABLE_TELEMETRY"} | given
    code = "import ambilm, os; print(os.environ['MLFLOW_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == expected
