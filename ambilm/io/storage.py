"""Reads of a file or a byte range of it, from disk or any fsspec URL, with checksums and retries."""

import hashlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ambilm.errors import Outage, UserError

if TYPE_CHECKING:
    from ambilm.records.location import Location

_BACKOFF = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
"""Seconds before each retry of a remote read. Together they let a run outlast an outage of a minute."""
_FEW_RETRIES = 5
"""For the first read of a corpus, where a user is waiting and the URL may simply be wrong."""
_TIMEOUT = 60
"""Seconds without a byte after which an HTTP request counts as dropped."""


class MissingFile(UserError):
    """A file of the corpus is not there."""


class _Corrupt(Exception):
    """The bytes that arrived are not the ones expected, which a second download may mend."""


def checksum(data: bytes) -> bytes:
    """The first 16 bytes of the SHA-256."""
    return hashlib.sha256(data).digest()[:16]


def filesystem(url: "Location") -> tuple[Any, str]:
    """fsspec's filesystem for `url` and the path within it. fsspec caches it within each process."""
    import fsspec

    options: dict[str, Any] = {}
    if url.text.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
        options["encoded"] = "%" in url.query  # quoting a signed link anew would void its signature
    try:
        found: tuple[Any, str] = fsspec.core.url_to_fs(url.text, **options)
    except (ImportError, ValueError) as error:
        fix = " Install it with: pip install 'ambilm[s3]'" if url.text.startswith("s3") else ""
        raise UserError(f"Cannot open {url}: {error}.{fix}") from None
    return found


def is_file(location: "Location") -> bool:
    """Whether a file lies at `location`. A web page, such as a folder's listing, does not count as one."""
    if not location.is_url:
        return location.is_local and location.path.exists() and not location.path.is_dir()
    try:
        system, path = filesystem(location)
        entry = system.info(path)
    except Exception:  # each filesystem has its own errors, and whoever reads the location reports them
        return False
    return bool(entry["type"] == "file" and entry.get("mimetype") != "text/html")


def with_retries(action: Callable[[], bytes], location: "Location", retries: int) -> bytes:
    """Call `action`, which reads from `location`. If that is a URL, retry failures that may be temporary."""
    if not location.is_url:
        return action()

    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_be_temporary),
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _BACKOFF)),
        sleep=time.sleep,
        reraise=True,
    )(action)


def _may_be_temporary(error: BaseException) -> bool:
    """Whether a retry may help. Filesystems' errors for a dropped connection vary, so most count."""
    lasting = isinstance(error, FileNotFoundError | PermissionError | UserError)
    return isinstance(error, Exception) and not (lasting or getattr(error, "status", 0) in (401, 403, 416))


def read(
    url: "Location", *, span: tuple[int, int] | None = None, expected: bytes | None = None, part: str = ""
) -> bytes:
    """The whole file, or its bytes from `span[0]` up to `span[1]`. Messages call that range `part`.

    A read with an `expected` checksum is part of a running job, and so is retried for longer.
    """
    name = f"{part} of {url}" if part else str(url)
    attempts = 0

    def attempt() -> bytes:
        nonlocal attempts
        attempts += 1
        data = _fetch(url, span)
        if expected is not None and checksum(data) != expected:
            fault = "is cut short" if span and len(data) < span[1] - span[0] else "fails its checksum"
            raise _Corrupt(f"it {fault}. The file is damaged: copy or prepare the corpus again")
        return data

    try:
        return with_retries(attempt, url, len(_BACKOFF) if expected else _FEW_RETRIES)
    except FileNotFoundError:
        raise MissingFile(f"Cannot read {name}: the file is missing. Copy the whole corpus again.") from None
    except UserError:
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        fix = "" if isinstance(error, _Corrupt) else ". Check the location, the connection and your access"
        tried = f" in {attempts} attempts" if attempts > 1 else ""
        passing = url.is_url and _may_be_temporary(error) and not isinstance(error, _Corrupt)
        raise (Outage if passing else UserError)(f"Cannot read {name}{tried}: {cause}{fix}.") from None


def _fetch(url: "Location", span: tuple[int, int] | None) -> bytes:
    start, end = span or (None, None)
    if not url.is_url:
        with url.path.open("rb") as file:
            file.seek(start or 0)
            return file.read(span[1] - span[0] if span else -1)
    system, path = filesystem(url)
    data: bytes = system.cat_file(path, start=start, end=end)
    ignored_range = span is not None and len(data) > span[1] - span[0]  # simple servers send it all
    return data[start:end] if ignored_range else data
