"""Check ambilm on a machine with one GPU, and measure it beside transformers' Trainer.

    python benchmarks/gpu_check.py                        # every part
    python benchmarks/gpu_check.py kernels variants:mskbi # one part, and one check of another

Each part runs in its own process, and leaves PART.json and PART.log. docs/guides/gpus.md describes them.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from checks.parts import PARTS
from checks.runner import run_part
from checks.short_runs import Setup

from ambilm.distributed.device import describe_driver
from ambilm.errors import suggest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART[:CHECK]", help=", ".join(PARTS))
    out = os.environ.get("OUT") or "runs/gpu-check"
    parser.add_argument("--out", type=Path, default=out, help="default: $OUT, or else runs/gpu-check")
    parser.add_argument("--limit", type=float, default=470, help="seconds for each part (default: 470)")
    parser.add_argument("--tiny", action="store_true", help="tiny models, which a CPU can run too")
    parser.add_argument("--compile", action="store_true", help="take a GPU's fast paths on a CPU too")
    arguments = parser.parse_args()
    chosen: dict[str, list[str]] = {}
    for part, _, check in (each.partition(":") for each in arguments.parts or PARTS):
        if part not in PARTS:
            parser.error(f"there is no part '{part}'. {suggest(part, PARTS)}")
        chosen.setdefault(part, []).append(check)
    if not (arguments.tiny or torch.cuda.device_count()):
        parser.error(f"torch sees no GPU: {describe_driver()}. --tiny runs on a CPU.")

    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        setup = Setup(Path(scratch), arguments.tiny, True if arguments.compile else "auto")
        failed = [
            part
            for part, checks in chosen.items()
            if not run_part(
                part, PARTS[part], checks if all(checks) else [], setup, arguments.out, arguments.limit
            )
        ]
    print(f"{len(chosen) - len(failed)} of {len(chosen)} parts passed. The results are in {arguments.out}")
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
