"""The sbatch script of a job. It stands alone: `sbatch FILE` by hand does what `submit` does."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ambilm.errors import Diverged, Interrupted, UserError
from ambilm.studies.cluster import Cluster, Container, asks_for_gpus, one_line
from ambilm.studies.job import ATTEMPT, TRAIN, Job

# Stopping every rank at the first exit would kill those still writing, and hide the exit code.
_SECONDS_FOR_STRAGGLERS = 300
# Training that stops this often with no new checkpoint has lost its data for good.
# Fine-tuning saves elsewhere, so its progress cannot be seen.
_MOST_STOPS = {True: 30, False: 1000}

_BODY = """\
exits={exits} stalls={stalls}
progress() {{ cksum {saved_file} 2> /dev/null || true; }}
before=$(progress)
finish() {{
    code=$?
    set +e
    echo $code >> "$exits"
    [[ $(progress) == "$before" ]] || : > "$stalls"  # an attempt that saved a checkpoint clears the count
    echo $code >> "$stalls"
    case $code in
        0 | {mistake} | {diverged}) exit $code ;;  # done, a mistake or diverged: another try would end alike
        {saved}) (($(wc -l < "$stalls") < {stops})) || exit $code ;;  # as before the time limit
        *) (($(tail -n {attempts} "$stalls" | grep -cvx {saved}) < {attempts})) || exit $code ;;
    esac
    # A job that was cancelled, or that SLURM is requeueing already, is no longer RUNNING.
    if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit $code
}}
trap finish EXIT
trap : TERM  # outlive the ranks, which save when they get it

echo "{attempt} $SLURM_JOB_ID at $(date)"
set -e
cd {folder}
{setup}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export SLURM_EXPORT_ENV=ALL  # or under SBATCH_EXPORT=NONE the ranks would get none of these variables
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
{launch}
"""


def render_script(job: Job, cluster: Cluster, nodes: int, mounts: Sequence[Path], saves: bool) -> str:
    """`mounts` must be seen inside a container. A job that `saves` is warned of its time limit."""
    body = _BODY.format(
        exits=shlex.quote(str(job.exits_file)),
        stalls=shlex.quote(str(job.stalls_file)),
        saved_file=shlex.quote(str(job.run.saved_file)),
        stops=_MOST_STOPS[job.task == TRAIN],
        mistake=UserError.exit_code,
        diverged=Diverged.exit_code,
        saved=Interrupted.exit_code,
        attempt=ATTEMPT,
        attempts=cluster.retries + 1,
        folder=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in cluster.setup),
        launch=" \\\n    ".join(shlex.join(words) for words in _srun_command(job, cluster, mounts) if words),
    )
    return render_header(job, cluster, nodes, saves) + body


def render_header(job: Job, cluster: Cluster, nodes: int, saves: bool) -> str:
    """The `#SBATCH` lines, and the blank line that ends them."""
    try:
        one_line(str(job.log))
    except ValueError as error:
        raise UserError(f"SLURM cannot write a log there: {error}. Change `out` in the study.") from None
    lines = "".join(f"#SBATCH {line}\n" for line in _directives(job, cluster, nodes, saves))
    return f"#!/bin/bash\n{lines}\n"


def check_syntax(script: str) -> None:
    """Refuse a script that bash cannot parse, which `sbatch --test-only` would not notice.

    Only the profile's `setup` lines can be at fault, since ambilm writes the rest.
    """
    result = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
    if result.returncode or result.stderr:
        raise UserError(f"The profile's `setup` lines are not valid bash: {result.stderr.strip()}")


def _directives(job: Job, cluster: Cluster, nodes: int, saves: bool) -> list[str]:
    extra = [directive.partition("=") for directive in cluster.directives]
    options = {
        "job-name": job.name,
        "partition": cluster.partition,
        "account": cluster.account,
        "time": cluster.time,
        "nodes": nodes,
        "ntasks-per-node": cluster.node_ranks,
        "gpus-per-node": None if any(map(asks_for_gpus, cluster.directives)) else cluster.gpus_per_node,
        "cpus-per-task": cluster.cpus_per_rank,
        "signal": f"USR1@{cluster.save_before}" if saves else None,
        "output": str(job.log).replace("%", "%%"),
        "open-mode": "append",
    }
    return [
        *(f"--{option}={shlex.quote(str(value))}" for option, value in options.items() if value),
        "--requeue",
        *(f"{option}={shlex.quote(value)}" if equals else option for option, equals, value in extra),
    ]


def _srun_command(job: Job, cluster: Cluster, mounts: Sequence[Path]) -> list[list[str]]:
    # Some versions of srun do not inherit the number of cores from sbatch.
    srun = ["srun", f"--cpus-per-task={cluster.cpus_per_rank}", "--kill-on-bad-exit=0"]
    python = cluster.python or ("python" if cluster.container else sys.executable)
    wrapper = (
        _container_arguments(cluster.container, bool(cluster.gpus_per_node), mounts)
        if cluster.container
        else []
    )
    return [[*srun, f"--wait={_SECONDS_FOR_STRAGGLERS}"], *wrapper, [python, "-m", *job.command()]]


def _container_arguments(container: Container, gpus: bool, paths: Sequence[Path]) -> list[list[str]]:
    """What stands between `srun` and the rank's command, as the words of each line of the script."""
    if container.runtime == "command":
        return [list(container.arguments)]
    here = Path.cwd()
    outermost: list[Path] = []
    for path in sorted({here, *(path.resolve() for path in paths), *paths}):  # a folder precedes its contents
        if not outermost or path.parts[: len(outermost[-1].parts)] != outermost[-1].parts:
            outermost.append(path)
    if unfit := [path for path in outermost if set(str(path)) & set(':,"')]:
        raise UserError(f'{container.runtime} cannot mount {unfit[0]}. Use a path without `:`, `,` or `"`.')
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
