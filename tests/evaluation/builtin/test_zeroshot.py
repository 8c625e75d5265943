"""Local multiple-choice files: reading them, priming with them and scoring them."""

import codecs
import json

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig, zeroshot
from ambilm.inference.model import load
from ambilm.inference.prompts import PromptScorer, encode_pair
from tests.corpora import WORDS
from tests.evaluation.references import END, GAPS, dense, encode, masked, next_token_loss
from tests.paths import PUBLIC_DATA
from tests.runs.stored import tokenizer

ROWS = [
    {"context": f"The {word} sees", "choices": ["a cat", "the river", "birds"], "answer": index % 3}
    for index, word in enumerate(WORDS)
]
TSV = 'ID\tQuestion Stem\tChoices\tAnswer Key\n1\tA "café" sells\t(A) tea (B) salt (C) x (y) (D) ink\tC\n'


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def exact(r_bidir):
    def loss(model, tokens, first):
        return next_token_loss(model, tokens, first, r_bidir * first)

    return loss


def pseudo(model, tokens, first):
    return -sum(GAPS["mskbi"](model, tokens, at)[tokens[at]].item() for at in range(first, len(tokens)))


def in_order(model, tokens, first):
    """The answer's masks are the last tokens already, so moving them to the end changes nothing."""
    steps = range(first, len(tokens))
    passes = ((at, dense(model, [END, *masked(tokens, *range(at, len(tokens)))], 99)) for at in steps)
    return -sum(chances[at + 1, tokens[at]].item() for at, chances in passes)


@pytest.mark.parametrize(
    ("preset", "r_bidir", "kind", "loss"),
    [
        ("nxtuni", None, "exact", exact(0)),
        ("nxtpre", 1, "exact", exact(1)),
        ("mskbi", None, "given_length", in_order),
        ("diffusion", None, "given_length", in_order),
        ("mskbi", None, "pseudo", pseudo),
    ],
)
def test_the_likeliest_option_is_chosen(model_of, tmp_path, preset, r_bidir, kind, loss):
    model, pairs = model_of(preset), [(row["context"], f" {c}") for row in ROWS for c in row["choices"]]
    asked = kind if kind == "pseudo" else None
    config = ZeroshotConfig(data=write(tmp_path / "q.jsonl", *ROWS), r_bidir=r_bidir or (), kind=asked)
    losses = [loss(model, encode(context + rest), len(encode(context))) for context, rest in pairs]
    assert [s.loss for s in PromptScorer(config.scorer(model)).score(pairs)] == pytest.approx(
        losses, abs=1e-4
    )

    result, answers = zeroshot(model, config), [row["answer"] for row in ROWS]
    assert (result["kind"], result["items"]) == (kind, len(ROWS))
    for name, lengths in (("acc", 1), ("acc_norm", [5, 9, 5])):
        hits = (np.reshape(losses, (-1, 3)) / lengths).argmin(1) == answers
        assert result["metrics"][name] == pytest.approx(hits.mean())
        assert result["metrics"][f"{name}_stderr"] == pytest.approx(hits.std(ddof=1) / len(hits) ** 0.5)


def test_a_token_that_spans_the_answers_edge_is_scored():
    passage = encode_pair(tokenizer(), "The gar", "den")
    assert tokenizer().decode(passage.tokens[passage.first :]) == " garden"


@pytest.mark.parametrize("preset", ["nxtuni", "mskbi", "diffusion", "unilm", "xlnet", "elsewhere"])
def test_every_edge_scores_at_least_one_token(model_of, gpt2, preset):
    model = load(gpt2[0]) if preset == "elsewhere" else model_of(preset)
    pairs = [(" gar", "den"), ("", " dog"), (" cat" * 200, " dog"), ("A", " dog" * 60)]
    losses = [score.loss for score in PromptScorer(ZeroshotConfig().scorer(model)).score(pairs)]
    assert min(losses) > 0.5 and losses[-1] > 30


def test_an_overlong_context_loses_its_start(model_of):
    model, context = model_of("nxtuni"), " ".join(WORDS * 5)
    expected = next_token_loss(model, encode(f"{context} a dog")[-45:], 43)
    assert PromptScorer(ZeroshotConfig().scorer(model)).score([(context, " a dog")])[0].loss == pytest.approx(
        expected, 1e-5
    )


@pytest.fixture
def prompts(model_of, monkeypatch):
    """Each question's context, as the model is asked it."""
    score = PromptScorer.score

    def prompts(**settings):
        seen = []
        monkeypatch.setattr(
            PromptScorer,
            "score",
            lambda self, pairs, **more: seen.extend(pairs) or score(self, pairs, **more),
        )
        zeroshot(model_of("nxtuni"), ZeroshotConfig(**settings))
        return [context for context, _ in seen[::3]]

    return prompts


def test_shots_are_other_questions_solved(prompts, tmp_path):
    data = write(tmp_path / "q.jsonl", *ROWS[:4], ROWS[0])
    solved = [f"{row['context']} {row['choices'][row['answer']]}" for row in ROWS]
    found = prompts(data=data, shots=2)
    for prompt, index in zip(found, [0, 1, 2, 3, 0], strict=True):
        *shots, question = prompt.split("\n\n")
        assert (question, len(shots)) == (ROWS[index]["context"], 2)
        assert set(shots) <= set(solved[:4]) - {solved[index]}
    assert prompts(data=data, shots=2, limit=2) == found[:2] != prompts(data=data, shots=2, limit=2, seed=1)

    others = write(tmp_path / "train.jsonl", ROWS[9])
    assert prompts(data=data, shots=1, shots_from=others)[1] == f"{solved[9]}\n\n{ROWS[1]['context']}"
    with pytest.raises(UserError, match="only 3 other questions"):
        prompts(data=data, shots=4)


@pytest.mark.parametrize(
    "saved",
    [
        TSV.encode(),
        codecs.BOM_UTF8 + TSV.replace("\n", "\r\n").encode(),
        TSV.encode("utf-16"),
        (TSV + "\n\t\t\t\n").encode(),
        TSV.replace('A "café" sells', '"A ""café"" sells"').encode(),
        TSV.replace("Question Stem", "question_stem").replace("\tC\n", "\tC \n").encode(),
    ],
    ids=["plain", "windows", "utf-16", "empty-rows", "quoted", "typed"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "test.tsv").write_bytes(saved)
    name, [question] = read_questions(str(tmp_path))
    assert (name, question.right) == ("openbookqa", [2])
    assert question.options == [('A "café" sells', choice) for choice in ("tea", "salt", "x (y)", "ink")]


def test_typed_spaces_and_whole_floats_change_nothing(tmp_path):
    row = {"context": "The cat sees ", "choices": [" a dog", "birds "], "answer": 1.0}
    _, [question] = read_questions(write(tmp_path / "q.jsonl", row))
    assert (question.options, question.right) == ([("The cat sees", "a dog"), ("The cat sees", "birds")], [1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"question": "A", "options": ["b", "c"]},
            "line 1: the fields question, options are those of no known",
        ),
        (ROWS[0] | {"answer": 3}, "line 1: 'answer' is '3', but must be one of 0, 1, 2"),
        (ROWS[0] | {"answer": None}, "'answer' is null"),
        (ROWS[0] | {"answer": True}, "must be one of"),
        (ROWS[0] | {"choices": ["a"]}, "two or more choices"),
        (ROWS[0] | {"choices": ["a", " "]}, "is blank"),
        (ROWS[0] | {"choices": ["a", None]}, "an entry of 'choices' is null"),
        (ROWS[0] | {"choices": "a, b"}, "must be a list"),
        (ROWS[0] | {"choices": []}, "two or more choices"),
        ({"context_options": [], "continuation": "a", "gold": 0}, "a list with something in it"),
        ({"goal": "A", "sol1": "b", "sol2": "c"}, "q-labels.lst"),
        ({"goal": "A", "sol1": "b", "sol2": "c", "label": -1}, "without answers cannot be scored"),
        ({"sentence": "A b.", "option1": "c", "option2": "d", "answer": "1"}, "has no _"),
    ],
)
def test_a_bad_question_is_refused_by_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read_questions(write(tmp_path / "q.jsonl", row))


def test_splits_and_answers_are_never_mixed_up(tmp_path):
    data = write(tmp_path / "valid.jsonl", {"goal": "A", "sol1": "b", "sol2": "c"})
    (tmp_path / "valid-labels.lst").write_text("0\n1\n")
    with pytest.raises(UserError, match="2 answers for the 1 questions"):
        read_questions(data)
    write(tmp_path / "train.jsonl", ROWS[0])
    with pytest.raises(UserError, match="the one file to score"):
        read_questions(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "count", "options"), [("piqa", 1838, 2), ("winogrande", 1267, 2), ("openbookqa", 500, 4)]
)
def test_the_real_files_are_read_whole(name, count, options):
    if not (PUBLIC_DATA / name).exists():
        pytest.skip(f"{PUBLIC_DATA / name} is absent")
    layout, questions = read_questions(str(PUBLIC_DATA / name))
    assert (layout, len(questions), {len(each.options) for each in questions}) == (name, count, {options})
