"""The runs of a study, each with its settings: sizes × objectives × budgets × seeds, and their endings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix
from ambilm.objectives.validation import built_in
from ambilm.runs.checkpoints import CheckpointRecord, complete_checkpoints, last_saved
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config, undotted
from ambilm.settings import flatten
from ambilm.studies.config import Layer, StudyConfig
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import settings_at

_SHARE = "share"  # in an ending's settings


@dataclass(frozen=True)
class Cell:
    """One run of a study."""

    size: str
    objective: str
    seed: int
    config: RunConfig
    run: Run
    trunk: "Cell | None" = None
    """The run that it forks from: the one that it is an ending of, or its own at a smaller budget."""
    budget: float | None = None
    """Its entry of the study's `budgets`."""
    begun: CheckpointRecord | None = None
    """With `budgets`, what it had saved when the study was read. It keeps that fork, whatever is added."""
    trial_of: str | None = None
    """For a trial, the objective that it tunes. Its `objective` then names its values too."""
    by_own_loss: bool = False
    """Whether it is a trial that needs no evaluation."""

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def scale(self) -> str:
        """What the runs that it is compared with share: its size, and any budget."""
        return f"{self.size} ({budget_label(self.budget)} FLOPs)" if self.budget else self.size

    @property
    def is_ending(self) -> bool:
        return self.trunk is not None and self.trunk.objective != self.objective

    @property
    def own_objective(self) -> str:
        """The entry of the study's `objectives` that it comes from."""
        return self.trunk.objective if self.trunk else self.objective

    @property
    def share_of_trunk(self) -> float | None:
        """Its budget over its trunk's. None if they are in different units."""
        assert self.trunk
        (unit, amount), (trunk_unit, whole) = self.config.train.budget, self.trunk.config.train.budget
        return amount / whole if unit == trunk_unit else None

    @property
    def inherited(self) -> float:
        """The share of its budget that is spent before it forks."""
        if self.is_ending:
            return 1 - self.config.optimizer.decay_share
        if self.begun:
            return self.begun.fork_step / self.begun.total_steps
        return (
            (1 - self.trunk.config.optimizer.decay_share) / (self.share_of_trunk or 1) if self.trunk else 0.0
        )

    @property
    def competes(self) -> bool:
        """False for an ending with a budget of its own, which would be no match for the others."""
        return not self.is_ending or self.share_of_trunk == 1

    def step_at(self, share: float, first_step: int, steps: int) -> int:
        """The step at `share` of its training, which must be more than it `inherited`."""
        if self.is_ending:  # with matched FLOPs, its own steps are not as long as its trunk's
            return first_step + max(
                round((share - self.inherited) / (1 - self.inherited) * (steps - first_step)), 1
            )
        return max(round(share * steps), first_step + 1)


def budget_label(flops: float) -> str:
    """`2.5e9`."""
    return re.sub(r"\.?0*e\+?0?", "e", f"{flops:e}")


def layers_of(study: StudyConfig, size: str, objective: str, budget: float | None) -> list[Layer]:
    """In the order in which they merge. Only the trials' size can be a preset that is not among `sizes`."""
    own = (*study.sizes.get(size, [size]), *study.objectives[objective])
    presets = [layer for layer in own if isinstance(layer, str)]
    mappings = [layer for layer in own if not isinstance(layer, str)]
    shared: dict[str, Any] = {"data.sources": [source.model_dump() for source in study.data]}
    if study.tune:
        shared["train.validate_on"] = "validation"
    layers = list(_undotted([*presets, shared, study.set, *mappings], study))
    return [*layers, {"train": {"flops": budget}}] if budget else layers


def cells_of(study: StudyConfig, folder: Path, choices: Mapping[str, Choice]) -> Iterator[Cell]:
    """A trunk comes before the runs that fork from it."""
    for size, objective, seed in product(study.sizes, study.objectives, study.seeds):
        smaller: list[Cell] = []
        for budget in sorted(study.budgets) or [None]:  # type: ignore[list-item]
            tail = f"{budget_label(budget)}-s{seed}" if budget else f"s{seed}"
            with error_prefix(f"In the run {(name := f'{size}-{objective}-{tail}')}"):
                layers = [*layers_of(study, size, objective, budget), {"train": {"seed": seed}}]
                untuned = config = load_config(*layers)
                if choice := choices.get(objective):
                    layers += undotted(settings_at(choice.values, untuned))
                    config = load_config(*layers)
            run = Run(folder / name)
            begun = last_saved(run) if budget else None
            yield (
                cell := Cell(
                    size, objective, seed, config, run, _trunk_among(smaller, config, begun), budget, begun
                )
            )
            smaller.append(cell)
            for ending, more in study.endings.get(objective, {}).items():
                label = f"{objective}-then-{ending}"
                with error_prefix(f"In the run {(name := f'{size}-{label}-{tail}')}"):
                    ended = load_config(*layers, *_ending_layers(more, untuned, config, study))
                run = Run(folder / name)
                yield Cell(size, label, seed, ended, run, cell, budget, last_saved(run) if budget else None)


def _trunk_among(smaller: Sequence[Cell], config: RunConfig, begun: CheckpointRecord | None) -> Cell | None:
    """The budget that a run went on from, or else the largest whose plateau it can go on from."""
    if begun:
        parent = begun.config.parent.run if begun.config.parent else None
        return next((cell for cell in smaller if cell.name == parent), None)
    for cell in (cell for cell in reversed(smaller) if _goes_on_from(cell.config, config)):
        end = cell.begun and cell.config.optimizer.decay_start(cell.begun.total_steps)
        kept = (each.step for each in complete_checkpoints(cell.run) if each.resumable)
        if not (cell.begun and end) or cell.begun.step < end or end in kept:
            return cell
    return None


def _goes_on_from(smaller: RunConfig, larger: RunConfig) -> bool:
    """Whether the larger budget would have trained as the smaller did, until that one's rate decayed."""
    optimizer, objective = larger.optimizer, larger.objective
    # A schedule's phases and a moving mask rate go by the share of the run, and so might a user's own code.
    parts = [task.objective for task in objective.tasks(0.0)]
    moves = objective.at(0.0) != objective or any(
        getattr(each, "final_mask_rate", None) is not None for each in parts
    )
    moves |= not all(map(built_in, [objective, *parts]))
    warm = optimizer.warmup * larger.train.budget[1] <= (1 - optimizer.decay_share) * smaller.train.budget[1]
    return optimizer.schedule == "wsd" and optimizer.decay_share < 1 and warm and not moves


def _ending_layers(
    layers: Sequence[Layer], untuned: RunConfig, trunk: RunConfig, study: StudyConfig
) -> Iterator[Layer]:
    """If tuning gave the trunk another batch, an ending's own steps change to keep their tokens."""
    for layer in layers:
        if isinstance(layer, str) or _SHARE not in layer:
            yield from _undotted([layer], study)
            if (
                not isinstance(layer, str)
                and isinstance(steps := flatten(layer).get("train.steps"), int)
                and untuned != trunk
            ):
                yield {
                    "train": {"steps": round(steps * untuned.train.global_batch / trunk.train.global_batch)}
                }
            continue
        share, rest = layer[_SHARE], {key: value for key, value in layer.items() if key != _SHARE}
        if isinstance(share, bool) or not isinstance(share, int | float) or not share > 0:
            raise UserError(f"share is a part of the trunk's budget, such as 0.5, and not {share!r}.")
        if given := {f"train.{unit}" for unit in BUDGETS} & flatten(rest).keys():
            raise UserError(f"share and {min(given)} both give the budget. Keep one.")
        yield from _undotted([rest], study)
        unit, amount = trunk.train.budget
        yield {"train": {unit: share * amount if unit == "flops" else max(round(share * amount), 1)}}


def _undotted(layers: Sequence[Layer], study: StudyConfig) -> Iterator[Layer]:
    decided = {"train.seed": "seeds", "fork_from": "endings"}
    if study.budgets:
        decided |= {f"train.{unit}": "budgets" for unit in BUDGETS}
    for layer in layers:
        if isinstance(layer, str):
            yield layer
            continue
        for key in decided.keys() & flatten(layer).keys():
            raise UserError(f"{key} comes from the study's `{decided[key]}`. Remove it.")
        yield from undotted(layer)
