"""What a study's design can earn, whatever its results. `plan` and the report both ask here."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from statistics import median
from typing import Literal, NamedTuple

from ambilm.runs.folder import Run
from ambilm.studies.cells import Cell
from ambilm.studies.config import budget_label
from ambilm.studies.diff import StudyDiff
from ambilm.studies.evaluations import Entry
from ambilm.studies.runs import StudyRuns
from ambilm.studies.tuning.grid import points_of

FEWEST_SEEDS = 2
"""With fewer, nothing measures the luck between seeds."""
_SCALES_FOR_A_CHECK = 4
"""Three sizes, or three budgets, fit a law exactly. A fourth is the first to check its form."""

Cause = Literal[
    "seeds", "tuning", "rules", "incomplete", "scorer", "stuck", "baseline", "control", "unsettled"
]
"""The first three, and `scorer`, can lie in a design. For the others see `report/obstacles.py`."""
_LINES_FOR_PACE = 20
_DEVICES = re.compile(r"^(\d+) × (\w+) \(tensor ", re.MULTILINE)
_TRAIN_ANEW = "To train all under today's rules, give the study another `out`."


class Side(NamedTuple):
    """One side of a verdict: the seeds of an objective at one size and any budget."""

    size: str
    objective: str
    budget: float | None = None


@dataclass(frozen=True)
class Cost:
    """What one run or trial takes to train, without the steps that it inherits from a trunk."""

    flops: float
    gpu_hours: float | None = None
    cpu_hours: float | None = None


@dataclass(frozen=True)
class Obstacle:
    """Why two sides can earn no verdict, and what it would take. Costs that are unknown are None."""

    cause: Cause
    reason: str
    remedy: str
    runs: int
    """The runs and trials that the remedy trains. The costs are theirs, without evaluations."""
    flops: float | None
    gpu_hours: float | None
    cpu_hours: float | None

    @property
    def price(self) -> str:
        """A sentence that says what the remedy costs."""
        runs = f"That takes {self.runs} more run{'' if self.runs == 1 else 's'}"
        for hours, device in ((self.gpu_hours, "GPU"), (self.cpu_hours, "CPU")):
            if hours:
                amount = f"{hours:,.0f}" if hours >= 100 else f"{float(f'{hours:.2g}'):g}"
                return f"{runs}, or about {amount} {device}-hours."
        return f"{runs}, or {self.flops:.2e} FLOPs." if self.flops else f"{runs}."

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy} {self.price}" if self.runs else f"{self.reason} {self.remedy}"


@dataclass(frozen=True)
class Unearned:
    """The verdicts at one scale that one obstacle rules out."""

    scale: str
    evaluations: Sequence[str]
    pairs: Sequence[tuple[str, str]]
    obstacle: Obstacle


def obstacles_between(
    study: StudyRuns, first: Side, second: Side, costs: Mapping[str, Cost]
) -> list[Obstacle]:
    """List what keeps two sides from a verdict on any evaluation. `costs` are by run, as far as known."""
    ours, theirs = _seeds_of(study, first), _seeds_of(study, second)
    of_rules = _of_earlier_rules(study, [*ours, *theirs], costs)
    must_train_anew = bool(of_rules) or any(map(_would_differ_today, [*ours, *theirs]))
    obstacles = []
    for size in dict.fromkeys(seeds[0].size for seeds in (ours, theirs) if len(seeds) < FEWEST_SEEDS):
        obstacles.append(_of_one_seed(study, size, must_train_anew, costs))
    return [*obstacles, *_of_tuning(study, ours, theirs, costs), *of_rules]


def unearned_verdicts(study: StudyRuns, costs: Mapping[str, Cost]) -> list[Unearned]:
    """List the obstacles between the objectives of each scale, with the evaluations that both can give."""
    rivals: dict[str, dict[Side, Cell]] = {}
    for cell in study.cells:
        if cell.competes:
            rivals.setdefault(cell.scale, {}).setdefault(Side(cell.size, cell.objective, cell.budget), cell)
    final = [entry for entry in study.evaluations.values() if entry.share == 1]
    unearned = []
    by_budget = []
    for scale, sides in rivals.items():
        gives = {
            side: [each.label for each in final if not cell.refusal(each)] for side, cell in sides.items()
        }
        found: dict[Obstacle, tuple[list[str], list[tuple[str, str]]]] = {}
        for first, second in combinations(sides, 2):
            shared = [label for label in gives[first] if label in gives[second]]
            if not shared:
                continue
            obstacles = obstacles_between(study, first, second, costs)
            for obstacle in [*obstacles, *_of_narrow_grids(study, sides[first], sides[second])]:
                labels, pairs = found.setdefault(obstacle, ([], []))
                labels += [label for label in shared if label not in labels]
                pairs.append((first.objective, second.objective))
        of_scale = [Unearned(scale, labels, pairs, obstacle) for obstacle, (labels, pairs) in found.items()]
        unearned += of_scale
        budget = next(iter(sides)).budget
        if budget and len(study.config.sizes) > 1:  # that verdict sets every size against every other
            best_sizes = f"{budget_label(budget)} FLOPs with each objective at its best size"
            by_budget += [replace(each, scale=best_sizes) for each in of_scale]
        for entry in final:
            scored = [cell for cell in sides.values() if not cell.refusal(entry)]
            unearned += [*_scored_apart(scale, entry, scored), *_shown_the_answer(scale, entry, scored)]
    return [*unearned, *by_budget]


def _of_narrow_grids(study: StudyRuns, first: Cell, second: Cell) -> list[Obstacle]:
    """Find the keys that leave both sides at an edge whatever their trials show, so that neither can lose."""
    keys = [_keys_always_at_edge(study, cell) for cell in (first, second)]
    if not all(keys):
        return []
    reason = (
        f"With two values of {keys[0][0]} and `widen: 0`, every choice is at an edge, so no side can lose."
    )
    return [priced_obstacle("tuning", reason, "Search a third value, or raise tune.widen.", [], {})]


def _keys_always_at_edge(study: StudyRuns, cell: Cell) -> list[str]:
    """The batch is left out, as it is in the report, where its edge bars no verdict."""
    keys = []
    for key, label in cell.tuning.sources.items():
        search = study.searches[label]
        if search.tune.widen or key == "train.global_batch":
            continue
        points = points_of(search.grid)
        if all(key in search.open_edges(point, points) for point in points):
            keys.append(key)
    return keys


def _shown_the_answer(scale: str, entry: Entry, rivals: Sequence[Cell]) -> list[Unearned]:
    """Find the objectives that an evaluation shows part of the answer, as a pseudo-likelihood does."""
    shown = [
        cell.objective for cell in rivals if entry.config.shows_answer(cell.config.objective.abilities())
    ]
    names = [cell.objective for cell in rivals]
    pairs = [(first, second) for first, second in combinations(names, 2) if first in shown or second in shown]
    if not pairs:
        return []
    reason = f"`kind: pseudo` would show {', '.join(shown)} part of any answer of several tokens."
    obstacle = priced_obstacle("scorer", reason, "Evaluate with the default kind of score.", [], {})
    return [Unearned(scale, [entry.label], pairs, obstacle)]


def _scored_apart(scale: str, entry: Entry, rivals: Sequence[Cell]) -> list[Unearned]:
    """Find the objectives that an evaluation scores in different ways, so that they share no column."""
    ways = {cell.objective: entry.config.scored_as(cell.config.objective.abilities()) for cell in rivals}
    pairs = [(first, second) for first, second in combinations(ways, 2) if ways[first] != ways[second]]
    if not pairs:
        return []
    sentences = []
    for way in dict.fromkeys(filter(None, ways.values())):
        alike = ", ".join(objective for objective in ways if ways[objective] == way)
        sentences.append(f"Unlike the rest, {alike} would be scored {way}.")
    remedy = "Compare them on an evaluation that scores all alike, such as a fine-tuning."
    return [
        Unearned(scale, [entry.label], pairs, priced_obstacle("scorer", " ".join(sentences), remedy, [], {}))
    ]


def unchecked_laws(study: StudyRuns) -> dict[str, str]:
    """Find the evaluations whose laws cannot be extrapolated, each with what it would take."""
    config = study.config
    if len({cell.scale for cell in study.cells}) == 1 and not config.predict:
        return {}
    unchecked = {}
    for label, entry in study.evaluations.items():
        sizes, needs = set(entry.sizes or config.sizes), []
        has_seeds = any(len(config.seeds_at(size)) >= FEWEST_SEEDS for size in sizes)
        if len(sizes) < _SCALES_FOR_A_CHECK:
            needs.append(f"{_SCALES_FOR_A_CHECK} sizes, not {len(sizes)}")
        elif len(sizes) == _SCALES_FOR_A_CHECK and not has_seeds and len(config.budgets) <= 1:
            needs.append("one more size or a second seed")
        if 0 < len(config.budgets) < _SCALES_FOR_A_CHECK:
            needs.append(f"{_SCALES_FOR_A_CHECK} budgets, not {len(config.budgets)}")
        if needs and entry.share == 1:
            unchecked[label] = ", and ".join(needs)
    return unchecked


def mixed_rules(study: StudyRuns) -> Iterator[str]:
    """Say which runs began under release 0.1.0, if the study has others too."""
    earlier = [cell for cell in study.cells if cell.earlier_rules]
    if earlier and len(earlier) < len(study.cells):
        names = ", ".join(cell.name for cell in earlier)
        effect = "Their settings are those that they would get today."
        if any(map(_would_differ_today, earlier)):
            effect = "Where that gave them other settings, they share no verdict with the rest."
        yield f"These runs began under the rules of release 0.1.0, and the others did not: {names}. {effect}"


def measured_costs(diff: StudyDiff) -> dict[str, Cost]:
    """Read what each finished run and trial took."""
    costs = {}
    for cell in (*diff.study.trials, *diff.study.cells):
        if cell.name not in diff.outcomes:
            continue
        record = diff.outcomes[cell.name].record
        own_steps = record.step - record.fork_step
        flops = record.counters.flops * own_steps / record.step
        lines = cell.run.spread_metrics(_LINES_FOR_PACE)
        paces = [line["seconds_per_step"] for line in lines if "seconds_per_step" in line]
        ranks, device = _devices_of(cell.run)
        hours = median(paces) * own_steps * ranks / 3600 if paces and ranks else None
        costs[cell.name] = Cost(flops, cpu_hours=hours) if device == "cpu" else Cost(flops, gpu_hours=hours)
    return costs


def _devices_of(run: Run) -> tuple[int, str]:
    """Find how many ranks of which kind a run last trained on. Only its log says so."""
    log = run.logs / "train.log"
    found = _DEVICES.findall(log.read_text(errors="replace")) if log.is_file() else []
    return (int(found[-1][0]), found[-1][1]) if found else (0, "")


def _seeds_of(study: StudyRuns, side: Side) -> list[Cell]:
    return [cell for cell in study.cells if (cell.size, cell.objective, cell.budget) == side]


def _of_one_seed(study: StudyRuns, size: str, must_train_anew: bool, costs: Mapping[str, Cost]) -> Obstacle:
    """Price a second seed. Where release 0.1.0's runs could share no verdict with it, price both anew."""
    reason = f"With one seed at {size}, the luck between seeds is not measured."
    runs = [cell for cell in study.cells if cell.size == size]
    if not must_train_anew:
        return _obstacle("seeds", reason, f"Give {size} a second seed.", runs, costs)
    remedy = (
        f"A seed that is added to runs of release 0.1.0 would earn no verdict, so train {size} anew: give it "
        "two seeds, and the study another `out`."
    )
    trials = [trial for trial in study.trials if trial.size == size]
    return _obstacle("seeds", reason, remedy, [*trials, *runs, *runs], costs)


def _of_tuning(
    study: StudyRuns, ours: Sequence[Cell], theirs: Sequence[Cell], costs: Mapping[str, Cost]
) -> list[Obstacle]:
    """Find the first way in which two sides were not tuned alike."""

    def to_redo(seeds: Sequence[Cell], reason: str, remedy: str) -> list[Obstacle]:
        searches = {label for cell in seeds for label in cell.tuning.sources.values()}
        trials = [trial for trial in study.trials if trial.trial_of in searches]
        return [_obstacle("tuning", reason, remedy, [*trials, *seeds], costs)]

    for seeds in (ours, theirs):
        for cell in seeds:
            if cell.tuning.unchosen:
                reason = f"No trial chose {cell.tuning.unchosen[0]} for {cell.objective}."
                remedy = "Give that ending a new label, and tune.by an evaluation that it can give."
                return to_redo(seeds, reason, remedy)
    orders = list(permutations((ours, theirs)))
    for seeds, rival_seeds in orders:
        cell, rival = seeds[0], rival_seeds[0]
        for key in cell.tuning.sources:
            if key in rival.tuning.fixed:
                reason = f"{key} is tuned for {cell.objective} and not for {rival.objective}."
                return to_redo(seeds, reason, "Set it in the entries of both, or of neither.")
        if cell.tuning.sources and not rival.tuning.sources:
            reason = f"{cell.objective} is tuned and {rival.objective} is not."
            return to_redo(seeds, reason, "Add to tune.search a key that both use, such as optimizer.lr.")
    # The order is fixed, so that both orders of a pair give the same obstacle.
    seeds, rival_seeds = sorted(
        (ours, theirs), key=lambda own: (None in _measures(study, own[0]), own[0].objective)
    )
    cell, rival = seeds[0], rival_seeds[0]
    measures, rival_measures = _measures(study, cell), _measures(study, rival)
    if measures != rival_measures:
        reason = (
            f"The settings of {cell.objective} are chosen by {_named(measures)}, and those of "
            f"{rival.objective} by {_named(rival_measures)}."
        )
        return to_redo(seeds, reason, "Give tune.by an evaluation that scores all alike, or do without it.")
    return []


def _measures(study: StudyRuns, cell: Cell) -> set[str | None]:
    """Name what chooses a run's settings. None stands for its own validation loss."""
    return {study.searches[label].measure for label in cell.tuning.sources.values()}


def _named(measures: set[str | None]) -> str:
    return " and ".join(sorted(measure or "the validation loss" for measure in measures))


def _of_earlier_rules(study: StudyRuns, cells: Sequence[Cell], costs: Mapping[str, Cost]) -> list[Obstacle]:
    """Find the first fault that these runs have from release 0.1.0."""
    faults = []
    for cell in cells:
        if _would_differ_today(cell) and not all(each.earlier_rules for each in cells):
            faults.append("Some of these runs began under release 0.1.0, with other settings than the rest.")
        if cell.tuning.inherited:
            key = cell.tuning.inherited[0]
            faults.append(f"Release 0.1.0 gave {cell.size} the {key} that was tuned at another size.")
        searches = [study.searches[label] for label in cell.tuning.sources.values()]
        if any((search.size, search.base.train.seed) == (cell.size, cell.seed) for search in searches):
            faults.append(f"Release 0.1.0 ran the trials with seed {cell.seed}, whose run shares their luck.")
    if not faults:
        return []
    sizes = {cell.size for cell in cells}
    runs = [cell for cell in (*study.trials, *study.cells) if cell.size in sizes]
    return [_obstacle("rules", faults[0], _TRAIN_ANEW, runs, costs)]


def _would_differ_today(cell: Cell) -> bool:
    return cell.earlier_recipe or cell.tuning.superseded


def _obstacle(
    cause: Cause, reason: str, remedy: str, like: Sequence[Cell], costs: Mapping[str, Cost]
) -> Obstacle:
    return priced_obstacle(cause, reason, remedy, [cell.name for cell in like], costs)


def priced_obstacle(
    cause: Cause, reason: str, remedy: str, like: Sequence[str], costs: Mapping[str, Cost]
) -> Obstacle:
    """Make an obstacle whose remedy trains one more run `like` each of those with these names."""

    def total(unit: str) -> float | None:
        amounts = [getattr(costs.get(name), unit, None) for name in like]
        return None if None in amounts else float(sum(filter(None, amounts)))

    return Obstacle(cause, reason, remedy, len(like), total("flops"), total("gpu_hours"), total("cpu_hours"))
