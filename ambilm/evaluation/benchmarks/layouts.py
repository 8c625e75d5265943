"""Benchmarks in their publishers' and the hub's layouts, as the prompts that lm-eval makes of them."""

import itertools
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.questions import Question, answer_of, question_of
from ambilm.evaluation.benchmarks.squad import normalize_answer
from ambilm.io.progress import say
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.streams import MOST_INFLATION

_BRACKET = re.compile(r"\[[^\]\n]*(?P<end>\])?")
"""A bracket up to its end. One that stays open matches too, so that no text is searched twice."""


def recognise(record: Record) -> tuple[str, Callable[[Record], Iterator[Question]]]:
    """The name of a row's layout, and its parser."""
    if "question.stem" in record or ("question" in record and "choices.text" in record):
        return _science_exam(record)
    # Any text file has a `text`, so LAMBADA is known by having nothing else, and by its name.
    if set(record.fields) <= {"text", "domain"} and "text" in record and "lambada" in record.file.lower():
        return "lambada", _lambada
    if "choices" in record and _lacks_answer_line(record):
        return "question_and_answer", _simple
    for name, fields, parse in _LAYOUTS:
        if all(field in record for field in fields):
            return name, parse
    raise UserError(
        f"{record.place}: the fields {', '.join(map(str, record.fields))} are those of no known benchmark. "
        'Write JSONL rows such as {"context": "Two and two make", "choices": ["three", "four"], "answer": 1}.'
    )


def _science_exam(record: Record) -> tuple[str, Callable[[Record], Iterator[Question]]]:
    """ARC, OpenBookQA, CommonsenseQA and QASC share one layout, and each has another prompt."""
    name = str(record.get("id", ""))
    if "question_concept" in record or "question.question_concept" in record:
        return "commonsense_qa", _commonsense_qa
    if "fact2" not in record and re.fullmatch(r"[A-Z][A-Za-z&]+_\S+", name):  # the exam that it is from
        return "arc", _arc
    if "question.stem" in record and "fact2" not in record:
        if not re.fullmatch(r"(\d+(-\d+)?)?", name):
            say(f"warning: {record.file} is read as OpenBookQA, though '{name}' is not one of its ids.")
        return "openbookqa", _openbookqa
    raise UserError(
        f"{record.place}: the id '{name}' is neither ARC's nor OpenBookQA's, so the prompt is unknown. "
        'Write rows such as {"context": "Question: ...\\nAnswer:", "choices": ["yes", "no"], "answer": 1}.'
    )


def _stem_and_choices(record: Record) -> tuple[str, list[str], list[str]]:
    """The question, and the choices' labels and texts, in the publisher's JSONL or the hub's table."""
    if "question.stem" in record:
        labels, texts = (
            [each.text(key) for each in record.records("question.choices")] for key in ("label", "text")
        )
        return record.text("question.stem"), labels, texts
    stem = record.text("question_stem" if "question_stem" in record else "question")
    return stem, record.texts("choices.label"), record.texts("choices.text")


def _arc(record: Record) -> Iterator[Question]:
    stem, labels, texts = _stem_and_choices(record)
    yield question_of(record, f"Question: {stem}\nAnswer:", texts, "answerKey", labels)


def _lettered(stem: str, texts: Sequence[str]) -> tuple[str, list[str]]:
    """A prompt that lists the choices, and the letters that are then scored."""
    letters = list(string.ascii_uppercase[: len(texts)])
    listed = "".join(f"{letter}. {text}\n" for letter, text in zip(letters, texts, strict=False))
    return f"{stem}\n{listed}Answer:", letters


def _commonsense_qa(record: Record) -> Iterator[Question]:
    stem, labels, texts = _stem_and_choices(record)
    yield question_of(record, *_lettered(f"Question: {stem.strip()}", texts), "answerKey", labels)


def _mmlu(record: Record) -> Iterator[Question]:
    question = question_of(
        record, *_lettered(record.text("question").strip(), record.texts("choices")), "answer"
    )
    subject = record.text("subject").replace("_", " ")
    yield replace(
        question, heading=f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    )


def _boolq(record: Record) -> Iterator[Question]:
    """The answer is a number on the hub, and true or false from the publishers."""
    if "choices" in record or "options" in record or ("answer" in record and "label" in record):
        raise UserError(
            f"{record.place}: it has options, so it is not BoolQ. Put its whole prompt in 'context'."
        )
    key = "label" if "label" in record else "answer"
    given = record.text(key).lower()
    record = replace(record, fields={**record.fields, key: {"false": "0", "true": "1"}.get(given, given)})
    context = f"{record.text('passage')}\nQuestion: {record.text('question')}?\nAnswer:"
    yield question_of(record, context, ["no", "yes"], key)


def _copa(record: Record) -> Iterator[Question]:
    """lm-eval's choices start with a space of their own, beside the one that joins them."""
    if "changed" in record:
        raise UserError(
            f"{record.place}: this is XCOPA, whose prompts are not in English. Use --tasks xcopa."
        )
    if not (link := {"cause": "because", "effect": "therefore"}.get(record.text("question"))):
        raise UserError(f"{record.place}: 'question' must be cause or effect.")
    choices = [f" {text[:1].lower()}{text[1:]}" for text in map(record.text, ("choice1", "choice2"))]
    yield question_of(record, f"{record.text('premise').strip()[:-1]} {link}", choices, "label")


def _sciq(record: Record) -> Iterator[Question]:
    context = f"{record.text('support').lstrip()}\nQuestion: {record.text('question')}\nAnswer:"
    keys = ("distractor1", "distractor2", "distractor3", "correct_answer")
    yield Question([(context, record.text(key)) for key in keys], [3])


def _social_iqa(record: Record) -> Iterator[Question]:
    context = f"Q: {record.text('context')} {record.text('question')}\nA:"
    yield question_of(record, context, [record.text(f"answer{x}") for x in "ABC"], "label", ["1", "2", "3"])


def _lambada(record: Record) -> Iterator[Question]:
    context, _, word = record.text("text").rpartition(" ")
    yield _last_word(record, context, word)


def _continuation(record: Record) -> Iterator[Question]:
    """llm-foundry's layout for LAMBADA. It has the same for tasks whose prompts only its configs know."""
    context, word = record.text("context").strip(" "), record.text("continuation").strip(" ")
    if record.get("category") is not None or " " in word or context.rstrip().endswith("Answer:"):
        raise UserError(
            f"{record.place}: it is no text with its last word, so it would need a prompt. Use --tasks."
        )
    yield _last_word(record, context, word)


def _last_word(record: Record, context: str, word: str) -> Question:
    if not (context.strip() and word.strip()):
        raise UserError(f"{record.place}: it needs a context, and then a word to predict.")
    return Question([(context, word)], [0])


def _lacks_answer_line(record: Record) -> bool:
    """llm-foundry adds `Answer:` from its config to a query that is a question, as for ARC and PIQA."""
    query = "" if "context" in record else str(record.get("query", "")).strip()
    return query.startswith("Question:") and not query.endswith(":")


def _simple(record: Record) -> Iterator[Question]:
    """ambilm's own layout and llm-foundry's. A space is put before each choice, so typed ones are dropped."""
    context = record.text("context" if "context" in record else "query").strip(" ")
    if _lacks_answer_line(record):
        context = f"{context.rstrip()}\nAnswer:"
    for key in ("question", "passage", "instruction"):
        if isinstance(value := record.get(key), str) and value.strip() not in context:
            raise UserError(f"{record.place}: '{key}' would not be read. Put all of the prompt in 'context'.")
    choices = [choice.strip(" ") for choice in record.texts("choices")]
    yield question_of(record, context, choices, "answer" if "answer" in record else "gold")


def _piqa(record: Record) -> Iterator[Question]:
    context = f"Question: {record.text('goal')}\nAnswer:"
    yield question_of(record, context, [record.text("sol1"), record.text("sol2")], "label")


def _winogrande(record: Record) -> Iterator[Question]:
    before, blank, after = record.text("sentence").partition("_")
    if not blank:
        raise UserError(f"{record.place}: 'sentence' has no _ for the options to fill.")
    options = [(before + record.text(option), after.strip()) for option in ("option1", "option2")]
    yield Question(options, [answer_of(record, "answer", ["1", "2"])])


def _schema(record: Record) -> Iterator[Question]:
    """llm-foundry's WinoGrande: the options are contexts, and share one continuation."""
    continuation = record.text("continuation").strip(" ")
    contexts = record.texts("context_options", nonempty=True)
    options = [(context.strip(" "), continuation) for context in contexts]
    yield Question(options, [answer_of(record, "gold", range(len(options)))])


def _blimp(record: Record) -> Iterator[Question]:
    """The bad sentence comes first, so that it wins a tie: the good one must be strictly likelier."""
    bad, good = (record.text(key).strip() for key in ("sentence_bad", "sentence_good"))
    if not (bad and good):
        raise UserError(f"{record.place}: one of the sentences is blank. Fill it in, or remove the pair.")
    task = str(record.get("UID") or Path(record.file).name.partition(".")[0])
    yield Question([("", bad), ("", good)], [1], task=re.sub(r"[^\w.-]", "_", task))


def _openbookqa(record: Record) -> Iterator[Question]:
    """As the publisher's JSONL, the publisher's TSV, or the hub's table."""
    if "question.stem" in record or "choices.text" in record:
        stem, labels, texts = _stem_and_choices(record)
    else:
        stem, listed = record.text("Question Stem").strip(), record.text("Choices").strip()
        parts = re.split(r"(?:^| )\(([A-E])\) ", listed)
        labels, texts = parts[1::2], parts[2::2]
        if len(labels) < 2 or "".join(labels) != "ABCDE"[: len(labels)]:
            raise UserError(f"{record.place}: 'Choices' must read '(A) one (B) another ...'.")
    yield question_of(record, stem, texts, "answerKey" if "answerKey" in record else "Answer Key", labels)


def _hellaswag(record: Record) -> Iterator[Question]:
    def plain(text: str) -> str:  # without WikiHow's bracketed markup
        titled = text.strip().replace(" [title]", ". ")
        return _BRACKET.sub(lambda found: "" if found["end"] else found[0], titled).replace("  ", " ")

    context = f"{record.text('activity_label')}: {record.text('ctx_a')} {record.text('ctx_b').capitalize()}"
    yield question_of(record, plain(context), [*map(plain, record.texts("endings"))], "label")


def _storycloze(record: Record) -> Iterator[Question]:
    hub = "sentence_quiz1" in record
    names = ("input_sentence_", "sentence_quiz", "answer_right_ending")
    sentence, ending, answer = (
        names if hub else ("InputSentence", "RandomFifthSentenceQuiz", "AnswerRightEnding")
    )
    story = " ".join(record.text(f"{sentence}{number}").strip() for number in "1234")
    yield question_of(record, story, [record.text(f"{ending}{n}").strip() for n in "12"], answer, ["1", "2"])


def _super_glue_record(record: Record) -> Iterator[Question]:
    """ReCoRD: each query's options are its sentence with each of the passage's entities in the blank."""
    passage = record.text("passage.text")
    spans = [(span["start"], span["end"]) for span in record.records("passage.entities")]
    if not all(isinstance(edge, int) for edge in itertools.chain(*spans)):
        raise UserError(f"{record.place}: each entity needs whole numbers as 'start' and 'end'.")
    queries = record.records("qas", nonempty=True)
    lengths = [len(range(len(passage))[start : end + 1]) for start, end in spans]
    _refuse_endless_options(record, passage, [query.text("query") for query in queries], lengths)
    entities = [passage[start : end + 1] for start, end in spans]
    for query in queries:
        answers = [answer.text("text") for answer in query.records("answers")]
        yield _cloze(record, passage, query.text("query"), entities, answers)


def _hub_record(record: Record) -> Iterator[Question]:
    passage, query = record.text("passage"), record.text("query")
    entities = record.texts("entities")
    _refuse_endless_options(record, passage, [query], list(map(len, entities)))
    yield _cloze(record, passage, query, entities, record.texts("answers"))


def _refuse_endless_options(record: Record, passage: str, queries: list[str], lengths: list[int]) -> None:
    """Refuse a small row that asks for a huge text. Each entity, of these `lengths`, fills each blank."""
    in_entities, written_out = sum(lengths), 0
    for query in queries:
        blanks = max(query.count("@placeholder"), 1)
        written_out += len(passage) + len(lengths) * (len(query) + 1) + blanks * in_entities
    in_row = len(passage) + sum(map(len, queries)) + len(lengths) + max(lengths, default=0)
    if written_out > MOST_INFLATION * in_row:
        raise UserError(f"{record.place}: its options come to over {MOST_INFLATION} times its own length.")


def _cloze(record: Record, passage: str, query: str, entities: list[str], answers: list[str]) -> Question:
    story, *highlights = passage.strip().split("\n@highlight\n")
    context = f"{story}\n\n" + "".join(f"  - {highlight}.\n" for highlight in highlights)
    entities, wanted = sorted(set(entities)), set(map(normalize_answer, answers))
    if not (right := [index for index, entity in enumerate(entities) if normalize_answer(entity) in wanted]):
        raise UserError(f"{record.place}: no answer of a query is among the passage's entities.")
    return Question([(context, f"  - {query.replace('@placeholder', entity)}") for entity in entities], right)


# Each layout's name, the fields by which it is recognised, and its parser. The first match is used.
_LAYOUTS: list[tuple[str, tuple[str, ...], Callable[[Record], Iterator[Question]]]] = [
    ("blimp", ("sentence_good", "sentence_bad"), _blimp),
    ("piqa", ("goal", "sol1", "sol2"), _piqa),
    ("winogrande", ("sentence", "option1", "option2"), _winogrande),
    ("winogrande", ("context_options", "continuation"), _schema),
    ("openbookqa", ("question_stem", "choices"), _openbookqa),
    ("hellaswag", ("ctx_a", "endings"), _hellaswag),
    ("storycloze", ("InputSentence1",), _storycloze),
    ("record", ("passage.text", "qas"), _super_glue_record),
    ("record", ("passage", "query", "entities"), _hub_record),
    ("storycloze", ("sentence_quiz1",), _storycloze),
    ("boolq", ("passage", "question", "label"), _boolq),
    ("boolq", ("passage", "question", "answer"), _boolq),
    ("copa", ("premise", "choice1", "choice2"), _copa),
    ("sciq", ("distractor3", "correct_answer"), _sciq),
    ("social_iqa", ("context", "answerA"), _social_iqa),
    ("mmlu", ("question", "subject", "choices"), _mmlu),
    ("last_word", ("context", "continuation"), _continuation),
    ("multiple_choice", ("context", "choices"), _simple),
    ("multiple_choice", ("query", "choices"), _simple),
]
