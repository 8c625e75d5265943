"""What to fine-tune on, and the grid of trials. Nothing here imports torch."""

import itertools
from typing import Annotated, ClassVar, NamedTuple, Self, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from ambilm.changes import MayChange, non_default
from ambilm.distributed.layout import ParallelConfig
from ambilm.errors import suggest
from ambilm.evaluation.base import ResultSettings, without_repeats
from ambilm.finetuning.catalogue import TASKS, find_files, task_name
from ambilm.finetuning.entities import is_tag
from ambilm.huggingface.sentence_files import Pooling
from ambilm.inference.embedding import Attention as Attention
from ambilm.models.config import FastSetting, Precision

T = TypeVar("T")
Axis = Annotated[tuple[T, ...], Field(min_length=1), MayChange.ON_RESUME]
"""The values that one setting takes in the grid. A later command may add more."""

_ONLY_FOR = {
    "text_fields": ("classification", "regression", "seq2seq", "tagging", "contrastive"),
    "label_field": ("classification", "regression", "seq2seq", "tagging"),
    "tags": ("tagging",),
    "pooling": ("contrastive",),
    "scale": ("contrastive",),
    "max_answer": ("qa", "seq2seq"),
    "stride": ("qa", "tagging"),
    "beams": ("seq2seq",),
}


class Trial(NamedTuple):
    """One point of the grid."""

    batch: int
    attention: Attention
    lr: float
    seed: int

    @property
    def name(self) -> str:
        return f"{self.attention}-lr{self.lr}-batch{self.batch}-seed{self.seed}"


class FinetuneConfig(ResultSettings):
    """A task and a grid: every `attention` × `lr` × `batch` × `seed` is one trial, and `widen` adds more."""

    input_files: ClassVar[tuple[str, ...]] = ("data", "dev", "test")
    needs_control: ClassVar[bool] = True

    task: str
    """cola, sst2, mrpc, qqp, stsb, mnli, qnli, rte or wnli; or for your own data classification, regression,
    choice, qa, seq2seq, tagging or contrastive."""
    data: Annotated[str, MayChange.ON_RESUME] = Field(min_length=1)
    """A folder with the training and dev files, or the training file."""
    dev: Annotated[str | None, MayChange.ON_RESUME] = None
    """The dev file. Unset, the folder's; if there is none, a tenth of the training data is held out."""
    test: Annotated[str | None, MayChange.ON_RESUME] = Field(None, min_length=1)
    """A labelled test file. Dev still chooses the setting, and the result reports its scores on this file."""
    text_fields: tuple[str, ...] = ()
    """The column of the text, or the two of a pair, and for `contrastive` then a hard negative's. Unset, the
    usual names are tried."""
    label_field: str | None = None
    """The column of the label, the number, the tags or the target text."""
    tags: tuple[str, ...] = ()
    """For `tagging`: what the tags 0, 1 and so on stand for, in a file that does not say."""
    encoding: Annotated[str | None, MayChange.ON_RESUME] = None
    """The encoding of every text file that is read, such as cp1252. Unset, Unicode."""
    limit: PositiveInt | None = None
    """Train on only so many items, drawn at random and the same for every trial. Dev is always whole."""

    attention: Axis[Attention] = ("causal", "bidirectional")
    """How the input is read, whatever the pre-training was. A seq2seq target is always causal."""
    lr: Axis[PositiveFloat] = (5e-6, 1e-5, 2e-5, 5e-5)
    """Peak learning rates. Several are where the search starts, and a single one stays as it is."""
    widen: Annotated[int, MayChange.ON_RESUME] = Field(6, ge=0, le=12)
    """The most rates that a search adds under each attention, while its best is at an edge or all score
    alike."""
    batch: Axis[PositiveInt] = (16, 32, 64)
    """Items per step, over all ranks. For `qa` and `tagging`, windows."""
    seed: Axis[Annotated[int, Field(ge=0, lt=2**32)]] = (0, 1, 2)
    """Each decides a trial's new head, its order of items and its dropout."""

    epochs: PositiveInt = 3
    """Passes over the training data. A trial is scored once, after the last."""
    warmup: float = Field(0.06, ge=0, le=1)
    """The share of the steps over which the rate climbs. It then falls linearly to zero."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled decay of matrices and embeddings."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The rate of every dropout in the model."""
    max_length: int | None = Field(None, ge=8)
    """The most tokens that are read together, special ones included. Unset, as in pre-training."""
    max_answer: PositiveInt | None = None
    """For `qa` and `seq2seq`: the most tokens in a prediction. Unset, as in the longest training answer."""
    stride: PositiveInt | None = None
    """For `qa` and `tagging`: the most tokens by which a window moves on. Unset, half a window."""
    beams: PositiveInt = 1
    """For `seq2seq`: the width of the beam search."""
    pooling: Pooling | None = None
    """For `contrastive`: the mean of all tokens' hidden states, or the last or first token's. Unset, as the
    model was trained to embed, and otherwise the mean."""
    scale: PositiveFloat | None = None
    """For `contrastive`: what cosines are multiplied by before the softmax. Unset, 20."""

    precision: Annotated[Precision, MayChange.ON_RESUME] = "auto"
    """`auto` is bf16 where the hardware has it."""
    fast_paths: Annotated[FastSetting, MayChange.ALWAYS] = "auto"
    """As `train.fast_paths`, for training and for scoring."""
    micro_batch: Annotated[PositiveInt | None, MayChange.ALWAYS] = None
    """The most items that a rank runs at once. Unset, sized to the memory."""
    parallel: Annotated[ParallelConfig, MayChange.ALWAYS] = Field(default_factory=ParallelConfig)
    """The parallel layout, as in pre-training."""

    def trials(self) -> list[Trial]:
        """List the trials of the grid as it was given, without any added rate."""
        return [Trial(*each) for each in itertools.product(self.batch, self.attention, self.lr, self.seed)]

    @property
    def most_added_rates(self) -> int:
        return self.widen if len(self.lr) > 1 else 0

    def longest_input(self) -> int | None:
        return self.max_length

    def files_read(self, key: str, location: str) -> list[str]:
        if key != "data":
            return [location]
        train, dev = find_files(self.task, self.data, self.dev)
        return [train, *(() if self.dev else dev.values())]

    @classmethod
    def registered_name(cls) -> str:
        return "finetune"

    def result_name(self) -> str:
        return self.name or f"finetune-{self.task}-{self.settings_digest()}"

    @field_validator("task")
    @classmethod
    def _known_task(cls, spelling: str) -> str:
        if (name := task_name(spelling)) not in TASKS:
            raise ValueError(f"there is no task '{spelling}'. {suggest(name, TASKS)}")
        return name

    _drop_repeats = field_validator(*Trial._fields)(without_repeats)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, tasks in _ONLY_FOR.items():
            if self.task not in tasks and non_default(self, key):
                raise ValueError(f"{key} is for {' or '.join(tasks)}, not for {self.task}. Leave it out.")
        if len(self.lr) == 1 and self.widen and non_default(self, "widen"):
            raise ValueError("a single --lr stays as it is. Give two or more, or leave widen out.")
        if self.task == "seq2seq" and len(self.text_fields) > 1:
            raise ValueError("seq2seq reads one text. Name the target's column with --label-field.")
        allowed = {"contrastive": (2, 3), "tagging": (1,)}.get(self.task, (1, 2))
        if self.text_fields and len(self.text_fields) not in allowed:
            counts = " or ".join(map(str, allowed))
            raise ValueError(f"{self.task} takes {counts} in --text-fields, and not {len(self.text_fields)}.")
        if odd := [tag for tag in self.tags if not is_tag(tag)]:
            raise ValueError(f"'{odd[0]}' in --tags is not a tag, such as O or B-PER.")
        if self.task == "contrastive" and 1 in self.batch:
            raise ValueError("contrastive takes its negatives from the batch, so --batch must be above 1.")
        if self.label_field in self.text_fields:
            raise ValueError(f"'{self.label_field}' cannot be both a text and the label.")
        return self
