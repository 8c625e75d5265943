import json
import os
import pickle
import random
import shutil
import signal
import time

import pytest

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.runs.checkpoints import Checkpoint, checkpoint_path, complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.runs.stored_model import open_model
from ambilm.runs.tensor_store import read_tensors
from ambilm.training.pretrain import train
from tests.corpora import make_corpus
from tests.distributed.ranks import Ranks
from tests.training.runs import assert_same_run, results, small, stopped_at, tensors, trained

NOISY = {
    "model": {"dropout": 0.1},
    "train": {"steps": 10, "micro_batch": 2},  # accumulation 3
    "checkpoint": {"every": 2, "keep": 2},
}


@pytest.fixture(scope="module")
def short_corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("short") / "data", documents=28)


@pytest.fixture(scope="module")
def noisy(short_corpus, tmp_path_factory):
    return trained(small(short_corpus, NOISY), tmp_path_factory.mktemp("noisy"))


@pytest.fixture(scope="module")
def plain(corpus, tmp_path_factory):
    return trained(small(corpus), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def copied(noisy, tmp_path):
    return Run(shutil.copytree(noisy.path, tmp_path / "copy"))


def test_resumes_bit_for_bit_in_warm_up_in_decay_mid_block_and_in_epoch_two(short_corpus, noisy, tmp_path):
    data, config = Corpus.open(short_corpus), small(short_corpus, NOISY, data__workers=2)
    assert 3 % data.rows_per_block and data.blocks("train") * data.rows_per_block < 6 * 9
    for step, number in ((3, signal.SIGUSR1), (4, signal.SIGTERM), (9, signal.SIGINT)):
        assert complete_checkpoints(stopped_at(step, config, tmp_path, number=number))[-1].step == step
    assert_same_run(trained(config, tmp_path), noisy)


def test_a_checkpoint_moves_between_layouts(corpus, plain, tmp_path):
    journey = [(2, {"tensor": 2}), (2, {"pipeline": 2}), (2, {"zero": 3}), (4, {"tensor": 2, "zero": 2})]
    for step, (ranks, parallel) in enumerate(journey, 1):
        stopped_at(step, small(corpus, {"parallel": parallel}), tmp_path, ranks)
    assert_same_run(trained(small(corpus), tmp_path), plain, tolerance=1e-5)


def test_a_gated_grouped_untied_model_moves_between_layouts(corpus, tmp_path):
    modern = ("modern", {"model": {"kv_heads": 2, "tied_output": False}})
    stopped_at(2, small(corpus, *modern, parallel__tensor=2, parallel__sequence=True), tmp_path / "a", 2)
    stopped_at(4, small(corpus, *modern, parallel__pipeline=2), tmp_path / "a", 2)
    run = trained(small(corpus, *modern, parallel__zero=3), tmp_path / "a", 2)
    assert_same_run(run, trained(small(corpus, *modern), tmp_path / "b"), tolerance=1e-5)


def kill_repeatedly(config, out, ranks, moments, seed, work=(train,)):
    """SIGKILL at random moments, every other one during a save. Return how many tore a checkpoint."""
    rng, run, torn = random.Random(seed), Run(out), 0
    for moment in range(moments):
        job, lines = Ranks(ranks, *work, config, out), len(run.metrics())
        drafts = set(run.checkpoints.glob(".partial-*"))

        def due(moment=moment, lines=lines, drafts=drafts):
            if len(run.metrics()) <= lines:
                return False
            return moment % 2 or set(run.checkpoints.glob(".partial-*")) - drafts

        deadline = time.monotonic() + 120
        while not due():
            assert time.monotonic() < deadline and all(process.is_alive() for process in job.processes)
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.3 if moment % 2 else 0.03))
        job.kill()
        torn += any(run.checkpoints.glob(".partial-*"))
    return torn


@pytest.mark.parametrize(
    ("ranks", "moments"), [(1, 4), pytest.param(2, 20, marks=pytest.mark.slow)], ids=["few", "twenty"]
)
def test_sigkill_at_random_moments_changes_nothing(corpus, tmp_path, ranks, moments):
    config = small(corpus, NOISY, train__steps=10 * moments, checkpoint__every=3, parallel__zero=ranks)
    assert kill_repeatedly(config, tmp_path / "killed", ranks, moments, seed=0) > 0
    assert_same_run(trained(config, tmp_path / "killed", ranks), trained(config, tmp_path / "whole", ranks))


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, os.remove])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(short_corpus, noisy, copied, damage):
    damage(checkpoint_path(copied, 10) / "optimizer-layers-1.distcp")
    assert_same_run(trained(small(short_corpus, NOISY), copied.path), noisy)
    log = (copied.logs / "train.log").read_text()
    assert "optimizer-layers-1.distcp" in log and "Going back to step 8" in log
    assert len(list(copied.checkpoints.glob("damaged-*"))) == 1


def test_all_ranks_go_back_when_only_one_reads_the_damage(short_corpus, copied):
    flip_a_bit(checkpoint_path(copied, 10) / "model-layers-0.distcp")
    trained(small(short_corpus, NOISY, parallel__pipeline=2), copied.path, 2)
    assert "Going back to step 8" in (copied.logs / "train.log").read_text()
    assert [line["step"] for line in copied.metrics()] == list(range(1, 11))


def test_a_run_with_only_damaged_checkpoints_is_not_restarted(short_corpus, copied):
    for step in (8, 10):
        cut_short(checkpoint_path(copied, step) / "model-words.distcp")
    with pytest.raises(UserError, match="No earlier checkpoint is sound"):
        trained(small(short_corpus, NOISY), copied.path)
    assert len(copied.metrics()) == 10


def test_keeps_the_newest_and_the_milestones_and_forks_from_one(corpus, tmp_path):
    wsd = {"optimizer": {"schedule": "wsd", "decay": 0.3}, "train": {"steps": 10}}
    parent = trained(small(corpus, wsd, checkpoint={"every": 1, "milestones": [2]}), tmp_path / "parent")
    assert [checkpoint.step for checkpoint in complete_checkpoints(parent)] == [2, 7, 9, 10]

    shared = str(checkpoint_path(parent, 7))
    same = trained(small(corpus, wsd, fork_from=shared), tmp_path / "same")
    assert results(same) == results(parent)[7:]
    assert all(value.equal(tensors(parent)[name]) for name, value in tensors(same).items())

    other = trained(small(corpus, wsd, "bert", fork_from=shared), tmp_path / "other")
    assert [line["step"] for line in other.metrics()] == [8, 9, 10]
    assert other.metrics()[0]["loss/token"] < parent.metrics()[0]["loss"] - 0.1
    with pytest.raises(UserError, match=r"train.seed: was 0, now 1"):
        train(small(corpus, wsd, fork_from=shared, train__seed=1), tmp_path / "refused")

    longer = trained(small(corpus, wsd, train__steps=12, checkpoint__every=1), parent.path)
    assert [checkpoint.step for checkpoint in complete_checkpoints(longer)] == [2, 7, 8, 11, 12]
    assert [checkpoint.step for checkpoint in complete_checkpoints(parent.earlier(10))] == [9, 10]


def test_init_from_takes_the_weights_and_not_the_optimizer(corpus, plain, tmp_path):
    frozen = {"optimizer": {"lr": 1e-12}, "train": {"steps": 1}, "parallel": {"tensor": 2}}
    run = trained(small(corpus, "unilm", frozen, init_from=str(plain.path)), tmp_path / "a", 2)
    before, after = tensors(plain), tensors(run)
    for name in filter(lambda name: name.startswith("model."), before):
        assert (before[name] - after[name]).abs().max() < 1e-9
    assert after["model.embedding.types.weight"].shape == (6, 32)
    assert complete_checkpoints(run)[-1].record.adam_steps == 1
    with pytest.raises(UserError, match=r"model.layers: was 2, now 3"):
        train(small(corpus, init_from=str(plain.path), model__layers=3), tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train__seed": 1}, "train.seed: was 0, now 1"),
        ({"train__global_batch": 8}, "train.global_batch: was 6, now 8"),
        ({"model__width": 64}, "model.width: was 32, now 64"),
        ({"objective": "mskbi"}, "objective.name: was hybpre, now mskbi"),
        ({"optimizer__lr": 0.5}, "optimizer.lr"),
        ({"train__steps": 3}, "leaves nothing of a budget of 3"),
    ],
)
def test_a_resume_with_other_settings_is_refused(corpus, plain, change, named):
    before = plain.config_file.read_text()
    with pytest.raises(UserError, match=named):
        train(small(corpus, **change), plain.path)
    assert plain.config_file.read_text() == before


def test_a_budget_cut_down_to_the_last_checkpoint_is_not_a_finished_run(short_corpus, copied):
    shutil.rmtree(checkpoint_path(copied, 10))
    with pytest.raises(UserError, match="leaves nothing of a budget of 8"):
        train(small(short_corpus, NOISY, train__steps=8), copied.path)


def test_a_mixture_cannot_gain_a_part_on_resume(corpus, tmp_path):
    trained(small(corpus, "gpt-bert", train__steps=1), tmp_path)
    with pytest.raises(UserError, match=r"parts.new: was None, now .*hybpre"):
        train(small(corpus, "gpt-bert", objective__parts__new__objective="hybpre"), tmp_path)


def test_data_is_recognised_by_its_content(short_corpus, corpus, copied, tmp_path):
    with pytest.raises(UserError, match=r"data\.sources"):
        train(small(corpus, NOISY), copied.path)
    moved = shutil.copytree(short_corpus, tmp_path / "moved")
    assert trained(small(moved, NOISY, train__steps=11), copied.path).metrics()[-1]["step"] == 11


def test_a_checkpoint_cannot_run_code(copied, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint = Checkpoint.open(checkpoint_path(copied, 10))
    (checkpoint.path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="mkdir"):
        read_tensors(checkpoint, "model.")
    assert not (tmp_path / "ran").exists()


def test_a_newer_checkpoint_format_is_refused_by_name(copied):
    file = checkpoint_path(copied, 10) / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        open_model(copied.path)
