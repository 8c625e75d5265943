"""The runs of a study, each with its settings: sizes × objectives × budgets × seeds, endings and trials."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from ambilm.cluster.job import JobId
from ambilm.errors import UserError, error_prefix
from ambilm.objectives import Objective
from ambilm.objectives.validation import built_in
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.presets import undotted
from ambilm.runs.saved import SavedWork
from ambilm.settings import flatten
from ambilm.studies.config import Layer, budget_label, run_name
from ambilm.studies.evaluations import Entry
from ambilm.studies.job_record import TRAIN, MatchedBudget
from ambilm.studies.layers import Layers
from ambilm.studies.spec import StudySpec
from ambilm.studies.tuning.grid import TRIAL, Point, label_of, settings_at
from ambilm.studies.tuning.search import Search
from ambilm.studies.tuning.tuner import Tuned, Tuner

_SHARE = "share"  # the key in an ending's settings
_HAIR = 1e-7  # of a budget, so that a share which ends a phase belongs to that phase


@dataclass(frozen=True, kw_only=True, eq=False)
class Cell:
    """One run of a study."""

    size: str
    objective: str
    seed: int
    config: RunConfig
    untuned: RunConfig
    """Its config without any value that trials choose."""
    run: Run
    match: Literal["tokens", "flops", "none"]
    """What it must spend as much of as its `reference` does."""
    reference: "Cell | None" = None
    """The first run of its size and budget. None if it is that run."""
    trunk: "Cell | None" = None
    """The run that it forks from: the one that it is an ending of, or its own at a smaller budget."""
    budget: float | None = None
    """Its entry of the study's `budgets`."""
    begun: CheckpointRecord | None = None
    """With `budgets`, the last checkpoint that it has saved. It then keeps its fork, whatever is added."""
    trial_of: str | None = None
    """For a trial, the label of its search. Its `objective` then names its values too."""
    by_own_loss: bool = False
    """Whether it is a trial that needs no evaluation."""
    tuning: Tuned = field(default_factory=Tuned)
    control: Literal["an untrained model", "the starting model"] | None = None
    """For a control, what it is."""
    beside: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For a control, the names of the runs that it is set beside, by evaluation."""
    earlier_rules: bool = False
    """Whether it, or the run that it is an ending of, began under release 0.1.0. For a control, whether all
    the runs beside it did."""
    earlier_recipe: bool = False
    """Whether its presets and defaults gave it other settings in that release than they would today."""

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def training(self) -> JobId:
        """The job that trains it."""
        return JobId(self.name, TRAIN)

    @property
    def scale(self) -> str:
        """The label of its size and any budget, which the runs that it is compared with share."""
        return f"{self.size} ({budget_label(self.budget)} FLOPs)" if self.budget else self.size

    @property
    def is_ending(self) -> bool:
        return self.trunk is not None and self.trunk.objective != self.objective

    @property
    def share_of_trunk(self) -> float | None:
        """Its budget over its trunk's. None if they are in different units."""
        assert self.trunk
        unit, amount = self.config.train.budget
        trunk_unit, whole = self.trunk.config.train.budget
        return amount / whole if unit == trunk_unit else None

    @property
    def inherited(self) -> float:
        """The share of its budget that is spent before it forks."""
        if self.is_ending:
            return 1 - self.config.optimizer.decay_share
        if self.begun:
            return self.begun.fork_step / self.begun.total_steps
        if self.trunk:
            return (1 - self.trunk.config.optimizer.decay_share) / (self.share_of_trunk or 1)
        return 0.0

    @property
    def competes(self) -> bool:
        """False for an ending with a budget of its own, which would be no match for the others."""
        return not self.is_ending or self.share_of_trunk == 1

    @property
    def matched_to(self) -> "Cell | None":
        """The run of another objective whose FLOPs decide this one's steps, if any."""
        if self.match != "flops" or (self.trunk or self).config.train.flops:
            return None
        return self.reference if self.reference and self.reference.objective != self.objective else None

    @property
    def matched(self) -> MatchedBudget | None:
        """The budget behind its number of steps, if that number comes from FLOPs."""
        own = self.trunk if self.trunk and self.is_ending else self
        source = self.matched_to or (own if own.config.train.flops else None)
        if source is None:
            return None
        unit, amount = source.config.train.budget
        share = decay = None
        if self.is_ending:
            share, decay = float(f"{self.share_of_trunk or 0:.3g}"), self.config.optimizer.decay_share
        return MatchedBudget(source.objective, amount, in_flops=unit == "flops", share=share, decay=decay)

    def step_at(self, share: float, first_step: int, steps: int) -> int:
        """Find the step at `share` of its training, which must be more than it `inherited`."""
        if self.is_ending:  # with matched FLOPs, its own steps are not as long as its trunk's
            own_share = (share - self.inherited) / (1 - self.inherited)
            return first_step + max(round(own_share * (steps - first_step)), 1)
        return max(round(share * steps), first_step + 1)

    def objective_at(self, share: float, tuned: bool = True) -> Objective:
        """Return the objective that it trains with just before `share` of its budget is spent."""
        return (self.config if tuned else self.untuned).objective.at(share - _HAIR)

    def refusal(self, entry: Entry) -> str | None:
        """Say why an evaluation makes no sense for this run, if it does not."""
        if self.by_own_loss:
            return "Its own validation loss decides."
        if entry.sizes and self.size not in entry.sizes and not self.trial_of:
            return f"The study makes it only at {', '.join(entry.sizes)}."
        if self.inherited and entry.share <= self.inherited + _HAIR:
            return "That part of its training is done by the run that it forks from."
        in_force = self.objective_at(entry.share) if entry.share < 1 else self.config.objective
        return entry.config.refusal(in_force.abilities())


def cells_of(
    spec: StudySpec, tuner: Tuner, saved: Mapping[str, SavedWork], earlier: Collection[str]
) -> list[Cell]:
    """List the study's own runs, with each trunk before the runs that fork from it.

    `earlier` has the names of the runs that began under release 0.1.0.
    """
    study, maker = spec.config, _CellMaker(spec, tuner, saved, earlier)
    budgets: Sequence[float | None] = sorted(study.budgets) or [None]
    cells = []
    for size, objective in product(study.sizes, study.objectives):
        for seed in study.seeds_at(size):
            smaller: list[Cell] = []
            for budget in budgets:
                cell = maker.run(size, objective, budget, seed, smaller)
                smaller.append(cell)
                cells.append(cell)
                cells += [maker.ending(cell, ending) for ending in study.endings.get(objective, {})]
    return cells


@dataclass
class _CellMaker:
    """Merges the settings of a study's own runs, each under the rules that it began with."""

    spec: StudySpec
    tuner: Tuner
    saved: Mapping[str, SavedWork]
    earlier: Collection[str]
    _references: dict[tuple[str, float | None, bool], Cell] = field(default_factory=dict)
    """The first run of each size and budget, for today's recipe and for release 0.1.0's."""

    def run(
        self, size: str, objective: str, budget: float | None, seed: int, smaller: Sequence[Cell]
    ) -> Cell:
        """Make the run of an objective. `smaller` has its runs at the smaller budgets."""
        name, merge = run_name(size, objective, budget, seed), self.spec.layers.merge
        is_earlier = name in self.earlier
        tuning = self.tuner.of_objective(size, objective, is_earlier)
        with error_prefix(f"In the run {name}"):
            layers = self._layers(size, objective, budget, seed, is_earlier)
            untuned, config = merge(layers), merge(self._with_choices(layers, tuning))
            earlier_recipe = is_earlier and self.spec.layers.has_changed(size, objective, budget)
        begun = self._begun(name)
        if not begun:  # a new run goes on only from a plateau that it would have trained itself
            smaller = [
                cell for cell in smaller if (cell.earlier_recipe, cell.tuning) == (earlier_recipe, tuning)
            ]
        cell = Cell(
            size=size,
            objective=objective,
            seed=seed,
            config=config,
            untuned=untuned,
            run=Run(self.spec.folder / name),
            match=self.spec.config.match,
            reference=self._references.get((size, budget, earlier_recipe)),
            trunk=_trunk_among(smaller, config, begun, self.saved),
            budget=budget,
            begun=begun,
            tuning=tuning,
            earlier_rules=is_earlier,
            earlier_recipe=earlier_recipe,
        )
        self._references.setdefault((size, budget, earlier_recipe), cell)
        return cell

    def ending(self, trunk: Cell, ending: str) -> Cell:
        label, layers = f"{trunk.objective}-then-{ending}", self.spec.layers
        name = run_name(trunk.size, label, trunk.budget, trunk.seed)
        own, is_earlier = self.spec.config.endings[trunk.objective][ending], name in self.earlier
        of_trunk = self._layers(trunk.size, trunk.objective, trunk.budget, trunk.seed, trunk.earlier_rules)
        with error_prefix(f"In the run {name}"):
            untuned = layers.merge([*of_trunk, *_ending_layers(layers, own, trunk.untuned, trunk.untuned)])
            tuning = self.tuner.of_ending(
                trunk.size,
                trunk.objective,
                ending,
                untuned,
                trunk_is_earlier=trunk.earlier_rules,
                is_earlier=is_earlier,
            )
            ended = self._with_choices(of_trunk, trunk.tuning)
            ended += _ending_layers(layers, own, trunk.untuned, trunk.config)
            config = layers.merge(ended if is_earlier else self._with_choices(ended, tuning))
            if config.train.flops and not trunk.config.train.flops:
                raise UserError("Its trunk's budget is not in FLOPs. Give its own as a `share`.")
        return Cell(
            size=trunk.size,
            objective=label,
            seed=trunk.seed,
            config=config,
            untuned=untuned,
            run=Run(self.spec.folder / name),
            match=trunk.match,
            reference=trunk.reference or trunk,
            trunk=trunk,
            budget=trunk.budget,
            begun=self._begun(name),
            tuning=tuning,
            earlier_rules=trunk.earlier_rules,
            earlier_recipe=trunk.earlier_recipe,
        )

    def _layers(
        self, size: str, objective: str, budget: float | None, seed: int, is_earlier: bool
    ) -> list[Layer]:
        return [*self.spec.layers.of(size, objective, budget, is_earlier), {"train": {"seed": seed}}]

    def _with_choices(self, layers: Sequence[Layer], tuning: Tuned) -> list[Layer]:
        values = self.tuner.values(tuning.sources)
        if not values:
            return list(layers)
        return [*layers, *undotted(settings_at(values, self.spec.layers.merge(layers)))]

    def _begun(self, name: str) -> CheckpointRecord | None:
        return self.saved[name].last if self.spec.config.budgets and name in self.saved else None


def trial_cells(spec: StudySpec, label: str, search: Search, points: Sequence[Point]) -> list[Cell]:
    """List the trials of one search. Matched FLOPs are those of its reference as that is before tuning."""
    match: Literal["flops", "none"] = "flops" if spec.config.match == "flops" else "none"
    base, reference_config = search.base, search.merge(search.reference_layers)
    reference = Cell(
        size=search.size,
        objective=search.reference,
        seed=base.train.seed,
        config=reference_config,
        untuned=reference_config,
        run=Run(spec.folder / TRIAL),
        match=match,
    )
    cells = []
    for point in points:
        cell = Cell(
            size=search.size,
            objective=f"{search.objective}-{label_of(point)}",
            seed=base.train.seed,
            config=search.config_at(point),
            untuned=base,
            run=Run(spec.folder / search.trial_name(point)),
            match=match,
            reference=reference,
            trial_of=label,
            by_own_loss=search.by is None,
            tuning=Tuned(sources=search.given_by),
        )
        cells.append(cell)
    return cells


def _trunk_among(
    smaller: Sequence[Cell], config: RunConfig, begun: CheckpointRecord | None, saved: Mapping[str, SavedWork]
) -> Cell | None:
    """Find the budget that a run went on from, or else the largest whose plateau it can go on from."""
    if begun:
        parent = begun.config.parent
        return next((cell for cell in smaller if parent and cell.name == parent.run), None)
    for cell in reversed(smaller):
        if not _goes_on_from(cell.config, config):
            continue
        if cell.begun is None:
            return cell
        plateau_end = cell.config.optimizer.decay_start(cell.begun.total_steps)
        if not plateau_end or cell.begun.step < plateau_end or saved[cell.name].can_resume_at(plateau_end):
            return cell
    return None


def _goes_on_from(smaller: RunConfig, larger: RunConfig) -> bool:
    """Tell whether the larger budget would have trained as the smaller did, until that one's rate decayed."""
    optimizer, objective = larger.optimizer, larger.objective
    if optimizer.schedule != "wsd" or optimizer.decay_share >= 1:
        return False
    # A schedule's phases and a moving mask rate go by the share of the run, and so might a user's own code.
    parts = [task.objective for task in objective.tasks(0.0)]
    if objective.at(0.0) != objective or not all(map(built_in, [objective, *parts])):
        return False
    if any(getattr(part, "final_mask_rate", None) is not None for part in parts):
        return False
    warmup_end = optimizer.warmup * larger.train.budget[1]
    return warmup_end <= (1 - optimizer.decay_share) * smaller.train.budget[1]


def _ending_layers(
    layers: Layers, own: Sequence[Layer], untuned: RunConfig, trunk: RunConfig
) -> Iterator[Layer]:
    """Turn an ending's settings into layers, with its `share` as a budget."""
    for layer in own:
        if isinstance(layer, str):
            yield layer
        elif _SHARE in layer:
            yield from _layers_with_share(layers, layer, trunk)
        else:
            yield from layers.undotted([layer])
            steps = flatten(layer).get("train.steps")
            if isinstance(steps, int) and untuned.train.global_batch != trunk.train.global_batch:
                # Tuning gave the trunk another batch, so the ending's steps change to keep their tokens.
                rows = steps * untuned.train.global_batch
                yield {"train": {"steps": round(rows / trunk.train.global_batch)}}


def _layers_with_share(layers: Layers, settings: Mapping[str, object], trunk: RunConfig) -> Iterator[Layer]:
    rest = dict(settings)
    share = rest.pop(_SHARE)
    if isinstance(share, bool) or not isinstance(share, int | float) or not share > 0:
        raise UserError(f"share is a part of the trunk's budget, such as 0.5, and not {share!r}.")
    for unit in BUDGETS:
        if f"train.{unit}" in flatten(rest):
            raise UserError(f"share and train.{unit} both give the budget. Keep one.")
    yield from layers.undotted([rest])
    unit, amount = trunk.train.budget
    yield {"train": {unit: share * amount if unit == "flops" else max(round(share * amount), 1)}}
