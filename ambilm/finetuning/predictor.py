"""A fine-tuned model in memory. Dev items go through it too, so a score is always that of the saved files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ambilm.distributed.world import World, join
from ambilm.errors import UserError
from ambilm.evaluation.results import Metric, as_numbers
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.copies import cluster_name, clusters_of
from ambilm.finetuning.folder import FORMAT, MODEL, trial_of
from ambilm.finetuning.items import LETTERS, Item
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.finetuning.tasks import Encoded, Prediction, Setup, Task, task_class
from ambilm.inference.batching import batches, map_across_ranks
from ambilm.inference.model import LanguageModel
from ambilm.io.progress import Progress, say
from ambilm.models.config import FastSetting, Precision
from ambilm.models.transformer import Transformer
from ambilm.records import migrate
from ambilm.runs.checkpoints import RECORD, Checkpoint
from ambilm.runs.stored_model import open_model
from ambilm.runs.tensor_store import read_tensors
from ambilm.settings import require_format

_TOKENS_PER_PASS = 4096


class Predictor:
    """The model that `finetune` saved in the folder `model`. Under a launcher, the ranks divide the items."""

    def __init__(self, model: str | Path, precision: Precision = "fp32") -> None:
        path = Path(model).expanduser()
        path = path if (path / RECORD).exists() else path / MODEL
        stored = open_model(path) if (path / RECORD).exists() else None
        if not (stored and stored.checkpoint and stored.finetuned):
            raise UserError(f"{model} holds no fine-tuned model. Give the --out folder of `ambilm finetune`.")
        require_format(stored.finetuned.get("format"), FORMAT, path / RECORD)
        stored.checkpoint.verify(stored.checkpoint.record.files)
        setup, world = Setup.parse(migrate.task_setup(stored.finetuned["setup"]), str(path / RECORD)), join()
        self._task = task_class(setup.task)(setup, stored.tokenizer, stored.objective.abilities())
        self._model = TrialModel(self._task, stored.checkpoint, world, world.dtype(precision))

    def predict(self, *texts: str, options: Sequence[str] = ()) -> Prediction:
        """For one text or a pair. For `qa` and `choice` these are the passage and then the question."""
        if TASKS[self._task.setup.task].kind != "choice":
            if options:
                raise UserError("This model was not fine-tuned for multiple choice, so it takes no options.")
        elif not 2 <= len(options) <= len(LETTERS):
            raise UserError(f"This model chooses among options. Give it from 2 to {len(LETTERS)}.")
        item = Item("The input", tuple(texts), options=tuple(options))
        prediction = self._model.predict(self._encode([item]), heartbeat=lambda: None)[0]
        if self._task.setup.pooling:  # a lone pair has no rank
            return {"prediction": prediction["cosine"]}
        return prediction

    def predict_file(self, data: str | Path, encoding: str | None = None) -> dict[str, Any]:
        """For a file like the training data: `predictions`, what was `truncated`, and any `metrics`."""
        return self.score_file(data, encoding)[0]

    def score_file(self, data: str | Path, encoding: str | None) -> tuple[dict[str, Any], dict[str, Metric]]:
        """Return what `predict_file` does, and the metrics with their item scores. This is not public."""
        setup = self._task.setup
        source = ItemReader(
            setup.task,
            setup.text_fields,
            setup.label_field,
            encoding,
            instructions=setup.instructions,
            tags=setup.tags,
        )
        encoded = self._encode(source.read(str(data), labelled=False))
        task, predictions = TASKS[setup.task], self._model.lines(encoded)
        clusters, metrics = clusters_of(encoded.items, task), {}
        if encoded.items[0].answers:
            predicted = [line["prediction"] for line in predictions]
            answers = [item.answers for item in encoded.items]
            for name, metric in task.metrics.items():
                metrics[name] = metric.measure(predicted, answers, clusters)
        result = {
            "predictions": predictions,
            "metrics": as_numbers(metrics),
            "stderr_by": cluster_name(clusters, task.kind),
            "truncated": encoded.cuts,
        }
        return result, metrics

    def _encode(self, items: Sequence[Item]) -> Encoded[Any]:
        encoded = self._task.encode(items)
        for warning in encoded.warnings("input", self._task.setup) if self._model.world.is_main else ():
            say(warning)
        return encoded


class TrialModel:
    """A trial's checkpoint, unsharded on every rank, whatever parallel layout it was trained in."""

    def __init__(
        self,
        task: Task[Any],
        checkpoint: Checkpoint,
        world: World,
        dtype: torch.dtype,
        fast_paths: FastSetting = "auto",
    ) -> None:
        self.task, self.world = task, world
        self.spec = TASKS[task.setup.task]
        self.attention = trial_of(checkpoint.record.finetuned or {}).attention
        if self.spec.kind == "regression":  # bf16 would round a prediction to under three digits
            dtype = torch.float32
        weights = read_tensors(checkpoint, "model.")
        transformer = Transformer.whole(checkpoint.spec, weights, world.device, dtype, fast_paths)
        self.model = LanguageModel(transformer, task.tokenizer, task.abilities, world=world)

    def predict(self, encoded: Encoded[Any], heartbeat: Callable[[], None]) -> list[Prediction]:
        def work(mine: Sequence[Sequence[Any]]) -> list[Prediction]:
            predictions = []
            with Progress("predicting", len(mine), quiet=not self.world.is_main or len(mine) < 2) as progress:
                for batch in batches(mine, lambda rows: sum(map(self.task.slots, rows)), _TOKENS_PER_PASS):
                    predictions += self.task.predict(self.model, self.attention, batch)
                    progress.advance(len(batch))
                    heartbeat()
            return predictions

        return self.task.conclude(encoded.rows, map_across_ranks(self.world, encoded.rows, work))

    def lines(self, encoded: Encoded[Any], heartbeat: Callable[[], None] = lambda: None) -> list[Prediction]:
        """Return each item's prediction, with its id and any answers."""
        items, lines = encoded.items, []
        for index, (item, prediction) in enumerate(zip(items, self.predict(encoded, heartbeat), strict=True)):
            answers = [float(each) if self.spec.kind == "regression" else each for each in item.answers]
            line = {"id": item.id or str(index), **prediction}
            lines.append(line | {"answers": answers} if answers else line)
        return lines
