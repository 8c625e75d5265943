"""AdamW (Loshchilov and Hutter, arXiv 1711.05101), the default optimizer."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveFloat

from ambilm.optimizers.config import OPTIMIZERS, OptimizerConfig

if TYPE_CHECKING:
    from torch.optim import Optimizer

_Beta = Annotated[float, Field(ge=0, lt=1)]


@OPTIMIZERS.register("adamw")
class AdamW(OptimizerConfig):
    betas: tuple[_Beta, _Beta] = (0.9, 0.98)
    """The decay rates of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of Adam's second moment."""

    counts_steps = True

    def initial_state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        import torch

        groups = [group | {"eps": self.eps * group.get("eps_scale", 1.0)} for group in groups]
        return torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=True)
