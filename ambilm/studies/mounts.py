"""The paths outside a study's folder that a job must see from inside a container."""

import os
from pathlib import Path

from ambilm.records.location import Location
from ambilm.runs.config import RunConfig


def corpus_mounts(config: RunConfig) -> list[Path]:
    locations = [Location(source.path) for source in config.data.sources]
    return [location.path.absolute() for location in locations if location.is_local]


def model_mounts(model: str | None) -> list[Path]:
    """A model is a folder on this machine, or else a name on the Hugging Face hub."""
    if not model:
        return []
    path = Path(model).expanduser()
    return [path.absolute()] if path.exists() else hub_cache()


def hub_cache() -> list[Path]:
    cache = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
    return [cache.absolute()] if cache.is_dir() else []
