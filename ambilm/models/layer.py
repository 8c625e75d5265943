"""A Megatron `TransformerLayer` with ambilm's attention, either norm placement, and stateless dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ambilm.models import megatron
from ambilm.models.attention.core import Attention, RelativeAttention
from ambilm.models.batch import Batch
from ambilm.models.config import ModelConfig
from ambilm.models.fast import elementwise
from ambilm.models.fast.recomputation import recomputable, selective_recomputation
from ambilm.models.parametrisation import Multipliers
from ambilm.models.placement import Placement

ACTIVATIONS = {name: recomputable(name, function) for name, function in elementwise.FUNCTIONS.items()}

Branch = tuple[Tensor, Tensor | None]
"""A sublayer's output, [slots, 1, width], and its bias, which Megatron leaves for the caller to add."""


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.norm_bias)


def megatron_config(config: ModelConfig, placement: Placement) -> megatron.TransformerConfig:
    return megatron.TransformerConfig(
        num_layers=config.layers,
        hidden_size=config.width,
        num_attention_heads=config.heads,
        kv_channels=config.head_width,
        num_query_groups=config.kv_groups,
        ffn_hidden_size=config.inner_width,
        activation_func=ACTIVATIONS[config.activation],
        gated_linear_unit=config.gated,
        bias_activation_fusion=False,  # it would swap exact GELU for the tanh one
        add_bias_linear="mlp" in config.biased,
        add_qkv_bias="qkv" in config.biased,
        hidden_dropout=config.dropout,
        tensor_model_parallel_size=placement.tensor_size,
        sequence_parallel=placement.sequence,
        cuda_graph_scope=[],  # the default warns that it is deprecated
        use_cpu_initialization=True,  # which here means the default device: the meta one
        perform_initialization=False,  # Megatron's initial weights depend on the layout
    )


class Layer(megatron.TransformerLayer):  # type: ignore[misc]
    """Megatron builds the tensor-parallel projections. `forward` is replaced, to allow post-norm."""

    def __init__(self, config: ModelConfig, placement: Placement, index: int, compiled: bool) -> None:
        column, row = (
            megatron.tensor_parallel.ColumnParallelLinear,
            megatron.tensor_parallel.RowParallelLinear,
        )
        heads = config.heads // placement.tensor_size
        core = (
            RelativeAttention(config, index, heads)
            if config.positions == "relative"
            else Attention(config, index)
        )
        attention = megatron.SelfAttentionSubmodules(
            linear_qkv=column, core_attention=lambda **_: core, linear_proj=row
        )
        mlp = megatron.MLPSubmodules(linear_fc1=column, linear_fc2=row)
        submodules = megatron.TransformerLayerSubmodules(
            self_attention=megatron.ModuleSpec(
                _SelfAttention,
                {"attn_mask_type": megatron.AttnMaskType.arbitrary},
                attention,
            ),
            mlp=megatron.ModuleSpec(megatron.MLP, {"ffn_hidden_size": config.inner_width}, mlp),
        )
        alone = Placement.whole().tensor_group  # a group of one: DeepSpeed runs the pipeline, not Megatron
        groups = megatron.ProcessGroupCollection(tp=placement.tensor_group, cp=alone, pp=alone)
        super().__init__(megatron_config(config, placement), submodules, index + 1, pg_collection=groups)
        if placement.tensor_size == 1:
            megatron.skip_collectives(self)
        self.self_attention.compiled = self.self_attention.linear_qkv.skip_bias_add = compiled
        self.input_layernorm = _Norm(config) if index or config.first_norm else None
        self.pre_mlp_layernorm = _Norm(config)
        if config.bias == "mlp":
            self.self_attention.linear_qkv.bias = self.self_attention.linear_proj.bias = None
        self.index, self.is_last = index, index == config.layers - 1
        self.post_norm, self.compiled = config.norm_placement == "post", compiled
        self.activation, self.branch_scale = config.activation, Multipliers.of(config).branch

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[slots, 1, width] -> the same. The last layer returns only the slots that the heads read."""
        dropout = self.hidden_dropout if self.training else 0.0
        before = None if self.post_norm else self.input_layernorm
        normed = hidden if before is None else before(elementwise.normalise, hidden)
        attended = self.self_attention(normed, batch)
        if dropout:
            batch.reseed(self.index + 1, 1, divided=self.config.sequence_parallel)
        if self.is_last and batch.read is not None:
            hidden = hidden.index_select(0, batch.read)
        # Under post-norm the two norms keep Megatron's names, but each follows its sublayer.
        norms = (
            (self.input_layernorm, self.pre_mlp_layernorm)
            if self.post_norm
            else (self.pre_mlp_layernorm, None)
        )
        hidden, normed = self._add(attended, hidden, dropout, norms[0])
        return self._add(self._mlp(normed), hidden, dropout, norms[1])[0]

    def _mlp(self, hidden: Tensor) -> Branch:
        with selective_recomputation(hidden.device):
            if self.compiled:
                activate = recomputable(self.activation, elementwise.activate)
                output, bias = self.mlp.linear_fc2(activate(*self.mlp.linear_fc1(hidden), self.activation))
            else:
                output, bias = self.mlp(hidden)
        return output, bias

    def _add(
        self, branch: Branch, residual: Tensor, dropout: float, norm: nn.Module | None
    ) -> tuple[Tensor, Tensor]:
        """Add a sublayer's output to the residual stream. Returns it, and the next sublayer's input."""
        # The mask is drawn out here, so that compiling changes no draw.
        keep = torch.empty_like(residual, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
        output, bias = branch
        if self.branch_scale != 1:
            output, bias = output * self.branch_scale, None if bias is None else bias * self.branch_scale
        inputs = output, residual, keep, bias, dropout
        if norm is None:
            total = elementwise.add.choose(self.compiled)(*inputs)
            return total, total
        total, normed = norm(elementwise.add_then_normalise.choose(self.compiled), *inputs, self.post_norm)
        return normed if self.post_norm else total, normed


class _Norm(nn.Module):
    """A norm's weights, which ZeRO 3 gathers only while `forward` runs. So it calls whatever needs them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.width))
        self.bias = nn.Parameter(torch.empty(config.width)) if config.norm_has_bias else None
        self.eps, self.zero_shift = config.norm_eps, config.norm == "layer" and not config.norm_bias

    def forward(self, function: Callable[..., Any], *inputs: Any) -> Any:
        shift = torch.zeros_like(self.weight) if self.zero_shift else self.bias  # None would mean RMSNorm
        return function(*inputs, self.weight, shift, self.eps)


class _SelfAttention(megatron.SelfAttention):  # type: ignore[misc]
    """Megatron builds the two projections. Its own `forward` is mostly tests for features that are off."""

    compiled = False
    """Whether one kernel adds the projection's bias and splits its output into heads."""

    def forward(self, hidden: Tensor, batch: Batch) -> Branch:
        if self.compiled:
            groups, width = self.num_query_groups_per_partition, self.hidden_size_per_attention_head
            mixed, bias = self.linear_qkv(hidden)
            query, key, value = elementwise.split_heads(mixed, bias, groups, width)
        else:
            query, key, value = (x.squeeze(1) for x in self.get_query_key_value_tensors(hidden))
        output, bias = self.linear_proj(self.core_attention(query, key, value, batch))
        return output, bias
