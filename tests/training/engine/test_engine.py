import math

import numpy as np
import pytest
import torch

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.world import join
from ambilm.errors import AmbilmError
from ambilm.example import Example, Targets
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.fast import elementwise
from ambilm.models.heads.base import pretraining_heads
from ambilm.models.weights import initial_weights
from ambilm.optimizers.adamw import AdamW
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.state import load_weights
from ambilm.training.engine.zero import read_state
from tests.distributed.ranks import run_ranks
from tests.reference import reference_training

CONFIG = ModelConfig(layers=2, width=32, heads=4, max_positions=64)
SPEC = ModelSpec(
    config=CONFIG, vocab_size=101, output_size=101, heads={"token": pretraining_heads()["token"]}
)
OPTIMIZER = AdamW(eps=1e-6, clip=100.0)


def rows_with(*counts):
    rng = np.random.default_rng(0)
    return [
        Example.of(rng.integers(101, size=63), {"token": Targets.of(np.arange(n), rng.integers(101, size=n))})
        for n in counts
    ]


def start(micro_batch=1, dropout=0.0, zeroed=False, dtype=torch.float32, fast_paths="auto", **parallel):
    spec = SPEC.model_copy(update={"config": CONFIG.model_copy(update={"dropout": dropout})})
    settings = {"global_batch": 4, "micro_batch": micro_batch, "dtype": dtype, "seed": 0}
    settings["fast_paths"] = fast_paths
    engine = Engine(
        spec, {"token": 1.0}, join(), parallel=ParallelConfig(**parallel), optimizer=OPTIMIZER, **settings
    )
    if not zeroed:
        load_weights(engine, initial_weights(spec, 0))
    return engine


def step(engine, rows, done=0):
    return engine.step([rows[lane] for lane in engine.lanes], done, 1e-3)


def take_steps(steps, settings):
    engine = start(**settings)
    lines = [step(engine, rows, done) for done, rows in enumerate(steps)]
    moments = {name: read_state(p, "exp_avg").cpu() for name, p in engine.model.named_parameters()}
    return [(outcome.loss, norm) for outcome, norm in lines], moments


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {"micro_batch": 4}), (1, {}), (2, {"zero": 2}), (2, {"zero": 3})]
)
def test_every_target_weighs_the_same_even_where_there_are_none(ranks, settings):
    steps = [rows_with(1, 5, 20, 60), rows_with(7, 3, 0, 0), rows_with(0, 0, 0, 0), [Example.of([])] * 4]
    expected, state = reference_training(initial_weights(SPEC, 0), CONFIG, OPTIMIZER, steps, [1e-3] * 4)
    for lines, moments in run_ranks(ranks, take_steps, steps, settings):
        np.testing.assert_allclose(lines, [(line["loss"], line["grad_norm"]) for line in expected], atol=1e-5)
        for name, moment in moments.items():
            wanted = state[f"optimizer.exp_avg.{name}"]
            torch.testing.assert_close(moment[: len(wanted)], wanted, atol=1e-7, rtol=1e-4)


def waits_in_a_step(micro_batch, dtype, zero):
    engine = start(micro_batch, dtype=dtype, zero=zero)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(engine, rows_with(9, 9, 9, 9))
    return sum(event.name in ("aten::_local_scalar_dense", "aten::nonzero") for event in profile.events())


@pytest.mark.parametrize("zero", [1, 2])
def test_more_micro_batches_do_not_make_the_host_wait_more_often(zero):
    [one], [four] = (run_ranks(1, waits_in_a_step, rows, torch.bfloat16, zero) for rows in (4, 1))
    assert 0 < one == four


def copies_of_the_weights(zero):
    engine = start(zero=zero)
    step(engine, rows_with(9, 9, 9, 9))
    masters = [flat for group in engine.optimizer.param_groups for flat in group["params"]]
    tensors = [*masters, *engine.model.parameters()]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    return sum(sizes.values()) / sum(parameter.nbytes for parameter in engine.model.parameters())


@pytest.mark.parametrize("zero", [1, 2])
def test_fp32_weights_are_held_once(zero):
    assert run_ranks(2, copies_of_the_weights, zero) == pytest.approx([1, 1], abs=0.01)


def loss_of_zero_logits(tensor):
    return start(zeroed=True, tensor=tensor).evaluate(rows_with(9, 4)).loss


@pytest.mark.parametrize("tensor", [1, 2, 4])
def test_padding_rows_of_the_vocabulary_do_not_compete(tensor):
    assert run_ranks(tensor, loss_of_zero_logits, tensor) == pytest.approx([math.log(101)] * tensor, abs=1e-6)


def weights_after_dropout(steps, settings):
    engine = start(micro_batch=2, dropout=0.3, **settings)
    for done in range(steps):
        loss = step(engine, rows_with(30, 40, 50, 60), done)[0].loss
        if done == steps // 2:
            engine.evaluate(rows_with(5, 6))
    return (
        loss,
        {name: read_state(p).cpu() for name, p in engine.model.named_parameters()},
        engine.model.parameter_specs,
    )


@pytest.mark.parametrize("sequence", [False, True])
def test_dropout_leaves_replicated_weights_identical(sequence):
    (_, first, entries), (_, second, _) = run_ranks(
        2, weights_after_dropout, 20, {"tensor": 2, "sequence": sequence}
    )
    for name, entry in entries.items():
        assert first[name].equal(second[name]) == (entry.split is None), name


def test_the_tied_embedding_is_the_same_on_the_first_and_the_last_stage():
    copies = [
        weights["words.weight"] for _, weights, _ in run_ranks(4, weights_after_dropout, 3, {"pipeline": 2})
    ]
    assert all(copy.equal(copies[0]) for copy in copies)


def with_and_without_recomputation(settings):
    return [weights_after_dropout(3, settings | {"recompute": recompute})[:2] for recompute in (False, True)]


@pytest.mark.parametrize("settings", [{"tensor": 2, "sequence": True}, {"pipeline": 2}, {"zero": 3}])
def test_recomputation_draws_the_same_dropout(settings):
    for kept, recomputed in run_ranks(2, with_and_without_recomputation, settings):
        torch.testing.assert_close(recomputed, kept, atol=0, rtol=0)


def losses_under_seeds(*seeds):
    """Fine-tuning gives one engine each trial's seed in turn. The second loss is of prepared batches."""
    engine, rows, losses = start(dropout=0.3), rows_with(9, 9, 9, 9), []
    for engine.seed in seeds:
        engine.prepare(rows, 0)
        unprepared = engine.step(rows, 0, 0.0)[0].loss
        losses.append((unprepared, engine.step(rows, 0, 0.0)[0].loss))
    return losses


def test_dropout_follows_the_seed_that_the_engine_has_now():
    [(first, other, again)] = run_ranks(1, losses_under_seeds, 0, 7, 0)
    assert first[0] == first[1] and other[0] == other[1]
    assert first == again != other


def step_after_a_region_has_failed(parallel):
    engine = start(fast_paths=True, **parallel)
    if engine.world.rank == 1:
        elementwise.add.failure = "No space left on device"
    return step(engine, rows_with(9, 9, 9, 9))[0].loss


def test_a_replica_may_run_a_region_plainly_but_a_tensor_rank_may_not():
    first, second = run_ranks(2, step_after_a_region_has_failed, {})
    assert first == second == pytest.approx(math.log(101), rel=0.05)
    with pytest.raises(AmbilmError, match="No space left on device"):
        run_ranks(2, step_after_a_region_has_failed, {"tensor": 2})
