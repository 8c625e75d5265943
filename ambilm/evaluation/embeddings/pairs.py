"""Pairs of texts, each with a number for how alike people found them."""

from dataclasses import dataclass

from ambilm.errors import UserError
from ambilm.pipelines.readers.fields import NoSuchField, is_number, numbers, open_with_any
from ambilm.pipelines.readers.rows import no_field
from ambilm.pipelines.readers.texts import read_records

_TEXTS = (("sentence1", "sentence2"), ("text", "text_pair"), ("text1", "text2"), ("sentence_A", "sentence_B"))
_SCORES = ("score", "label", "similarity_score", "relatedness_score")
_WITHOUT_HEADER = (*_TEXTS[0], _SCORES[0])
_ADVICE = "Name the columns with --text-fields and --label-field."


@dataclass(frozen=True)
class Pair:
    place: str
    texts: tuple[str, str]
    score: float


def read_pairs(
    path: str, text_fields: tuple[str, ...], label_field: str | None, encoding: str | None
) -> list[Pair]:
    """A table without a header has three columns: the two texts, and then the score."""
    try:
        names, found = open_with_any(path, [text_fields] if text_fields else _TEXTS, encoding)
    except NoSuchField as error:
        if text_fields or label_field or not _lacks_header(path, encoding):
            raise UserError(f"{error} {_ADVICE}") from None
        names, found = _TEXTS[0], read_records(path, columns=_WITHOUT_HEADER, encoding=encoding)
    if not (records := list(found)):
        raise UserError(f"There are no pairs in {path}.")
    first, wanted = records[0], [label_field] if label_field else _SCORES
    if not (present := [name for name in wanted if name in first]):
        raise UserError(f"{first.place}: {no_field(wanted[0], first.fields)}. {_ADVICE}")
    if len(present) > 1:
        raise UserError(
            f"{first.place}: the score could be '{present[0]}' or '{present[1]}'. Give --label-field."
        )
    scores = numbers([(record.place, record.text(present[0]).strip()) for record in records])
    pairs = [
        Pair(record.place, (record.text(names[0]).strip(), record.text(names[1]).strip()), score)
        for record, score in zip(records, scores, strict=True)
    ]
    if blank := next((pair for pair in pairs if not all(pair.texts)), None):
        raise UserError(f"{blank.place}: one of its texts is blank. Fill it in, or remove the pair.")
    return pairs


def _lacks_header(path: str, encoding: str | None) -> bool:
    try:
        first = next(read_records(path, columns=_WITHOUT_HEADER, encoding=encoding))
    except UserError:
        return False
    return tuple(first.fields) == _WITHOUT_HEADER and is_number(first.text("score").strip())
