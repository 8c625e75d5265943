import functools

import pytest

from tests.corpora import make_corpus
from tests.training.runs import small, trained


@pytest.fixture(scope="session")
def barely_trained(tmp_path_factory):
    """The run of an objective after one step: two layers of width 32 that read 32 tokens."""
    folder = tmp_path_factory.mktemp("pretrained")
    corpus = make_corpus(folder / "data")

    @functools.cache
    def run(objective):
        config = small(
            corpus,
            objective,
            train__steps=1,
            train__validate_rows=0,
            model__positions="learned",
            model__init_std=0.1,
        )
        return trained(config, folder / objective).path

    return run
