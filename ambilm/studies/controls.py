"""A study's controls: models that have learnt nothing from it, scored as its runs are.

A control is a run of one step at a rate too low to move a weight. So it is laid out, stored and read exactly
as the runs beside it are. With `init_from` it is the starting model, and otherwise an untrained one.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.folder import Run
from ambilm.studies.cells import Cell
from ambilm.studies.evaluations import Entry
from ambilm.studies.layers import has_other_embeddings

CONTROL = "control-"
"""What the name of every control's run starts with."""
CONTROLS = "controls"
"""The pattern of `--only` that stands for all the controls."""
_NO_RATE = 1e-30  # a rate must be positive, and an update of this size is lost in fp32's rounding


def controls_of(cells: Sequence[Cell], evaluations: Mapping[str, Entry]) -> list[Cell]:
    """Make one control for each model and each way of reading it that an evaluation needs."""
    first_of_its_kind: dict[Hashable, Cell] = {}
    served: dict[Cell, dict[str, list[Cell]]] = {}
    for cell in cells:
        for label, entry in evaluations.items():
            if entry.config.needs_control and entry.share == 1 and not cell.refusal(entry):
                first = first_of_its_kind.setdefault(_kind_of_control(cell, entry), cell)
                served.setdefault(first, {}).setdefault(label, []).append(cell)
    return [_control_like(first, by_label) for first, by_label in served.items()]


def _kind_of_control(cell: Cell, entry: Entry) -> Hashable:
    """Describe all that an untrained model's score depends on, but for its seed."""
    config = cell.untuned
    model = config.model.model_dump_json(exclude={"dropout", "attention_dropout"})
    reading = entry.reading(cell.objective_at(1, tuned=False).abilities())
    return entry.label, cell.size, model, cell.earlier_recipe, config.init_from, config.data.sources, reading


def _control_like(cell: Cell, served: Mapping[str, Sequence[Cell]]) -> Cell:
    values = cell.untuned.model_dump(mode="json")
    values["objective"] = cell.objective_at(1, tuned=False).model_dump(mode="json", by_alias=True)
    values["train"] |= dict.fromkeys(BUDGETS) | {"steps": 1, "seed": 0, "validate_rows": 0}
    values["optimizer"] |= {"lr": _NO_RATE, "schedule": "constant", "warmup": 0, "decay": None, "final_lr": 0}
    values["parallel"] = cell.untuned.parallel.model_dump(exclude_unset=True)  # the rest is chosen to fit
    values["checkpoint"]["milestones"] = []
    values["tracking"]["enabled"] = False
    if cell.earlier_recipe and has_other_embeddings(cell.untuned):
        values["model"]["embedding_std"] = cell.untuned.model.init_std
    config = RunConfig.parse(values)
    name = f"{CONTROL}{cell.size}-{cell.objective}"
    control = Cell(
        size=cell.size,
        objective=cell.objective,
        seed=0,
        config=config,
        untuned=config,
        run=Run(cell.run.path.with_name(f"{name}-0.1.0" if cell.earlier_recipe else name)),
        match="none",
        control="the starting model" if config.init_from else "an untrained model",
        beside={label: frozenset(run.name for run in runs) for label, runs in served.items()},
    )
    return replace(control, earlier_rules=all(run.earlier_rules for runs in served.values() for run in runs))
