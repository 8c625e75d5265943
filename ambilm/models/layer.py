"""A Megatron `TransformerLayer` with ambilm's attention, either norm placement, and stateless dropout."""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from ambilm.models import megatron
from ambilm.models.attention.core import Attention, RelativeAttention
from ambilm.models.batch import Batch
from ambilm.models.config import ModelConfig
from ambilm.models.fast.recomputation import recomputable, selective_recomputation
from ambilm.models.placement import Placement

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "swiglu": functional.silu,  # Megatron's MLP does the gating
}
ACTIVATIONS = {name: recomputable(name, function) for name, function in _FUNCTIONS.items()}


def make_norm(config: ModelConfig) -> nn.Module:
    return (nn.LayerNorm if config.norm == "layer" else nn.RMSNorm)(config.width, config.norm_eps)


def megatron_config(config: ModelConfig, placement: Placement) -> megatron.TransformerConfig:
    return megatron.TransformerConfig(
        num_layers=config.layers,
        hidden_size=config.width,
        num_attention_heads=config.heads,
        num_query_groups=config.kv_groups,
        ffn_hidden_size=config.inner_width,
        activation_func=ACTIVATIONS[config.activation],
        gated_linear_unit=config.activation == "swiglu",
        bias_activation_fusion=False,  # it would swap exact GELU for the tanh one
        add_bias_linear=config.bias != "none",
        hidden_dropout=config.dropout,
        tensor_model_parallel_size=placement.tensor_size,
        sequence_parallel=placement.sequence,
        cuda_graph_scope=[],  # the default warns that it is deprecated
        use_cpu_initialization=True,  # which here means the default device: the meta one
        perform_initialization=False,  # Megatron's initial weights depend on the layout
    )


class Layer(megatron.TransformerLayer):  # type: ignore[misc]
    """Megatron builds the tensor-parallel projections. `forward` is replaced, to allow post-norm."""

    def __init__(self, config: ModelConfig, placement: Placement, index: int) -> None:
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
                megatron.SelfAttention, {"attn_mask_type": megatron.AttnMaskType.arbitrary}, attention
            ),
            mlp=megatron.ModuleSpec(megatron.MLP, {"ffn_hidden_size": config.inner_width}, mlp),
        )
        alone = Placement.whole().tensor_group  # a group of one: DeepSpeed runs the pipeline, not Megatron
        groups = megatron.ProcessGroupCollection(tp=placement.tensor_group, cp=alone, pp=alone)
        super().__init__(megatron_config(config, placement), submodules, index + 1, pg_collection=groups)
        self.input_layernorm, self.pre_mlp_layernorm = make_norm(config), make_norm(config)
        if config.bias == "mlp":
            self.self_attention.linear_qkv.bias = self.self_attention.linear_proj.bias = None
        self.index, self.is_last = index, index == config.layers - 1
        self.post_norm = config.norm_placement == "post"

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[slots, 1, width] -> the same. The last layer returns only the slots that the heads read."""
        dropout = self.hidden_dropout if self.training else 0.0
        add = megatron.get_bias_dropout_add(self.training, fused=False)
        attended = self.self_attention(hidden if self.post_norm else self.input_layernorm(hidden), batch)
        if dropout:
            batch.reseed(self.index + 1, 1, divided=self.config.sequence_parallel)
        if self.is_last and batch.read is not None:
            hidden = hidden.index_select(0, batch.read)
        hidden = add(attended, hidden, dropout)
        if self.post_norm:  # the two norms keep Megatron's names, but each follows its sublayer
            hidden = normed = self.input_layernorm(hidden)
        else:
            normed = self.pre_mlp_layernorm(hidden)
        with selective_recomputation():
            hidden = add(self.mlp(normed), hidden, dropout)
        return self.pre_mlp_layernorm(hidden) if self.post_norm else hidden
