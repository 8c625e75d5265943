"""A study's YAML file, read together with the presets and files that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from ambilm.cluster.job import JobFiles, JobId
from ambilm.errors import UserError, error_prefix, suggest
from ambilm.runs.folder import Run
from ambilm.settings import read_yaml, require_format
from ambilm.studies.config import FORMAT, StudyConfig, run_name
from ambilm.studies.evaluations import Entry
from ambilm.studies.job_record import TRAIN
from ambilm.studies.layers import Layers
from ambilm.studies.tuning.fairness import reported_entry


@dataclass(frozen=True)
class StudySpec:
    """What the user asks for. It says nothing of what has been done."""

    config: StudyConfig
    folder: Path
    layers: Layers
    evaluations: Mapping[str, Entry]
    """By label. An evaluation with `at` has one more entry for each of those shares."""

    def files(self, job: JobId) -> JobFiles:
        return JobFiles(self.config.name, self.folder, job)


def read_spec(path: str | Path) -> StudySpec:
    run = Run.at(path)
    if run.exists():
        where = f"Its progress is in {run.metrics_file} and its scores in {run.results}"
        raise UserError(f"{path} is a single run, and this needs a study's YAML file. {where}.")
    values = read_yaml(Path(path))
    require_format(values.get("format", FORMAT), FORMAT, path)
    return spec_of(StudyConfig.parse({"name": Path(path).stem} | values, str(path)))


def spec_of(config: StudyConfig) -> StudySpec:
    """Read what the keys of a study name, and fill in those whose default depends on it."""
    folder = Path(config.out or f"runs/{config.name}").expanduser().absolute()
    if config.tune and not config.tune.size:
        tune = config.tune.model_copy(update={"size": next(iter(config.sizes))})
        config = config.model_copy(update={"tune": tune})
    layers, in_flops = Layers(config, folder), False
    budget = min(config.budgets, default=None)
    for size, objective in product(config.sizes, config.objectives):
        seed = config.seeds_at(size)[0]
        with error_prefix(f"In the run {run_name(size, objective, budget, seed)}"):
            first_run = layers.merge([*layers.of(size, objective, budget), {"train": {"seed": seed}}])
        in_flops |= bool(first_run.train.flops)
    for endings in config.endings.values():
        for label, ending in endings.items():
            with error_prefix(f"In the ending {label}"):
                layers.read(ending)
    if in_flops:
        config = _matched_in_flops(config)
    if config.tune:
        for objective in config.objectives:
            with error_prefix(f"In the trials of {objective}"):
                layers.of(str(config.tune.size), objective, budget)
    return StudySpec(config, folder, layers, _evaluations_of(config))


def _matched_in_flops(config: StudyConfig) -> StudyConfig:
    if "match" not in config.model_fields_set:
        return config.model_copy(update={"match": "flops"})
    if config.match == "tokens":
        raise UserError(
            "Equal FLOPs are unequal tokens, so a budget in FLOPs cannot go with `match: tokens`."
        )
    return config


def _evaluations_of(config: StudyConfig) -> dict[str, Entry]:
    entries = [reported_entry(config, label) for label in config.evaluations]
    for entry in list(entries):
        for stray in set(entry.sizes) - config.sizes.keys():
            advice = suggest(stray, config.sizes)
            raise UserError(f"The evaluation '{entry.label}' names the size '{stray}'. {advice}")
        entries += entry.along_training()
    refuse_namesakes([TRAIN, *(entry.label for entry in entries)])
    return {entry.label: entry for entry in entries}


def refuse_namesakes(names: list[str]) -> None:
    """Refuse two names that would be one file. Some filesystems ignore case."""
    seen = set()
    for name in map(str.lower, names):
        if name in seen:
            raise UserError(f"Two things in the study would be called '{name}'. Give one another label.")
        seen.add(name)
