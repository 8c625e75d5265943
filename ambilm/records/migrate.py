"""How the records of earlier releases are opened. No other module knows what those releases stored.

A migration is a pure function from a record's stored values to those of the current format, and it runs each
time that the record is read. No file is rewritten, so a kill loses nothing, a read-only folder opens, and a
job that an earlier release queued still finds its files as it expects them.

Two commits were released as 0.1.0, and both marked all their records as format 1. The "first release" below
is 9eeca77, whose records have fewer keys, and the "second release" is c5c86df.

This module works on plain values and imports no other record, so that each of those can import it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_RELEASED_VERSION = "0.1.0"

# Results

_PATH_SETTINGS = ("data", "dev", "shots_from", "candidates")
"""The settings of the first release that name a file or a second model."""
_LOWER_IS_BETTER = re.compile("perplexity|bits_per|loss|rmse|brier|(^|/)ter$")
"""The first release had only its own metrics and lm-eval's, of which these are better when they are low."""


def result(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a result up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    values |= {"format": 2, "ambilm_version": _RELEASED_VERSION}
    if "higher_is_better" not in values:
        names = [name for name in values.get("metrics", ()) if not name.endswith("_stderr")]
        values["higher_is_better"] = {name: not _LOWER_IS_BETTER.search(name) for name in names}
        values["log_scale"] = [name for name in names if "perplexity" in name]
    if "provenance" not in values:
        values["provenance"] = _provenance_from_settings(values.get("settings"))
    else:
        values["provenance"] = _with_any_query(values["provenance"])
    if not _are_baselines(values.setdefault("baselines", {})):
        values["plugin_baselines"] = values["baselines"]  # a plugin could use the key for a detail of its own
        values["baselines"] = {}
    if values.get("evaluation") == "perplexity":
        values.pop("perplexity", None)  # a copy of the headline
    values.setdefault("stderr_by", "item")
    values.setdefault("settings", {})
    return values


def _provenance_from_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The first release kept only a result's settings, with the paths of its inputs among them."""
    if settings is None:
        return {"weights": None, "inputs": {}, "settings": None}
    inputs = {key: None for key in _PATH_SETTINGS if key in settings}
    others = {key: value for key, value in settings.items() if key not in inputs}
    return {"weights": None, "inputs": inputs, "settings": others}


def _with_any_query(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The second release knew remote data by its URL without the query. `?*` stands for whichever it had."""
    inputs = provenance.get("inputs")
    if not isinstance(inputs, dict):
        return dict(provenance)  # its reader names the damage
    marked = {key: f"{value}?*" if "://" in str(value) else value for key, value in inputs.items()}
    return {**provenance, "inputs": marked}


def _are_baselines(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    for entry in value.values():
        match entry:
            case {"value": int() | float(), "name": "unigram" | "chance" | "majority", **rest} if not rest:
                continue
        return False
    return True


def had_another_prompt(details: Mapping[str, Any], layout: str | None) -> bool:
    """Tell whether the first release read a file of questions otherwise than in today's `layout`.

    It took ARC for OpenBookQA, and put no `Answer:` after llm-foundry's questions.
    """
    return layout is not None and details.get("tasks") != [layout]


_INDEX_BEGINS = b'\n  "packed_scores": {\n    "metrics": {'
_ARRAYS_BEGIN = b'    "arrays": [\n'
_ARRAYS_END = re.compile(rb'\n    \]\n  \}(,\n  "in_study": true)?\n\}\n\Z')


def result_without_arrays(file: Path) -> bytes:
    """Return a result's JSON, without reading the item scores that the second release kept inside it.

    Those are tens of megabytes for a large holdout. That release indented its JSON and put them last, so the
    lines before them and the end of the file are the whole header. Any other file is returned as it is.
    """
    with file.open("rb") as stream:
        lines = []
        for line in stream:
            lines.append(line)
            if line == _ARRAYS_BEGIN:
                break
        head, position = b"".join(lines), stream.tell()
        if _INDEX_BEGINS in head:
            stream.seek(max(stream.seek(0, os.SEEK_END) - 64, position))
            end = _ARRAYS_END.search(stream.read())
            if end:
                return head + end[0]
        stream.seek(position)
        return head + stream.read()


# Runs and checkpoints


def corpus_ids(stored: Sequence[str] | None) -> list[dict[str, Any]] | None:
    """Format 1 of checkpoints and of tuned choices spelled each corpus as "corpus FINGERPRINT at SHARE"."""
    if stored is None:
        return None
    corpora = []
    for text in stored:
        _, fingerprint, _, share = text.split()
        corpora.append({"fingerprint": fingerprint, "share": float(share)})
    return corpora


def checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a checkpoint's record up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    return values | {"format": 2, "ambilm_version": _RELEASED_VERSION, "data": corpus_ids(values.get("data"))}


# Studies


def choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a study's tuned choices up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    objectives = {}
    for name, choice in values["objectives"].items():
        objectives[name] = {**choice, "data": corpus_ids(choice.get("data"))}
    return values | {"format": 2, "ambilm_version": _RELEASED_VERSION, "objectives": objectives}
