"""The keys of a study file."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from ambilm.errors import suggest
from ambilm.runs.config import DataSource
from ambilm.settings import Settings, flatten

FORMAT = 1
TRIAL_SEED = 2**32 - 1
"""The seed of every trial. No reported run may have it, since it would share the luck that won the trials."""
_MOST_RUNS = 10_000
_NOT_TUNED = re.compile(
    r"[^.]*|(parallel|checkpoint|tracking)\..*|objective\.name|data\.(sources|workers|prefetch)"
    r"|model\.(layers|width|heads|kv_heads|mlp_width)|train\.(?!global_batch$).*"
)


def budget_label(flops: float) -> str:
    """Write a budget as it stands in a run's name, such as `2.5e9`."""
    return re.sub(r"\.?0*e\+?0?", "e", f"{flops:e}")


def run_name(size: str, objective: str, budget: float | None, seed: int) -> str:
    return f"{size}-{objective}-{budget_label(budget)}-s{seed}" if budget else f"{size}-{objective}-s{seed}"


def _check_label(label: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", label):
        raise ValueError(
            f"{label!r} becomes a folder's and a job's name, so use up to 64 letters, digits, `.`, `_` and "
            "`-`. To use a file, give it a label, as in `- small: my/small.yaml`"
        )
    return label


def _by_label(entries: Any) -> Any:
    """A list of names and `label: value` entries, as one mapping. A bare name is its own label and value."""
    if isinstance(entries, str):
        entries = [entries]
    if isinstance(entries, Mapping):
        entries = [{label: value} for label, value in entries.items()]
    if not isinstance(entries, list):
        return entries
    labelled = {}
    for entry in entries:
        if isinstance(entry, Mapping) and len(entry) != 1:
            raise ValueError(f"{dict(entry)} needs a label, as in `- my-label: {{...}}`")
        label, value = next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, None)
        if str(label) in labelled:
            raise ValueError(f"'{label}' is there twice")
        labelled[str(label)] = str(label) if value is None else value
    return labelled


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_seeds(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(size): _as_list(seeds) for size, seeds in value.items()}
    return _as_list(value)


def _as_method(value: Any) -> Any:
    return {"method": value} if isinstance(value, str) else value


Label = Annotated[str, AfterValidator(_check_label)]
Layer = str | dict[str, Any]
"""A preset, a YAML file, or run settings whose keys may be dotted."""
_Axis = Annotated[
    dict[Label, Annotated[tuple[Layer, ...], BeforeValidator(_as_list)]], BeforeValidator(_by_label)
]


class AssumedCorpus(Settings):
    """What `plan` and `--dry-run` take the corpus to be where it cannot be read."""

    seq_len: int = Field(1024, ge=8, le=2**17)
    """Slots in a row."""
    vocab_size: int = Field(50_258, ge=8, le=2**24)
    """The default is GPT-2's vocabulary with a mask token."""


class TuneConfig(Settings):
    """Short runs that choose some settings for each objective and size, before the study's own runs start."""

    size: Label | None = None
    """One of `sizes`, or a preset. Every other size takes from its trials what a rule carries, and has
    trials of its own for the rest. Unset, the first of `sizes`."""
    search: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = Field(min_length=1)
    """Run settings, each with the values to try. Every combination is a trial."""
    by: Label | dict[str, Any] | None = None
    """The evaluation that chooses: a label, a method, or an entry of its own. Unset, the validation loss."""
    share: float = Field(1.0, gt=0, le=1)
    """A trial's budget, as a share of its size's."""
    widen: int = Field(2, ge=0, le=10)
    """How many times an objective whose best value is at an edge tries one beyond it."""

    @field_validator("search", mode="before")
    @classmethod
    def _dotted(cls, search: Any) -> Any:
        """As plain JSON too, which is how a choice is recorded."""
        return json.loads(json.dumps(flatten(search))) if isinstance(search, Mapping) else search

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, values in self.search.items():
            if _NOT_TUNED.fullmatch(key):
                raise ValueError(f"{key} cannot be searched: it is the study's to set, or moves no result")
            if any(values.count(value) > 1 for value in values):
                raise ValueError(f"{key} has a value twice")
        return self


class PredictionTarget(Settings):
    """Any two of these, or `flops` alone for the compute-optimal model. With one budget a size, any one."""

    parameters: PositiveFloat | None = None
    """The size to predict each evaluation at."""
    tokens: PositiveFloat | None = None
    """The tokens to predict it after."""
    flops: PositiveFloat | None = None
    """The budget to predict it at. Objectives are then compared there too."""
    unique_tokens: PositiveFloat | None = None
    """The size of the corpus to predict and compare on. Unset, it is
    [data like the runs'](../guides/scaling-laws.md#repeated-data)."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 1 <= len(self.model_dump(exclude_none=True, exclude={"unique_tokens"})) <= 2:
            raise ValueError("give one or two of parameters, tokens and flops")
        return self


class StudyConfig(Settings):
    """Sizes × objectives × seeds, and how each run is evaluated."""

    format: Literal[1] = 1
    """The version of this layout of keys."""
    name: Label
    """Unset, the file's name."""
    out: str | None = Field(None, min_length=1)
    """The folder for runs, jobs and the report. Unset, `runs/NAME`."""
    data: Annotated[tuple[DataSource, ...], BeforeValidator(_as_list)] = Field(min_length=1)
    """A prepared corpus, or a list as in a run's `data.sources`."""
    assume: AssumedCorpus = Field(default_factory=AssumedCorpus)
    sizes: _Axis = Field(min_length=1)
    """Presets, or `label: settings`, where settings are presets, files and mappings, alone or in a list."""
    objectives: _Axis = Field(min_length=1)
    """Written like `sizes`."""
    endings: dict[str, _Axis] = Field(default_factory=dict)
    """For an objective on the `wsd` schedule, more runs that fork from it where their own decay starts."""
    seeds: Annotated[tuple[int, ...] | dict[str, tuple[int, ...]], BeforeValidator(_as_seeds)] = (0,)
    """Each is one `train.seed`, and a verdict needs two. A list, or a list by size, as in `{125m: [0, 1]}`.
    A size that is left out then has seed 0."""
    budgets: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_as_list)] = ()
    """FLOPs. Each size and objective is trained at each, which gives
    [IsoFLOP curves](../guides/studies.md#budgets)."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Run settings for every run. They outrank presets and files, and yield to an entry's own mapping."""
    match: Literal["tokens", "flops", "none"] = "tokens"
    """What the objectives of one size spend equally. `flops`, which `train.flops` implies, is the first's."""
    evaluations: Annotated[
        dict[Label, Annotated[dict[str, Any], BeforeValidator(_as_method)]], BeforeValidator(_by_label)
    ] = Field(default_factory=dict)
    """`label: {method, ...}`, where the other keys are the flags of that method's command."""
    tune: TuneConfig | None = None
    """[Trials](../guides/tuning.md) that choose settings for each objective."""
    predict: PredictionTarget | None = None
    """Where the report extends each scaling law to."""

    def seeds_at(self, size: str) -> tuple[int, ...]:
        return self.seeds.get(size, (0,)) if isinstance(self.seeds, dict) else self.seeds

    @model_validator(mode="after")
    def _check(self) -> Self:
        for size in self.seeds if isinstance(self.seeds, dict) else ():
            if size not in self.sizes:
                raise ValueError(f"seeds names the size '{size}'. {suggest(size, self.sizes)}")
        seeds_by_size = [self.seeds_at(size) for size in self.sizes]
        objectives = len(self.objectives) + sum(map(len, self.endings.values()))
        runs = objectives * sum(map(len, seeds_by_size)) * (len(self.budgets) or 1)
        if self.tune:
            runs += len(self.objectives) * math.prod(map(len, self.tune.search.values()))
        if runs > _MOST_RUNS:
            raise ValueError(f"it has {runs:,} runs, and the limit is {_MOST_RUNS:,}")
        for seeds in seeds_by_size:
            if not seeds:
                raise ValueError("seeds needs at least one seed for each size")
            if len(seeds) != len({*seeds}):
                raise ValueError("a seed is there twice")
            if TRIAL_SEED in seeds:
                raise ValueError(f"the seed {TRIAL_SEED} is kept for tuning trials, so choose another")
        if strays := self.endings.keys() - self.objectives.keys():
            raise ValueError(f"endings fork from '{min(strays)}', which is not among the objectives")
        if self.tune and any(f"{size}-".startswith("trial-") for size in self.sizes):
            raise ValueError("the names of the trials start with `trial-`, so give that size another label")
        if len(self.budgets) != len({*self.budgets}):
            raise ValueError("a budget is there twice")
        return self
