"""Muon (Jordan et al., 2024) for the layers' matrices, with AdamW for all other parameters.

Muon keeps a momentum, and replaces each matrix's step by a nearly orthogonal matrix with the same singular
vectors. That is scaled to the size of AdamW's step (Liu et al., arXiv 2502.16982), so one rate serves both.
"""

import math
from typing import TYPE_CHECKING, Any

from pydantic import Field

from ambilm.optimizers.adamw import AdamW
from ambilm.optimizers.config import OPTIMIZERS

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

_ROUNDS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # steep at zero, so five rounds bring most singular values near one
_ADAMW_RMS = 0.2  # about what the elements of AdamW's update have, before the rate
_LEAST_NORM = 1e-7


@OPTIMIZERS.register("muon")
class Muon(AdamW):
    momentum: float = Field(0.95, ge=0, lt=1)
    """The decay rate of the Nesterov momentum of the layers' matrices. `betas` and `eps` are for the rest."""

    needs_whole_matrices = True

    def matrix_state(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def matrix_rate(self, widening: float) -> float:
        """An orthogonal step with elements of one size has a spectral norm that grows as √width."""
        return 1 / math.sqrt(widening)

    def matrix_flops(self, rows: int, columns: int) -> int:
        short, long = sorted((rows, columns))
        return _ROUNDS * 2 * short * short * (2 * long + short)

    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        import torch

        adamw, momentum = super().build(groups), self.momentum

        class Both(torch.optim.Optimizer):
            whole_matrices: Any
            """See `OptimizerConfig.needs_whole_matrices`."""

            @torch.no_grad()
            def step(self, closure: Any = None) -> Any:
                # ZeRO swaps `param_groups` between calls, to update a few groups at a time.
                adamw.state = self.state
                adamw.param_groups = [group for group in self.param_groups if not group.get("matrices")]
                adamw.step()
                rates = {}
                for group in self.param_groups:
                    for flat in group["params"] if group.get("matrices") else ():
                        average = self.state[flat]["momentum"].lerp_(flat.grad, 1 - momentum)
                        flat.grad.lerp_(average, momentum)  # Nesterov's look ahead, in the gradient's memory
                        flat.mul_(1 - group["lr"] * group["weight_decay"])
                        rates[flat] = group["lr"]
                if rates:
                    self.whole_matrices(_scaled_orthogonal, list(rates))
                for flat, rate in rates.items():
                    flat.sub_(flat.grad, alpha=rate)

        return Both(adamw.param_groups, {})


def _scaled_orthogonal(matrix: "Tensor") -> "Tensor":
    """Newton-Schulz rounds on [rows, columns], in the dtype that it has."""
    a, b, c = _QUINTIC
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = matrix.T if tall else matrix  # so that the Gram matrix is the smaller of the two
    x = x / x.norm().clamp(min=_LEAST_NORM)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).mul_(_ADAMW_RMS * math.sqrt(max(matrix.shape)))
