"""Results that are made up, with no model behind them."""

import json
from dataclasses import asdict

from ambilm.evaluation.results import stored_metrics
from ambilm.records.item_store import ItemStore
from ambilm.records.provenance import Provenance
from ambilm.records.result import Result


def result_of(name, step, metrics, **fields):
    """A result of these `Metric`s. Its provenance is unknown, so it stands for any settings."""
    stored, items = stored_metrics(metrics)
    defaults = {
        "evaluation": name,
        "model": "model",
        "kind": "none",
        "stderr_by": "item",
        "settings": {},
        "provenance": Provenance(None, {}, None, 1),
    }
    return Result(name=name, step=step, metrics=stored, items=items, **defaults | fields)


def store(run, name, step, values):
    """Store a result in format 1, as 0.1.0 did. `values` needs only `metrics`."""
    run.results.mkdir(exist_ok=True)
    defaults = {"evaluation": name, "model": str(run.path), "kind": "none"}
    record = {"format": 1, **defaults, **values, "name": name, "step": step}
    if "provenance" in values:
        record["provenance"] = asdict(Provenance(None, {}, None, 1)) | values["provenance"]
    if "higher_is_better" in values:
        record.setdefault("log_scale", [])
    run.result_file(name, step).write_text(json.dumps(record, indent=2) + "\n")


def pack(scores):
    """The `packed_scores` of a printed result, from `ItemScores` by metric."""
    items = ItemStore.of(scores)
    return {
        "metrics": {name: asdict(entry) for name, entry in items.index.items()},
        "arrays": items.as_text(),
    }


def unpack(result, metric):
    """The item scores in what a public function returned."""
    return Result.from_dict(result).item_scores(metric)
