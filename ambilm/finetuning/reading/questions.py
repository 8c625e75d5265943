"""Questions on a passage: RACE's layout for multiple choice, and SQuAD's for spans."""

from collections.abc import Iterator
from dataclasses import replace

from ambilm.errors import UserError
from ambilm.finetuning.items import LETTERS, NO_LABEL, Item, item_id
from ambilm.pipelines.readers.rows import Record

_PASSAGE = ("article", "context", "passage")


def choices(record: Record) -> Iterator[Item]:
    """RACE has a passage's questions in lists side by side. A flat row has one question."""
    if "questions" not in record:
        yield _choice(record, record.place, item_id(record))
        return
    asked, options = record.entries("questions"), record.entries("options")
    answers = record.entries("answers") if "answers" in record else [None] * len(asked)
    if not len(asked) == len(options) == len(answers):
        raise UserError(f"{record.place}: 'questions', 'options' and 'answers' must be equally long.")
    passage = {key: record[key] for key in _PASSAGE if key in record}
    for number, values in enumerate(zip(asked, options, answers, strict=True), 1):
        fields = {**passage, **dict(zip(("question", "options", "answer"), values, strict=True))}
        name = item_id(record) and f"{item_id(record)}-{number}"
        yield _choice(replace(record, fields=fields), f"{record.place}, question {number}", name)


def _choice(record: Record, place: str, name: str | None) -> Item:
    options = tuple(map(str.strip, record.texts(_first_of(record, "options", "choices"))))
    if not 2 <= len(options) <= len(LETTERS):
        raise UserError(f"{place}: it has {len(options)} options. Give it from 2 to {len(LETTERS)}.")
    keys = (_first_of(record, *_PASSAGE), "question")
    texts = tuple(record.text(key).strip() if key in record else "" for key in keys)
    if not any(texts):
        raise UserError(f"{place}: it needs an 'article', a 'question' or both.")
    if record.get(key := _first_of(record, "answer", "label")) is None:
        return Item(place, texts, options=options, id=name)
    letters, given = LETTERS[: len(options)], record.text(key).strip()
    spellings = {spelling: letter for i, letter in enumerate(letters) for spelling in (letter, str(i))}
    if given in NO_LABEL:
        return Item(place, texts, (given,), options, id=name)
    if given.upper() not in spellings:
        allowed = f"a letter from A to {letters[-1]}, or a number from 0 to {len(options) - 1}"
        raise UserError(f"{place}: the answer '{given[:40]}' must be {allowed}.")
    return Item(place, texts, (spellings[given.upper()],), options, id=name)


def questions(record: Record) -> Iterator[Item]:
    """SQuAD nests questions in paragraphs in articles. A flat row has one question."""
    if nested := next((key for key in ("data", "paragraphs") if key in record), None):
        for inner in record.records(nested):
            yield from questions(inner)
        return
    context = record.text("context")  # never stripped, since answers count its characters
    for question in record.records("qas") if "qas" in record else [record]:
        name, text = item_id(question), question.text("question").strip()
        item = Item(f"{record.place}, question {name or repr(text[:40])}", (context, text), id=name)
        if question.get("answers") is None:
            yield item
            continue
        if isinstance(question["answers"], dict):
            answers = question.texts("answers.text")
            starts = question.entries("answers.answer_start") if "answers.answer_start" in question else []
        else:
            listed = question.records("answers")
            answers = [answer.text("text") for answer in listed]
            starts = [answer.get("answer_start") for answer in listed]
        start = starts[0] if starts and isinstance(starts[0], int) else None
        yield replace(item, answers=tuple(answers) or ("",), start=start)


def _first_of(record: Record, *keys: str) -> str:
    """The first of `keys` that the row has. With none, the first, so that reading it names that one."""
    return next((key for key in keys if key in record), keys[0])
