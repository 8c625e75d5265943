"""Where data lies: a path, a URL or a Hugging Face dataset.

A URL can hold secrets, in its password and in its query, and yet the query can also say which file is meant.
So a location has three forms. `text` opens it, `str()` shows it, and `identity` is stored and compared.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError, without_credentials

_URL = re.compile(r"[a-z][a-z0-9+]*(://|::)")
_HTTP = re.compile(r"(^|::)https?://")
_IN_NO_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
"""Characters that the operating system refuses. The other surrogates stand for a file name's raw bytes."""
_SIGNING_SCHEMES = {
    "x-amz-signature": "x-amz-(algorithm|credential|date|expires|signedheaders|security-token)",
    "x-goog-signature": "x-goog-(algorithm|credential|date|expires|signedheaders)",
    "signature": "expires|awsaccesskeyid|googleaccessid|key-pair-id|policy|x-amz-security-token",
    "sig": "sv|ss|srt|sr|sp|st|se|sip|spr|si|skoid|sktid|skt|ske|sks|skv",
}
"""The parameter that holds a signed link's signature, and a pattern for those that are renewed with it.

These are the links of S3, Google Cloud Storage, CloudFront and Azure.
"""


@dataclass(frozen=True, repr=False)
class Location:
    """A path, a URL or `hf:NAME`. Formatting one never shows a password or a query."""

    text: str
    """The location as it was typed, secrets included. Use it only to open the data."""

    def __post_init__(self) -> None:
        found = _IN_NO_NAME.search(self.text)
        if found:
            raise UserError(f"{str(self)!a} cannot be a path or a URL, since it holds {found[0]!a}.")

    @staticmethod
    def of(given: "str | os.PathLike[str] | Location") -> "Location":
        return given if isinstance(given, Location) else Location(os.fspath(given))

    @property
    def is_url(self) -> bool:
        return _URL.match(self.text) is not None

    @property
    def is_dataset(self) -> bool:
        """Whether this names a dataset on the Hugging Face hub, and no file that happens to begin so."""
        return self.text.startswith("hf:") and not self.is_url and not os.path.lexists(self.text)

    @property
    def is_local(self) -> bool:
        return not (self.is_url or self.is_dataset)

    @property
    def path(self) -> Path:
        """The path of a local location, in which `~` is the home folder."""
        if not self.is_local:
            raise TypeError(f"{self} is not on this machine's disks")
        return Path(os.path.expanduser(self.text))  # noqa: PTH111  # Path's own raises for an unknown user

    @property
    def address(self) -> str:
        """The location up to its query. It may still hold a password."""
        return self._split()[0]

    @property
    def query(self) -> str:
        """What follows a URL's question mark, or "" if there is none."""
        return self._split()[1]

    @property
    def name(self) -> str:
        """The last part of the location, which is the file's name."""
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def identity(self) -> str:
        """A string without secrets that is equal for two locations only if they name the same data.

        A path is resolved. A URL's query is kept as a digest, since it may be secret. A password and a
        signature only grant access, so renewing either leaves the identity as it was.
        """
        if self.is_local:
            return os.path.realpath(self.path)
        parameters = _without_signature(self.query)
        if not parameters:
            return str(self)
        digest = hashlib.sha256(os.fsencode("&".join(parameters))).hexdigest()
        return f"{self}?{digest[:16]}"

    def absolute(self) -> "Location":
        """This location in a form that means the same from any folder, without a slash at its end."""
        if self.is_local:
            return Location(str(self.path.absolute()))
        return self._with_address(self.address.rstrip("/"))

    @property
    def parent(self) -> "Location":
        """The folder that holds this location. A URL keeps its query."""
        if self.is_local:
            return Location.of(self.path.parent)
        return self._with_address(self.address.rstrip("/").rpartition("/")[0])

    def __truediv__(self, name: str) -> "Location":
        """The location of `name` inside this folder. A URL keeps its query, which stays at the end."""
        if self.is_local:
            return Location.of(self.path / name)
        return self._with_address(f"{self.address.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return without_credentials(self.address) if self.is_url else self.text

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def _with_address(self, address: str) -> "Location":
        return Location(f"{address}?{self.query}" if self.query else address)

    def _split(self) -> tuple[str, str]:
        """The address and the query. Outside HTTP, a question mark without a `key=value` is a wildcard."""
        if not self.is_url:
            return self.text, ""
        address, mark, query = without_credentials(self.text).partition("?")  # a password may hold a mark
        if mark and ("=" in query or _HTTP.search(address)):
            return self.text.removesuffix(mark + query), query
        return self.text, ""


def same_data(first: str, second: str) -> bool:
    """Whether two stored identities or digests can be of the same data.

    0.1.0 stored URLs without their queries. Migration ends those with `?*`, which stands for any query.
    """
    if first.endswith("?*") or second.endswith("?*"):
        return first.partition("?")[0] == second.partition("?")[0]
    return first == second


def _without_signature(query: str) -> list[str]:
    """The query's `key=value` parameters, less those that sign the link."""
    parameters = [parameter for parameter in query.split("&") if parameter]
    keys = [parameter.partition("=")[0].lower() for parameter in parameters]
    signing = [f"{key}|{others}" for key, others in _SIGNING_SCHEMES.items() if key in keys]
    kept = []
    for key, parameter in zip(keys, parameters, strict=True):
        if not any(re.fullmatch(pattern, key) for pattern in signing):
            kept.append(parameter)
    return kept
