"""Running a part in its own process, so that a crash, a hang or a broken CUDA context costs no other part."""

import gc
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from ambilm.distributed.device import claim_device
from ambilm.io.atomic import write_atomically
from checks.short_runs import Findings, Part, Setup

# Importing DeepSpeed touches the GPU, after which a forked process cannot use it.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
_CONTEXT.set_forkserver_preload(["ambilm.training.rank", "ambilm.inference.model"])
# How ambilm says that a fast path gave way to the plain one.
_FALLBACK = re.compile(r"warning: (going on without .*|.* uncompiled .*)")

Report = dict[str, Any]
"""What PART.json holds. A check's `ok` is null while it runs, and so is the part's."""


def run_part(name: str, part: Part, only: Collection[str], setup: Setup, out: Path, limit: float) -> bool:
    """Run the part's checks, or `only` those. If one takes the process down, a new one runs the rest."""
    log, began = out / f"{name}.log", time.monotonic()
    log.write_text("")
    checks: dict[str, Findings] = {}
    versions = {each: version(each) for each in ("torch", "deepspeed", "transformers")}
    report: Report = {"part": name, "ok": None, "tiny": setup.tiny, **versions, "checks": checks}

    def note(check: str, findings: Findings) -> None:
        checks[check] = findings
        report["seconds"] = round(time.monotonic() - began, 1)
        write_atomically(out / f"{name}.json", json.dumps(report, indent=1) + "\n")
        if findings["ok"] is not None:
            details = ", ".join(f"{key} {value}" for key, value in findings.items() if key != "ok")
            print(f"{'ok' if findings['ok'] else 'FAILED':8}{name}:{check}: {details}", flush=True)

    while True:
        current = None
        try:
            for check, findings in _messages(part, only, list(checks), setup, log, began + limit):
                if check is None:
                    report |= findings
                else:
                    note(check, findings)
                    current = check if findings["ok"] is None else None
            break
        except TimeoutError:
            error = f"the part's {limit:g} s ran out, so later checks did not run"
            note(current or "time", {"ok": False, "error": error})
            break
        except ChildProcessError as error:
            note(current or "process", {"ok": False, "error": f"{error}. See {log}"})
            if not current:
                break
    for check in only:
        if check not in checks:
            note(check, {"ok": False, "error": "it did not run, or the part has no such check"})
    report["ok"] = all(findings["ok"] for findings in checks.values())
    write_atomically(out / f"{name}.json", json.dumps(report, indent=1) + "\n")
    return bool(report["ok"])


def _messages(
    part: Part, only: Collection[str], done: Collection[str], setup: Setup, log: Path, deadline: float
) -> Iterator[tuple[str | None, Findings]]:
    """Start the process, and pass on what it finds. Neither it nor its descendants outlive this."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(theirs, part, only, done, setup, log))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (message := ours.recv()) is None:
                process.join(5)
                return
            yield message
        raise TimeoutError
    except EOFError:
        process.join(5)
        raise ChildProcessError(f"the process ended with code {process.exitcode}") from None
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.join()


def _work(
    pipe: Connection, part: Part, only: Collection[str], done: Collection[str], setup: Setup, log: Path
) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.set_inheritable(pipe.fileno(), False)  # or a child that outlived a crash would hide it
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # these runs belong on nobody's server
    on_gpu = claim_device().type == "cuda"
    if not (on_gpu or setup.tiny):
        sys.exit("The GPU is there, but torch cannot use it. Run `ambilm doctor`.")
    pipe.send((None, {"device": torch.cuda.get_device_name() if on_gpu else "CPU"}))
    gc.freeze()  # DeepSpeed collects garbage a dozen times as each engine starts
    for name, check in part(setup):
        if name in done or (only and name not in only):
            continue
        pipe.send((name, {"ok": None}))
        print(f"\n===== {name}", flush=True)
        began, start = time.monotonic(), log.stat().st_size
        try:
            findings = {"ok": True} | (check() or {})
        except (Exception, SystemExit) as error:  # race.py exits when a trainer dies
            traceback.print_exc()
            findings = {"ok": False, "error": f"{type(error).__name__}: {error}"[-1500:]}
        if on_gpu:  # after an illegal access this raises, which ends the process as it must
            torch.cuda.synchronize()
        if fallbacks := _FALLBACK.findall(log.read_bytes()[start:].decode(errors="replace")):
            findings |= {"ok": False, "fallbacks": fallbacks}
        pipe.send((name, findings | {"seconds": round(time.monotonic() - began, 1)}))
    pipe.send(None)
