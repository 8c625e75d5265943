"""A GPU's accumulation and reduction of bf16 gradients, on a CPU, against plain torch and the plain path."""

import gc
import math
import signal
import weakref

import pytest
import torch
import torch.distributed as dist

from ambilm.errors import Interrupted
from ambilm.models.fast import fp32_sums
from ambilm.models.fast.paths import FastPath
from ambilm.models.weights import initial_weights
from ambilm.runs.folder import Run
from ambilm.training.engine import deepspeed_setup, engine
from ambilm.training.engine.state import load_weights
from ambilm.training.engine.zero import read_state, wait_for_weights
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks
from tests.training.engine.test_engine import SPEC, rows_with, start, step
from tests.training.engine.test_layouts import assert_within_two_percent, layout
from tests.training.runs import assert_same_run, before_step, is_last_rank, small

BOTH = {FastPath.DIRECT_ACCUMULATION, FastPath.OVERLAPPED_REDUCTION}


def as_a_large_model():
    """There are many buckets and pieces. The model's own fast paths, which may compile, stay off."""
    engine.model_probes = lambda _: {}
    deepspeed_setup._BUCKET = dict.fromkeys(deepspeed_setup._BUCKET, 5_000)
    fp32_sums._CPU_PIECE = 1_000


def train_large(config, out, stop_in=None):
    as_a_large_model()
    before_step([stop_in], lambda _: signal.raise_signal(signal.SIGUSR1))
    train(config, out)


def started(fast_paths=True, **settings):
    as_a_large_model()
    return start(dtype=torch.bfloat16, fast_paths=fast_paths, **settings)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        layout(2, micro_batch=1),
        layout(5, micro_batch=1, recompute=True),  # most ranks' last micro-batch is empty
        layout(2, tensor=2),
        layout(4, tensor=2, sequence=True),
        layout(4, pipeline=2),
    ],
)
def test_bf16_stays_within_two_percent_of_plain_torch(corpus, tmp_path, ranks, settings):
    config = small(corpus, settings, model__layers=4, train__precision="bf16", train__fast_paths=True)
    run_ranks(ranks, train_large, config, tmp_path)
    log = (Run(tmp_path).logs / "train.log").read_text()
    assert FastPath.DIRECT_ACCUMULATION.value in log
    overlaps = config.parallel.pipeline == 1
    assert (FastPath.OVERLAPPED_REDUCTION.value in log) == overlaps
    assert_within_two_percent(Run(tmp_path), corpus)


def test_a_resumed_run_is_the_same_bit_for_bit(corpus, tmp_path):
    settings = {"precision": "bf16", "fast_paths": True, "micro_batch": 2}
    config = small(corpus, train=settings, model__dropout=0.1)
    run_ranks(2, train_large, config, tmp_path / "whole")
    with pytest.raises(Interrupted, match="step 2"):
        run_ranks(2, train_large, config, tmp_path / "halves", 2)
    run_ranks(2, train_large, config, tmp_path / "halves")
    assert_same_run(Run(tmp_path / "halves"), Run(tmp_path / "whole"))


def with_and_without_overlap(settings):
    """Three steps, of which the second has an infinite gradient on one rank. All are clipped."""
    outcomes, probes = [], engine.gradient_probes
    for paths in (BOTH, {FastPath.DIRECT_ACCUMULATION}):
        engine.gradient_probes = lambda *given, paths=paths: {p: probes(*given)[p] for p in paths}
        trainer, norms = started(**settings), []
        assert trainer.fast == paths
        trainer.optimizer.clip_grad = 0.1
        for done, rows in enumerate([rows_with(1, 5, 20, 60), rows_with(9, 9, 9, 9), rows_with(7, 3, 0, 0)]):
            if done == 1 and dist.get_rank() == 1:
                trainer.model.layers["1"].mlp.linear_fc2.weight.main_grad[0, 0] = math.inf
            norms.append(step(trainer, rows, done)[1])
        parameters = dict(trainer.model.named_parameters())
        wait_for_weights(parameters["words.weight"])
        assert all(p.equal(read_state(p).bfloat16()) and p.grad is None for p in parameters.values())
        outcomes.append((norms, {name: read_state(p, "exp_avg").cpu() for name, p in parameters.items()}))
    return outcomes


@pytest.mark.parametrize(("ranks", "settings"), [(3, {}), (4, {"tensor": 2, "sequence": True})])
def test_the_overlapped_update_is_deepspeeds_own(ranks, settings):
    for (norms, moments), (expected_norms, expected) in run_ranks(ranks, with_and_without_overlap, settings):
        assert norms[1] == math.inf and norms[0] > 0.1
        assert norms[0] == pytest.approx(expected_norms[0], rel=1e-5)
        # From then on, a few weights may have been rounded to bf16 differently.
        assert norms == pytest.approx(expected_norms, rel=1e-3)
        for name, moment in moments.items():
            assert (moment - expected[name]).norm() < 3e-3 * expected[name].norm(), name


def order_of_events():
    trainer, events, scatter = started(), [], dist.reduce_scatter_tensor

    def recorded(share, whole, **options):
        events.append(len(whole))
        return scatter(share, whole, **options)

    dist.reduce_scatter_tensor = recorded
    trainer.model.layers["0"].register_full_backward_pre_hook(lambda *_: events.append("first layer"))
    step(trainer, rows_with(9, 9, 0, 0))
    return events


def test_the_last_layer_is_reduced_before_the_last_backward_pass_reaches_the_first():
    events, without_targets = run_ranks(2, order_of_events)
    assert events == without_targets
    assert events[0] == "first layer", "nothing is reduced in the first of the two micro-batches"
    early = events[1 : events.index("first layer", 1)]
    assert sum(early) == 12 * SPEC.config.width**2


def sums_that_start_large(fast_paths):
    """The update is held back, so that the sums can be seen."""
    sums = []
    for offset in (0.0, 16.0):
        trainer = started(fast_paths)
        trainer.optimizer.step = trainer.optimizer.zero_grad = lambda: None
        trainer.optimizer._global_grad_norm = 0.0
        for parameter in trainer.model.parameters():
            parameter.main_grad.fill_(offset)
        step(trainer, rows_with(9, 9, 9, 9))
        sums.append(torch.cat([p.main_grad.flatten() - offset for p in trainer.model.parameters()]))
    return sums


@pytest.mark.parametrize("fast_paths", [True, False])
def test_small_gradients_are_not_lost_in_a_large_sum(fast_paths):
    [(alone, added)] = run_ranks(1, sums_that_start_large, fast_paths)
    assert 1e-4 < alone.abs().median() < 16 / 2**9  # below half of bf16's spacing at 16
    torch.testing.assert_close(added, alone, atol=1e-5, rtol=0)


def paths_when_one_rank_is_wrong():
    gather = dist.all_gather_into_tensor

    def into_a_copy(whole, *arguments, **options):
        dist.all_gather_into_tensor = gather  # only the check's is wrong
        return gather(whole.clone(), *arguments, **options)

    if is_last_rank():
        fp32_sums.add_weight_gradient = lambda inputs, grad, total: total.add_(grad.T @ inputs)  # in bf16
        dist.all_gather_into_tensor = into_a_copy
    trainer = started()
    return trainer.fast, step(trainer, rows_with(9, 9, 9, 9))[1]


def test_all_ranks_fall_back_when_a_check_fails_on_one():
    (paths, norm), other = run_ranks(2, paths_when_one_rank_is_wrong)
    assert not paths and math.isfinite(norm) and other == (paths, norm)


def loss_after_loading_again():
    trainer, rows = started(), rows_with(9, 9, 9, 9)
    losses = [step(trainer, rows)[0].loss]
    load_weights(trainer, initial_weights(SPEC, 0))  # while the step's weights are still being gathered
    losses.append(step(trainer, rows)[0].loss)
    sums = weakref.ref(trainer.model.words.weight.main_grad.untyped_storage())
    trainer.close()
    del trainer
    gc.collect()
    return losses, sums() is None


def test_an_engine_can_start_again_and_frees_its_sums_when_closed():
    for (first, again), freed in run_ranks(2, loss_after_loading_again):
        assert first == again and freed
