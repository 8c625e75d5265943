"""Tokens/s, MFU and memory beside transformers' Trainer, measured as `../speed.py` does."""

import argparse
import sys
from functools import partial

from race import Entrant, Race, median
from speed import PEERS, Bench

from checks.short_runs import Checks, Findings, Setup, rounded

# The Trainer's rows in a micro-batch, about the most that fit 80 GB, and its micro-batches in a step, which
# is then one GPU's share in the paper's study. ambilm takes the same step, and sizes its own micro-batch.
_BATCHES = {"125m": (32, 2), "1.3b": (8, 4), "tiny": (2, 2)}


def beside_the_trainer(size: str, objective: str, setup: Setup) -> Checks:
    size = "tiny" if setup.tiny else size
    rows, accumulation = _BATCHES[size]
    bench = Bench(argparse.Namespace(size=size, rows=rows, accumulation=accumulation), setup.scratch)
    race = Race(warmup=3, steps=5, alone=bench.on_gpu, probe=bench.bare_product)
    setup.corpus("long")
    ours = bench.ambilm(objective, rows)
    ours.command = [
        *ours.command,
        "--set=train.micro_batch=null",
        f"--set=train.fast_paths={setup.fast_paths}",
    ]

    def measure(entrant: Entrant) -> Findings:
        print(race.time_alone(entrant), file=sys.stderr, flush=True)  # its log, where a fallback would show
        speed = median(entrant.lines)
        findings = {
            "tokens_per_s": round(speed),
            "peak_gib": rounded(max(line["peak_memory"] for line in entrant.lines) / 2**30),
            "precision": bench.precision,
        }
        if ours.lines and "mfu" in ours.lines[0]:  # for the Trainer too, on ambilm's count of FLOPs a token
            findings["mfu"] = rounded(median(ours.lines, "mfu") * speed / median(ours.lines))
        if ours.lines and entrant is not ours:
            findings["ambilm_over_it"] = rounded(median(ours.lines) / speed)
        return findings

    yield "ambilm", partial(measure, ours)
    # On a GPU, tuning without the compiler changes nothing: the Trainer's AdamW is fused as it is.
    tunings = {"trainer": "as shipped", "trainer-compiled": "tuned and compiled"}
    for name in tunings if bench.on_gpu or setup.fast_paths is True else ["trainer"]:
        yield name, partial(measure, bench.peer(PEERS[objective][0], rows, tunings[name]))
