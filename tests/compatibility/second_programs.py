"""A user's programs for what the second release, c5c86df, added.

`write_second_release.py` records what each returns under that release, and the tests run them under today's
code. `root` is a folder laid out like `second_release/`.
"""

import ambilm
from tests.compatibility.programs import SMALL

RUNS = ("finished", "fork")
FORK_STEP = 32
TRIALS = {"attention": "bidirectional", "lr": 1e-2, "batch": 8, "seed": [0, 1], "epochs": 2, "dropout": 0}
"""Two trials of eight steps. There is no dropout, because torch draws it differently on different CPUs."""


class Lengths(ambilm.Evaluation):
    """A plugin that keeps a detail of its own under `baselines`, as that release allowed."""

    def score(self, model, inputs):
        metrics = {"length": ambilm.Metric.mean([1.5, 2.5, 4.0], higher_is_better=False)}
        return ambilm.Scores(metrics, {"baselines": {"length": "my own"}})


def run_config(root, name):
    """Every run reads two corpora, whose shares no decimal spells exactly."""
    sources = [{"path": str(root / "documents"), "weight": 2}, {"path": str(root / "others"), "weight": 1}]
    settings = {"objective": "hybpre", "data": {"sources": sources}}
    if name == "stopped":
        return ambilm.load_config(SMALL, settings)
    settings["train"] = {"steps": 40, "log_every": 8}
    settings["optimizer"] = {"lr": 1e-2, "schedule": "wsd", "decay": 0.2}
    if name == "fork":
        settings["fork_from"] = str(root / "finished" / "checkpoints" / f"step-{FORK_STEP:09d}")
        settings["optimizer"]["lr"] = 1e-3
    return ambilm.load_config(SMALL, settings)


def evaluations(root):
    """One of every kind, by the name of its result."""
    corpus = root / "documents"
    return {
        "perplexity": ambilm.PerplexityConfig(name="perplexity", data=corpus),
        "infill": ambilm.InfillConfig(name="infill", data=corpus, gaps=8),
        "zeroshot": ambilm.ZeroshotConfig(name="zeroshot", data=root / "questions.jsonl"),
        "similarity": ambilm.SimilarityConfig(name="similarity", data=root / "pairs.jsonl"),
        "retrieval": ambilm.RetrievalConfig(name="retrieval", data=root / "search"),
    }


def finetune_config(root):
    data, test = root / "labelled", root / "test.jsonl"
    return ambilm.FinetuneConfig(task="classification", data=data, test=test, precision="fp32", **TRIALS)


def finetune(root, folder):
    """`tuned` is the finished folder, and `half-tuned` the one that stopped inside its second trial."""
    return ambilm.finetune(root / "finished", finetune_config(root), root / folder)


def predict(root):
    return ambilm.Predictor(root / "tuned").predict_file(root / "test.jsonl")


def overlap(root, out=None):
    return ambilm.overlap(root / "documents", root / "questions.jsonl", out, words=3, workers=1)
