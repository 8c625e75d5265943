"""What an objective makes of a text: inputs, positions, targets and attention."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len

from ambilm.errors import UserError
from ambilm.example import QUERY, Example, Ints, head_of
from ambilm.io.progress import say
from ambilm.objectives import Context, Objective, objective_from
from ambilm.objectives.validation import check_terms, draw
from ambilm.pipelines.tokenizer import SMALLEST, Tokenizer
from ambilm.settings import read_yaml

_PRESETS = Path(__file__).parent.parent / "presets"
_MOST_TOKENS = 4096


@dataclass(frozen=True)
class Draw:
    """One example of a text. `str()` gives it as a table, with a line for each slot."""

    objective: str
    source: Ints
    example: Example
    tokenizer: Tokenizer

    def as_json(self) -> dict[str, Any]:
        return {
            "objective": self.objective,
            "source": self.source.tolist(),
            "tokens": self.example.tokens.tolist(),
            "positions": self.example.positions.tolist(),
            "types": self.example.types.tolist(),
            "mask_id": self.tokenizer.vocabulary.mask,
            "visible": self.example.visible().astype(int).tolist(),
            "targets": list(self._targets()),
        }

    def inputs(self) -> list[str]:
        return [self._spell(token) for token in self.example.tokens.tolist()]

    def predictions(self) -> list[str]:
        """What is predicted from each slot. A target that reads two slots stands at the first."""
        found: list[list[str]] = [[] for _ in range(len(self.example))]
        for target in self._targets():
            if target["head"] == "sentence":
                text = "(B is random)" if target["label"] else "(B follows)"
            elif target["head"] == "boundary":
                text = f"(boundary {target['offset']}: {self._spell(target['label'])})"
            else:
                text = self._spell(target["label"])
            found[target["at"][0]].append(text)
        return [" ".join(texts) for texts in found]

    def title(self) -> str:
        """The objective, and the part of a mixture or the phase that was drawn."""
        part = next(iter(self.example.targets), "").rpartition("/")[0]
        return f"{self.objective}: {part}" if part else self.objective

    def __str__(self) -> str:
        columns = {
            "slot": range(len(self.example)),
            "input": self.inputs(),
            "position": self.example.positions.tolist(),
            "type": self.example.types.tolist(),
            "sees": ["".join(row) for row in np.where(self.example.visible(), "■", "·")],
            "predicts": self.predictions(),
        }
        if not self.example.types.any():
            del columns["type"]
        padded = []
        for heading, values in columns.items():
            cells = [heading, *map(str, values)]
            width = max(map(cell_len, cells))
            padded.append([cell + " " * (width - cell_len(cell)) for cell in cells])
        return "\n".join([self.title(), *("  ".join(line).rstrip() for line in zip(*padded, strict=True))])

    def _targets(self) -> Iterator[dict[str, Any]]:
        for term, targets in self.example.targets.items():
            fields = {name: getattr(targets, name).tolist() for name in ("at", "label", "offset", "weight")}
            for values in zip(*fields.values(), strict=True):
                yield {"head": head_of(term), "term": term, **dict(zip(fields, values, strict=True))}

    def _spell(self, token: int) -> str:
        if token == QUERY:
            return "<query>"
        text = self.tokenizer.token(token)
        return text.strip() if text.strip() and text.isprintable() else repr(text)


def show(
    objectives: str | Objective | Sequence[str | Objective],
    text: str,
    *,
    tokenizer: str | Path | None = None,
    seed: int = 0,
    count: int = 1,
    overrides: Mapping[str, Any] | None = None,
    plot: str | Path | None = None,
) -> list[Draw]:
    """Draw `count` examples of `text` under each objective, and `plot` them to an image file if asked.

    An objective is also named by a preset or a YAML file, and `overrides` sets its parameters by dotted key.
    Without a `tokenizer`, each word is one token. The draws are spread evenly over a run, so that they pass
    through a schedule, and any second segment comes from `text` itself.
    """
    if count < 1 or seed < 0:
        raise UserError("--count must be at least 1, and --seed at least 0.")
    wanted = [objectives] if isinstance(objectives, str | Objective) else objectives
    resolved = [_resolve(objective, overrides or {}) for objective in wanted]
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise UserError("--text is not valid Unicode. Check the encoding of your terminal.") from None
    codec = Tokenizer.train([text], SMALLEST + size) if tokenizer is None else Tokenizer.load(tokenizer)
    (document,) = codec.documents([text])
    if not 0 < len(document) <= _MOST_TOKENS:
        raise UserError(f"--text has {len(document):,} tokens. Give between 1 and {_MOST_TOKENS:,}.")

    unigram = np.bincount(document.tokens, minlength=codec.vocabulary.size) / len(document)
    context = Context(codec.vocabulary, [replace(document, id=document.id + 1)], unigram.astype(np.float32))
    draws = []
    for given, objective in zip(wanted, resolved, strict=True):
        name = given if isinstance(given, str) else given.name
        if objective.needs().memory:
            say(f"{name} is shown without its memory, which takes a corpus.")
        for number in range(count):
            rng = np.random.default_rng([seed, number])
            example = draw(objective, document, replace(context, progress=number / count), rng)
            draws.append(Draw(name, document.tokens, example, codec))
    if plot is not None:
        from ambilm.preview.plot import plot_draws

        plot_draws(draws, Path(plot))
    return draws


def _resolve(objective: str | Objective, overrides: Mapping[str, Any]) -> Objective:
    values: Any = objective
    if isinstance(objective, str):
        preset = _PRESETS / f"{objective}.yaml"
        if objective.endswith((".yaml", ".yml")) or preset in _PRESETS.iterdir():
            values = read_yaml(preset if preset in _PRESETS.iterdir() else Path(objective)).get("objective")
            if values is None:
                raise UserError(f"{objective} sets no objective. Name one, such as hybpre.")
    resolved = objective_from(values)
    if overrides:
        values = resolved.model_dump(mode="json")
        for key, value in overrides.items():
            *path, last = key.removeprefix("objective.").split(".")
            section = values
            for part in path:
                section = section.get(part) if isinstance(section, dict) else None
            if not isinstance(section, dict):
                raise UserError(f"Cannot set {key}: {resolved.name} has no section {'.'.join(path)}.")
            if last == "name":
                raise UserError(f"Cannot set {key}: name the objective itself instead of its name key.")
            section[last] = value
        resolved = objective_from(values)
    check_terms(resolved)
    return resolved
