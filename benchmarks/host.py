"""The host's time for a training step, on a simulated H100 whose kernels take no time.

    .venv-cuda/bin/python benchmarks/host.py 125m hybpre --ranks 8 --baseline COMMIT

A card can go no faster than its host queues the work. Each side is a process with the real engine, as rank 0
of --ranks. The sides take steps in turn on the same rows, so both meet the same drift of the machine.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
WARM_UP = 3  # steps, of which the first may compile
DOCUMENT_LENGTH = 500  # the mean, in tokens


def take_steps(source: Path, arguments: argparse.Namespace, pipe: Connection) -> None:
    """In a side's process: take a step with the ambilm in `source` each time that the pipe asks for one."""
    sys.path.insert(0, str(source))
    from rehearsal.rows import SEQ_LEN, VOCAB_SIZE, made_up_rows

    from ambilm.models.fast.paths import describe
    from ambilm.runs.presets import load_config
    from simulator import counters
    from simulator.full_size import first_rank

    overrides = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in arguments.set)}
    config = load_config(arguments.size, arguments.objective, overrides=overrides)
    spec = config.model_spec(VOCAB_SIZE, SEQ_LEN)
    footprint = config.footprint(spec, SEQ_LEN, arguments.ranks, gpu=True)
    micro_batch = config.train.micro_batch or footprint.largest_micro_batch(79 * 2**30)
    config = config.model_copy(update={"train": config.train.model_copy(update={"micro_batch": micro_batch})})
    engine = first_rank(config, spec, arguments.ranks)
    share, steps = len(engine.lanes), WARM_UP + arguments.steps
    rows = made_up_rows(config.objective, share + steps, DOCUMENT_LENGTH)
    batches = [rows[step : step + share] for step in range(steps + 1)]
    pipe.send({"rows": share, "micro_batch": micro_batch, "fast_paths": describe(engine.fast)})

    for step in range(steps):
        pipe.recv()
        before = time.perf_counter(), time.process_time(), counters.launches(), counters.waits()
        if hasattr(engine, "prepare"):  # as the loop does. A baseline may make its batches within the step.
            engine.prepare(batches[step + 1], step + 1)
        engine.step(batches[step], step, 1e-4)
        training_thread = time.perf_counter() - before[0]
        if hasattr(engine, "prepare"):  # on a real card this is done while the host waits for the loss
            engine._batcher._thread.submit(int).result()
        pipe.send(
            {
                "step_ms": 1e3 * training_thread,
                "with_batches_ms": 1e3 * (time.perf_counter() - before[0]),
                "cpu_ms": 1e3 * (time.process_time() - before[1]),
                "launches": counters.launches() - before[2],
                "waits": counters.waits() - before[3],
            }
        )


def measure(sources: dict[str, Path], arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    sys.path.insert(0, str(ROOT))
    from simulator.library import environment

    os.environ.update(environment(values=False), OMP_NUM_THREADS="1")
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    for name, source in sources.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=take_steps, args=(source, arguments, theirs), daemon=True).start()
        theirs.close()
    for name, pipe in pipes.items():
        results[name] = pipe.recv()
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in sources}
    for _ in range(WARM_UP + arguments.steps):
        for name, pipe in pipes.items():
            pipe.send("step")
            steps[name].append(pipe.recv())
    for name, lines in steps.items():
        for key in lines[0]:
            results[name][key] = round(statistics.median(line[key] for line in lines[WARM_UP:]), 1)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", help="a preset or a config file")
    parser.add_argument("objective", help="a preset or a config file")
    parser.add_argument("--ranks", type=int, default=8, help="GPUs in the job (default: 8)")
    parser.add_argument("--steps", type=int, default=40, help="steps to take the median of (default: 40)")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    parser.add_argument("--baseline", metavar="COMMIT", help="also time this commit, and give the ratios")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"this": ROOT}
        if arguments.baseline:
            archive = subprocess.check_output(["git", "archive", arguments.baseline, "ambilm"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            sources["baseline"] = Path(scratch)
        results = measure(sources, arguments)
    if arguments.baseline:
        times = ("step_ms", "with_batches_ms", "cpu_ms")
        results["ratio"] = {key: round(results["this"][key] / results["baseline"][key], 2) for key in times}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
