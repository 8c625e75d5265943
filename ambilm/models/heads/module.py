"""The torch module of a head, whatever its kind."""

from torch import Tensor, nn

from ambilm.models.config import HeadConfig, ModelConfig, ModelSpec
from ambilm.models.fast.paths import FastPaths
from ambilm.models.heads.base import HeadTargets, make_head
from ambilm.models.heads.lm_head import LMHead
from ambilm.models.layer import ACTIVATIONS, make_norm
from ambilm.models.parametrisation import Multipliers
from ambilm.models.placement import Placement


class HeadModule(nn.Module):
    """Holds a `Head`'s layers. `output_weight` is this rank's rows of the projection onto the vocabulary."""

    def __init__(
        self,
        config: HeadConfig,
        spec: ModelSpec,
        output_weight: nn.Parameter | None,
        placement: Placement,
        fast: FastPaths,
    ) -> None:
        super().__init__()
        self.head, self._logit_scale = make_head(config), Multipliers.of(spec.config).logits
        self._layers, declared = self.head.layers(spec.config), self.head.parameter_specs(spec)
        for name, layer in self._layers.items():
            self.add_module(name, layer)
        built = {name: tuple(parameter.shape) for name, parameter in self.named_parameters()}
        if self.head.predicts_tokens:
            assert output_weight is not None
            has_bias = declared.pop("decoder.bias", None) is not None
            self.decoder = LMHead(output_weight, spec.output_size, has_bias, placement, fast)
        if built != {name: each.shape for name, each in declared.items()}:
            raise TypeError(f"the {config.kind} head builds {built}, unlike its parameter_specs()")

    def forward(self, states: Tensor, targets: HeadTargets) -> tuple[Tensor, Tensor]:
        """[slots, width] -> the scaled total loss, to differentiate, and each target's own, [targets]."""
        if self.head.predicts_tokens:  # the LM head never holds all the targets' logits at once
            return self.decoder(self._output(states, targets), targets)  # type: ignore[no-any-return]
        losses = self.head.losses(self.logits(states, targets), targets.label)
        return losses @ targets.scale, losses.detach()

    def logits(self, states: Tensor, targets: HeadTargets) -> Tensor:
        """[slots, width] -> [targets, choices] in fp32."""
        output = self._output(states, targets)
        return self.decoder.logits(output) if self.head.predicts_tokens else output.float()

    def _output(self, states: Tensor, targets: HeadTargets) -> Tensor:
        output = self.head.forward(self._layers, states, targets)
        return output * self._logit_scale if self.head.predicts_tokens and self._logit_scale != 1 else output


class Transform(nn.Module):
    """BERT's dense layer, activation and norm: [targets, inputs] -> [targets, width]."""

    def __init__(self, config: ModelConfig, inputs: int) -> None:
        super().__init__()
        self.dense, self.norm = nn.Linear(inputs, config.width, config.transform_bias), make_norm(config)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, states: Tensor) -> Tensor:
        normed: Tensor = self.norm(self.activation(self.dense(states)))
        return normed
