"""Each layout's prompts against lm-eval's own task for that benchmark, and files that only look like one."""

import json
from pathlib import Path

import lm_eval
import pytest

from ambilm import UserError, ZeroshotConfig, zeroshot
from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.benchmarks.harness import load_tasks
from tests.corpora import make_texts
from tests.evaluation.benchmarks.questions import write_benchmark, write_rows

CHOICES = {"text": ["salt", "tea", "ink", "sand", "tar"], "label": list("ABCDE")}
NESTED = [{"text": text, "label": label} for text, label in zip(*CHOICES.values(), strict=True)]
STEM = "What does a café sell?"
ARC = {"id": "Mercury_7175875", "question": STEM, "choices": CHOICES, "answerKey": "B"}
BOOLQ = {"question": "is it tea", "passage": "It is tea.", "label": 1}
# For each of lm-eval's task files: a row as the hub has it, and then as others do.
ROWS = {
    "arc/arc_easy.yaml": [
        ARC,
        {"id": "MCAS_2004_5_3", "question": {"stem": STEM, "choices": NESTED}, "answerKey": "B"},
        {"query": f"Question: {STEM}", "choices": CHOICES["text"], "gold": 1},
    ],
    "commonsense_qa/default.yaml": [
        ARC | {"id": "075e48", "question_concept": "café"},
        {
            "id": "075e48",
            "question": {"stem": STEM, "choices": NESTED, "question_concept": "café"},
            "answerKey": "B",
        },
    ],
    "super_glue/boolq/default.yaml": [
        BOOLQ,
        BOOLQ | {"label": True},
        {**BOOLQ, "label": None, "answer": True},
    ],
    "super_glue/copa/default.yaml": [
        {"premise": "It rang.", "choice1": "She ran.", "choice2": "He sat.", "question": "effect", "label": 1}
    ],
    "sciq/sciq.yaml": [
        {"question": STEM, "support": " Tea.", "correct_answer": "tea"}
        | {f"distractor{n}": "ab"[n % 2] * n for n in (1, 2, 3)}
    ],
    "siqa/siqa.yaml": [
        {"context": "Al ran.", "question": "Why?", "label": "3"} | {f"answer{x}": x * 2 for x in "ABC"}
    ],
    "mmlu/default/mmlu_college_biology.yaml": [
        {"question": STEM, "subject": "college_biology", "choices": CHOICES["text"][:4], "answer": 1}
    ],
}


def task_file(folder, included, rows):
    files = dict.fromkeys(("train", "dev", "validation", "test"), str(write_rows(folder / "hub.jsonl", rows)))
    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / included),
        "task": "it",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    return str(folder / "task.yaml")


@pytest.mark.parametrize("included", ROWS)
def test_the_prompts_and_the_answer_are_lm_evals(tmp_path, included):
    task = load_tasks([task_file(tmp_path, included, ROWS[included][:1])])["tasks"]["it"]
    task.build_all_requests()
    (doc,), expected = task.eval_docs, [request.args for request in task.instances]
    for row in ROWS[included]:
        row = {key: value for key, value in row.items() if value is not None}
        _, (question,) = read_questions(str(write_rows(tmp_path / "own.jsonl", [row])))
        assert [(question.heading + context, f" {rest}") for context, rest in question.options] == expected
        likelihoods = [(float(index in question.right) - 2, False) for index in range(len(expected))]
        assert task.process_results(doc, likelihoods)["acc"] == 1


@pytest.mark.parametrize("name", ["storycloze", "record"])
def test_the_hubs_rows_give_the_publishers_questions(tmp_path, name):
    published, _ = write_benchmark(tmp_path, name)
    assert read_questions(str(tmp_path / f"{name}-hub.jsonl")) == read_questions(published)


def test_last_words_are_scored_as_lm_eval_scores_lambada(model_of, tmp_path):
    model, rows = model_of("nxtuni"), [{"text": text[:40].strip()} for text in make_texts(6)]
    rows.append({"text": model.generate("The cat", max_tokens=3)})
    expected = zeroshot(model, ZeroshotConfig(tasks=task_file(tmp_path, "lambada/lambada_openai.yaml", rows)))
    foundry = [
        dict(zip(("context", "continuation"), row["text"].rsplit(" ", 1), strict=True)) for row in rows
    ]
    for name, written in (("lambada_test.jsonl", rows), ("foundry.jsonl", foundry)):
        found = zeroshot(model, ZeroshotConfig(data=write_rows(tmp_path / name, written)))["metrics"]
        assert [found[key] for key in ("acc", "perplexity")] == pytest.approx(
            [expected["metrics"][key] for key in ("acc", "perplexity")], rel=1e-4
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ARC | {"id": "3E7TUJ2EGCLQNOV1WEAJ2NN9ROPD9K", "fact2": "QASC has two."}, "neither ARC's nor"),
        (
            {"context": "A passage.", "question": STEM, "choices": ["a", "b"], "answer": 0},
            "'question' would not be read",
        ),
        ({"context": "A clue", "continuation": "tea", "category": "drinks"}, "need a prompt"),
        (BOOLQ | {"answer": "A candidate, as in MultiRC"}, "not BoolQ"),
        (ROWS["super_glue/copa/default.yaml"][0] | {"changed": False}, "XCOPA"),
        ({"context": "Who? Answer:", "continuation": "Ann"}, "need a prompt"),
        ({"text": "Any text at all"}, "no known benchmark"),
    ],
)
def test_a_benchmark_is_not_taken_for_another(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read_questions(str(write_rows(tmp_path / "rows.jsonl", [row])))
