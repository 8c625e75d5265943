"""Finding and reading a tokenizer's files, in a folder or on the hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from ambilm.errors import UserError
from ambilm.io.text import read_text
from ambilm.settings import read_json

FILES = ("tokenizer.json", "tokenizer_config.json")
_ROLES, _CHAT_TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
_OLDER_FILES = ("vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")


def read_tokenizer(name: str) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and its config with all that the files beside that add."""
    if not (path := _locate(name)):
        return _converted(name)
    config: dict[str, Any] = {}
    for file in (path.with_name(_ROLES), path.with_name(FILES[1])):
        if file.is_file():
            config |= read_json(file)
    if (file := path.with_name(_CHAT_TEMPLATE)).is_file():
        config["chat_template"] = read_text(file)
    serialised = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(serialised)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error}.") from None
    if config.get("add_prefix_space") and str(config.get("tokenizer_class")).startswith(("GPT2", "Roberta")):
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=True
        )  # as these classes do
    return backend, config


def _locate(name: str) -> Path | None:
    """The tokenizer.json for a path or a hub name, with its other files. None for an older format."""
    path = Path(name).expanduser()
    for candidate in (path, path / FILES[0], path / "tokenizer" / FILES[0]):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        if any((path / file).is_file() for file in _OLDER_FILES):
            return None
        raise UserError(f"The folder {name} holds no tokenizer.json, and no vocabulary in an older format.")
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        fix = "Give a tokenizer.json, its folder or a hub name."
        raise UserError(f"There is no tokenizer at '{name}'. {fix}")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    try:
        for file in (FILES[1], _CHAT_TEMPLATE):
            with suppress(EntryNotFoundError):
                hf_hub_download(name, file)
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(name, FILES[0]))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"The tokenizer '{name}' is not a path here, and the Hugging Face hub gave no tokenizer.json for "
            f"it ({type(error).__name__}). Check the name and the connection, or give a path."
        ) from error
    return None


def _converted(name: str) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Only transformers' classes know how to put the older files together."""
    from transformers import AutoTokenizer

    try:
        found: Any = AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
        return found.backend_tokenizer, {**found.special_tokens_map, "chat_template": found.chat_template}
    except Exception as error:  # those of the hub, of sentencepiece and of its own
        raise UserError(f"{name} has no tokenizer.json, and transformers cannot make one: {error}") from None
