"""The sbatch script of a job. It stands alone: `sbatch FILE` by hand does what `submit` does."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ambilm.cluster import slurm
from ambilm.cluster.job import ATTEMPT, JobFiles, Launch
from ambilm.cluster.profile import Cluster, Container, asks_for_gpus, one_line
from ambilm.errors import UserError

# Stopping every rank at the first exit would kill those still writing, and hide the exit code.
_SECONDS_FOR_STRAGGLERS = 300
# A job that stops this often with no new checkpoint has lost its data for good.
_MOST_STOPS = 30
_MOST_STOPS_WITH_UNSEEN_PROGRESS = 1000


def render_script(files: JobFiles, launch: Launch, cluster: Cluster) -> str:
    """Write out the whole script: its requests, the functions of job.sh, the set-up and the `srun`."""
    if launch.nodes is None:
        cluster = cluster.for_evaluation(launch.ranks)
    most_stops = _MOST_STOPS if launch.progress_file else _MOST_STOPS_WITH_UNSEEN_PROGRESS
    supervised = (files.exits, files.stalls, launch.progress_file or "", most_stops, cluster.retries + 1)
    srun = _srun_command(launch.command, cluster, [files.folder, *launch.mounts])
    lines = [
        shell_code("job.sh"),
        shlex.join(["supervise", *map(str, supervised)]),
        f'echo "{ATTEMPT} $SLURM_JOB_ID at $(date)"',
        "set -e",
        shlex.join(["cd", str(Path.cwd())]),
        *cluster.setup,
        "export_rendezvous",
        " \\\n    ".join(shlex.join(words) for words in srun if words),
    ]
    return render_header(files, cluster, launch.nodes or 1, launch.saves) + "\n".join(lines) + "\n"


def shell_code(name: str) -> str:
    """Read one of this package's shell files, to be copied into a script."""
    return Path(__file__).with_name(name).read_text()


def render_header(files: JobFiles, cluster: Cluster, nodes: int = 1, saves: bool = False) -> str:
    """Write the `#SBATCH` lines, and the blank line that ends them."""
    try:
        one_line(str(files.log))
    except ValueError as error:
        raise UserError(f"SLURM cannot write a log there: {error}. Change `out` in the study.") from None
    lines = "".join(f"#SBATCH {line}\n" for line in _directives(files, cluster, nodes, saves))
    return f"#!/bin/bash\n{lines}\n"


def check_image(cluster: Cluster) -> None:
    """Refuse a profile whose container image is a file that does not exist."""
    image = cluster.container and cluster.container.image
    if image and image.endswith((".sif", ".sqsh")) and "://" not in image and not Path(image).is_file():
        raise UserError(f"The profile's image {image} does not exist.")


def check_slurm_accepts(scripts: Sequence[str]) -> None:
    if not slurm.available():
        raise UserError(
            "There is no sbatch here. Submit from the cluster's login node, or leave out --cluster."
        )
    slurm.check_requests(scripts)


def check_syntax(script: str) -> None:
    """Refuse a script that bash cannot parse, which `sbatch --test-only` would not notice.

    Only the profile's `setup` lines can be at fault, since ambilm writes the rest.
    """
    result = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
    if result.returncode or result.stderr:
        raise UserError(f"The profile's `setup` lines are not valid bash: {result.stderr.strip()}")


def _directives(files: JobFiles, cluster: Cluster, nodes: int, saves: bool) -> list[str]:
    extra = [directive.partition("=") for directive in cluster.directives]
    options = {
        "job-name": files.name,
        "partition": cluster.partition,
        "account": cluster.account,
        "time": cluster.time,
        "nodes": nodes,
        "ntasks-per-node": cluster.node_ranks,
        "gpus-per-node": None if any(map(asks_for_gpus, cluster.directives)) else cluster.gpus_per_node,
        "cpus-per-task": cluster.rank_cpus,
        "signal": f"USR1@{cluster.save_before}" if saves else None,
        "output": str(files.log).replace("%", "%%"),
        "open-mode": "append",
    }
    return [
        *(f"--{option}={shlex.quote(str(value))}" for option, value in options.items() if value),
        "--requeue",
        *(f"{option}={shlex.quote(value)}" if equals else option for option, equals, value in extra),
    ]


def _srun_command(command: Sequence[str], cluster: Cluster, mounts: Sequence[Path]) -> list[list[str]]:
    # Some versions of srun do not inherit the number of cores from sbatch.
    srun = ["srun", f"--cpus-per-task={cluster.rank_cpus}", "--kill-on-bad-exit=0"]
    python = cluster.python or ("python" if cluster.container else sys.executable)
    wrapper = []
    if cluster.container:
        wrapper = _container_arguments(cluster.container, bool(cluster.gpus_per_node), mounts)
    return [[*srun, f"--wait={_SECONDS_FOR_STRAGGLERS}"], *wrapper, [python, "-m", *command]]


def _container_arguments(container: Container, gpus: bool, paths: Sequence[Path]) -> list[list[str]]:
    """List what stands between `srun` and the rank's command, as the words of each line of the script."""
    if container.runtime == "command":
        return [list(container.arguments)]
    here = Path.cwd()
    outermost: list[Path] = []
    for path in sorted({here, *(path.resolve() for path in paths), *paths}):  # a folder precedes its contents
        if not outermost or path.parts[: len(outermost[-1].parts)] != outermost[-1].parts:
            outermost.append(path)
    for path in outermost:
        if set(str(path)) & set(':,"'):
            raise UserError(f'{container.runtime} cannot mount {path}. Use a path without `:`, `,` or `"`.')
    mounts = ",".join([*(f"{path}:{path}" for path in outermost), *container.mounts])
    image, more = str(container.image), list(container.arguments)
    if container.runtime == "pyxis":
        return [
            [f"--container-image={image}"],
            [f"--container-mounts={mounts}"],
            [f"--container-workdir={here}"],
            more,
        ]
    apptainer = ["apptainer", "exec", "--nv"] if gpus else ["apptainer", "exec"]
    return [[*apptainer, "--pwd", str(here)], ["--bind", mounts], [*more, image]]
