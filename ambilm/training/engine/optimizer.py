"""Building the optimizer that a config names, and checking that it keeps the state that it declares."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ambilm.errors import UserError
from ambilm.models.parameters import is_layer_matrix
from ambilm.models.transformer import Transformer
from ambilm.optimizers.config import OptimizerConfig


def build_optimizer(model: Transformer, config: OptimizerConfig, group_size: float) -> torch.optim.Optimizer:
    """A group holds parameters with the same settings: one tensor, or at most `group_size` elements.

    The layers' matrices come last and in order, so a backward pass completes the groups from the last.
    """
    _check_declared_state(config)
    groups: dict[_GroupSettings, list[list[nn.Parameter]]] = {}
    named = sorted(
        model.named_parameters(), key=lambda pair: (_decays(model, pair[0]), comes_last(model, pair[0]))
    )
    for name, parameter in named:
        alike = groups.setdefault(_group_settings(model, config, name), [])
        if not alike or sum(map(Tensor.numel, alike[-1])) + parameter.numel() > group_size:
            alike.append([])
        alike[-1].append(parameter)
    return config.build([{"params": group, **each._asdict()} for each in groups for group in groups[each]])


class _GroupSettings(NamedTuple):
    decays: bool
    weight_decay: float
    lr_scale: float
    eps_scale: float
    matrices: bool


def _group_settings(model: Transformer, config: OptimizerConfig, name: str) -> _GroupSettings:
    """Under `model.mup`, a wider matrix gets a lower rate, and a decay that makes up for it."""
    spec, shape = model.parameter_specs[name], model.spec.config
    widening, deepening = (shape.widening, shape.deepening) if config.follows_mup else (1.0, 1.0)
    in_layer, decays = is_layer_matrix(name, spec), _decays(model, name)
    lr_scale = config.matrix_rate(widening) if in_layer else 1 / widening if spec.linear else 1.0
    return _GroupSettings(
        decays,
        weight_decay=config.weight_decay / lr_scale if decays else 0.0,
        lr_scale=lr_scale,
        eps_scale=1 / (widening * deepening),  # as the gradients shrink
        matrices=in_layer and config.needs_whole_matrices,
    )


def comes_last(model: Transformer, name: str) -> bool:
    """Whether the parameter lies in the groups that follow the layers' order."""
    return is_layer_matrix(name, model.parameter_specs[name])


def _decays(model: Transformer, name: str) -> bool:
    """Only matrices and embeddings do."""
    return len(model.parameter_specs[name].shape) > 1 and not name.endswith("bias")


def new_state(
    config: OptimizerConfig, weights: Tensor, steps: int, matrices: bool = False
) -> dict[str, Tensor]:
    """`optimizer.state[weights]` as the config declares it: initial values, and a count of `steps`."""
    declared = config.matrix_state() if matrices else config.initial_state()
    state = {key: torch.full_like(weights, value) for key, value in declared.items()}
    if config.counts_steps:
        state["step"] = torch.tensor(float(steps), device=weights.device)
    return state


def _check_declared_state(config: OptimizerConfig) -> None:
    """Refuse an optimizer that would resume wrongly, or whose result would depend on the layout.

    Eight numbers take three steps twice. First plainly. Then as under ZeRO with a restart before every step:
    cut in two, by a new optimizer each time, which is given only the declared state.
    """

    def optimizer_of(weights: Tensor) -> torch.optim.Optimizer:
        return config.build([{"params": [weights], "lr": 0.1, "weight_decay": 0.1}])

    start, *gradients = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    plain = optimizer_of(whole := start.clone())
    for gradient in gradients:
        whole.grad = gradient.clone()
        plain.step()
    kept, declared = sorted(plain.state[whole]), sorted(new_state(config, whole, 0))
    if kept != declared:
        raise UserError(
            f"The optimizer {config.name} keeps the state {kept}, but declares {declared}. "
            "Correct its initial_state() and counts_steps."
        )
    for half in (slice(0, 4), slice(4, 8)):
        state = new_state(config, weights := start[half].clone(), 0)
        for gradient in gradients:
            restarted = optimizer_of(weights)
            restarted.state[weights], weights.grad = dict(state), gradient[half].clone()
            restarted.step()
        pairs = [(weights, whole), *((state[key], plain.state[whole][key]) for key in config.initial_state())]
        if not all(found.allclose(expected[half], atol=1e-6) for found, expected in pairs):
            raise UserError(
                f"The optimizer {config.name} gives other results once it is partitioned and resumed. It "
                "must treat each element alone, start from initial_state(), and update its state in place."
            )
