from functools import cache

import pytest

from ambilm.evaluation.model import load
from tests.corpora import make_texts, write_jsonl
from tests.training.stored import checkpoint


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A loaded random model for these presets. Its checkpoint is `stored.name`."""
    return cache(lambda *presets: load(checkpoint(tmp_path_factory.mktemp("model"), *presets)))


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
