"""Run a command, and every process that it starts, on simulated H100s."""

import argparse
import os

from simulator.library import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulator", description=__doc__)
    parser.add_argument("--gpus", type=int, default=1, help="how many the node has (default: 1)")
    parser.add_argument("--no-values", action="store_true", help="compute nothing, so that any size runs")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command or arguments.gpus < 1:
        parser.error("give a command, and at least one GPU")
    variables = environment(gpus=arguments.gpus, values=not arguments.no_values)
    os.execvpe(arguments.command[0], arguments.command, os.environ | variables)


if __name__ == "__main__":
    main()
