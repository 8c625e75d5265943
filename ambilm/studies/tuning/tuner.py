"""Which search chooses each tuned setting of each run.

A search is labelled by its objective at `tune.size`, and as "OBJECTIVE at SIZE" at any other size.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from ambilm.errors import UserError, error_prefix, suggest
from ambilm.records.run import RunRecord
from ambilm.runs.config import RunConfig, TrainConfig
from ambilm.settings import flatten
from ambilm.studies.config import TRIAL_SEED, Layer, StudyConfig, TuneConfig, run_name
from ambilm.studies.layers import Layers
from ambilm.studies.tuning.choices import Choice, earlier_label
from ambilm.studies.tuning.fairness import choosing_entry
from ambilm.studies.tuning.grid import TRIAL, Grid, Point, grid_for
from ambilm.studies.tuning.search import Budget, NoMeasure, Search, trial_settings
from ambilm.studies.tuning.transfer import carried_keys, moved_grid


@dataclass(frozen=True)
class Tuned:
    """Where a run's values come from, for each key of `tune.search` that it uses."""

    sources: Mapping[str, str] = field(default_factory=dict)
    """The keys that trials choose, each with the label of their search."""
    fixed: tuple[str, ...] = ()
    """The keys that its own entry in the study sets."""
    unchosen: tuple[str, ...] = ()
    """The keys of an ending that neither trials nor its entry gave a value."""
    inherited: tuple[str, ...] = ()
    """The keys that release 0.1.0 took from another size, with no rule to carry them."""
    superseded: bool = False
    """Whether release 0.1.0 chose its values, and a new run in its place would have other trials."""


class Tuner:
    """Makes a study's searches as its runs ask for them, so that there is none which no run needs."""

    def __init__(
        self,
        study: StudyConfig,
        layers: Layers,
        recorded: Mapping[str, Choice],
        earlier: Mapping[str, RunRecord],
    ) -> None:
        """`earlier` has the stored settings of the runs and trials that began under release 0.1.0."""
        self._study, self._layers, self._recorded, self._earlier = study, layers, recorded, earlier
        self._by = choosing_entry(study)
        self._searches: dict[str, Search] = {}
        self._wanted: Grid = study.tune.search if study.tune else {}
        self._with_namesakes: set[str] = set()
        self.choices: dict[str, Choice] = {}
        """The recorded choices that were made as the study's file would have them made now."""
        self.of_objective = cache(self._of_objective)
        self._grid = cache(self._grid_at)
        for objective in study.objectives if study.tune else ():
            with error_prefix(f"In the trials of {objective}"):
                self._add_earlier_search(objective)

    def values(self, sources: Mapping[str, str]) -> Point:
        """Look up the values of those keys whose search has chosen."""
        chosen = {key: label for key, label in sources.items() if label in self.choices}
        return {key: self.choices[label].values[key] for key, label in chosen.items()}

    def searches(self) -> dict[str, Search]:
        """Return the searches by label. Those of one size get the budget that the first to choose had."""
        efforts: dict[tuple[str, bool], tuple[Budget, Budget]] = {}
        for label, search in self._searches.items():
            if label in self.choices:
                had = TrainConfig.parse(self.choices[label].config["train"]).budget
                efforts.setdefault((search.size, search.only is None), (had, search.base.train.budget))
        alike = {}
        for label, search in self._searches.items():
            effort = efforts.get((search.size, search.only is None))
            alike[label] = search.with_effort(*effort) if effort else search
        return alike

    def of_ending(
        self,
        size: str,
        trunk: str,
        ending: str,
        untuned: RunConfig,
        *,
        trunk_is_earlier: bool,
        is_earlier: bool,
    ) -> Tuned:
        """Give an ending its trunk's choices, but for those of an objective that it has replaced."""
        if not self._wanted:
            return Tuned()
        of_trunk = self.of_objective(size, trunk, trunk_is_earlier)
        trunk_objective = self._untuned(size, trunk, trunk_is_earlier).objective
        written = self._layers.written_by_user(self._study.endings[trunk][ending])
        grid = grid_for(self._wanted, untuned, written)
        has_trunks_kind = untuned.objective.name == trunk_objective.name
        sources, own_grid = {}, {}
        for key, values in grid.items():
            is_shared = untuned.objective == trunk_objective or not key.startswith("objective.")
            if key in of_trunk.sources and (is_shared or (is_earlier and has_trunks_kind)):
                sources[key] = of_trunk.sources[key]
            elif not is_shared and not (has_trunks_kind and key in of_trunk.fixed):
                own_grid[key] = values
        if own_grid and not is_earlier:
            sources |= self._sources_of_objective_keys(size, trunk, ending, untuned, own_grid)
        used = grid_for(self._wanted, untuned, [])
        return Tuned(
            sources=sources,
            fixed=tuple(key for key in used if key not in sources and key not in own_grid),
            unchosen=tuple(key for key in own_grid if key not in sources),
            inherited=tuple(key for key in of_trunk.inherited if key in sources),
            superseded=of_trunk.superseded,
        )

    def require_use_of_everything(self, runs: Iterable[Tuned]) -> None:
        """Refuse a searched key that is tuned for none of the study's `runs`, and a `by` that is unused."""
        if not self._wanted:
            return
        tuned_keys = {key for run in runs for key in run.sources}
        for key in self._wanted:
            if key not in tuned_keys:
                first = self._untuned(self._home, next(iter(self._study.objectives)))
                known = flatten(first.model_dump(mode="json"))
                advice = suggest(key, known) if key not in known else "Remove it."
                if key.startswith("optimizer.") and "optimizer.name" in self._wanted:
                    advice = "Name the optimizer that has it under `set`."
                problem = f"tune.search has {key}, which no objective both uses and leaves open."
                raise UserError(f"{problem} {advice}")
        if self._by and not any(search.by for search in self._searches.values()):
            raise UserError(
                f"No objective can give the evaluation '{self._by.label}', which tune.by names. Remove that."
            )

    @property
    def _tune(self) -> TuneConfig:
        assert self._study.tune
        return self._study.tune

    @property
    def _home(self) -> str:
        """The size at which `tune.search` is tried as it is written."""
        return str(self._tune.size)

    def _of_objective(self, size: str, objective: str, is_earlier: bool) -> Tuned:
        """Say where the values of an objective's runs at one size come from, and make those searches."""
        if not self._wanted:
            return Tuned()
        with error_prefix(f"In the trials of {objective}"):
            old_label = earlier_label(objective)
            old = self._searches.get(old_label)
            still_serves = old is not None and old.only is None and size == self._home
            used = grid_for(self._wanted, self._untuned(size, objective, is_earlier), [])
            inherited: tuple[str, ...] = ()
            if old and (is_earlier or still_serves):
                sources = dict.fromkeys(old.grid, old_label)
                carried = carried_keys(old.grid, old.base, self._untuned(size, objective, is_earlier))
                inherited = tuple(key for key in old.grid if key not in carried)
            else:
                sources = self._current_sources(size, objective)
        return Tuned(
            sources=sources,
            fixed=tuple(key for key in used if key not in sources),
            inherited=inherited,
            superseded=old is not None and is_earlier and not still_serves,
        )

    def _current_sources(self, size: str, objective: str) -> dict[str, str]:
        """Take from `tune.size` what a rule carries, and search the rest at this size."""
        grid, home_grid = self._grid(size, objective), self._grid(self._home, objective)
        source, target = self._untuned(self._home, objective), self._untuned(size, objective)
        carried = [key for key in carried_keys(home_grid, source, target) if key in grid]
        sources = {}
        if carried:
            if objective not in self._searches:
                search = self._search(self._home, objective, home_grid)
                suffix = "-anew" if objective in self._with_namesakes else ""
                self._add(objective, replace(search, suffix=suffix))
            sources = dict.fromkeys(carried, objective)
        rest = {key: values for key, values in grid.items() if key not in carried}
        if rest:
            label = self._label(size, objective)
            if label not in self._searches:
                self._add(label, self._search(size, objective, moved_grid(rest, source, target)), sources)
            sources = sources | dict.fromkeys(rest, label)
        return sources

    def _sources_of_objective_keys(
        self, size: str, trunk: str, ending: str, untuned: RunConfig, grid: Grid
    ) -> dict[str, str]:
        """Take the choice of the study's objective that an ending turns to, or else give it trials."""
        for objective in self._study.objectives:
            is_the_same = self._untuned(size, objective).objective == untuned.objective
            if is_the_same and grid.keys() <= self._grid(size, objective).keys():
                sources = self.of_objective(size, objective, False).sources
                return {key: sources[key] for key in grid}
        name = f"{trunk}-then-{ending}"
        label = self._label(size, name)
        if label not in self._searches:
            of_trunk = self.of_objective(size, trunk, False).sources
            given_by = {key: each for key, each in of_trunk.items() if not key.startswith("objective.")}
            search = self._search(size, trunk, grid)
            layers = [*search.layers, {"objective": untuned.objective.model_dump(mode="json", by_alias=True)}]
            try:
                self._add(label, replace(search, objective=name, layers=layers), given_by)
            except NoMeasure:  # it is then left out of every verdict, as `plan` says
                return {}
        return dict.fromkeys(grid, label)

    def _add_earlier_search(self, objective: str) -> None:
        """Keep the search that release 0.1.0 began for an objective, if it began one."""
        label, grid = earlier_label(objective), self._grid_at(self._home, objective, is_earlier=True)
        if not grid:
            return
        first_key = next(iter(grid)).rpartition(".")[2]
        prefix = f"{TRIAL}{self._home}-{objective}-{first_key}"
        begun = {name: stored for name, stored in self._earlier.items() if name.startswith(prefix)}
        if label in self._recorded:
            seed = self._recorded[label].config["train"]["seed"]
        elif begun:
            seed = next(iter(begun.values())).train.seed
        else:
            return
        self._with_namesakes.add(objective)
        search = self._search(self._home, objective, grid, seed, is_earlier=True)
        has_changed = self._layers.has_changed(self._home, objective, max(self._study.budgets, default=None))
        if has_changed or self._would_report_a_trial(objective, seed):
            search = replace(search, only=begun.keys())
        self._add(label, search)
        has_runs = any(
            self._has_begun(size, objective, self._study.seeds_at(size)) for size in self._study.sizes
        )
        has_trials = any(search.trial_name(point) in begun for point in search.first_points())
        if not (label in self.choices or has_runs or has_trials):
            del self._searches[label]

    def _would_report_a_trial(self, objective: str, seed: int) -> bool:
        """Tell whether a run that has yet to begin has the size and the seed of these trials."""
        is_planned = self._home in self._study.sizes and seed in self._study.seeds_at(self._home)
        return is_planned and not self._has_begun(self._home, objective, [seed])

    def _has_begun(self, size: str, objective: str, seeds: Sequence[int]) -> bool:
        """Tell whether any such run began under release 0.1.0."""
        budgets: Sequence[float | None] = self._study.budgets or [None]
        names = {run_name(size, objective, budget, seed) for budget in budgets for seed in seeds}
        return not names.isdisjoint(self._earlier)

    def _add(self, label: str, search: Search, given_by: Mapping[str, str] | None = None) -> None:
        if given_by:
            search = replace(search, given_by=given_by, given=self.values(given_by))
        search = self._searches[label] = search.with_usable_measure()
        choice = self._recorded.get(label)
        if choice and search.is_ready and not choice.difference(search.identity(), search.base):
            self.choices[label] = choice

    def _search(
        self, size: str, objective: str, grid: Grid, seed: int = TRIAL_SEED, is_earlier: bool = False
    ) -> Search:
        def trial_layers(name: str) -> list[Layer]:
            own = self._run_layers(size, name, is_earlier)
            return [*own, *trial_settings(self._layers.merge(own).train, self._tune.share, seed)]

        tuned = [name for name in self._study.objectives if self._grid(self._home, name)]
        reference = tuned[0] if tuned else objective
        return Search(
            objective=objective,
            size=size,
            tune=self._tune,
            merge=self._layers.merge,
            layers=trial_layers(objective),
            grid=grid,
            by=self._by,
            reference=reference,
            reference_layers=trial_layers(reference),
        )

    def _label(self, size: str, objective: str) -> str:
        return objective if size == self._home else f"{objective} at {size}"

    def _grid_at(self, size: str, objective: str, is_earlier: bool = False) -> Grid:
        written: Sequence[Mapping[str, Any]] = self._layers.written_by_user(self._study.objectives[objective])
        return grid_for(self._wanted, self._untuned(size, objective, is_earlier), written)

    def _untuned(self, size: str, objective: str, is_earlier: bool = False) -> RunConfig:
        return self._layers.merge(self._run_layers(size, objective, is_earlier))

    def _run_layers(self, size: str, objective: str, is_earlier: bool) -> list[Layer]:
        budget = max(self._study.budgets, default=None)
        return [*self._layers.of(size, objective, budget, is_earlier), {"train": {"seed": TRIAL_SEED}}]
