"""Parts of a file that only grows, read at a cost that does not depend on its length.

A last line without its newline is still being written, or was cut short by a kill, and is never returned.
"""

from collections.abc import Iterator
from pathlib import Path

_BLOCK = 2**16


def lines_backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line's offset in the file and its content with the newline, from the last line to the first."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start, held = path.stat().st_size, b""  # `held` is the part of the file from `start` not yet returned
        while start:
            size = min(start, _BLOCK)
            file.seek(start := start - size)
            held = file.read(size) + held
            stop = held.rfind(b"\n") + 1
            while stop and ((begin := held.rfind(b"\n", 0, stop - 1) + 1) or not start):
                yield start + begin, held[begin:stop]
                stop = begin
            held = held[:stop]


def spread_lines(path: Path, count: int) -> list[bytes]:
    """All the lines if there are at most about `count`, and otherwise `count` that are evenly spread."""
    if not (last := next(lines_backwards(path), None)):
        return []
    end, found = last[0], {}
    with path.open("rb") as file:
        if end <= count * len(last[1]):
            return [*file.read(end).splitlines(), last[1]]
        for index in range(count - 1):
            file.seek(end * index // (count - 1))
            if index:
                file.readline()  # the rest of the line that the seek landed in
            start = file.tell()
            found[start] = file.readline()
    return list((found | dict([last])).values())
