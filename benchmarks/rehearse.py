"""Estimate a training step's speed and peak memory on H100s, without a GPU.

    python benchmarks/rehearse.py 1.3b nxtuni --ranks 32 --json

The real engine runs at full size on the meta device, as rank 0 of a fake process group, in the layout that
`ambilm plan` picks. docs/results/rehearsal.md gives the method and its limits.
"""

import argparse
import dataclasses
import json
import sys

import yaml
from rehearsal.scope import layout_to_rehearse

from ambilm.errors import AmbilmError
from ambilm.runs.presets import load_config, parse_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", help="a preset or a config file")
    parser.add_argument("objective", help="a preset or a config file")
    parser.add_argument("--ranks", type=int, default=8, help="GPUs, eight to a node (default: 8)")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    parser.add_argument("--document-length", type=int, default=500, help="the mean, in tokens (default: 500)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    if min(arguments.ranks, arguments.document_length) < 1:
        parser.error("--ranks and --document-length must be 1 or more")

    try:
        config = load_config(arguments.size, arguments.objective, overrides=parse_overrides(arguments.set))
        layout = layout_to_rehearse(config, arguments.ranks)
        from rehearsal.step import rehearse  # slow to import

        estimate = rehearse(config, layout, arguments.ranks, arguments.document_length)
    except AmbilmError as error:
        sys.exit(f"error: {error}")
    values = dataclasses.asdict(estimate)
    print(json.dumps(values) if arguments.json else yaml.safe_dump(values, sort_keys=False).rstrip())


if __name__ == "__main__":
    main()
