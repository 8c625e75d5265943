"""Keeping a study within a site's limit on queued jobs.

Jobs wait as files in `jobs/.study/backlog/`. A small job, the feeder, queues as many as there is room for,
and then queues itself again to run when any job ends. It is all bash, because where ambilm lives in a
container, that container has no `sbatch`.
"""

import json
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from ambilm.cluster import slurm
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.studies.job import FORMAT, OWN, TUNE, Job, Receipt, in_queue
from ambilm.studies.study import Study
from ambilm.studies.tuning.grid import TRIAL

FEEDER = "feeder"
_SECONDS_FOR_FEEDER = 120

_BODY = """\
set -u
cd {jobs} || exit
PATH={slurm}:$PATH
# What SLURM told this job of itself would leak into the jobs that it submits.
for name in ${{!SLURM_@}} ${{!SQUEUE_@}}; do
    [[ $name == SLURM_CONF || $name == SLURM_CLUSTERS || $name == SLURM_JWT ]] || unset "$name"
done
[[ -z ${{SLURMD_NODENAME-}} ]] || unset CUDA_VISIBLE_DEVICES

id_of() {{ grep -hoPs '"slurm_id": "\\K[0-9]+' "$@"; }}
is_queued() {{ [[ $1 ]] && grep -qx "$1" <<< "$queued"; }}
submit() {{  # JOB OPTION...
    local id receipt={receipt}
    id=$(sbatch --parsable "${{@:2}}" "$1.sbatch") || return
    id=${{id##*[[:space:]]}} id=${{id%;*}} queued+=$'\\n'$id
    printf '%s\\n' "${{receipt/@ID@/$id}}" > "$1.draft" && mv "$1.draft" "$1.json"
}}
after_success() {{  # JOB 'NEEDED...' OPTION...   A job whose prerequisite has failed is dropped.
    local ids="" need id
    for need in $2; do
        id=$(id_of "$need.json")
        if is_queued "$id"; then ids+=:$id; elif [[ $(tail -n 1 "$need.exits") != 0 ]]; then return 0; fi
    done
    submit "$1" ${{ids:+--dependency=afterok$ids --kill-on-invalid-dep=yes}} "${{@:3}}"
}}
after_any() {{  # PREFIX JOB OPTION...   After the runs named PREFIX*, however they end.
    local ids="" id
    for id in $(id_of "./$1"*/*.json); do ! is_queued "$id" || ids+=:$id; done
    submit "$2" ${{ids:+--dependency=afterany$ids}} "${{@:3}}"
}}
after_all() {{ after_any "" "$@"; }}
after_trials() {{ after_any {trial} "$@"; }}

for pause in 5 30 120 300 give-up; do
    queued=$(squeue --noheader --array --user="$(id -un)" --format=%A) && break
    sleep $pause || exit
done
me=$(id_of {own}/{feeder}.json)
queued=$(grep -vx "$me" <<< "$queued")
for entry in {own}/backlog/*; do
    [[ -e $entry ]] || exit 0
    # Two places stay free: one for a feeder that runs, and one for the next, which it queues.
    if (($(grep -c . <<< "$queued") + 2 >= {limit})) || ! source "$entry"; then
        any=$(for id in $queued; do printf '?afterany:%s' "$id"; done)
        [[ $any ]] || exit 1  # the queue is empty, so waiting would not help
        for pause in 0 ${{SLURMD_NODENAME:+5 30 120}}; do  # a job can wait for a busy controller
            sleep $pause
            submit {own}/{feeder} "--dependency=${{any#?}}" {options} && exit
        done
        exit 1
    fi
    rm "$entry"
done
"""

# Ends the script of a job that has added to the backlog. Two feeders would queue a job twice.
_THEN_FEED = """\
while id=$(grep -oPs '"slurm_id": "\\K[0-9]+' {receipt}) &&
    [[ $(squeue --noheader --jobs="$id" --name={name} 2> /dev/null) ]]; do
    scancel --state=PENDING --quiet "$id"
    sleep 1
done
bash {script}
"""


def then_feed(study: Study) -> str:
    job = study.own_job(FEEDER)
    words = {"receipt": job.script_file.with_suffix(".json"), "name": job.name, "script": job.script_file}
    return _THEN_FEED.format(**{key: shlex.quote(str(word)) for key, word in words.items()})


def waiting(study: Study) -> set[Job]:
    """The jobs that have yet to be given to SLURM."""
    return set(_entries(study).values())


def remove(study: Study, jobs: Iterable[Job]) -> None:
    unwanted = set(jobs)
    for file, job in _entries(study).items():
        if job in unwanted:
            file.unlink(missing_ok=True)


def add(study: Study, job: Job, script: str, after: Sequence[Job] | None) -> None:
    """To start once the jobs `after` have succeeded. With None, once all that it follows have ended."""
    (folder := _folder(study)).mkdir(parents=True, exist_ok=True)
    call = (
        ["after_trials" if job.task == TUNE else "after_all", _base(job)]
        if after is None
        else ["after_success", _base(job), " ".join(map(_base, after))]
    )
    name = f"{time.time_ns()}@{job.run_name}@{job.task}"
    write_atomically(folder / name, shlex.join([*call, *slurm.options_of(script)]) + "\n")


def stop_feeder(study: Study) -> bool:
    """Two feeders would queue a job twice. A running one is waited for. Return whether there was one.

    The job that follows the trials feeds too.
    """
    jobs, deadline = [study.own_job(FEEDER), study.own_job(TUNE)], time.monotonic() + _SECONDS_FOR_FEEDER
    found = False
    while ids := list(in_queue(jobs).values()):
        if time.monotonic() > deadline:
            raise UserError(f"The job {ids[0]} is still queueing this study's jobs. Try again in a moment.")
        slurm.cancel(ids, only_pending=True)
        time.sleep(0.5)
        found = True
    return found


def write_feeder(study: Study, header: str, limit: int) -> None:
    job = study.own_job(FEEDER)
    receipt = {"format": FORMAT, **asdict(Receipt(slurm_id="@ID@", folder=str(study.folder)))}
    body = _BODY.format(
        jobs=shlex.quote(str(study.folder / "jobs")),
        slurm=shlex.quote(str(Path(shutil.which("sbatch") or "").parent)),
        receipt=shlex.quote(json.dumps(receipt)),
        own=OWN,
        feeder=FEEDER,
        trial=TRIAL,
        limit=limit,
        options=shlex.join(slurm.options_of(header)),
    )
    write_atomically(job.script_file, header + body)


def feed(study: Study) -> None:
    """Queue what there is room for now, and a feeder for the rest."""
    done = subprocess.run(["bash", study.own_job(FEEDER).script_file], capture_output=True, text=True)
    if done.returncode:
        raise UserError(
            f"{done.stderr.strip()}\n{len(waiting(study))} jobs are not queued. Submit again for them."
        )


def _entries(study: Study) -> dict[Path, Job]:
    names = {file: file.name.split("@") for file in _folder(study).glob("[0-9]*@*@*")}
    return {file: study.job_called(run, task) for file, (_, run, task) in names.items()}


def _folder(study: Study) -> Path:
    return study.folder / "jobs" / OWN / "backlog"


def _base(job: Job) -> str:
    return f"{job.run_name}/{job.task}"
