"""SLURM and terminals signal a whole process group, the loader's workers included."""

import os
import signal
import subprocess
import time

import pytest

from ambilm.io.yaml import dump_yaml
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from tests.commands import start_command
from tests.training.runs import small


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_group_saves_and_stops_cleanly(corpus, tmp_path, number):
    config, run = small(corpus, train__steps=100_000, data__workers=2), Run(tmp_path / "run")
    (tmp_path / "run.yaml").write_text(dump_yaml(config.model_dump(mode="json")))
    command = ["train", tmp_path / "run.yaml", "--out", run.path]
    with start_command(*command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while not run.metrics():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            os.killpg(process.pid, number)
            messages = process.stderr.read()  # ends only when the workers have
            assert process.wait() == 75
        finally:
            process.kill()
    assert messages.count("Saved and stopped") == 1
    assert not [word for word in ("Traceback", "resource_tracker", "Warning") if word in messages], messages
    assert complete_checkpoints(run)[-1].step == run.metrics()[-1]["step"]
