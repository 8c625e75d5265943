"""Plain text: a document for the file, for each line, or for each block between blank lines."""

from collections.abc import Iterator

from ambilm.io.text import TextStream
from ambilm.pipelines.readers.rows import LONGEST, TOO_LONG, Line, Request, Skipped, whole_lines


def read(text: TextStream, name: str, request: Request) -> Iterator[str | Skipped]:
    """The documents of a text file. A whole file keeps its final newline; a line or a paragraph loses it."""
    split = request.reading.split or "file"
    if split == "file":
        yield _whole(text, name, request)
        return
    held: list[str] = []
    first = size = 0  # the first line and the length of the document being collected
    for number, line in enumerate(whole_lines(text), 1):
        blank = line is not None and line.isspace()
        if not blank and size <= LONGEST + 1:
            first = first if size else number
            size += 2 * LONGEST if line is None else len(line)
            held.append(line or "")
            if size > LONGEST + 1:
                held.clear()
                yield Skipped(f"{name}, line {first}", f"the {split} {TOO_LONG}")
        if blank or split == "line":
            if held:
                yield _checked(text, "".join(held).removesuffix("\n"), name, first)
            held, size = [], 0
    if held:
        yield _checked(text, "".join(held).removesuffix("\n"), name, first)


def lines(text: TextStream, name: str) -> Iterator[Line | Skipped]:
    for number, line in enumerate(whole_lines(text), 1):
        if line is None:
            yield Skipped(f"{name}, line {number}", f"the line {TOO_LONG}")
        elif isinstance(checked := _checked(text, line, name, number), Skipped):
            yield checked
        else:  # files joined by `cat` keep their byte-order marks
            yield Line({"text": line.removesuffix("\n").lstrip("\ufeff")}, name, number)


def _whole(text: TextStream, name: str, request: Request) -> str | Skipped:
    held, size = [], 0
    for fragment in text:
        held.append(fragment)
        size += len(fragment)
        if size > LONGEST:
            fix = request.offer(". To make many documents of it, pass --split line or --split paragraph")
            return Skipped(name, f"as one document, the file {TOO_LONG}{fix}")
    document = "".join(held)
    return _checked(text, document, name, 1) if document.strip() else Skipped(name, "it is empty", bad=False)


def _checked(text: TextStream, document: str, name: str, first: int) -> str | Skipped:
    """`document`, which starts at line `first`, or a `Skipped` if it holds undecodable bytes."""
    fault = text.fault(document)
    return Skipped(f"{name}, line {first + fault[0]}", fault[1]) if fault else document
