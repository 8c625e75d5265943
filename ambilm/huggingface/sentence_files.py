"""The files in which sentence-transformers says how a model's hidden states become a text's embedding."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ambilm.errors import UserError
from ambilm.huggingface.files import CONFIG, Files
from ambilm.io.text import read_text
from ambilm.settings import read_json

Pooling = Literal["mean", "last", "first"]

_MODULES, _POOLING, _SETTINGS = "modules.json", "1_Pooling", "sentence_bert_config.json"
WRITTEN = (_MODULES, _POOLING, _SETTINGS)
"""What `write_recipe` adds to a folder."""
_MODES: dict[str, Pooling] = {"mean": "mean", "lasttoken": "last", "cls": "first"}
_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "last": "pooling_mode_lasttoken",
    "first": "pooling_mode_cls_token",
}


@dataclass(frozen=True)
class Recipe:
    """How a model was trained to embed a text. The defaults are for a model that was not."""

    pooling: Pooling = "mean"
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    """What precedes a `query`, a `document`, or under "" any other text."""


def read_recipe(files: Files) -> Recipe:
    """Raises `UserError` if the library would compute something that ambilm does not."""
    if not (listing := files.find(_MODULES)):
        return Recipe()

    def settings(name: str) -> dict[str, Any]:
        return read_json(path) if (path := files.find(name)) else {}

    def refuse(what: str) -> UserError:
        return UserError(f"{files.name} embeds a text with {what}, which ambilm does not compute.")

    try:
        modules = json.loads(read_text(listing))
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise refuse(f"the modules {', '.join(kinds)}")
        pooling = settings(f"{modules[1]['path']}/{CONFIG}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{listing} is malformed: {error!r}.") from None
    # The library names the mode, and its earlier releases have a flag for each.
    flagged = {_FLAGS[ours]: mode for mode, ours in _MODES.items()}
    modes = pooling.get("pooling_mode") or [
        flagged.get(key, key) for key, value in pooling.items() if key.startswith("pooling_mode_") and value
    ]
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _MODES:
        raise refuse(f"the pooling '{mode}'")
    if not pooling.get("include_prompt", True):
        raise refuse("a pooling that leaves out the prompt")
    own, general = settings(_SETTINGS), settings("config_sentence_transformers.json")
    tokenizer = settings("tokenizer_config.json")
    if general.get("truncate_dim"):
        raise refuse("a `truncate_dim`")
    if tokenizer.get("truncation_side") == "left":
        raise refuse("long texts cut at their start")
    named = general.get("prompts") or {}
    prompts = {
        "": named.get(general.get("default_prompt_name")),
        "query": named.get("query"),
        "document": named.get("document") or named.get("passage") or named.get("corpus"),
    }
    return Recipe(
        _MODES[mode],
        "Normalize" in kinds,
        own.get("max_seq_length") or tokenizer.get("model_max_length"),
        bool(own.get("do_lower_case")),
        {role: prompt for role, prompt in prompts.items() if prompt},
    )


def write_recipe(folder: Path, recipe: Recipe, width: int) -> None:
    """In the library's earlier layout, which all its releases read."""
    paths = {"Transformer": "", "Pooling": _POOLING, "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
        if kind != "Normalize" or recipe.normalize
    ]
    flags = {flag: pooling == recipe.pooling for pooling, flag in _FLAGS.items()}
    contents = {
        _MODULES: modules,
        f"{_POOLING}/{CONFIG}": {"word_embedding_dimension": width, **flags},
        _SETTINGS: {"max_seq_length": recipe.max_length, "do_lower_case": recipe.lowercase},
    }
    (folder / _POOLING).mkdir()
    for name, values in contents.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
