"""What `prefetch` fetches is enough to work with the hub out of reach."""

import json
import os

import pytest

from tests.evaluation.benchmarks.questions import write_benchmark
from tests.studies.samples import command, write_study


def test_it_names_what_it_loaded_and_what_it_cannot_cache(tmp_path):
    _, task = write_benchmark(tmp_path, "piqa")
    evaluations = {"zeroshot": {"tasks": [task]}, "perplexity": {"data": "https://me:secret@localhost/t.txt"}}
    done = command("prefetch", write_study(tmp_path, evaluations=evaluations), "--json")
    assert json.loads(done.stdout) == ["piqa"] and list((tmp_path / "cache").rglob("*.arrow"))
    assert "warning: https://localhost/t.txt is not cached" in done.stderr


@pytest.mark.slow
def test_a_prefetched_model_opens_offline(tmp_path):
    name, env = "openai-community/gpt2", os.environ | {"HF_HOME": str(tmp_path / "cache")}
    study = write_study(tmp_path, evaluations={"infill": {"scoring": "full", "candidates": name}})
    assert json.loads(command("prefetch", study, "--json", env=env).stdout) == [name]
    written = command("generate", name, "--text=Hello", "--max-tokens=2", env=env | {"HF_HUB_OFFLINE": "1"})
    assert written.stdout.startswith("Hello,")
