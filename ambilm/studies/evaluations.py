"""An entry of a study's `evaluations`: a method, and the settings that its command would take as flags.

The method is an evaluation or fine-tuning. The rest of `studies` asks an entry, and need not know which.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.distributed.layout import check_layout
from ambilm.errors import UserError, suggest
from ambilm.evaluation.base import EVALUATIONS, Evaluation
from ambilm.evaluation.embeddings.base import EmbeddingEvaluation
from ambilm.evaluation.run import evaluate
from ambilm.finetuning.config import FinetuneConfig
from ambilm.io.progress import say
from ambilm.models.config import ModelConfig
from ambilm.objectives import Abilities
from ambilm.records.location import Location
from ambilm.records.result import ResultDict
from ambilm.registry import TRUST
from ambilm.settings import require_format

FORMAT = 1
STEP = "ambilm.step"
"""In a job's settings file: the checkpoint to score, if that is not the run's last."""
_FINETUNE, _AT = "finetune", "-at-"


@dataclass(frozen=True)
class Entry:
    label: str
    method: str
    values: Mapping[str, Any]
    """Its settings, as the study's file has them."""
    config: Evaluation | FinetuneConfig
    shown: tuple[str, ...]
    """The metrics that the report draws. Empty means the headline."""
    at: tuple[float, ...] = ()
    """Shares of the budget at which it is made too, each by an entry of its own."""
    sizes: tuple[str, ...] = ()
    """The only sizes at which it is made. Empty means all."""
    share: float = 1.0
    """How much of the budget the weights that it scores have had."""

    @property
    def base(self) -> str:
        """The label that the study's file gives it."""
        return self.label if self.share == 1 else self.label.rpartition(_AT)[0]

    def along_training(self) -> Iterator["Entry"]:
        for share in self.at:
            label = f"{self.label}{_AT}{share:g}"
            yield replace(
                self, label=label, config=self.config.model_copy(update={"name": label}), at=(), share=share
            )

    @property
    def saves(self) -> bool:
        """Whether its job saves when it is told to stop, and carries on when it is started again."""
        return isinstance(self.config, FinetuneConfig)

    def run(self, model: Path, nproc: int) -> ResultDict:
        if isinstance(self.config, Evaluation):
            return evaluate(model, self.config.for_study(), nproc=nproc)
        from ambilm.finetuning.finetune import finetune

        return finetune(model, self.config.for_study(), nproc=nproc)

    def read_inputs(self, without_second_model: bool) -> None:
        """Read its files as its job will, so that a bad one is refused before any training."""
        if isinstance(self.config, Evaluation):
            unset = {str(self.config.second_model_key): None} if without_second_model else {}
            self.config.model_copy(update=unset).read()
        else:
            from ambilm.finetuning.reading.splits import read_splits, unseen_items

            unseen_items(self.config, read_splits(self.config, say), say)

    def ranks(self, model: ModelConfig, given: int | None, nproc: int | None) -> int:
        """How many processes its job gets. `given` is the profile's number, and None without a cluster."""
        if isinstance(self.config, Evaluation):
            return given or 1
        least = self.config.parallel.model_ranks
        ranks = max(given, least) if given else nproc or least
        check_layout(self.config.parallel, model, ranks)
        return ranks

    def reading(self, abilities: Abilities) -> Hashable:
        """Describe how it reads a model with these abilities, as far as an untrained one's score goes."""
        if isinstance(self.config, EmbeddingEvaluation):
            return self.config.attention or abilities.attention, abilities.framing
        if isinstance(self.config, FinetuneConfig) and self.config.task != "seq2seq":
            return abilities.framing  # its own settings name the attention
        return abilities

    def second_model(self) -> str | None:
        """The other model that it uses, if any: a path, a Hugging Face name, or an objective of the study."""
        return self.values.get(key) if (key := self.config.second_model_key) else None

    def stored(self, second_model: Path | None = None, modules: Collection[str] = ()) -> dict[str, Any]:
        """What its job's settings file holds. `second_model` is the run that an objective's label meant.

        The job may import the `modules` of the user's own objectives, since the study file names them.
        """
        resolved = {str(self.config.second_model_key): str(second_model)} if second_model else {}
        trusted = {TRUST: sorted(modules)} if modules else {}
        return {"format": FORMAT, "method": self.method, **self.values, **resolved, **trusted}

    def paths(self) -> list[Path]:
        """The local files and folders that it reads. A pattern stands for the folder that it starts in."""
        found = []
        for location in self.config.input_locations().values():
            if Location(location).is_local:
                path = Path(location).expanduser().absolute()
                while set(str(path)) & set("*?[{") and not path.exists():
                    path = path.parent
                found.append(path)
        return found


def parse_entry(label: str, entry: Mapping[str, Any]) -> Entry:
    values = dict(entry)
    method, shown = str(values.pop("method", label)), values.pop("show", [])
    if "name" in values:
        raise UserError(f"The label '{label}' is that evaluation's name. Remove its `name`.")
    source, kind = f"the evaluation '{label}'", _config_class(label, method)

    def listed(key: str) -> list[Any]:
        given = [] if key in kind.model_fields else values.pop(key, [])  # a user's class may have that name
        return given if isinstance(given, list) else [given]

    shares, sizes = listed("at"), tuple(map(str, listed("sizes")))
    if not all(isinstance(each, int | float) and each is not True and 0 < each <= 1 for each in shares):
        raise UserError(f"In {source}: `at` takes shares of the budget, as in [0.25, 0.5], and not {shares}.")
    metrics = tuple(map(str, shown if isinstance(shown, list) else [shown]))
    config = kind.parse({**values, "name": label}, source)
    return Entry(label, method, values, config, metrics, tuple(sorted({*map(float, shares)} - {1.0})), sizes)


def _config_class(label: str, method: str) -> type[Evaluation] | type[FinetuneConfig]:
    if method == _FINETUNE:
        return FinetuneConfig
    try:
        return EVALUATIONS.get(method)
    except ValueError as error:
        if ":" in method or method in (known := EVALUATIONS.names()):
            raise UserError(f"In the evaluation '{label}': {error}") from None
        advice = suggest(method, [*known, _FINETUNE])
        raise UserError(f"The evaluation '{label}' needs a `method`. {advice}") from None


def stored_entry(file: Path, stored: Mapping[str, Any]) -> Entry:
    """The inverse of `Entry.stored`, for the content of a job's settings file."""
    values = {key: value for key, value in stored.items() if key not in (TRUST, STEP)}
    require_format(values.pop("format", None), FORMAT, file)
    return parse_entry(file.stem, values)
