"""Merging a study's presets, files and mappings into the configs of its runs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.models.parametrisation import embedding_std_of
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.presets import as_released, load_config, preset_names, read_layer, undotted
from ambilm.settings import flatten
from ambilm.studies.config import Layer, StudyConfig


def has_other_embeddings(config: RunConfig) -> bool:
    """Tell whether a model's token embeddings are drawn otherwise today than release 0.1.0 drew them."""
    model = config.model
    is_drawn = model.init == "normal" and not config.init_from
    return is_drawn and embedding_std_of(model) != model.init_std


class Layers:
    """The layers of one study. Each preset and file is read once, and each config is merged once."""

    def __init__(self, study: StudyConfig, folder: Path) -> None:
        self._study, self._folder = study, folder
        self._named: dict[str, Mapping[str, Any]] = {}
        self._shared: dict[tuple[str, str, bool], list[Layer]] = {}
        self._configs: dict[str, RunConfig] = {}
        self.files: dict[str, Path] = {}
        """The user's own files among those that have been read, by the name that the study gives them."""
        self.unsuited: dict[tuple[str, str], str] = {}
        """By size and objective, the error of layers that suit only the presets of release 0.1.0."""

    def read(self, layers: Iterable[Layer]) -> None:
        """Read the presets and files among `layers`, so that merging them later needs no disk."""
        for name in layers:
            if isinstance(name, str) and name not in self._named:
                self._named[name] = read_layer(name)
                path = Path(name).expanduser()
                if path.is_file() and name not in preset_names():
                    self.files[name] = path.absolute()

    def of(self, size: str, objective: str, budget: float | None, is_earlier: bool = False) -> list[Layer]:
        """List a run's layers in the order in which they merge. The first call for a pair reads them.

        For a run that `is_earlier`, they mean what they did in release 0.1.0.
        """
        last: list[Layer] = [{"train": {"flops": budget}}] if budget else []
        if (size, objective, is_earlier) not in self._shared:
            layers = self._listed(size, objective)
            self.read(layers)
            if is_earlier or self._suits_only_the_earlier_release(size, objective, [*layers, *last]):
                layers = self._as_released(layers)
            if any(self._mapping(layer).get("init_from") for layer in layers):
                # The architecture is the starting model's, which need then not be opened again.
                layers.insert(0, {"model": self.merge([*layers, *last]).model.model_dump()})
            self._shared[size, objective, is_earlier] = layers
        return [*self._shared[size, objective, is_earlier], *last]

    def has_changed(self, size: str, objective: str, budget: float | None) -> bool:
        """Tell whether release 0.1.0 trained another model, or by another recipe, from these layers."""
        then, now = (self.merge(self.of(size, objective, budget, is_earlier)) for is_earlier in (True, False))
        return then != now or has_other_embeddings(then) or (size, objective) in self.unsuited

    def merge(self, layers: Sequence[Layer]) -> RunConfig:
        key = json.dumps(layers, default=repr)
        if key not in self._configs:
            self._configs[key] = load_config(*map(self._mapping, layers))
        return self._configs[key]

    def written_by_user(self, layers: Iterable[Layer]) -> list[Mapping[str, Any]]:
        """Keep the settings that the user wrote, in the study or in a file, and drop those of presets."""
        return [self._mapping(each) for each in layers if not isinstance(each, str) or each in self.files]

    def undotted(self, layers: Iterable[Layer]) -> Iterator[Layer]:
        """Nest the dotted keys of each mapping, and refuse those that the study itself decides."""
        decided = {"train.seed": "seeds", "fork_from": "endings"}
        if self._study.budgets:
            decided |= {f"train.{unit}": "budgets" for unit in BUDGETS}
        for layer in layers:
            if isinstance(layer, str):
                yield layer
                continue
            for key in decided.keys() & flatten(layer).keys():
                raise UserError(f"{key} comes from the study's `{decided[key]}`. Remove it.")
            yield from undotted(layer)

    def _as_released(self, layers: Iterable[Layer]) -> list[Layer]:
        released: list[Layer] = []
        for layer in layers:
            earlier = as_released(self._mapping(layer))
            if earlier is not self._mapping(layer):
                layer = f"{layer} of release 0.1.0"
                self._named[layer] = earlier
            released.append(layer)
        return released

    def _suits_only_the_earlier_release(self, size: str, objective: str, layers: Sequence[Layer]) -> bool:
        """Put off an error that only today's presets cause, until it is known whether a new run has it."""
        if self._as_released(layers) == layers:
            return False
        try:
            self.merge(layers)
        except UserError as error:
            if not self._folder.is_dir():
                raise
            self.unsuited[size, objective] = str(error)
        return (size, objective) in self.unsuited

    def _listed(self, size: str, objective: str) -> list[Layer]:
        study = self._study
        # The trials' size can be a preset that is not among `sizes`.
        own = (*study.sizes.get(size, [size]), *study.objectives[objective])
        presets = [layer for layer in own if isinstance(layer, str)]
        mappings = [layer for layer in own if not isinstance(layer, str)]
        shared: dict[str, Any] = {"data.sources": [source.model_dump() for source in study.data]}
        if study.tune:
            shared["train.validate_on"] = "validation"
        return list(self.undotted([*presets, shared, study.set, *mappings]))

    def _mapping(self, layer: Layer) -> Mapping[str, Any]:
        return self._named[layer] if isinstance(layer, str) else layer
