"""What a pass keeps in memory, and whether it waits for the device."""

import gc
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ambilm.example import Targets, pack, prefix_reveal
from ambilm.models.attention import relative
from ambilm.models.batch import Batch
from ambilm.models.config import LOGITS_PER_CHUNK
from ambilm.models.transformer import Transformer
from tests.models.small import ARCHITECTURES, random_weights, small_spec, text

LENGTH, WORDS = 256, 300


class Results(TorchDispatchMode):
    """Follows every result of every operation, whoever holds on to it."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.sizes[StorageWeakRef(storage)] = storage.nbytes() // tensor.element_size()
        return result

    def alive(self):
        gc.collect()
        return [size for storage, size in self.sizes.items() if not storage.expired()]


def model_and_rows(architecture):
    spec = small_spec(architecture, max_positions=LENGTH)
    spec = spec.model_copy(update={"vocab_size": WORDS, "output_size": WORDS})
    rows = [text(LENGTH, reveal=reveal) for reveal in (None, 0, prefix_reveal(LENGTH, 99))]
    return Transformer.whole(spec, random_weights(spec)).train(), pack(rows)


def kept_for_backward(architecture):
    model, example = model_and_rows(architecture)
    with Results() as results:
        loss = model(Batch(example, model.spec, model.placement, model.device))[0]
    assert loss.requires_grad
    return results.alive(), len(example), model.spec.config


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_of_the_size_of_all_logits_or_of_a_rows_scores_is_kept(architecture):
    sizes, slots, config = kept_for_backward(architecture)
    assert slots * config.inner_width <= max(sizes) < min(slots * WORDS, config.heads * LENGTH**2)


def test_the_mlp_keeps_one_wide_tensor_and_not_two():
    sizes, slots, config = kept_for_backward("shared")
    assert sizes.count(slots * config.inner_width) == config.layers


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_pass_that_is_dropped_leaves_nothing_behind(activation):
    spec = small_spec(activation=activation)
    model = Transformer.whole(spec, random_weights(spec)).train()
    with Results() as results:
        model(Batch(text(50), model.spec, model.placement, model.device))
    assert set(results.alive()) <= {parameter.numel() for parameter in model.parameters()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_pass_never_waits_for_a_value(architecture, monkeypatch):
    """Meta tensors have no values, so any call that would make the host wait for a GPU raises."""
    for sizes in (LOGITS_PER_CHUNK, relative._SCORES_PER_TILE):
        monkeypatch.setitem(sizes, "meta", 2**17)
    model, example = model_and_rows(architecture)
    few = {"token": Targets.of([3, 300], [5, 6]), "boundary": Targets.of([[1, 4]], [7])}
    model.to("meta")
    for targets in (example.targets, few):
        batch = Batch(replace(example, targets=targets), model.spec, model.placement, torch.device("meta"))
        total, losses = model(batch)
        total.backward()
        assert batch.by_term(losses).keys() == targets.keys()
    assert all(parameter.grad.is_meta for parameter in model.layers.parameters())
