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


def all_masked(data, tokens):
    masks = np.full(len(tokens), data.vocabulary.mask)
    return Example.of(masks, {"token": Targets.of(np.arange(len(tokens)), tokens)})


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
        [all_masked(data, tokens)],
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


@pytest.mark.parametrize(("share", "stuck"), [(1.4, 10), (1.0, 10), (0.9, 0)])
def test_a_run_that_ends_no_better_than_the_frequencies_is_stuck_however_late_it_was_resumed(
    corpus, tokens, share, stuck
):
    data = CorpusMix([(Corpus.open(corpus), 1.0)])
    watch = UnigramWatch(data, small(corpus).model_spec(301, 32), steps=10_000)
    rows = [all_masked(data, tokens)]
    for _ in range(10):
        watch.observe(rows, {"token": share * UnigramLoss(data)(tokens)})
    assert (watch.stuck_for(["token"]), watch.stuck_at_end(["token"])) == (0, stuck)


def test_a_model_that_has_only_learnt_to_copy_is_stuck(corpus, tokens):
    data = CorpusMix([(Corpus.open(corpus), 1.0)])
    places = np.arange(len(tokens))
    is_kept = places % 5 == 0
    rows = [
        Example.of(np.where(is_kept, tokens, data.vocabulary.mask), {"token": Targets.of(places, tokens)})
    ]
    copying = UnigramLoss(data)(tokens[~is_kept]) * (~is_kept).mean()  # the kept tokens cost nothing
    for loss, stuck in ((copying, 50), (0.9 * copying, 0)):
        watch = UnigramWatch(data, small(corpus).model_spec(301, 32), steps=200)
        for _ in range(50):
            watch.observe(rows, {"token": loss})
        assert watch.stuck_for(["token"]) == stuck
