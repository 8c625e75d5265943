"""Bytes to text, as editors and spreadsheets really save it."""

from pathlib import Path

from ambilm.errors import UserError


def read_text(path: Path) -> str:
    """The whole of a small file, such as a config."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
