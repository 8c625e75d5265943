"""How a stored model was trained, as far as its own files say. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from ambilm.huggingface.files import Files
from ambilm.objectives import Objective
from ambilm.runs.stored_model import StoredModel


def last_objective(stored: StoredModel) -> Objective:
    """The one that a checkpoint's last step was trained with, which matters halfway through a schedule."""
    checkpoint = stored.checkpoint
    if checkpoint is None or tuning(stored):  # A fine-tuned model's steps are its task's.
        return stored.objective
    return stored.objective.at(max(checkpoint.step - 1, 0) / checkpoint.record["config"]["train"]["steps"])


def tuning(stored: StoredModel) -> Mapping[str, Any]:
    """The `attention` and the `setup` that it was fine-tuned with. Empty if it was only pre-trained."""
    return dict(_record(stored).get("finetuned", {}))


def trained_length(stored: StoredModel) -> int:
    """The length of its rows. A model may have positions beyond that, which it has never practised."""
    return int(_record(stored).get("seq_len", stored.spec.max_positions))


def is_foreign(stored: StoredModel) -> bool:
    """Whether it is neither one of ambilm's checkpoints nor one of its exports."""
    return not _record(stored)


def _record(stored: StoredModel) -> Mapping[str, Any]:
    return stored.checkpoint.record if stored.checkpoint else Files(stored.name).config().get("ambilm") or {}
