"""What kind of test data a file is, going by its first row alone. A bad row further down is then an error."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.files import layout_of
from ambilm.evaluation.embeddings.pairs import SCORES, lacks_header
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.reading.pairs import PAIRS
from ambilm.finetuning.reading.tagged import looks_tagged
from ambilm.pipelines.readers.texts import read_records

TEXT = "text"

# Each layout's alternatives for the fields of its texts, and for a further field that it must have.
_BY_FIELDS: dict[str, tuple[Sequence[tuple[str, ...]], Collection[str]]] = {
    "qa": ([("data",), ("paragraphs",), ("context", "qas"), ("context", "question", "answers")], ()),
    "choice": ([("options",), ("choices",)], ()),
    "similarity": ([("sentence1", "sentence2"), ("sentence_A", "sentence_B")], set(SCORES) - {"label"}),
    "classification": (TASKS["classification"].texts, TASKS["classification"].label),
    "seq2seq": (TASKS["seq2seq"].texts, TASKS["seq2seq"].label),
    "contrastive": (PAIRS, ()),
}


def recognise(name: str, encoding: str | None) -> str:
    """An evaluation's name, a fine-tuning task's, or `TEXT`."""
    if Path(name, "qrels").expanduser().is_dir():
        return "retrieval"
    with suppress(UserError):
        if layout_of(name, encoding):
            return "zeroshot"
    if looks_tagged(name, encoding):
        return "tagging"
    with suppress(UserError, StopIteration):
        row = next(read_records(name, encoding=encoding))
        for layout, (texts, labels) in _BY_FIELDS.items():
            has_label = not labels or any(key in row for key in labels)
            if has_label and any(all(key in row for key in keys) for keys in texts):
                return layout
    return "similarity" if lacks_header(name, encoding) else TEXT
