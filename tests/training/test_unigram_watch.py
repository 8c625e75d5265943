import numpy as np
import pytest

from ambilm.example import Example, Targets
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.training.unigram_watch import UnigramLoss, UnigramWatch
from tests.training.runs import small, trained


@pytest.fixture(scope="module")
def tokens(corpus):
    return np.concatenate([document.tokens for document in Corpus.open(corpus).documents("train")])


def test_the_baseline_is_the_entropy_of_the_tokens(corpus, tokens):
    data = CorpusMix([(Corpus.open(corpus), 1.0)])
    labels = np.append(tokens, [data.vocabulary.end] * 200)
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    assert UnigramLoss(data)(labels) == pytest.approx(-(shares * np.log(shares)).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("shares", "told"),
    [([1.5, 1.2, 1.0, 0.8, 0.7], []), ([1.2, 1.0, 1.0, 1.0, 0.9], [(75, "warning:"), (125, "The")])],
)
def test_it_warns_once_of_a_loss_that_stays_and_not_of_one_that_passes(corpus, tokens, shares, told):
    data = CorpusMix([(Corpus.open(corpus), 1.0)])
    watch = UnigramWatch(data, small(corpus).model_spec(301, 32), steps=200)
    rows, baseline = (
        [Example.of(tokens, {"token": Targets.of(np.arange(len(tokens)), tokens)})],
        UnigramLoss(data),
    )
    said = [
        (step, message.split()[0])
        for step, share in enumerate(np.repeat(shares, 25), 1)
        for message in watch.observe(rows, {"token": share * baseline(tokens)})
    ]
    assert said == told


def test_a_run_on_the_plateau_says_so_while_it_trains(corpus, tmp_path):
    model = {"model": {"layers": 1, "width": 8, "heads": 2}, "train": {"steps": 150, "log_every": 25}}
    run = trained(small(corpus, model, "mskbi", optimizer__lr=0.05, optimizer__warmup=0.05), tmp_path)
    assert "Try optimizer.name=muon" in (run.logs / "train.log").read_text()
    assert run.metrics()[-2]["steps_at_unigram_loss"] >= 50
