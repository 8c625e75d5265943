"""Checked reads of a corpus's files, whole or by byte range, from a folder or any fsspec URL."""

import hashlib
import re
import time
from pathlib import Path
from typing import Any

from ambilm.errors import UserError

PAUSES = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
"""Seconds before each further attempt at a remote read, so a run outlasts an outage of a minute."""
_BRIEF = 5
"""The further attempts made when waiting is unlikely to help, or a user is waiting too."""
_SILENCE = 60
"""Seconds without a byte after which an HTTP request counts as dropped."""


class MissingFile(UserError):
    """A file of the corpus is not there."""


def checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def is_url(location: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]*(://|::)", location) is not None


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of any URL in it left out, fit for a message or a log."""
    return re.sub(r"(\w+://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s'\"]*=[^\s'\"]*)?", r"\1\2", text)


def filesystem(url: str) -> tuple[Any, str]:
    """fsspec's filesystem for `url` and the path within it. fsspec keeps one for each process."""
    import fsspec

    options = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=_SILENCE, sock_read=_SILENCE)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        fix = " Install it with: pip install 'ambilm[s3]'" if url.startswith("s3") else ""
        raise UserError(f"Cannot open {without_secrets(url)}: {error}.{fix}") from None
    return found


def read(
    url: str, *, span: tuple[int, int] | None = None, expected: bytes | None = None, part: str = ""
) -> bytes:
    """The file, or its bytes from `span[0]` up to `span[1]`, which messages call `part`.

    A read with an `expected` checksum belongs to work under way, and is retried for longer.
    """
    name = f"{part} of {without_secrets(url)}" if part else without_secrets(url)
    pauses = PAUSES[: None if expected else _BRIEF] if is_url(url) else ()
    attempts = mismatches = 0
    while True:
        attempts += 1
        try:
            data = _fetch(url, span)
        except FileNotFoundError:
            raise MissingFile(
                f"Cannot read {name}: the file is missing. Copy the whole corpus again."
            ) from None
        except UserError:
            raise
        except Exception as error:  # each filesystem has its own errors for a dropped connection
            cause = without_secrets(str(error)) or type(error).__name__
            problem = f"{cause}. Check the location, the connection and your access"
            hopeless = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403, 416)
        else:
            if expected is None or checksum(data) == expected:
                return data
            mismatches += 1
            fault = "is cut short" if span and len(data) < span[1] - span[0] else "fails its checksum"
            problem = f"it {fault}. The file is damaged: copy or prepare the corpus again"
            hopeless = mismatches > _BRIEF
        if hopeless or attempts > len(pauses):
            tried = f" in {attempts} attempts" if attempts > 1 else ""
            raise UserError(f"Cannot read {name}{tried}: {problem}.")
        time.sleep(pauses[attempts - 1])


def _fetch(url: str, span: tuple[int, int] | None) -> bytes:
    start, end = span or (None, None)
    if not is_url(url):
        with Path(url).open("rb") as file:
            file.seek(start or 0)
            return file.read(span[1] - span[0] if span else -1)
    system, path = filesystem(url)
    data: bytes = system.cat_file(path, start=start, end=end)
    ignored_range = span is not None and len(data) > span[1] - span[0]  # as the simplest servers do
    return data[start:end] if ignored_range else data
