"""The backbone and its heads, or the part of them that one process holds."""

from collections.abc import Callable
from functools import partial
from typing import Self, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ambilm.example import Example, head_of, pack
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.probes import attention_probes
from ambilm.models.batch import Batch
from ambilm.models.config import FastSetting, HeadConfig, ModelSpec
from ambilm.models.embedding import Embedding
from ambilm.models.fast import softmax
from ambilm.models.fast.comparison import noise
from ambilm.models.fast.elementwise import SLOT_BLOCK
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import PLAIN, FastPath, FastPaths, Probe, verified
from ambilm.models.fast.regions import PROBE_ROWS, without_fallback
from ambilm.models.heads.base import make_head, predicts_tokens
from ambilm.models.heads.kinds.embedding import EMBEDDING
from ambilm.models.heads.module import HeadModule
from ambilm.models.layer import Layer, make_norm, megatron_config
from ambilm.models.megatron import tensor_parallel
from ambilm.models.parameters import parameter_specs, stage_layers
from ambilm.models.placement import Placement
from ambilm.models.shapes import padded_vocabulary
from ambilm.models.weights import Weights


class Transformer(nn.Module):
    """Built on the meta device. `allocate` gives it memory; `whole` does that and loads weights too."""

    def __init__(
        self, spec: ModelSpec, placement: Placement, recompute: bool = False, fast: FastPaths = PLAIN
    ) -> None:
        super().__init__()
        self.fast = fast
        self.spec, self.placement, self.recompute = spec, placement, recompute
        self.parameter_specs = parameter_specs(spec, placement.stage, placement.stages)
        self.device = torch.device("meta")
        config = spec.config
        with self.device:
            self.words = self._vocabulary_table() if "words.weight" in self.parameter_specs else None
            self.embedding = Embedding(spec) if placement.first else None
            indices = stage_layers(config.layers, placement.stage, placement.stages)
            self.layers = nn.ModuleDict(
                {
                    str(index): Layer(config, placement, index, FastPath.COMPILED_LAYERS in fast)
                    for index in indices
                }
            )
            self.final_norm = (
                make_norm(config) if "final_norm.weight" in self.parameter_specs else nn.Identity()
            )
            self.output = self._vocabulary_table() if "output.weight" in self.parameter_specs else None
            output_weight = getattr(self.output or self.words, "weight", None)
            heads = spec.heads if placement.last else {}
            self.heads = nn.ModuleDict(
                {name: HeadModule(head, spec, output_weight, placement, fast) for name, head in heads.items()}
            )

    @classmethod
    def whole(
        cls,
        spec: ModelSpec,
        weights: Weights,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        fast_paths: FastSetting = "auto",
    ) -> Self:
        """The whole model in this process, in evaluation mode."""
        job = Job(spec, torch.device(device), dtype, fast_paths, training=False)
        model = cls(spec, Placement.whole(), fast=verified(model_probes(job)))
        model.allocate(job.device, dtype)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(model.placement.shard(weights[name], model.parameter_specs[name]))
        return model.eval()

    def allocate(
        self,
        device: torch.device,
        dtype: torch.dtype,
        partition: Callable[[nn.Module], object] = lambda _: None,
    ) -> None:
        """Give the parameters zeroed memory. ZeRO 3's `partition` shards each layer as it comes."""
        self.device = torch.empty(0, device=device).device
        for module in (*self.layers.values(), self):
            for parameter in module.parameters():
                if parameter.is_meta:  # swapped in place, so that tied weights stay tied
                    zeros = torch.zeros(parameter.shape, device=device, dtype=dtype)
                    torch.utils.swap_tensors(parameter, nn.Parameter(zeros))
            partition(module)
        for name, parameter in self.named_parameters():
            divided = self.parameter_specs[name].split is not None
            vars(parameter)["tensor_model_parallel"] = divided  # DeepSpeed's norm counts the others once
            by_slot = self.placement.sequence and name.startswith("layers.")
            by_head = self.placement.tensor_size > 1 and ".core_attention." in name
            if (by_slot or by_head) and not divided:
                parameter.register_hook(self._sum_over_ranks)

    def forward(
        self, batch: Batch, hidden: Tensor | None = None
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Run this pipeline stage. `hidden` is the previous stage's output, and the first stage ignores it.

        Returns [slots, 1, width] for the next stage. The last stage returns the total loss, a scalar, and
        for each head the loss of each target, [targets].
        """
        hidden = self._encode(batch, hidden)
        if not self.placement.last:
            return hidden
        if self.training and self.spec.config.dropout:
            batch.reseed(self.spec.config.layers + 1, divided=False)
        if batch.logits is not None:
            heads = cast(dict[str, HeadModule], self.heads)
            batch.logits |= {name: head.logits(hidden, batch.heads[name]) for name, head in heads.items()}
            return hidden.new_zeros((), dtype=torch.float32), {}
        results = {name: head(hidden, batch.heads[name]) for name, head in self.heads.items()}
        total = torch.stack([total for total, _ in results.values()]).sum()
        return total, {name: losses for name, (_, losses) in results.items()}

    @torch.no_grad()
    def losses(self, example: Example) -> dict[str, Tensor]:
        """For a whole model: each term's unweighted loss per target, in the order of its targets."""
        batch = Batch(example, self.spec, self.placement, self.device, fast=self.fast)
        return batch.by_term(self(batch)[1])

    @torch.no_grad()
    def logits(self, example: Example, cache: KVCache | None = None) -> dict[str, Tensor]:
        """For a whole model: each term's [targets, choices] in fp32. The labels are not looked at."""
        batch = Batch(example, self.spec, self.placement, self.device, cache=cache, fast=self.fast)
        states, heads = self._encode(batch, None), {head_of(term) for term in example.targets}
        return batch.by_term(
            {h: cast(HeadModule, self.heads[h]).logits(states, batch.heads[h]) for h in heads}
        )

    @torch.no_grad()
    def embeddings(self, example: Example) -> Tensor:
        """For a whole model, whatever heads it has: [targets, width] in fp32, for the embedding's targets."""
        head = HeadConfig(kind=EMBEDDING)
        spec = self.spec.model_copy(update={"heads": {EMBEDDING: head}})
        batch = Batch(example, spec, self.placement, self.device, fast=self.fast)
        return make_head(head).forward({}, self._encode(batch, None), batch.heads[EMBEDDING])

    def _encode(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """The embedding and the layers. On the last stage, the result is normalised: [slots read, width]."""
        if self.embedding is not None and self.words is not None:
            hidden = self._scatter(self.embedding(self.words(batch.tokens.clamp(min=0)), batch))
        assert hidden is not None
        for index, layer in self.layers.items():
            if len(batch.memory_slots) or len(batch.keep):
                hidden = self._scatter(_exchange_memory(self._gather(hidden), batch, int(index)))
            if self.recompute and self.training and batch.logits is None:  # ZeRO 3 needs the re-entrant kind
                hidden = checkpoint(layer, hidden, batch, use_reentrant=True, preserve_rng_state=False)
            else:
                hidden = layer(hidden, batch)
        return self.final_norm(self._gather(hidden).squeeze(1)) if self.placement.last else hidden

    def _vocabulary_table(self) -> nn.Module:
        table: nn.Module = tensor_parallel.VocabParallelEmbedding(
            padded_vocabulary(self.spec.vocab_size, self.placement.tensor_size),
            self.spec.config.width,
            init_method=None,
            config=megatron_config(self.spec.config, self.placement),
            tp_group=self.placement.tensor_group,
        )
        return table

    # Sequence parallelism covers the layers alone. The embedding and the heads see every slot on every
    # tensor rank, so their gradients agree without any further sum.

    def _scatter(self, hidden: Tensor) -> Tensor:
        if self.placement.sequence:
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden, self.placement.tensor_group)
        return hidden

    def _gather(self, hidden: Tensor) -> Tensor:
        if self.placement.sequence:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.placement.tensor_group
            )
        return hidden

    def _sum_over_ranks(self, gradient: Tensor) -> Tensor:
        """For a weight that every tensor rank holds whole, but applies only to its own slots or heads."""
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=self.placement.tensor_group)
        return gradient


def model_probes(job: Job) -> dict[FastPath, Probe]:
    """All the model's fast paths that suit a job, each with its start-up check."""
    probes = attention_probes(job)
    if job.tuned_for_gpu and job.training:  # an evaluation is over before compiling would pay
        probes[FastPath.COMPILED_LAYERS] = partial(_probe_layers, job)
        if predicts_tokens(job.spec):
            probes[FastPath.COMPILED_LOSS] = partial(softmax.compare_with_plain, job)
    return probes


def _probe_layers(job: Job) -> None:
    """Run a real embedding and layer in each mode that the job will, so that their regions check themselves.

    The layer has this rank's widths but is whole, so a failure leaves no other rank waiting in a collective.
    """
    config, ranks = job.spec.config, job.tensor_size
    own_widths = {
        "heads": config.heads // ranks,
        "kv_heads": config.kv_groups // ranks,
        "head_dim": config.head_width,
        "mlp_width": config.inner_width // ranks,
    }
    spec = ModelSpec.model_construct(
        config=config.model_copy(update=own_widths), vocab_size=SLOT_BLOCK, output_size=SLOT_BLOCK, heads={}
    )
    model = Transformer(spec, Placement.whole(), fast=frozenset({FastPath.COMPILED_LAYERS}))
    for index in list(model.layers)[1:]:  # the config keeps its depth, which muP's multipliers depend on
        del model.layers[index]
    model.allocate(job.device, job.dtype)
    for seed, parameter in enumerate(model.parameters(), 2):
        values = noise(parameter.shape, job.device, job.dtype, seed)
        parameter.data.copy_(values if values.dim() == 1 else values * values.shape[-1] ** -0.5)
    positions = np.arange(PROBE_ROWS[job.device.type]).reshape(-1, SLOT_BLOCK) % spec.max_positions
    example = pack([Example.of(np.arange(SLOT_BLOCK), positions=each) for each in positions])
    # The last mode is that of a recomputed layer's first pass.
    for training, differentiating in ((True, True), (False, False), (True, False)):
        batch = Batch(example, spec, model.placement, job.device, fast=model.fast)
        batch.read = None  # no head reads any slot, but the layer must finish them all
        with without_fallback(), torch.set_grad_enabled(differentiating):
            model.train(training)._encode(batch, None)


def _exchange_memory(hidden: Tensor, batch: Batch, layer: int) -> Tensor:
    """XLNet's memory: fill the `MEMORY` slots from the previous row, and save states for the next row."""
    if len(batch.memory_slots):
        hidden = hidden.index_copy(0, batch.memory_slots, batch.recalled[layer][:, None].to(hidden))
    batch.kept[layer] = hidden.detach()[batch.keep, 0]
    return hidden
