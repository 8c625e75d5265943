"""A study file, expanded into its runs and their jobs. Of its folder this reads only choices and forks."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, suggest
from ambilm.runs.folder import Run
from ambilm.settings import read_yaml, require_format
from ambilm.studies.cells import Cell, budget_label, cells_of, layers_of
from ambilm.studies.config import FORMAT, StudyConfig
from ambilm.studies.evaluations import Entry
from ambilm.studies.job import OWN, TRAIN, TUNE, Job
from ambilm.studies.tuning.choices import Choice, read_choices
from ambilm.studies.tuning.fairness import reported_entry
from ambilm.studies.tuning.search import Search, searches_of, with_effort_of

_HAIR = 1e-7  # of a budget: a share that ends a phase belongs to it


@dataclass(frozen=True)
class Study:
    config: StudyConfig
    folder: Path
    cells: tuple[Cell, ...]
    """A trunk comes before its endings."""
    evaluations: Mapping[str, Entry]
    searches: Mapping[str, Search] = field(default_factory=dict)
    """By objective, for those that are tuned."""
    choices: Mapping[str, Choice] = field(default_factory=dict)
    """Those that had been made when it was read. The cells of the other objectives lack their values."""
    reference: Cell | None = None
    """For trials: the first objective as it is before tuning, to which their FLOPs are matched."""

    def current(self) -> "Study":
        """With the choices that have been made since."""
        return expand(self.config, self.folder) if self.searches else self

    def is_settled(self, cell: Cell) -> bool:
        """Whether the run's settings are final. Matched FLOPs also depend on the first objective's."""
        return self.tuned_first(cell) <= self.choices.keys()

    def tuned_first(self, cell: Cell) -> set[str]:
        """The objectives whose trials must choose before this run can start."""
        return {cell.own_objective, (self.matched_to(cell) or cell).own_objective} & self.searches.keys()

    @property
    def holds_trials(self) -> bool:
        """Whether its cells are the trials of a study, and not that study's own runs."""
        return any(cell.trial_of for cell in self.cells)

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

    def tags(self, cell: Cell, parent: str | None) -> dict[str, str]:
        """For a run in MLflow, where `parent` is the study's."""
        tags = {"study": self.name, "size": cell.size, "objective": cell.objective, "seed": str(cell.seed)}
        more = {
            "budget": cell.budget and budget_label(cell.budget),
            "trial_of": cell.trial_of,
            "mlflow.parentRunId": parent,
        }
        return tags | {key: value for key, value in more.items() if value}

    def files(self) -> list[Path]:
        """The YAML files that its sizes, objectives and endings name."""
        axes = (self.config.sizes, self.config.objectives, *self.config.endings.values())
        names = (layer for axis in axes for own in axis.values() for layer in own if isinstance(layer, str))
        return [path.absolute() for name in names if (path := Path(name).expanduser()).is_file()]

    def first_of(self, cell: Cell) -> Cell:
        """The run whose budget those of this one's scale must match."""
        return self.reference or next(each for each in self.cells if each.scale == cell.scale)

    def matched_to(self, cell: Cell) -> Cell | None:
        """The run whose FLOPs decide this one's steps, if any."""
        first = self.first_of(cell)
        matched = self.config.match == "flops" and not (cell.trunk or cell).config.train.flops
        return first if matched and first.objective != cell.objective else None

    def matched_budget(self, cell: Cell) -> str | None:
        """For a run whose steps come from FLOPs: whose, and how many. A tag stores it, so a change shows."""
        own = cell.trunk if cell.trunk and cell.is_ending else cell
        if not (source := self.matched_to(cell) or (own.config.train.flops and own)):
            return None
        unit, amount = source.config.train.budget
        whose = f"{source.objective}'s FLOPs" if unit == "flops" else source.objective
        if cell.is_ending:
            whose += f" × {cell.share_of_trunk or 0:.3g}, with a decay of {cell.config.optimizer.decay_share}"
        return f"{whose} at {amount}"

    def matched_budget_grew(self, cell: Cell, before: str | None) -> bool:
        """Whether `matched_budget` is now a larger one of the same objective than `before`."""
        (was, _, old), (now, _, new) = (
            (each or "").partition(" at ") for each in (before, self.matched_budget(cell))
        )
        return bool(was) and was == now and float(new) > float(old)

    def select(self, patterns: Sequence[str]) -> set[Job]:
        """The jobs that any pattern names by run, size, objective or task, and those that they need."""
        names = {
            (cell.name, task): (
                cell.name,
                cell.size,
                cell.objective,
                task,
                f"{cell.name}/{task}",
                self._base_of(task),
            )
            for cell, task in self.tasks()
        }
        for pattern in patterns:
            if pattern == TUNE and self.searches:
                continue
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

    def _base_of(self, task: str) -> str:
        return TRAIN if task == TRAIN else self.evaluations[task].base

    def objectives_to_tune(self, patterns: Sequence[str]) -> set[str]:
        """Those whose choices the selected jobs need. The pattern `tune` stands for all trials, alone."""
        runs = {job.run_name for job in self.select(patterns)}
        cells = (cell for cell in self.cells if cell.name in runs or TUNE in patterns)
        return set().union(*map(self.tuned_first, cells))

    def tasks(self) -> Iterator[tuple[Cell, str]]:
        """Every job, whether it applies or not, after its prerequisites."""
        return chain(product(self.cells, [TRAIN]), product(self.cells, self.evaluations))

    def prerequisites(self, cell: Cell, task: str) -> list[Job]:
        """The training that must finish before this job can start."""
        cells = [cell.trunk] if task == TRAIN else [cell, self.second_run(cell, task)]
        return list(dict.fromkeys(self.job(each) for each in cells if each))

    def second_run(self, cell: Cell, task: str) -> Cell | None:
        """The run of the same scale and seed whose objective an evaluation names as its second model."""
        if not (second := self.evaluations[task].second_model()):
            return None
        wanted = (cell.scale, second, cell.seed)
        return next((each for each in self.cells if (each.scale, each.objective, each.seed) == wanted), None)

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
        if cell.by_own_loss:
            return "Its own validation loss decides."
        entry, objective = self.evaluations[task], cell.config.objective
        if entry.sizes and cell.size not in entry.sizes and not cell.trial_of:
            return f"The study makes it only at {', '.join(entry.sizes)}."
        if entry.share <= cell.inherited + _HAIR and cell.inherited:
            return "That part of its training is done by the run that it forks from."
        in_force = objective.at(entry.share - _HAIR) if entry.share < 1 else objective
        return entry.config.refusal(in_force.abilities())


def load_study(path: str | Path) -> Study:
    """Read a study file and check the settings of every run and evaluation in it."""
    if (run := Run.at(path)).exists():
        where = f"Its progress is in {run.metrics_file} and its scores in {run.results}"
        raise UserError(f"{path} is a single run, and this needs a study's YAML file. {where}.")
    values = read_yaml(Path(path))
    require_format(values.get("format", FORMAT), FORMAT, path)
    config = StudyConfig.parse({"name": Path(path).stem} | values, str(path))
    return expand(config)


def expand(config: StudyConfig, folder: Path | None = None) -> Study:
    folder = folder or Path(config.out or f"runs/{config.name}").expanduser().absolute()
    searches, choices = {}, {}
    if config.tune:
        size, largest = config.tune.size or next(iter(config.sizes)), max(config.budgets, default=None)
        config = config.model_copy(update={"tune": config.tune.model_copy(update={"size": size})})
        searches = searches_of(
            config, {name: layers_of(config, size, name, largest) for name in config.objectives}
        )
        for objective, choice in read_choices(folder).items():
            if (search := searches.get(objective)) and not choice.difference(search.identity(), search.base):
                choices[objective] = choice
        searches = with_effort_of(searches, choices)
    cells = tuple(cells_of(config, folder, choices))
    if any(cell.config.train.flops for cell in cells):
        config = _with_budgets_in_flops(config)
    entries = [reported_entry(config, label) for label in config.evaluations]
    for entry in entries:
        for stray in set(entry.sizes) - config.sizes.keys():
            raise UserError(
                f"The evaluation '{entry.label}' names the size '{stray}'. {suggest(stray, config.sizes)}"
            )
    entries += [earlier for entry in entries for earlier in entry.along_training()]
    for names in ([cell.name for cell in cells], [TRAIN, *(entry.label for entry in entries)]):
        name, count = Counter(map(str.lower, names)).most_common(1)[0]  # some filesystems ignore case
        if count > 1:
            raise UserError(f"Two things in the study would be called '{name}'. Give one another label.")
    evaluations = {entry.label: entry for entry in entries}
    return Study(config, folder, cells, evaluations, searches, choices)


def _with_budgets_in_flops(config: StudyConfig) -> StudyConfig:
    if "match" not in config.model_fields_set:
        return config.model_copy(update={"match": "flops"})
    if config.match == "tokens":
        raise UserError(
            "Equal FLOPs are unequal tokens, so a budget in FLOPs cannot go with `match: tokens`."
        )
    return config
