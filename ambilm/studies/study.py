"""A study file, expanded into its runs and their jobs. This reads neither data nor results."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix, suggest
from ambilm.runs.config import RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config, undotted
from ambilm.settings import flatten, read_yaml, require_format
from ambilm.studies.config import FORMAT, Layer, StudyConfig
from ambilm.studies.evaluations import Entry, parse_entry
from ambilm.studies.job import OWN, TRAIN, Job

_DECIDED_BY_THE_STUDY = {"train.seed": "seeds", "fork_from": "endings"}


@dataclass(frozen=True)
class Cell:
    """One run of a study."""

    size: str
    objective: str
    seed: int
    config: RunConfig
    run: Run
    trunk: "Cell | None" = None
    """The run that this one is an ending of."""

    @property
    def name(self) -> str:
        return self.run.path.name


@dataclass(frozen=True)
class Study:
    config: StudyConfig
    folder: Path
    cells: tuple[Cell, ...]
    """A trunk comes before its endings."""
    evaluations: Mapping[str, Entry]

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def objectives(self) -> list[str]:
        """Their labels, with each ending after its trunk."""
        return list(dict.fromkeys(cell.objective for cell in self.cells))

    def job(self, cell: Cell, task: str = TRAIN) -> Job:
        return Job(self.name, cell.run, task)

    def job_called(self, run: str, task: str) -> Job:
        return Job(self.name, Run(self.folder / run), task)

    def own_job(self, task: str) -> Job:
        """One that belongs to no run, such as the report."""
        return self.job_called(OWN, task)

    def matched_to(self, cell: Cell) -> Cell | None:
        """The run whose FLOPs decide this one's steps, if any: the first of its size."""
        first = next(each for each in self.cells if each.size == cell.size)
        return first if self.config.match == "flops" and first.objective != cell.objective else None

    def matched_budget(self, cell: Cell) -> str | None:
        """The objective and budget of `matched_to`'s run. A tag stores it, so that a change is noticed."""
        if first := self.matched_to(cell):
            return f"{first.objective} at {first.config.train.steps or first.config.train.tokens}"
        return None

    def matched_budget_grew(self, cell: Cell, before: str | None) -> bool:
        """Whether `matched_budget` is now a larger one of the same objective than `before`."""
        (was, _, old), (now, _, new) = (
            (each or "").partition(" at ") for each in (before, self.matched_budget(cell))
        )
        return bool(was) and was == now and int(new) > int(old)

    def select(self, patterns: Sequence[str]) -> set[Job]:
        """The jobs that any pattern names by run, size, objective or task, and those that they need."""
        names = {
            (cell.name, task): (cell.name, cell.size, cell.objective, task, f"{cell.name}/{task}")
            for cell, task in self.tasks()
        }
        for pattern in patterns:
            if not any(fnmatch.filter(each, pattern) for each in names.values()):
                known = {name for each in names.values() for name in each[1:4]}
                raise UserError(f"--only {pattern} matches no job of the study. {suggest(pattern, known)}")
        chosen: set[Job] = set()
        for cell, task in reversed(list(self.tasks())):
            job, named = (
                self.job(cell, task),
                any(fnmatch.filter(names[cell.name, task], p) for p in patterns),
            )
            if job in chosen or (named and not self.refusal(cell, task)):
                chosen |= {job, *self.prerequisites(cell, task)}
        return chosen

    def tasks(self) -> Iterator[tuple[Cell, str]]:
        """Every job, whether it applies or not, after its prerequisites."""
        return chain(product(self.cells, [TRAIN]), product(self.cells, self.evaluations))

    def prerequisites(self, cell: Cell, task: str) -> list[Job]:
        """The training that must finish before this job can start."""
        cells = [cell.trunk] if task == TRAIN else [cell, self.second_run(cell, task)]
        return list(dict.fromkeys(self.job(each) for each in cells if each))

    def second_run(self, cell: Cell, task: str) -> Cell | None:
        """The run of the same size and seed whose objective an evaluation names as its second model."""
        wanted = (cell.size, self.evaluations[task].second_model(), cell.seed)
        return next((each for each in self.cells if (each.size, each.objective, each.seed) == wanted), None)

    def evaluation_settings(self, cell: Cell, task: str) -> dict[str, Any]:
        """What the job of one evaluation is given."""
        second = self.second_run(cell, task)
        objectives = [each.config.objective.model_dump_json() for each in (cell, second) if each]
        modules = {module for each in objectives for module in re.findall(r'"name":"([\w.]+):\w+"', each)}
        return self.evaluations[task].stored(second.run.path if second else None, modules)

    def refusal(self, cell: Cell, task: str) -> str | None:
        """Why this evaluation makes no sense for this run, if it does not."""
        if task == TRAIN:
            return None
        return self.evaluations[task].config.refusal(cell.config.objective.abilities())


def load_study(path: str | Path) -> Study:
    """Read a study file and check the settings of every run and evaluation in it."""
    if (run := Run.at(path)).exists():
        where = f"Its progress is in {run.metrics_file} and its scores in {run.results}"
        raise UserError(f"{path} is a single run, and this needs a study's YAML file. {where}.")
    values = read_yaml(Path(path))
    require_format(values.get("format", FORMAT), FORMAT, path)
    config = StudyConfig.parse({"name": Path(path).stem} | values, str(path))
    folder = Path(config.out or f"runs/{config.name}").expanduser().absolute()
    cells = tuple(_cells(config, folder))
    for names in ([cell.name for cell in cells], [TRAIN, *config.evaluations]):
        name, count = Counter(map(str.lower, names)).most_common(1)[0]  # some filesystems ignore case
        if count > 1:
            raise UserError(f"Two things in {path} would be called '{name}'. Give one of them another label.")
    evaluations = {label: parse_entry(label, entry) for label, entry in config.evaluations.items()}
    return Study(config, folder, cells, evaluations)


def _cells(study: StudyConfig, folder: Path) -> Iterator[Cell]:
    def cell(size: str, objective: str, seed: int, layers: list[Layer], trunk: Cell | None = None) -> Cell:
        name = f"{size}-{objective}-s{seed}"
        with error_prefix(f"In the run {name}"):
            config = load_config(*_undotted(layers), overrides={"train.seed": seed})
        return Cell(size, objective, seed, config, Run(folder / name), trunk)

    data = {"data": {"sources": [source.model_dump() for source in study.data]}}
    for size, objective, seed in product(study.sizes, study.objectives, study.seeds):
        own = (*study.sizes[size], *study.objectives[objective])
        presets = [layer for layer in own if isinstance(layer, str)]
        mappings = [layer for layer in own if not isinstance(layer, str)]
        layers: list[Layer] = [*presets, data, study.set, *mappings]
        yield (trunk := cell(size, objective, seed, layers))
        for ending, more in study.endings.get(objective, {}).items():
            yield cell(size, f"{objective}-then-{ending}", seed, [*layers, *more], trunk)


def _undotted(layers: Sequence[Layer]) -> Iterator[Layer]:
    for layer in layers:
        if isinstance(layer, str):
            yield layer
            continue
        for key in _DECIDED_BY_THE_STUDY.keys() & flatten(layer).keys():
            raise UserError(f"{key} comes from the study's `{_DECIDED_BY_THE_STUDY[key]}`. Remove it.")
        yield from undotted(layer)
