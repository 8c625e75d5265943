"""A run's settings. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.distributed.layout import ParallelConfig, check_layout
from ambilm.distributed.memory import Footprint
from ambilm.document import SPECIAL_SLOTS, Part
from ambilm.errors import UserError
from ambilm.example import head_of
from ambilm.models.config import FastSetting, ModelConfig, ModelSpec, Precision
from ambilm.models.heads.base import pretraining_heads
from ambilm.objectives import AnyObjective, objective_from
from ambilm.optimizers.config import AnyOptimizer, optimizer_from
from ambilm.settings import Settings

BUDGETS = ("steps", "tokens", "flops")
"""The keys of `train` of which a run has one."""


class DataSource(Settings):
    """A prepared corpus. A bare path or URL stands for one of weight 1."""

    path: str
    """A folder, or an HTTP or S3 URL."""
    weight: PositiveFloat = 1.0
    """Its share of the rows, relative to the other sources' weights."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | Path | int | float) else value


class DataConfig(Settings):
    """What is read, and by how many workers."""

    sources: tuple[DataSource, ...] = ()
    """Prepared corpora: paths, or `{path, weight}` to mix several. `--data` sets this."""
    isolate_documents: bool = True
    """False lets a document see those before it in its row, with positions running on."""
    workers: Annotated[NonNegativeInt | None, MayChange.ALWAYS] = None
    """Processes per rank that mask batches. 0 masks in the training process. Unset, 1 on a CPU, and on a GPU
    [as many as it needs](../guides/data.md#the-loader)."""
    prefetch: Annotated[PositiveInt, MayChange.ALWAYS] = 2
    """Steps that each worker prepares ahead."""


class TrainConfig(Settings):
    """The budget, the batch and what is reported."""

    steps: Annotated[PositiveInt | None, MayChange.ON_RESUME] = None
    """The budget in optimizer steps. Setting one kind of budget replaces the others."""
    tokens: Annotated[PositiveInt | None, MayChange.ON_RESUME] = None
    """The budget in tokens: steps × `global_batch` × sequence length."""
    flops: Annotated[PositiveFloat | None, MayChange.ON_RESUME] = None
    """The budget in FLOPs, which a sample of the run's rows turns into steps."""
    global_batch: PositiveInt = Field(512, le=2**20)
    """Rows per step, over all ranks."""
    micro_batch: Annotated[PositiveInt | None, MayChange.ALWAYS] = None
    """The most rows that a rank runs at once. It changes only dropout's draws. Unset, sized to the memory."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the initial weights, the data order, the masks and dropout."""
    precision: Annotated[Precision, MayChange.ON_RESUME] = "auto"
    """`auto` is bf16 where the hardware has it. Master weights and accumulated gradients stay fp32."""
    fast_paths: Annotated[FastSetting, MayChange.ALWAYS] = "auto"
    """`auto` takes those that pay on this device, `false` none, and `true` a GPU's on a CPU too."""
    log_every: Annotated[PositiveInt, MayChange.ALWAYS] = 10
    """Steps between lines of `metrics.jsonl`."""
    validate_every: Annotated[PositiveInt, MayChange.ALWAYS] = 1000
    """Steps between measurements of the held-out loss. The last step is always measured."""
    validate_rows: Annotated[NonNegativeInt, MayChange.ALWAYS] = 256
    """The most held-out rows that a measurement reads. 0 turns validation off."""
    validate_on: Annotated[Part, MayChange.ALWAYS] = "all"
    """The part of the held-out split that it reads. A study with `tune` sets `validation`."""
    max_skipped: Annotated[PositiveInt, MayChange.ALWAYS] = 10
    """This many non-finite gradients in a row end the run."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, key) is not None for key in BUDGETS) != 1:
            raise ValueError("give the budget as exactly one of train.steps, train.tokens and train.flops")
        return self

    @property
    def budget(self) -> tuple[str, float]:
        """Its unit, which is one of `BUDGETS`, and its amount."""
        return next((unit, getattr(self, unit)) for unit in BUDGETS if getattr(self, unit))

    def total_steps(self, seq_len: int) -> int:
        assert not self.flops, "a budget in FLOPs needs the data to be turned into steps"
        return self.steps or -(-(self.tokens or 0) // (self.global_batch * seq_len))


class CheckpointConfig(Settings):
    """When to save, and what to keep. The last step is always saved."""

    every: PositiveInt = 1000
    """Steps between checkpoints."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay, beside the milestones."""
    milestones: tuple[PositiveInt, ...] = ()
    """Steps that are saved and never removed. The step at which `wsd` starts to decay is one too."""


class TrackingConfig(Settings):
    """The mirror of `metrics.jsonl` in MLflow."""

    enabled: bool = True
    """False leaves MLflow alone."""
    uri: str | None = None
    """Unset, `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run folder."""
    experiment: str = Field("ambilm", min_length=1)
    """The MLflow experiment."""
    name: str | None = None
    """The run's name. Unset, that of its folder."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags for the MLflow run."""


@dataclass(frozen=True)
class _EarlierMeaning:
    """The sections of a config that the same command gave other values in release 0.1.0."""

    sections: Mapping[str, tuple[Settings, Settings]] = field(default_factory=dict, compare=False)
    """Each as it is now and as it was then. Two configs are equal whatever this holds."""


class RunConfig(Settings):
    """Everything that decides a run."""

    format: Literal[1] = 1
    """The version of this layout of keys."""
    objective: Annotated[AnyObjective, MayChange.IN_A_FORK] = Field(
        default_factory=lambda: objective_from("nxtuni")
    )
    """A name, or a mapping with `name` and the objective's parameters."""
    init_from: Annotated[str | None, MayChange.IN_A_FORK] = None
    """A run, a checkpoint or a Hugging Face model that gives the architecture and the initial weights."""
    fork_from: Annotated[str | None, MayChange.IN_A_FORK] = None
    """A checkpoint to carry on from, with its optimizer state and place in the data, under other settings."""
    model: ModelConfig
    data: Annotated[DataConfig, MayChange.WITH_INIT_FROM] = Field(default_factory=DataConfig)
    train: Annotated[TrainConfig, MayChange.WITH_INIT_FROM]
    optimizer: Annotated[AnyOptimizer, MayChange.IN_A_FORK] = Field(
        default_factory=lambda: optimizer_from({})
    )
    parallel: Annotated[ParallelConfig, MayChange.ALWAYS] = Field(default_factory=ParallelConfig)
    checkpoint: Annotated[CheckpointConfig, MayChange.ALWAYS] = Field(default_factory=CheckpointConfig)
    tracking: Annotated[TrackingConfig, MayChange.ALWAYS] = Field(default_factory=TrackingConfig)
    _earlier: _EarlierMeaning = PrivateAttr(default_factory=_EarlierMeaning)

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs = self.objective.needs()
        if self.init_from and self.fork_from:
            raise ValueError("init_from and fork_from both name a starting point; keep one")
        if needs.memory and self.model.positions != "relative":
            raise ValueError("memory needs model.positions=relative, as in the xlnet-base preset")
        if needs.query_stream and self.model.window:
            raise ValueError(
                "a query stream does not go with model.window, in which a query might see nothing"
            )
        if unknown := {head_of(term) for term in self.objective.terms()} - pretraining_heads().keys():
            raise ValueError(f"the objective needs a head '{min(unknown)}', and there is none of that name")
        check_layout(self.parallel, self.model)
        return self

    def with_earlier_meaning(self, earlier: "RunConfig") -> Self:
        """Note the config that the same presets, files and overrides made in release 0.1.0."""
        sections = {
            name: (now, getattr(earlier, name)) for name, now in self if now != getattr(earlier, name)
        }
        noted = self.model_copy()
        noted._earlier = _EarlierMeaning(sections)
        return noted

    @property
    def has_earlier_meaning(self) -> bool:
        return bool(self._earlier.sections)

    def as_begun(self, stored: Mapping[str, Any], occasion: MayChange) -> Self:
        """Give each section its earlier meaning, where only that can go on from the `stored` settings."""

        def conflicts(config: Self, section: str) -> bool:
            changes = forbidden_changes(stored, config, occasion)
            return any(change.key.startswith(f"{section}.") for change in changes)

        chosen = self
        for section, (now, then) in self._earlier.sections.items():
            earlier = chosen.model_copy(update={section: then})
            is_as_loaded = getattr(self, section) == now
            if is_as_loaded and conflicts(chosen, section) and not conflicts(earlier, section):
                chosen = earlier
        return chosen

    def changes_in_a_fork(self, parent: Mapping[str, Any]) -> list[Change]:
        """What this config changes of a stored one, and a fork may not."""
        changes = forbidden_changes(parent, self, MayChange.IN_A_FORK)
        if self.objective.needs().memory:  # the stored memory belongs to the parent's objective
            changes += forbidden_changes(
                parent["objective"], self.objective, MayChange.IN_A_FORK, "objective"
            )
        return changes

    def longest_row(self, seq_len: int) -> int:
        """The slots that the objective makes of a document that fills a row of the corpus."""
        return self.objective.needs().room(seq_len - SPECIAL_SLOTS)

    def footprint(self, spec: ModelSpec, seq_len: int, ranks: int, gpu: bool) -> Footprint:
        """What decides the run's memory. `precision: auto` is taken as bf16 on GPUs only."""
        return Footprint(
            spec,
            self.parallel,
            ranks,
            gpu,
            bf16=self.train.precision == "bf16" or (self.train.precision == "auto" and gpu),
            global_batch=self.train.global_batch,
            seq_len=self.longest_row(seq_len),
            optimizer_states=len(self.optimizer.initial_state()),
            matrix_states=len(self.optimizer.matrix_state()) if self.optimizer.needs_whole_matrices else None,
            recalled=self.objective.needs().memory,
            fast=self.train.fast_paths is not False,
        )

    def model_spec(
        self, vocab_size: int, seq_len: int, output_size: int | None = None, origin: ModelSpec | None = None
    ) -> ModelSpec:
        """The architecture, with the heads and inputs that the objective needs.

        `vocab_size` is the tokenizer's. The model keeps the tokens of the `origin` that it goes on from.
        """
        needs, model = self.objective.needs(), self.model
        longest = self.longest_row(seq_len)
        most = model.max_positions or longest
        if seq_len <= most and model.positions != "learned":  # only a table of positions is a hard limit
            most = max(most, longest)
        if longest > most:
            grown = f", which {self.objective.name} makes up to {longest}" if longest > seq_len else ""
            fitting = next((n for n in range(most, 0, -1) if self.longest_row(n) <= most), 1)
            raise UserError(
                f"The corpus has rows of {seq_len} tokens{grown}, but model.max_positions is {most}. "
                f"Prepare it with --seq-len {fitting}, or raise model.max_positions to {longest}."
            )
        added = tuple(dict.fromkeys([*(origin.added_tokens if origin else ()), *needs.tokens]))
        with_added = vocab_size + len(added)
        output_size = (origin.output_size if origin else output_size) or vocab_size
        types = needs.segment_types if needs.segment_types > 1 and model.positions != "relative" else 0
        fitted = {
            "max_positions": most,
            "segment_types": max(model.segment_types, types),
        }
        heads = {head_of(term) for term in self.objective.terms()}
        return ModelSpec(
            config=model.model_copy(update=fitted),
            vocab_size=max(with_added, origin.vocab_size if origin else 0),
            output_size=max(with_added, output_size) if added else output_size,
            added_tokens=added,
            imported=origin and origin.imported,
            heads={name: head for name, head in pretraining_heads().items() if name in heads},
            query_stream=needs.query_stream,
        )
