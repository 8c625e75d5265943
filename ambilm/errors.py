"""The ways in which a command ends early without a bug, each with its exit code."""

import difflib
import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)  # faults of a disk, and not of the input
# A password may hold a slash or a question mark, unless what looks like one is a port.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?\s:@\[]*:(?!:|\d+[/?])[^@\s]{0,200}+@)?(?:[^/?\s]*@)?")
_QUERY = re.compile(r"""(://[^\s?#]*+)(\?[^\s'"]*[^\s'".,:;)])?""")


class AmbilmError(Exception):
    """The command line prints the message, with no traceback, and exits with `exit_code`.

    The message never holds the secrets of a URL, whoever wrote it.
    """

    exit_code = 1
    told = False
    """Whether another rank prints this same error, so that this one exits in silence."""
    on_every_rank = False
    """Whether all ranks raise it together, so that none is left waiting in a collective."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in args))


class UserError(AmbilmError):
    """Bad input. The message names the cause and the fix."""

    exit_code = 2

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Only a traceback shows a note, so only a caller in Python sees it.
        flags = dict.fromkeys(re.findall(r"(?<![\w-])--([a-z][a-z-]*)", re.sub("`.*?`", "", str(self))))
        if names := [f"--{flag} is `{flag.replace('-', '_')}`" for flag in flags]:
            self.add_note(f"In Python, {', '.join(names)}.")


class Outage(UserError):
    """A server does not answer. A run that has read from it before saves and stops, to be started again."""


class Diverged(AmbilmError):
    """Too many steps in a row had a non-finite gradient. Trying again would end the same way."""

    exit_code = 3


class Interrupted(AmbilmError):
    """A signal asked the run to stop, and it saved first. The same command continues it."""

    exit_code = 75  # EX_TEMPFAIL


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Around a whole program: an `AmbilmError` ends it with its message and exit code, and no traceback."""
    try:
        yield
    except (AmbilmError, OSError) as raised:
        if not (error := raised if isinstance(raised, AmbilmError) else from_os_error(raised)):
            raise
        if not error.told:
            print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def from_os_error(error: BaseException) -> AmbilmError | None:
    """A message for a file that is missing or cannot be written. None for any other error, which is a bug."""
    if not (isinstance(error, OSError) and (error.filename or error.errno in _PASSING)):
        return None
    name = re.sub(r"/\.([^/]+)\.[0-9a-f]{32}$", r"/\1", str(error.filename or "a file"))  # not its draft's
    return (AmbilmError if error.errno in _PASSING else UserError)(f"Cannot use {name}: {error.strerror}.")


@contextmanager
def error_prefix(where: str) -> Iterator[None]:
    """Say `where` a `UserError` arose, in front of its message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def without_credentials(text: str) -> str:
    """`text` without the user and password of any URL in it."""
    return _CREDENTIALS.sub("", text)


def without_secrets(text: str) -> str:
    """`text` without the user, password and query of any URL in it, fit for a message or a log."""

    def shown(url: re.Match[str]) -> str:
        return url[1] if "=" in (url[2] or "") else url[0]

    return _QUERY.sub(shown, without_credentials(text))


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    known = sorted(choices)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(known)}."
