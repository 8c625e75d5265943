"""Items to examples, and a model's outputs to predictions: one class for each kind of task."""

from typing import Any

from ambilm.evaluation.finetune.catalogue import TASKS, Kind
from ambilm.evaluation.finetune.tasks.base import Encoded, Prediction, Setup, Task
from ambilm.evaluation.finetune.tasks.choice import Choice
from ambilm.evaluation.finetune.tasks.labelling import Classification, Regression
from ambilm.evaluation.finetune.tasks.seq2seq import Seq2Seq
from ambilm.evaluation.finetune.tasks.spans import Spans

__all__ = ["Encoded", "Prediction", "Setup", "Task", "task_class"]

_CLASSES: dict[Kind, type[Task[Any]]] = {
    "classification": Classification,
    "regression": Regression,
    "choice": Choice,
    "qa": Spans,
    "seq2seq": Seq2Seq,
}


def task_class(name: str) -> type[Task[Any]]:
    return _CLASSES[TASKS[name].kind]
