"""Pairs of texts that belong together, each perhaps with a third text that does not."""

import re
from collections.abc import Callable, Iterator

from ambilm.errors import UserError
from ambilm.finetuning.items import Item, item_id
from ambilm.pipelines.readers.fields import NoSuchField, open_with_any

PAIRS = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "answer"),
    ("question", "answer"),
    ("sentence1", "sentence2"),
    ("sent0", "sent1"),
    ("text", "text_pair"),
)
_NEGATIVES = ("negative", "hard_negative", "hard_neg")
_GRADE = re.compile(r"label|score|similar|relevan|duplicate|entail", re.IGNORECASE)


def read_pairs(
    path: str, text_fields: tuple[str, ...], encoding: str | None, tell: Callable[[str], object]
) -> Iterator[Item]:
    """An item's `texts` are the pair, its one answer is the second, and its `options` hold any negative."""
    try:
        names, rows = open_with_any(path, [text_fields] if text_fields else PAIRS, encoding)
    except NoSuchField as error:
        raise UserError(f"{error} Name the columns with --text-fields.") from None
    warned = False
    for row in rows:
        if not text_fields and (grade := next(filter(_GRADE.search, row.fields), None)):
            raise UserError(
                f"{row.place}: it has a '{grade}', but every pair would be learnt as a match. Keep only "
                f"the matches, and then remove that column or give --text-fields {','.join(names)}."
            )
        negative = names[2:] if text_fields else [key for key in _NEGATIVES if key in row][:1]
        if not warned and (unread := [k for k in row.fields if "neg" in k and k not in negative]):
            tell(f"warning: {row.file} has '{unread[0]}', which is not read. See --text-fields.")
            warned = True
        first, second = (row.text(name).strip() for name in names[:2])
        if not (first and second):
            raise UserError(f"{row.place}: one of its texts is blank. Fill it in, or remove the pair.")
        others = (row.text(key).strip() for key in negative if row[key] is not None)
        yield Item(row.place, (first, second), (second,), tuple(filter(None, others)), id=item_id(row))
