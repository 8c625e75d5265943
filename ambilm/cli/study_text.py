"""Plans, states and results as plain text. Nothing is cut to fit a terminal."""

import json
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ambilm.io.units import duration, in_bytes, short

if TYPE_CHECKING:
    from ambilm.studies.design import Unearned
    from ambilm.studies.graph import Study
    from ambilm.studies.jobs.status import JobStatus
    from ambilm.studies.planning.plan import Plan, PlannedRun
    from ambilm.studies.report.report import Report
    from ambilm.studies.report.tables import Table

_PROBLEMS = ("failed", "stale", "outdated", "changed")
"""The states whose reasons are listed below the table."""


def describe_plan(plan: "Plan") -> str:
    def hours(value: float | None) -> str:
        return "-" if not value else f"{value:,.0f}" if value >= 100 else f"{value:.2g}"

    sizes, runs = ["parameters", "w/o embeddings"], [*plan.trials, *plan.runs, *plan.controls]
    rows = [
        ["run", *sizes, "steps", "tokens", "passes", "FLOPs", "GPU-hours", "disk", "memory/rank", "layout"]
    ]
    for run in runs:
        sizes = [short(run.parameters), short(run.parameters_without_embeddings)]
        steps = f"{run.first_step:,}-{run.steps:,}" if run.first_step else f"{run.steps:,}"
        read = (short(run.tokens), f"{run.passes:.3g}" if run.passes else "")
        costs = (f"{run.flops:.2e}", hours(run.gpu_hours), in_bytes(run.disk), in_bytes(run.memory))
        rows.append([run.name, *sizes, steps, *read, *costs, _layout(run)])
    tokens, flops, gpu_hours, disk = (
        sum(getattr(run, name) or 0 for run in runs) for name in ("tokens", "flops", "gpu_hours", "disk")
    )
    totals = (short(tokens), "", f"{flops:.2e}", hours(gpu_hours), in_bytes(disk))
    rows.append([f"all {len(runs)}", "", "", "", *totals, "", ""])
    lines = [_align(rows, numbers=range(1, 10)), ""]
    if plan.trials:
        share = sum(run.flops for run in plan.trials) / flops
        more = f" Widening the grids may add up to {plan.further_trials} more." if plan.further_trials else ""
        lines.append(f"The {len(plan.trials)} trials take {share:.0%} of the FLOPs.{more}")
    if plan.controls:
        labels = ", ".join(dict.fromkeys(label for run in plan.controls for label in run.evaluations))
        lines.append(f"The {len(plan.controls)} control(s) learn nothing, and are scored on {labels}.")
    if plan.peak_tflops:
        shares = [run.utilisation for run in runs if run.utilisation]
        least, most = f"{min(shares):.0%}", f"{max(shares):.0%}"
        assumed = least if least == most else f"{least} to {most}"
        lines.append(f"Hours assume {assumed} of {plan.peak_tflops:g} TFLOP/s a GPU.")
    else:
        lines.append("For hours, give --cluster a profile with peak_tflops.")
    if evaluations := sum(len(run.evaluations) for run in runs):
        lines.append(f"The costs leave out {evaluations} evaluation job(s).")
    for axis, differences in plan.differences.items():
        if differences:
            lines.append(f"\nWhat differs between the {axis}:")
        for key, row in differences.items():
            texts = {
                label: each if isinstance(each, str) else json.dumps(each) for label, each in row.items()
            }
            entries = [text if text == label else f"{label}={text}" for label, text in texts.items()]
            lines.append(f"  {key}: {'  '.join(entries)}")
    if plan.tuned:
        lines.append("\nWhat is tuned, and replaces the value above or in the file:")
    for objective, values in plan.tuned.items():
        lines.append(
            f"  {objective}: {'  '.join(f'{key}={json.dumps(each)}' for key, each in values.items())}"
        )
    for size, keys in plan.carried.items():
        lines.append(f"  {size} takes {', '.join(keys)} from the trials at tune.size.")
    lines += [f"\n{caution}" for caution in plan.unexportable]
    lines += _unearned_verdicts(plan) + _unchecked_laws(plan)
    return "\n".join([*lines, *(f"\nwarning: {warning}" for warning in plan.warnings)])


def _unearned_verdicts(plan: "Plan") -> list[str]:
    """Give each reason once, with all the scales at which it holds, and then its remedy."""
    by_remedy: dict[str, dict[str, list[Unearned]]] = {}
    for each in plan.unearned:
        obstacle = each.obstacle
        # The other remedies are edits, which cost nothing before the study has begun.
        is_priced = obstacle.cause in ("seeds", "rules")
        remedy = f"{obstacle.remedy} {obstacle.price}" if is_priced else obstacle.remedy
        by_remedy.setdefault(remedy, {}).setdefault(obstacle.reason, []).append(each)
    lines = ["\nVerdicts that this design cannot earn:"] if by_remedy else []
    for remedy, by_reason in by_remedy.items():
        for reason, unearned in by_reason.items():
            scales = ", ".join(dict.fromkeys(each.scale for each in unearned))
            labels = ", ".join(dict.fromkeys(label for each in unearned for label in each.evaluations))
            lines.append(f"  At {scales}, on {labels}: {reason}")
        lines.append(f"    {remedy}")
    return lines


def _unchecked_laws(plan: "Plan") -> list[str]:
    by_need: dict[str, list[str]] = {}
    for label, need in plan.unchecked_laws.items():
        by_need.setdefault(need, []).append(label)
    lines = ["\nLaws that cannot be extrapolated, since nothing would check their form:"] if by_need else []
    for need, labels in by_need.items():
        lines.append(f"  On {', '.join(labels)}: that takes {need}.")
    return lines


def describe_status(study: "Study", states: Sequence["JobStatus"]) -> str:
    """Give each run a row with the state of its training and a count of its other jobs, and list problems."""
    from ambilm.studies.job_record import TRAIN

    by_run: dict[str, list[JobStatus]] = {}
    for each in states:
        by_run.setdefault(each.run, []).append(each)
    rows = [["run", "state", "step", "ETA", "job", "other jobs"]]
    for run, jobs in by_run.items():
        training = next((each for each in jobs if each.task == TRAIN), None)
        counts = Counter(each.state for each in jobs if each is not training)
        others = ", ".join(f"{count} {state}" for state, count in counts.items())
        rows.append([run, *(_progress(training) if training else [""] * 4), others])
    problems = []
    for each in states:
        if each.state in _PROBLEMS or (each.state == "held" and each.task != TRAIN):
            problems += ["", f"{each.run} {each.task}: {each.detail}"]
            if each.log and each.state != "changed":
                problems.append(f"  log: {each.log}")
    return "\n".join([f"{study.name} in {study.folder}", _align(rows, numbers=range(2, 5)), *problems])


def describe_table(table: "Table") -> str:
    """Lay out a report's table, with the sentence that says what its "±" is."""
    rows = _align(table.texts() + table.footer(), numbers=range(2, 2 + len(table.headings)))
    return f"{rows}\n\n{textwrap.fill(table.legend, 100)}"


def describe_answers(report: "Report") -> str:
    """A paragraph for each, with a blank line after it."""
    texts = [f"{title}. {answer}" for title, answer in report.answers.items()]
    return "".join(
        f"{textwrap.fill(text, 100, subsequent_indent='  ', break_on_hyphens=False)}\n\n" for text in texts
    )


def _progress(training: "JobStatus") -> list[str]:
    is_explained = training.detail and training.state not in _PROBLEMS
    return [
        f"{training.state} ({training.detail})" if is_explained else training.state,
        f"{training.step:,}/{training.steps:,}" if training.steps else "",
        "" if training.eta is None else duration(training.eta),
        training.slurm_id or "",
    ]


def _layout(run: "PlannedRun") -> str:
    parallel = run.parallel
    replicas = run.ranks // (parallel["tensor"] * parallel["pipeline"])
    switches = "".join(f", {name}" for name in ("sequence", "recompute", "offload") if parallel[name])
    return (
        f"{run.nodes} node(s): TP{parallel['tensor']} × PP{parallel['pipeline']} × DP{replicas}, "
        f"ZeRO {parallel['zero']}{switches}, micro-batch {run.micro_batch}"
    )


def _align(rows: Sequence[Sequence[str]], numbers: range) -> str:
    """The columns at the indices `numbers` are right-aligned. Those with only a heading are left out."""
    padded = []
    for index, column in enumerate(zip(*rows, strict=True)):
        if any(column[1:]):
            pad, width = str.rjust if index in numbers else str.ljust, max(map(len, column))
            padded.append([pad(text, width) for text in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
