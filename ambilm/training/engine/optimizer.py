"""Building the optimizer that a config names, and checking that it keeps the state that it declares."""

import torch
from torch import Tensor, nn

from ambilm.errors import UserError
from ambilm.models.transformer import Transformer
from ambilm.optimizers.config import OptimizerConfig


def build_optimizer(model: Transformer, config: OptimizerConfig, group_size: float) -> torch.optim.Optimizer:
    """Only matrices and embeddings decay. A group holds one tensor, or at most `group_size` elements.

    The layers' matrices come last and in order, so a backward pass completes the groups from the last.
    """
    _check_declared_state(config)
    groups: dict[bool, list[list[nn.Parameter]]] = {}
    for name, parameter in sorted(model.named_parameters(), key=lambda pair: is_layer_matrix(model, pair[0])):
        alike = groups.setdefault(_is_matrix(model, name), [])
        if not alike or sum(map(Tensor.numel, alike[-1])) + parameter.numel() > group_size:
            alike.append([])
        alike[-1].append(parameter)
    return config.build(
        [
            {"params": group, "weight_decay": config.weight_decay if decays else 0.0}
            for decays in sorted(groups)
            for group in groups[decays]
        ]
    )


def is_layer_matrix(model: Transformer, name: str) -> bool:
    return name.startswith("layers.") and _is_matrix(model, name)


def _is_matrix(model: Transformer, name: str) -> bool:
    return len(model.parameter_specs[name].shape) > 1 and not name.endswith("bias")


def new_state(config: OptimizerConfig, weights: Tensor, steps: int) -> dict[str, Tensor]:
    """`optimizer.state[weights]` as the config declares it: initial values, and a count of `steps`."""
    state = {key: torch.full_like(weights, value) for key, value in config.initial_state().items()}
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
