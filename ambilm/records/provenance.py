"""What a result was made from, and how that differs from what is wanted now.

Weights and data are named by their content and never by their path, so a result stands once they have moved.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from ambilm.records.location import same_data

HOLDOUT = "holdout"
"""The name of the input that is the held-out split of the model's own corpus."""

Cause = Literal["evaluation", "settings", "method", "weights", "input"]


@dataclass(frozen=True)
class Stale:
    """Why a stored result is not the one that is wanted."""

    cause: Cause
    reason: str
    """The end of the sentence "Its result was made with ..."."""


@dataclass(frozen=True)
class Provenance:
    """The weights, data, settings and method behind a result. None is unknown, and differs from nothing."""

    weights: str | None
    inputs: Mapping[str, str | None]
    """The fingerprint of each input's files, corpus or second model, by the setting that names it."""
    settings: Mapping[str, Any] | None
    """The other settings that can move the result, where they differ from their defaults."""
    revision: int | None = None
    """The revision of the evaluation's method."""

    @property
    def by_content(self) -> bool:
        """Whether it was recorded with the result. Otherwise only the settings are known."""
        return self.revision is not None

    def other_settings(self, now: "Provenance") -> str | None:
        """Name the first setting in which this differs from `now`, as in "limit=1 (now 10)"."""
        if self.settings is None or now.settings is None:
            return None
        before = {**self.settings, **self._given_inputs()}
        after = {**now.settings, **now._given_inputs()}
        for key in before | after:
            if before.get(key) != after.get(key):
                return f"{key}={before.get(key, 'its default')} (now {after.get(key, 'its default')})"
        return None

    def difference(self, now: "Provenance") -> Stale | None:
        """Return the first way in which this differs from `now`."""
        settings = self.other_settings(now)
        if settings:
            return Stale("settings", f"other settings: {settings}")
        if _differ(self.weights, now.weights):
            return Stale("weights", "other weights")
        for key, fingerprint in self.inputs.items():
            current = now.inputs.get(key)
            if fingerprint and current and not same_data(fingerprint, current):
                return Stale("input", f"another `{key}` than is there now")
        if _differ(self.revision, now.revision):  # last, so that this cause means that all else is the same
            return Stale("method", "another version of its method")
        return None

    def _given_inputs(self) -> dict[str, str]:
        """Return the inputs that have a setting to themselves, so that adding or dropping one shows."""
        return {key: "given" for key in self.inputs if key.isidentifier() and key != HOLDOUT}


@dataclass(frozen=True)
class Wanted:
    """The result that a command or a study would make now. `Result.why_stale` holds a stored one to it."""

    evaluation: str
    provenance: Provenance
    layout: str | None = None
    """The layout in which its file of questions is read, if it has one."""

    def with_weights(self, weights: str | None) -> Self:
        return replace(self, provenance=replace(self.provenance, weights=weights))


def _differ(before: object, now: object) -> bool:
    return before is not None and now is not None and before != now
