"""Items to examples, and a model's outputs to predictions: one class for each kind of task."""

from typing import Any

from ambilm.finetuning.catalogue import TASKS, Kind
from ambilm.finetuning.tasks.base import Encoded, Prediction, Setup, Task
from ambilm.finetuning.tasks.choice import Choice
from ambilm.finetuning.tasks.contrastive import Contrastive
from ambilm.finetuning.tasks.labelling import Classification, Regression
from ambilm.finetuning.tasks.seq2seq import Seq2Seq
from ambilm.finetuning.tasks.spans import Spans
from ambilm.finetuning.tasks.tagging import Tagging

__all__ = ["Encoded", "Prediction", "Setup", "Task", "task_class"]

_CLASSES: dict[Kind, type[Task[Any]]] = {
    "classification": Classification,
    "regression": Regression,
    "choice": Choice,
    "qa": Spans,
    "seq2seq": Seq2Seq,
    "tagging": Tagging,
    "contrastive": Contrastive,
}


def task_class(name: str) -> type[Task[Any]]:
    return _CLASSES[TASKS[name].kind]
