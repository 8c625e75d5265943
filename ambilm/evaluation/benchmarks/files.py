"""From `--data` to a benchmark's questions: which files are meant, and the answers that lie beside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.layouts import recognise
from ambilm.evaluation.benchmarks.questions import Question, passage_of
from ambilm.io.text import read_text
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.sources import is_hidden
from ambilm.pipelines.readers.texts import read_records

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def read_questions(location: str) -> tuple[str, list[Question]]:
    """The name of the layout, which is recognised from the first row's fields, and the questions."""
    files = _question_files(location)
    if not (records := list(_records(files))):
        raise UserError(f"{files[0]} holds no questions.")
    name, parse = recognise(records[0])
    if name in ("piqa", "social_iqa") and "label" not in records[0]:
        records = _with_labels(records, Path(files[0]).expanduser())
    return name, [
        replace(each, passage=passage_of(row.get), place=row.place) for row in records for each in parse(row)
    ]


def layout_of(location: str) -> str | None:
    return next((recognise(record)[0] for record in _records(_question_files(location))), None)


def benchmark_files(location: str) -> list[str]:
    """The files of questions, and that of their answers if there is one."""
    files = _question_files(location)
    labels = _labels_file(Path(files[0]).expanduser())
    return [*files, str(labels)] if labels.is_file() else files


def _records(files: Sequence[str]) -> Iterator[Record]:
    return (record for file in files for record in read_records(file))


def _labels_file(path: Path) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}-labels.lst")


def _with_labels(records: Sequence[Record], path: Path) -> list[Record]:
    """PIQA's or Social IQa's rows with a `label`, from the file of answers beside them."""
    file = _labels_file(path)
    if not file.is_file():
        raise UserError(f"This benchmark keeps its answers in {file.name}. Put that file beside {path}.")
    if len(labels := read_text(file).split()) != len(records):
        raise UserError(f"{file} has {len(labels)} answers for the {len(records)} questions of {path}.")
    pairs = zip(records, labels, strict=True)
    return [replace(record, fields={**record.fields, "label": label}) for record, label in pairs]


def _question_files(location: str) -> list[str]:
    """The one table in a folder, or all of BLiMP's. Others would be splits, which are not scored as one."""
    if not (folder := Path(location).expanduser()).is_dir():
        return [location]
    if len(files := _tables(folder, "*")) == 1:
        return files
    # BLiMP's archive unpacks into data/, and the hub has a folder for each paradigm.
    with suppress(UserError):
        if (below := files or _tables(folder, "*/*")) and all(layout_of(each) == "blimp" for each in below):
            return below
    found = ", ".join(Path(file).name for file in files) or "no JSONL, CSV, TSV or Parquet file"
    raise UserError(f"{location} holds {found}. Give --data the one file to score.")


def _tables(folder: Path, pattern: str) -> list[str]:
    shown = (path for path in folder.glob(pattern) if not is_hidden(str(path.relative_to(folder))))
    return sorted(str(path) for path in shown if set(path.suffixes) & set(_TABLES))
