"""A user's programs, written against the released public interface.

`write_released.py` records what each returns under the release, and the tests run them under today's code.
`root` is a folder laid out like `released/`.
"""

import csv
import dataclasses
import json

import ambilm

GAP = {"name": "tests.compatibility.gap:Gap", "width": 2}

# There is no dropout, because torch draws it differently on different CPUs.
SMALL = {
    "model": {"layers": 1, "width": 16, "heads": 2, "init_std": 0.1},
    "data": {"workers": 0},
    "train": {"steps": 12, "global_batch": 4, "precision": "fp32", "log_every": 1, "validate_rows": 4},
    "optimizer": {"lr": 3e-3, "eps": 1e-6, "warmup": 0.25},
    "tracking": {"enabled": False},
}
STOPPED_RUNS = {
    "hybpre": ("documents", {"objective": "hybpre"}),
    "xlnet-memory": (
        "stream",
        {
            "objective": {"name": "xlnet", "memory": True, "memory_length": 24, "bidirectional_data": True},
            "model": {"positions": "relative", "bias": "mlp"},
        },
    ),
}
"""The corpus and the settings of each."""

STUDY_RUNS = ("small-hybpre-s0", "small-bert-s0")
EVALUATIONS = ("perplexity", "infill", "zeroshot")
PROMPT, MASKED_TEXT = "The cat", "The cat <mask> the bird."

_CLOCK_FIELDS = ("time", "tokens_per_s", "flops_per_s", "seconds_per_step", "data_wait", "peak_memory")


def prepare(root, packing, out):
    """The corpus packed by document trains a tokenizer, and the stream takes the stored one."""
    tokenizer = "train:300" if packing == "documents" else root / "documents" / "tokenizer"
    options = {"seq_len": 32, "holdout": 0.2, "packing": packing, "workers": 1, "quiet": True}
    ambilm.prepare(root / "texts.jsonl", out, tokenizer=tokenizer, **options)


def inspect(corpus):
    return dataclasses.asdict(ambilm.inspect(corpus))


def run_config(root, name):
    corpus, settings = STOPPED_RUNS[name]
    return ambilm.load_config(SMALL, settings, data=root / corpus)


def metrics(run):
    """The lines of `metrics.jsonl`, without the fields that depend on the clock or the machine."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in _CLOCK_FIELDS} for line in lines]


def evaluation_settings(root):
    return {
        "perplexity": {},
        "infill": {"gaps": 8},
        "zeroshot": {"data": str(root / "questions.jsonl")},
        "finetune": {
            "task": "classification",
            "data": str(root / "labelled"),
            "attention": ["causal", "bidirectional"],
            "lr": 1e-2,
            "batch": 8,
            "seed": 0,
            "epochs": 4,
            "precision": "fp32",
        },
    }


def evaluate(root, run, method, kind=None):
    settings = evaluation_settings(root)[method] | ({"kind": kind} if kind else {})
    config = getattr(ambilm, f"{method.capitalize()}Config")(name=method, **settings)
    return getattr(ambilm, method)(root / "study" / run, config)


def stored_result(root, run, method):
    [file] = (root / "study" / run / "evaluations").glob(f"{method}-step-*.json")
    return json.loads(file.read_text(encoding="utf-8"))


def finetune(root, run):
    config = ambilm.FinetuneConfig(name="finetune", **evaluation_settings(root)["finetune"])
    return ambilm.finetune(root / "study" / run, config)


def predict(root, run):
    predictor = ambilm.Predictor(root / "study" / run / "finetune" / "finetune")
    return {
        "text": predictor.predict(PROMPT),
        "file": predictor.predict_file(root / "labelled" / "dev.jsonl"),
    }


def ask(root, folder):
    """What a model that both continues texts and fills masks answers."""
    model = ambilm.load(root / folder)
    scores = ambilm.perplexity(model, ambilm.PerplexityConfig(data=root / "documents", name="asked"))
    return {
        "generate": [model.generate(text, max_tokens=8) for text in (PROMPT, "A", "Near", "The ri")],
        "fill": model.fill(MASKED_TEXT, top=3),
        "perplexity": scores["metrics"],
    }


def report(root):
    """The table, and the rows of each CSV file by column, with the numbers as numbers."""
    result = ambilm.report(ambilm.load_study(root / "study.yaml"))
    found = {"table": dataclasses.asdict(result.table), "columns": {}, "rows": {}}
    for file in result.files:
        if file.suffix == ".csv":
            with file.open(encoding="utf-8-sig", newline="") as lines:
                reader = csv.DictReader(lines)
                found["rows"][file.name] = [{key: _number(row[key]) for key in row} for row in reader]
                found["columns"][file.name] = reader.fieldnames
    return found


def _number(text):
    try:
        return float(text)
    except ValueError:
        return text


def train_custom_objective(root, out):
    ambilm.train(ambilm.load_config(SMALL, {"objective": GAP}, data=root / "documents"), out)
    return {"metrics": metrics(out), "fill": ambilm.load(out).fill(MASKED_TEXT, top=3)}
