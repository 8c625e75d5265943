"""Which items are found in a corpus, and a study's report without them."""

import csv
import json
import random

import pytest

import ambilm
from ambilm.contamination.matching import RunIndex
from tests.corpora import make_tokenizer, write_jsonl
from tests.evaluation.test_commands import ambilm as command
from tests.finetuning.samples import write
from tests.pipelines.test_tokenizer import build
from tests.studies.samples import make_study

_RNG = random.Random(0)


def words(count):
    return ["".join(_RNG.choices("abcdeghé", k=4)) for _ in range(count)]


ITEMS = [words(15) for _ in range(10)]
FOUND = [1, 4, 7]
DOCUMENTS = [
    " ".join([*words(40), *ITEMS[1][:13], *words(3)]),
    ", ".join(ITEMS[4][2:]).upper() + "!",
    "\n".join(f"“{word}”" for word in ITEMS[7]),
    " ".join([*ITEMS[2][:12], *words(1), *ITEMS[2][12:]]),  # one word too few
    " ".join(ITEMS[3][:8]),  # and no run goes from one document to the next
    " ".join(ITEMS[3][8:]),
    *(" ".join(words(20)) for _ in range(30)),
]
TEXTS = [" ".join(item) for item in ITEMS]


def prepared(folder, tokenizer, documents=DOCUMENTS, **options):
    source = write_jsonl(folder / "texts.jsonl", documents)
    options = {"holdout": 0, "workers": 1, "quiet": True, "seq_len": 32} | options
    ambilm.prepare(source, folder / "data", tokenizer=tokenizer, **options)
    return folder / "data"


def layouts(folder):
    """The items in each layout. The first is also that of the study."""
    halves = [(" ".join(item[:9]), " ".join(item[9:])) for item in ITEMS]
    (folder / "ner.conll").write_text(
        "\n".join("".join(f"{w}\t{'B-x' if w < 'c' else 'O'}\n" for w in each) for each in ITEMS)
    )
    write(folder / "beir/corpus.jsonl", [{"_id": n, "text": b} for n, (_, b) in enumerate(halves)])
    write(folder / "beir/queries.jsonl", [{"_id": f"q{n}", "text": text} for n, text in enumerate(TEXTS)])
    write(
        folder / "beir/qrels/test.jsonl",
        [{"query-id": f"q{n}", "corpus-id": n, "score": 1} for n in range(10)],
    )
    return {
        "zeroshot": write(
            folder / "q.jsonl",
            [{"context": a, "choices": [b, "x"], "answer": n % 2} for n, (a, b) in enumerate(halves)],
        ),
        "similarity": write(
            folder / "sts.jsonl",
            [{"sentence1": a, "sentence2": b, "score": n} for n, (a, b) in enumerate(halves)],
        ),
        "retrieval": folder / "beir",
        "classification": write(
            folder / "c.jsonl", [{"text": t, "label": "ab"[n % 2]} for n, t in enumerate(TEXTS)]
        ),
        "contrastive": write(folder / "p.jsonl", [{"anchor": a, "positive": b} for a, b in halves]),
        "tagging": folder / "ner.conll",
        "text": write_jsonl(folder / "t.jsonl", TEXTS),
    }


@pytest.mark.parametrize(("kind", "packing"), [("bytes", "documents"), ("wordpiece", "stream")])
def test_every_layout_is_recognised_and_searched_across_rows(tmp_path, kind, packing):
    documents = DOCUMENTS if kind == "bytes" else [each.replace("É", "E") for each in DOCUMENTS]
    corpus, files = prepared(tmp_path, build(kind), documents, packing=packing), layouts(tmp_path)
    sources = ambilm.overlap(corpus, list(files.values()))["sources"]
    assert [source["layout"] for source in sources] == list(files)
    for source in sources:
        assert [item["item"] for item in source["found"]] == FOUND and source["items"] == 10
    assert sources[0]["found"][0]["place"].endswith("q.jsonl, line 2")
    assert sources[0]["found"][0]["run"] == " ".join(ITEMS[1][:13]).replace("é", "e")


def test_the_command_with_other_lengths(tmp_path):
    corpus, file = prepared(tmp_path, make_tokenizer()), layouts(tmp_path)["zeroshot"]
    assert (
        "4 of 10 items (40.0%) share 12 words"
        in command("overlap", corpus, "--against", file, "--words", 12)[1]
    )
    assert "10 have fewer words" in command("overlap", corpus, "--against", file, "--words", 16)[1]
    code, _, err = command("overlap", corpus, "--against", file, "--out", file)
    assert code == 2 and "is not an earlier overlap" in err


def test_a_prompts_own_words_hide_no_item_and_any_columns_can_be_named(tmp_path):
    corpus = prepared(tmp_path, make_tokenizer())
    rows = [
        {"goal": " ".join(item[:7]), "sol1": "x", "sol2": " ".join(item[7:]), "label": 1} for item in ITEMS
    ]
    (lines := tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    piqa = write(tmp_path / "piqa.jsonl", rows)
    for file, options in ((piqa, {}), (piqa, {"text_fields": "goal,sol2"}), (lines, {"split": "line"})):
        [source] = ambilm.overlap(corpus, file, **options)["sources"]
        assert [item["item"] for item in source["found"]] == FOUND


@pytest.mark.parametrize(
    ("layout", "line", "problem"),
    [
        ("tagging", "oops", "it has 1 columns.*read as tagging"),
        ("similarity", '{"sentence1": "a", "sentence2": "b", "score": "x"}', "line 11: 'x' is not a number"),
    ],
)
def test_a_bad_row_does_not_make_it_another_layout(corpus, tmp_path, layout, line, problem):
    with (file := layouts(tmp_path)[layout]).open("a") as opened:
        opened.write(line + "\n")
    with pytest.raises(ambilm.UserError, match=problem):
        ambilm.overlap(corpus, file)


def test_the_search_finds_what_sets_of_runs_do():
    rng = random.Random(1)
    items, texts = ([" ".join(rng.choices("abc", k=rng.randint(0, 9))) for _ in range(60)] for _ in range(2))

    def runs(text):
        return {tuple(text.split()[at : at + 4]) for at in range(len(text.split()) - 3)}

    index = RunIndex([[item] for item in items], 4)
    for text in texts:
        assert sorted(n for n, _ in index.search(text)) == [
            n for n, each in enumerate(items) if runs(each) & runs(text)
        ]


def test_a_study_runs_every_kind_and_reports_it_without_the_items_that_were_found(tmp_path, monkeypatch):
    corpus, files = prepared(tmp_path, make_tokenizer()), {k: str(v) for k, v in layouts(tmp_path).items()}
    grid = {"method": "finetune", "attention": "causal", "lr": 1e-3, "batch": 4, "seed": 0, "epochs": 1}
    evaluations = {name: {"data": files[name]} for name in ("zeroshot", "similarity", "retrieval")}
    evaluations |= {
        "perplexity": {"data": files["text"], "suffix": 0.5},
        "infill": {"data": files["text"], "gaps": 2},
    }
    others = [[text] for text in "abcd"]
    training = {
        "tagging": write(tmp_path / "tagged.jsonl", [{"tokens": each, "tags": ["B-x"]} for each in others]),
        "contrastive": write(tmp_path / "pairs.jsonl", [{"anchor": a, "positive": a * 2} for [a] in others]),
    }
    evaluations |= {k: grid | {"task": k, "data": str(file), "dev": files[k]} for k, file in training.items()}
    study = make_study(tmp_path, corpus, objectives="hybpre", evaluations=evaluations)
    assert command("submit", tmp_path / "study.yaml", "--jobs", 2)[0] == 0
    found = ambilm.overlap(corpus, tmp_path / "study.yaml", tmp_path / "overlap.json")
    assert {s["name"]: [i["item"] for i in s["found"]] for s in found["sources"]} == dict.fromkeys(
        evaluations, FOUND
    )

    whole = ambilm.report(study)
    err = command("report", tmp_path / "study.yaml", "--without", tmp_path / "overlap.json")[2]
    assert "f1 in 'tagging' is left out: too many items are gone" in err
    monkeypatch.setattr("ambilm.studies.report.exclusion._MOST_DROPPED", 0.5)
    code, _, err = command("report", tmp_path / "study.yaml", "--without", tmp_path / "overlap.json")
    assert (
        code == 0
        and "'infill' is without 6 of its 20 items" in err
        and "f1 in 'tagging' is no plain mean" in err
    )
    with (study.folder / "report-without-overlap/scores.csv").open() as file:
        scores = {(row["evaluation"], row["metric"]): float(row["value"]) for row in csv.DictReader(file)}
    assert {label for label, _ in scores} == set(evaluations) and whole.page.exists()

    # The same as evaluating on files that lack those items.
    run = study.cells[0].run
    for label, config in (("zeroshot", ambilm.ZeroshotConfig), ("perplexity", ambilm.PerplexityConfig)):
        rows = (tmp_path / evaluations[label]["data"]).read_text().splitlines(keepends=True)
        (clean := tmp_path / "clean.jsonl").write_text(
            "".join(r for n, r in enumerate(rows) if n not in FOUND)
        )
        result = ambilm.evaluate(run.path, config(**evaluations[label] | {"data": clean}))
        for metric in result["higher_is_better"]:
            assert scores[label, metric] == pytest.approx(result["metrics"][metric], rel=1e-5)
    by_query = run.evaluation("retrieval", 10).item_scores("ndcg_at_10").totals[0]
    assert scores["retrieval", "ndcg_at_10"] == pytest.approx((by_query.sum() - by_query[FOUND].sum()) / 7)

    # A file stands for its own evaluation alone, and another corpus for none.
    ambilm.overlap(corpus, files["zeroshot"], tmp_path / "overlap.json")
    err = command("report", tmp_path / "study.yaml", "--without", tmp_path / "overlap.json")[2]
    assert "'zeroshot' is without 3 of its 10" in err and "'tagging' is left out" in err
    (tmp_path / "other.json").write_text(json.dumps(found | {"fingerprint": "0" * 32}))
    with pytest.raises(ambilm.UserError, match="did not train on"):
        ambilm.report(study, without=tmp_path / "other.json")
