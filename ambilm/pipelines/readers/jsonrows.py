"""JSON lines, and JSON arrays or objects that are spread over any number of lines.

Both stream through the standard library's parser. ijson would refuse the `NaN` and bare tabs that scripts
write, could not skip a row with an undecodable byte, and turns a lone surrogate into `?` without a word.
"""

import json
import re
from collections.abc import Iterator

from ambilm.io.text import TextStream
from ambilm.pipelines.readers.rows import LONGEST, TOO_LONG, Record, RecordOrSkip, Skipped, whole_lines

_PARSER = json.JSONDecoder(strict=False)  # a bare tab in a string can only mean a tab
_OBJECT = r'\{\s*"(?:[^"\\\n]|\\.)*+"\s*:'
_STRINGS = r'"(?:[^"\\\n]|\\.)*+"\s*,\s*"'
_RECORDS = re.compile(rf"\s*(?:{_OBJECT}|\[\s*(?:{_OBJECT}|{_STRINGS}))")
"""The start of JSON data, as opposed to prose that begins with a bracket."""
_MULTILINE = re.compile(r'\s*(?:\[|\{[^\n]*(?:(?<=[{\[])|(?<!\}),(?=\s*+"))[ \t]*\n)')
"""The start of an array, or of an object that goes on after its first line."""
_BLANK = re.compile(r"[\s\ufeff]*")


def recognises(start: str) -> bool:
    return _RECORDS.match(start) is not None


def read(text: TextStream, name: str) -> Iterator[RecordOrSkip]:
    return _read_multiline(text, name) if _MULTILINE.match(text.start) else _read_lines(text, name)


def _read_lines(text: TextStream, name: str) -> Iterator[RecordOrSkip]:
    for number, line in enumerate(whole_lines(text), 1):
        if line is None:
            reason = f"the line {TOO_LONG}"
        elif fault := text.fault(line):
            reason = fault[1]
        elif not (line := line.lstrip("\ufeff").strip()):  # files joined by `cat` keep their BOMs
            continue
        else:
            try:
                value = _PARSER.decode(line)
            except (ValueError, RecursionError) as error:
                reason = _describe(error)
            else:
                yield _row(value, name, number)
                continue
        yield Skipped(f"{name}, line {number}", reason)


def _read_multiline(text: TextStream, name: str) -> Iterator[RecordOrSkip]:
    """Top-level values, and the elements of top-level arrays, with one in memory at a time.

    A syntax error costs the rest of the file, since nothing shows where the next element starts.
    """
    window = _Window(iter(text))
    try:
        while opening := window.peek():
            in_array = opening == "["
            window.at += in_array
            while not (in_array and window.peek() == "]"):
                line = window.line()
                value, source = window.value()
                if fault := text.fault(source):
                    yield Skipped(f"{name}, line {line + fault[0]}", fault[1])
                else:
                    yield _row(value, name, line)
                if not in_array:
                    break
                if (following := window.peek()) not in (",", "]"):
                    raise ValueError("a comma is missing" if following else "the array is never closed")
                window.at += following == ","
            window.at += in_array
    except (ValueError, RecursionError) as error:
        yield Skipped(f"{name}, line {window.line()} to its end", _describe(error))


class _Window:
    """A sliding buffer over a text that comes in fragments. `at` is the parser's position in it."""

    def __init__(self, fragments: Iterator[str]) -> None:
        self._fragments, self._text = fragments, ""
        self.at = self._counted = 0
        self._line = 1

    def line(self) -> int:
        """The line of the file that `at` is in, from 1."""
        self._line += self._text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while True:
            blank = _BLANK.match(self._text, self.at)
            self.at = blank.end() if blank else self.at
            if self.at < len(self._text) or not self._widen():
                return self._text[self.at : self.at + 1]

    def value(self) -> tuple[object, str]:
        """The next value and its source text. If parsing fails at the buffer's end, read on and retry."""
        while True:
            try:
                value, end = _PARSER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and len(self._text) - self.at > LONGEST:
                    raise ValueError(f"the value {TOO_LONG}") from None
                if not (ran_out and self._widen()):
                    self.at = self.at if ran_out else error.pos
                    raise
            else:
                start, self.at = self.at, end
                return value, self._text[start:end]

    def _widen(self) -> bool:
        """Drop what is parsed and read on; False at the end. Doubling keeps a long value's cost linear."""
        self.line()
        held = [self._text[self.at :]]
        wanted = max(len(held[0]), 1 << 18)
        while wanted > 0 and (fragment := next(self._fragments, "")):
            held.append(fragment)
            wanted -= len(fragment)
        self._text, self.at, self._counted = "".join(held), 0, 0
        return len(held) > 1


def _row(value: object, name: str, line: int) -> RecordOrSkip:
    if isinstance(value, dict | str):
        return Record(value if isinstance(value, dict) else {"text": value}, name, line)
    held = "a list" if isinstance(value, list) else json.dumps(value)[:40]
    return Skipped(f"{name}, line {line}", f"it holds {held}, not a JSON object")


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "its brackets nest deeper than the limit of about 1,000"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    near = error.doc[error.pos : error.pos + 20]
    if not near or error.msg.startswith("Unterminated"):
        return "the JSON is cut short"
    return f"it is not valid JSON ({error.msg.removesuffix(' at').lower()} at {near!r})"
