import gc
import os
import sys
from functools import cache

import hypothesis
import pytest

# Test processes run side by side, and threads that wait by spinning would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)  # never a developer's own server
# These tests compare fp32 runs bit for bit, which CUDA's atomic sums rule out. `make gpu-check` is for GPUs.
if not os.environ.get("AMBILM_TEST_GPUS"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import ambilm  # turns MLflow's telemetry off before any test imports MLflow
from tests import fork_server
from tests.corpora import make_corpus, make_texts, write_jsonl

# `make test-system` runs these slow groups, with SLURM's tests.
SYSTEM_FILES = (
    # They measure whole processes or run the benchmarks, so they cannot start warm.
    "tests/studies/planning/test_memory.py",
    "tests/test_gpu_check.py",
    "tests/test_rehearsal.py",
    # They train in many layouts of up to eight ranks, or kill ranks and workers.
    "tests/models/test_parametrisation.py",
    "tests/optimizers/",
    "tests/pipelines/loader/test_stop_signals.py",
    "tests/pipelines/loader/test_torch_loader.py",
    "tests/training/engine/test_gradients.py",
    "tests/training/engine/test_large_paths.py",
    "tests/training/engine/test_layouts.py",
    "tests/training/test_failures.py",
    "tests/training/test_objectives.py",
    "tests/training/test_resume.py",
    "tests/training/test_saver.py",
    # They train a model of every kind.
    "tests/evaluation/placebo/",
    # They run whole studies as local jobs.
    "tests/studies/jobs/test_lifetime.py",
    "tests/studies/jobs/test_local.py",
    "tests/studies/report/test_mlflow.py",
    "tests/studies/report/test_placebo.py",
    "tests/studies/stored/",
    "tests/studies/test_budgets.py",
    "tests/studies/tuning/test_tuned_study.py",
)

fork_server.start_local_jobs_warm()

# Every run draws the same examples, and no property is timed. `--hypothesis-profile thorough` searches anew.
hypothesis.settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=5000, derandomize=False
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the millions of objects that collection imports."""
    gc.disable()
    try:
        return (yield)
    finally:
        if "mlflow" in sys.modules:
            from tests import mlflow_database

            mlflow_database.copy_instead_of_migrating()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "slurm" in item.fixturenames or item.nodeid.startswith(SYSTEM_FILES):
            item.add_marker(pytest.mark.system)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Its vocabulary of 301 is odd, so that every tensor-parallel layout has to pad it."""
    return make_corpus(tmp_path_factory.mktemp("corpus") / "data")


@pytest.fixture(scope="session")
def stream_corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("stream") / "data", packing="stream")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A loaded random model for these presets. Its checkpoint is `stored.name`."""
    from tests.runs.stored import checkpoint

    return cache(lambda *presets: ambilm.load(checkpoint(tmp_path_factory.mktemp("model"), *presets)))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A small random GPT-2 that transformers wrote: its folder, and the model itself."""
    from tests.evaluation.references import save_gpt2

    folder = tmp_path_factory.mktemp("gpt2")
    return folder, save_gpt2(folder)


@pytest.fixture(scope="session")
def texts():
    """Each fits the models' window of 45 tokens."""
    return [text for text in make_texts(20) if len(text.split()) < 18][:5]


@pytest.fixture(scope="session")
def data(tmp_path_factory, texts):
    return str(write_jsonl(tmp_path_factory.mktemp("texts") / "texts.jsonl", texts))
