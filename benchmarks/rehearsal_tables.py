"""Print the tables of docs/results/rehearsal.md, from six rehearsals of about half a minute each.

python benchmarks/rehearsal_tables.py
"""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from rehearsal import published
from rehearsal.rows import SEQ_LEN, VOCAB_SIZE, made_up_rows
from rehearsal.scope import h100s, layout_to_rehearse
from rehearsal.step import Estimate, rehearse

from ambilm.models.flops import Work, training_flops
from ambilm.runs.config import RunConfig
from ambilm.runs.presets import load_config
from ambilm.studies.planning.memory import Layout
from ambilm.studies.planning.speed import Step
from ambilm.studies.planning.workload import Workload

JOBS = (("125m", 8), ("125m", 128), ("1.3b", 32), ("6.7b", 128))
OBJECTIVE, DOCUMENT_LENGTH = "hybpre", 500
REHEARSED = published.RUNS[:2]
PEAK_TFLOPS = 989


def rehearse_apart(config: RunConfig, ranks: int, document_length: int) -> Estimate:
    """Rehearse in a forked process, since a process can do so only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        layout = layout_to_rehearse(config, ranks)
        return pool.submit(rehearse, config, layout, ranks, document_length).result()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_estimates() -> None:
    print_heading(
        "Size", "GPUs", "MFU", "Ceiling", "Step, ms", "Host, ms", "Step by the formula, ms", "GiB, of planned"
    )
    for size, ranks in JOBS:
        config = load_config(size, OBJECTIVE)
        estimate = rehearse_apart(config, ranks, DOCUMENT_LENGTH)
        spec = config.model_spec(VOCAB_SIZE, SEQ_LEN)
        rows = made_up_rows(config.objective, config.train.global_batch, DOCUMENT_LENGTH)
        flops = sum(training_flops(spec, row) for row in rows)
        step = Step(config, Workload(spec, SEQ_LEN, None), flops, PEAK_TFLOPS)
        by_formula = step.time(layout_to_rehearse(config, ranks), h100s(ranks)).total
        times = (estimate.step_s, estimate.per_step["host_s"], by_formula)
        low, high = estimate.mfu_range
        print_row(
            f"`{size}`",
            ranks,
            f"{100 * low:.0f} to {high:.0%}",
            f"{estimate.mfu:.1%}",
            *(f"{1e3 * seconds:,.0f}" for seconds in times),
            f"{estimate.peak_gib:.1f} of {estimate.planned_gib:.1f}",
        )


def speed_by_formula(run: published.PublishedRun) -> float:
    """Return the tokens/s a GPU that `plan`'s formula allows, with each row one causal document."""
    config, length = run.config(), run.seq_len
    spec, rows = config.model_spec(VOCAB_SIZE, length), config.train.global_batch
    row = Work(slots=length, pairs=length * (length + 1) // 2, read=length, targets=Counter(token=length))
    step = Step(config, Workload(spec, length, None), rows * training_flops(spec, row), PEAK_TFLOPS)
    seconds = step.time(Layout(config.parallel, run.micro_batch, memory=0), h100s(run.ranks)).total
    return rows * length / run.ranks / seconds


def print_published() -> None:
    print_heading(
        "Run", "GPUs", "Length", "Rows a GPU", "Published", "Rehearsed", "By the formula", "Reached"
    )
    for run in published.RUNS:
        ceiling = by_formula = speed_by_formula(run)
        rehearsed = ""
        if run in REHEARSED:
            ceiling = rehearse_apart(run.config(), run.ranks, SEQ_LEN).tokens_per_s / run.ranks
            rehearsed = f"{round(ceiling, -2):,.0f}"
        print_row(
            run.name,
            run.ranks,
            f"{run.seq_len:,}",
            f"{run.micro_batches} × {run.micro_batch}",
            f"{run.tokens_per_s:,.0f}",
            rehearsed,
            f"{round(by_formula, -2):,.0f}",
            f"{run.tokens_per_s / ceiling:.0%}",
        )


if __name__ == "__main__":
    print_estimates()
    print()
    print_published()
