"""What a user does around training: resume, evaluate, fine-tune and export."""

import functools
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ambilm
from ambilm.distributed.world import join
from ambilm.example import Example, Targets
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.runs.tensor_store import read_tensors
from checks.short_runs import Checks, Findings, Layer, Setup, fast_paths_of, rounded, write_lines

_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}  # in nats a token. The first allows for TF32.
_TEXT = "The Congress of the United States has the power to lay and collect taxes."


def doctor(setup: Setup) -> Checks:
    def examine() -> Findings:
        checks = ambilm.doctor([setup.scratch])
        return {"ok": all(each.ok for each in checks), **{each.name: each.detail for each in checks}}

    yield "doctor", examine


def resume(setup: Setup) -> Checks:
    for objective in ("nxtuni", "hybpre"):
        yield objective, partial(_resume, setup, objective)


def evaluation(setup: Setup) -> Checks:
    documents = 4 if setup.tiny else 16
    for precision in _TOLERANCE:
        for name, objective, config in (
            ("perplexity", "hybpre", ambilm.PerplexityConfig(limit=documents, kind="exact")),
            ("suffix", "hybpre", ambilm.PerplexityConfig(limit=documents, suffix=0.2, r_bidir=1)),
            ("pseudo-perplexity", "mskbi", ambilm.PerplexityConfig(limit=2, window=32)),
        ):
            yield f"{name}-{precision}", partial(_perplexity, setup, objective, config, precision)
    yield "infill", partial(_infill, setup)
    yield "generation", partial(_generation, setup)


def finetuning(setup: Setup) -> Checks:
    for attention in ("causal", "bidirectional"):
        yield attention, partial(_finetune, setup, attention)


def export(setup: Setup) -> Checks:
    yield "nxtuni", partial(_export, setup, "nxtuni")
    yield "modern", partial(_export, setup, "nxtuni", "modern")


def _resume(setup: Setup, objective: str) -> Findings:
    """The whole 125m model loses its last checkpoint, and must retrace the second half of its run."""
    half, layers = (3, 2) if setup.tiny else (10, 12)
    train, optimizer = {"steps": 2 * half, "global_batch": 16, "micro_batch": 8}, {"lr": 6e-4, "warmup": 0.2}
    config = setup.config(
        objective, model__layers=layers, train=train, optimizer=optimizer, checkpoint__every=half
    )
    run = setup.train(config)
    whole, moments = run.metrics(), _second_moments(run)
    shutil.rmtree(complete_checkpoints(run)[-1].path)
    ambilm.train(config, run.path)
    resumed = f"step-{half:09d}" in (run.logs / "train.log").read_text()
    errors = [abs(again["loss"] / line["loss"] - 1) for again, line in zip(run.metrics(), whole, strict=True)]
    moments_error = float((_second_moments(run) - moments).norm() / moments.norm())
    # The first loss depends on the restored weights alone. Later ones drift, since a GPU's atomic sums come
    # in any order, so whether Adam's state was restored shows better in that state.
    same = errors[half] < 1e-4 and max(errors) < 1e-2 and moments_error < 0.05
    findings = {
        "ok": resumed and same and whole[-1]["loss"] < whole[0]["loss"],
        "fast_paths": fast_paths_of(run),
        "losses": [round(line["loss"], 3) for line in whole],
        "loss_error": rounded(max(errors)),
        "moments_error": rounded(moments_error),
        "tokens_per_s": round(np.median([line["tokens_per_s"] for line in whole])),
        "peak_gib": rounded(whole[-1]["peak_memory"] / 2**30),
    }
    shutil.rmtree(run.path)
    return findings


def _second_moments(run: Run) -> torch.Tensor:
    moments = read_tensors(complete_checkpoints(run)[-1], "optimizer.exp_avg_sq.")
    return torch.cat([moments[name].flatten() for name in sorted(moments)])


@functools.cache
def _pretrained(setup: Setup, *layers: Layer) -> Path:
    """Trained on the plain path, which compiles nothing, until its scores are far from uniform."""
    settings = {"steps": 10 if setup.tiny else 40, "fast_paths": False, "validate_rows": 0}
    return setup.train(setup.config(*layers, train=settings, optimizer={"lr": 1e-3, "warmup": 0.2})).path


def _scored(setup: Setup, objective: str, config: ambilm.Evaluation, precision: str = "fp32") -> list[Any]:
    """The result as a user gets it, and that in true fp32 on the plain path."""
    changes = {"precision": precision}, {"fast_paths": False}
    return [
        ambilm.evaluate(_pretrained(setup, objective), config.model_copy(update=each)) for each in changes
    ]


def _perplexity(setup: Setup, objective: str, config: ambilm.PerplexityConfig, precision: str) -> Findings:
    results = _scored(setup, objective, config, precision)
    found, plain = (next(iter(result["metrics"].values())) for result in results)
    error = abs(np.log(found / plain))
    return {"ok": bool(error < _TOLERANCE[precision]), "perplexity": rounded(found), "error": rounded(error)}


def _infill(setup: Setup) -> Findings:
    config = ambilm.InfillConfig(limit=16, gaps=8)
    found, plain = (result["metrics"] for result in _scored(setup, "mskbi", config))
    # A near tie may turn a gap or two of the 128.
    close = all(np.isclose(found[name], plain[name], rtol=0.01, atol=0.02) for name in plain)
    return {"ok": close, **{name: rounded(value) for name, value in found.items()}}


def _generation(setup: Setup) -> Findings:
    run = _pretrained(setup, "hybpre")
    models = ambilm.load(run), ambilm.load(run, fast_paths=False)
    found, plain = (model.generate(_TEXT[:20], max_tokens=8) for model in models)
    return {"ok": found == plain, "text": found}


def _finetune(setup: Setup, attention: str) -> Findings:
    """A text's class is the word that it keeps repeating among others."""
    rng, folder, words = np.random.default_rng(0), setup.new_folder(), _TEXT.lower().split()
    for split, count in (("train", 96), ("dev", 64)):
        lines = []
        for label in rng.choice(["war", "peace"], count).tolist():
            text = rng.permutation([*rng.choice(words, rng.integers(1, 6)), *[label] * 4])
            lines.append({"text": " ".join(text), "label": label})
        write_lines(folder / f"{split}.jsonl", lines)
    grid = {"attention": attention, "lr": 2e-3 if setup.tiny else 2e-4, "batch": 16, "seed": 0, "epochs": 4}
    config = ambilm.FinetuneConfig(
        task="classification", data=folder, precision="bf16", fast_paths=setup.fast_paths, **grid
    )
    out = setup.new_folder()
    accuracy = ambilm.finetune(_pretrained(setup, "hybpre"), config, out)["metrics"]["accuracy"]
    again = ambilm.Predictor(out).predict_file(folder / "dev.jsonl")["metrics"]["accuracy"]
    return {"ok": min(accuracy, again) > 0.9, "accuracy": accuracy, "accuracy_of_predict": again}


def _export(setup: Setup, *layers: Layer) -> Findings:
    """`export` checks itself on the CPU. Here both libraries then score a text on this device."""
    from transformers import AutoModelForCausalLM

    run = _pretrained(setup, *layers)
    exported, model = ambilm.export(run, setup.new_folder()), ambilm.load(run)
    tokens = model.tokenizer.encode(_TEXT).astype(np.int64)
    targets = {"token": Targets.of(np.arange(len(tokens) - 1), tokens[1:])}
    ours = model.transformer.losses(Example.of(tokens, targets))["token"].mean().item()
    ids = torch.tensor(tokens, device=join().device)[None]
    theirs = AutoModelForCausalLM.from_pretrained(exported.path).to(ids.device)(ids, labels=ids).loss.item()
    error = abs(ours - theirs)
    return {"ok": error < _TOLERANCE["fp32"], "class": exported.architecture, "loss_error": rounded(error)}
