"""Which tuned settings a rule carries from one size to another, and where the trials of the rest look."""

from collections.abc import Collection

from ambilm.changes import MayChange, forbidden_changes
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.studies.tuning.grid import Grid

_CARRIED_BY_MUP = (
    "optimizer.lr",
    "optimizer.weight_decay",
    "optimizer.eps",
    "model.init_std",
    "model.embedding_std",
    "model.mup.embedding_multiplier",
    "model.mup.logit_multiplier",
)
_SCALE = (
    *(f"model.{key}" for key in ("layers", "width", "heads", "kv_heads", "mlp_width")),
    "train.global_batch",
)
"""The keys in which the sizes of one family differ."""
_LENGTH = (*(f"train.{unit}" for unit in BUDGETS), "train.seed")


def carried_keys(searched: Collection[str], source: RunConfig, target: RunConfig) -> list[str]:
    """List the `searched` keys whose best values for `source` hold for `target` too.

    All do if the two are the same model under the same recipe. Under `model.mup`, those that it rescales do
    if the two differ in scale alone. But a rate does not hold for a batch that the target has yet to choose.
    """
    differences = set()
    for change in forbidden_changes(source.model_dump(mode="json"), target, MayChange.ALWAYS):
        if change.key not in _LENGTH and not any(f"{change.key}.".startswith(f"{key}.") for key in searched):
            differences.add(change.key)
    if not differences:
        return list(searched)
    if not (source.model.mup and target.optimizer.follows_mup and differences <= set(_SCALE)):
        return []
    for key in searched:
        # The target could choose another model or optimizer than the one that the rate was tuned for.
        if key not in _CARRIED_BY_MUP and (key.startswith("model.") or key == "optimizer.name"):
            return []
    carried = [key for key in searched if key in _CARRIED_BY_MUP]
    if "train.global_batch" in searched:
        return [key for key in carried if key != "optimizer.lr"]
    return carried


def moved_grid(grid: Grid, source: RunConfig, target: RunConfig) -> Grid:
    """Move a grid's rates and batches by the ratio of the `target` size's own to the `source` size's own."""
    moved = dict(grid)
    rate_ratio = target.optimizer.lr / source.optimizer.lr
    if "optimizer.lr" in grid and rate_ratio != 1:
        rates = [float(f"{float(rate) * rate_ratio:.4g}") for rate in grid["optimizer.lr"]]
        moved["optimizer.lr"] = list(dict.fromkeys(rates))
    batch_ratio = target.train.global_batch / source.train.global_batch
    if "train.global_batch" in grid and batch_ratio != 1:
        batches = [max(round(float(rows) * batch_ratio), 1) for rows in grid["train.global_batch"]]
        moved["train.global_batch"] = list(dict.fromkeys(batches))
    return moved
