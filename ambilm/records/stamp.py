"""Every record that ambilm writes names its format and the version that wrote it."""

from typing import Any

from ambilm import __version__

VERSION_KEY = "ambilm_version"


def stamp(format: int) -> dict[str, Any]:
    """Return the keys that a new record begins with. Readers go by the format, and never by the version."""
    return {"format": format, VERSION_KEY: __version__}
