"""What an evaluation gives back, and where it is kept."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ambilm.distributed.world import World
from ambilm.errors import UserError
from ambilm.evaluation.config import EvaluationConfig
from ambilm.inference.model import AnyModel, LanguageModel, abilities_of
from ambilm.io.progress import say
from ambilm.runs.folder import EVALUATION_FORMAT
from ambilm.runs.stored_model import StoredModel, open_model
from ambilm.runs.tracking import mirror_once

Result = dict[str, Any]
"""A JSON object with at least `name`, `kind` and `metrics`, whose first entry is the headline."""
Metrics = dict[str, float]


def ratio(name: str, totals: ArrayLike, counts: ArrayLike = 1) -> Metrics:
    """sum(totals) / sum(counts), and its standard error if the entries are independent and not just one.

    The tokens of a document are not independent, so an entry is a whole document.
    """
    tops, bottoms = np.broadcast_arrays(np.asarray(totals, np.float64), np.asarray(counts, np.float64))
    value, n = float(tops.sum() / bottoms.sum()), len(tops)
    if n == 1:
        return {name: value}
    spread = np.sqrt(np.square(tops - value * bottoms).sum() * n / (n - 1))
    return {name: value, f"{name}_stderr": float(spread / bottoms.sum())}


def swept(shares: Sequence[float], metrics: Sequence[Metrics]) -> Metrics:
    """The first `r_bidir`'s metrics as they are, and in a sweep everyone's under its own prefix."""
    merged = dict(metrics[0])
    if len(shares) > 1:
        for share, values in zip(shares, metrics, strict=True):
            merged |= {f"r_bidir_{share:g}/{name}": value for name, value in values.items()}
    return merged


def open_for(model: str | Path | LanguageModel, config: EvaluationConfig) -> AnyModel:
    """Refuse an evaluation that does not suit the model, before any weights are read."""
    source = model if isinstance(model, LanguageModel) else open_model(model)
    if refusal := config.refusal(abilities_of(source)):
        raise UserError(refusal)
    chosen = "precision" in config.model_fields_set
    if chosen and isinstance(source, LanguageModel) and source.dtype != source.world.dtype(config.precision):
        raise UserError("This model is already loaded in another precision. Give `precision` to `load`.")
    return source


def conclude(
    model: LanguageModel, config: EvaluationConfig, kind: str, metrics: Metrics, **facts: Any
) -> Result:
    """Make the result and store it."""
    stored = model.stored
    result = {
        "format": EVALUATION_FORMAT,
        "name": config.result_name(),
        "evaluation": config.evaluation,
        "model": stored.name if stored else None,
        "step": stored.checkpoint.step if stored and stored.checkpoint else None,
        "kind": kind,
        "metrics": metrics,
        **facts,
        "dtype": str(model.dtype).removeprefix("torch."),
        "settings": config.settings(),
    }
    store(result, stored, model.world)
    return result


def store(result: Mapping[str, Any], model: StoredModel | None, world: World) -> None:
    """Keep a result in the run that `model` belongs to, if any, and in MLflow. A failure only warns."""
    if not (world.is_main and model and model.checkpoint and (run := model.run)):
        return
    try:
        file = run.record_evaluation(result["name"], model.checkpoint.step, result)
    except OSError as error:
        say(f"warning: cannot store the result in {run.path} ({error.strerror}), so keep this output.")
        return
    say(f"Stored in {file}")
    mirror_once(run)
