"""One example of a text, as a table or as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.cells import cell_len

from ambilm.example import QUERY, Example, Ints, head_of
from ambilm.pipelines.tokenizer import Tokenizer


@dataclass(frozen=True)
class Draw:
    """One example of a text. `str()` gives it as a table, with a line for each slot."""

    objective: str
    source: Ints
    example: Example
    tokenizer: Tokenizer
    added_tokens: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return {
            "objective": self.objective,
            "source": self.source.tolist(),
            "tokens": self.example.tokens.tolist(),
            "positions": self.example.positions.tolist(),
            "types": self.example.types.tolist(),
            "mask_id": self.tokenizer.vocabulary.mask,
            "added_tokens": {
                name: id for id, name in enumerate(self.added_tokens, self.tokenizer.vocabulary.size)
            },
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
        text = self.tokenizer.token(token, self.added_tokens)
        return text.strip() if text.strip() and text.isprintable() else repr(text)
