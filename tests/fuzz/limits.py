"""What every parser promises: records or a `UserError`, within limits that the kernel enforces."""

import resource
import signal
from contextlib import contextmanager, suppress

import psutil
from hypothesis import strategies as st

from ambilm.errors import UserError

MORE_MEMORY, MORE_CPU_SECONDS = 1 << 30, 20
"""Hundreds of times what these inputs need, so that only a parser which runs away gets there."""

AWKWARD_VALUES = [
    *("", " ", "-1", "-", "0", "1", "A", "O", "B-PER", "²", "٣", "1,5", "nan", "_", "\ud83d", "\0", "a b"),
    *("9" * 5000, 10**400, -(10**400)),
]
scalars = st.sampled_from(AWKWARD_VALUES) | st.none() | st.booleans() | st.integers(-2, 9) | st.floats()
keys = st.sampled_from(["text", "Text", "label", "start", "end", "answer_start", "stem", "data", "id", ""])
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


def texts_of(*pieces, size=30):
    """Strings made of a format's own pieces, which reach far more of a parser than random letters do."""
    return st.lists(st.sampled_from(pieces), max_size=size).map("".join)


def _out_of_time(*_):
    raise KeyboardInterrupt(f"The parser used over {MORE_CPU_SECONDS} CPU seconds.")  # no parser catches this


@contextmanager
def within_limits():
    """Fail if the block takes much more memory or CPU time than the process has used so far."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    wanted = {
        resource.RLIMIT_DATA: psutil.Process().memory_info().data + MORE_MEMORY,
        resource.RLIMIT_CPU: int(usage.ru_utime + usage.ru_stime) + MORE_CPU_SECONDS,
    }
    before = {kind: resource.getrlimit(kind) for kind in wanted}
    handler = signal.signal(signal.SIGXCPU, _out_of_time)
    try:
        for kind, limit in wanted.items():
            resource.setrlimit(kind, (limit, before[kind][1]))
        yield
    except KeyboardInterrupt as error:
        if not error.args:
            raise
        raise AssertionError(error) from error
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)
        signal.signal(signal.SIGXCPU, handler)


@contextmanager
def read_or_refused():
    with within_limits(), suppress(UserError):
        yield
