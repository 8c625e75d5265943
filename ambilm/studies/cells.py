"""The runs of a study, each with its settings: sizes × objectives × budgets × seeds, endings and trials."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from ambilm.cluster.job import JobId
from ambilm.errors import UserError, error_prefix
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
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import TRIAL, Point, label_of, settings_at
from ambilm.studies.tuning.search import Search

_SHARE = "share"  # the key in an ending's settings
_HAIR = 1e-7  # of a budget, so that a share which ends a phase belongs to that phase


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One run of a study."""

    size: str
    objective: str
    seed: int
    config: RunConfig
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
    """For a trial, the objective that it tunes. Its `objective` then names its values too."""
    by_own_loss: bool = False
    """Whether it is a trial that needs no evaluation."""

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
    def own_objective(self) -> str:
        """The entry of the study's `objectives` that it comes from."""
        return self.trunk.objective if self.trunk else self.objective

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

    def refusal(self, entry: Entry) -> str | None:
        """Say why an evaluation makes no sense for this run, if it does not."""
        if self.by_own_loss:
            return "Its own validation loss decides."
        if entry.sizes and self.size not in entry.sizes and not self.trial_of:
            return f"The study makes it only at {', '.join(entry.sizes)}."
        if self.inherited and entry.share <= self.inherited + _HAIR:
            return "That part of its training is done by the run that it forks from."
        objective = self.config.objective
        in_force = objective.at(entry.share - _HAIR) if entry.share < 1 else objective
        return entry.config.refusal(in_force.abilities())


def cells_of(spec: StudySpec, tuned: Mapping[str, Choice], saved: Mapping[str, SavedWork]) -> list[Cell]:
    """List the study's own runs, with each trunk before the runs that fork from it."""
    study, cells = spec.config, []
    budgets: Sequence[float | None] = sorted(study.budgets) or [None]
    references: dict[tuple[str, float | None], Cell] = {}

    def begun(name: str) -> CheckpointRecord | None:
        return saved[name].last if study.budgets and name in saved else None

    for size, objective, seed in product(study.sizes, study.objectives, study.seeds):
        smaller: list[Cell] = []
        for budget in budgets:
            name = run_name(size, objective, budget, seed)
            with error_prefix(f"In the run {name}"):
                layers = [*spec.layers.of(size, objective, budget), {"train": {"seed": seed}}]
                untuned = spec.layers.merge(layers)
                if objective in tuned:
                    layers += undotted(settings_at(tuned[objective].values, untuned))
                config = spec.layers.merge(layers)
            cell = Cell(
                size=size,
                objective=objective,
                seed=seed,
                config=config,
                run=Run(spec.folder / name),
                match=study.match,
                reference=references.get((size, budget)),
                trunk=_trunk_among(smaller, config, begun(name), saved),
                budget=budget,
                begun=begun(name),
            )
            references.setdefault((size, budget), cell)
            smaller.append(cell)
            cells.append(cell)
            for ending, own_layers in study.endings.get(objective, {}).items():
                label = f"{objective}-then-{ending}"
                name = run_name(size, label, budget, seed)
                with error_prefix(f"In the run {name}"):
                    more = _ending_layers(spec.layers, own_layers, untuned, config)
                    ended = spec.layers.merge([*layers, *more])
                    if ended.train.flops and not config.train.flops:
                        raise UserError("Its trunk's budget is not in FLOPs. Give its own as a `share`.")
                ending_cell = Cell(
                    size=size,
                    objective=label,
                    seed=seed,
                    config=ended,
                    run=Run(spec.folder / name),
                    match=study.match,
                    reference=references[size, budget],
                    trunk=cell,
                    budget=budget,
                    begun=begun(name),
                )
                cells.append(ending_cell)
    return cells


def trial_cells(
    spec: StudySpec, searches: Mapping[str, Search], objective: str, points: Sequence[Point]
) -> list[Cell]:
    """List one objective's trials. Matched FLOPs are those of the first objective as it is before tuning."""
    search = searches[objective]
    size, first = str(search.tune.size), next(iter(searches))
    match: Literal["flops", "none"] = "flops" if spec.config.match == "flops" else "none"
    base = searches[first].base
    reference = Cell(
        size=size,
        objective=first,
        seed=base.train.seed,
        config=base,
        run=Run(spec.folder / TRIAL),
        match=match,
    )
    cells = []
    for point in points:
        label = f"{objective}-{label_of(point)}"
        cell = Cell(
            size=size,
            objective=label,
            seed=search.base.train.seed,
            config=search.config_at(point),
            run=Run(spec.folder / f"{TRIAL}{size}-{label}"),
            match=match,
            reference=reference,
            trial_of=objective,
            by_own_loss=search.by is None,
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
