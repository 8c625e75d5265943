"""Small training runs on the demo corpus, which the benchmarks of learning share."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import ambilm

ROWS = 1024
SETTINGS = {
    "model": {"layers": 2, "width": 64, "heads": 4, "positions": "rotary", "rotary_base": 100},
    "train": {"global_batch": 16, "log_every": 500, "validate_every": 100_000, "validate_rows": ROWS},
    "optimizer": {"lr": 3e-3, "schedule": "wsd", "warmup": 0.03, "decay": 0.3},
    "data": {"workers": 0},
    "tracking": {"enabled": False},
}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the corpus that `ambilm demo` prepares")
    return parser


class Losses:
    """Trains for held-out losses, and keeps each in `file`, so that a benchmark that is stopped goes on."""

    def __init__(self, data: Path, file: Path) -> None:
        self._data, self._file = data, file
        self._seconds: dict[str, float] = {}

    def of(self, objective: str, overrides: dict[str, Any]) -> float:
        """Infinite for a run that diverges."""
        key = json.dumps([objective, overrides], sort_keys=True)
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        if not (known := next((line for line in map(json.loads, lines) if line["run"] == key), None)):
            began = time.process_time()
            known = {"run": key, "loss": self._train(objective, overrides)}
            known["seconds"] = time.process_time() - began
            with self._file.open("a") as file:
                file.write(json.dumps(known) + "\n")
        self._seconds[key] = known["seconds"]
        return known["loss"]

    @property
    def cpu_minutes(self) -> float:
        return sum(self._seconds.values()) / 60

    def _train(self, objective: str, overrides: dict[str, Any]) -> float:
        config = ambilm.load_config(SETTINGS, objective, data=self._data, overrides=overrides)
        with tempfile.TemporaryDirectory() as out:
            try:
                return ambilm.train(config, out)["val_loss"]
            except ambilm.Diverged:
                return float("inf")
