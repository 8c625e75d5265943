"""`doctor --cluster` on the login node: submit one short job, wait for it, and read what it left.

The job is planned and scripted as a study of one run, so it meets the profile's real container, mounts and
set-up. Nothing here imports torch.
"""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from ambilm.cluster import slurm
from ambilm.cluster.ending import explain_ending, last_attempt_in
from ambilm.cluster.job import JobFiles, JobId, Launch
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import check_image, check_slurm_accepts, check_syntax, render_script
from ambilm.diagnostics.check import Check, merged
from ambilm.errors import Interrupted, UserError
from ambilm.io.progress import Progress, say
from ambilm.io.units import in_bytes
from ambilm.io.yaml import dump_yaml
from ambilm.processes.signals import stop_requests
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.studies.config import AssumedCorpus
from ambilm.studies.graph import Study
from ambilm.studies.job_record import JobRecord
from ambilm.studies.planning.plan import PlannedRun, plan_run
from ambilm.studies.planning.resolve import resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import load_study

_STEPS = 12  # the first half warms up and compiles, and the second is timed
_MINUTES = 30  # a short job leaves the queue sooner
_SECONDS_BETWEEN_POLLS = 3.0
_SECONDS_FOR_FILES = 60.0  # NFS can take this long to show what a node wrote


def examine_cluster(
    cluster: Cluster, paths: Sequence[str | Path], uri: str | None, size: str | None, nodes: int | None
) -> list[Check]:
    """The job's folder is `runs/doctor-*`. Its script, logs and metrics stay there."""
    if nodes is not None and nodes < 1:
        raise UserError(f"--nodes must be at least 1, not {nodes}.")
    if not slurm.available():
        raise UserError("There is no sbatch here. Run this on the login node, or leave out --cluster.")
    limit = f"00:{_MINUTES}:00" if cluster.seconds > 60 * _MINUTES else cluster.time
    nodes = nodes or _default_nodes(cluster, size)
    cluster = cluster.model_copy(update={"nodes": nodes, "time": limit, "retries": 0})
    size = size or ("125m" if cluster.gpus_per_node else "tiny")

    folder = _new_folder()
    try:
        study = _study(folder, size, nodes * cluster.node_ranks)
        workloads = Workloads(study.config, needs_data=False, warn=False)  # the job writes its own corpus
        (run,) = resolve(study, study.cells, cluster, workloads).values()
        planned = plan_run(study, run, workloads, cluster)
        job = JobFiles(study.name, folder, JobId(run.cell.name, "train"))
        mounts = [Path(path).absolute() for path in paths if Path(path).exists()]
        command = ["ambilm.diagnostics.on_nodes", str(job.settings), str(run.cell.run.path)]
        launch = Launch(command, run.ranks, nodes, mounts, progress_file=run.cell.run.saved_file)
        script = render_script(job, launch, cluster)
        check_syntax(script)
        check_image(cluster)
        check_slurm_accepts([script])
    except BaseException:
        shutil.rmtree(folder)
        raise
    settings = {
        "run": run.config.model_dump(mode="json"),
        "corpus": study.config.assume.model_dump(),
        "paths": list(map(str, paths)),
        "tracking_uri": uri,
    }
    JobRecord().write(job)  # the folder is a study's, so that `plan` reads it
    job.settings.write_text(dump_yaml(settings))
    job.script.write_text(script)

    ending = _run(job, script, f"{size} on {nodes} node(s)")
    for bulky in (folder / "data", _run_of(job).checkpoints):
        shutil.rmtree(bulky, ignore_errors=True)
    files = sorted(job.log.parent.glob("rank-*.checks"))
    checks = merged(Check(**each) for file in files for each in json.loads(file.read_text()))
    if not _succeeded(job):
        return [*checks, _failure(job, ending)]
    warnings = dict.fromkeys(re.findall(r"^warning: (.*)", job.log.read_text(errors="replace"), re.M))
    return [
        *checks,
        *_beside_the_plan(job, planned, cluster),
        *(Check("training", True, each, warning=True) for each in warnings),
        Check("job", True, f"trained {size} for {_STEPS} steps on {nodes} node(s), and saved. See {job.log}"),
    ]


def _default_nodes(cluster: Cluster, size: str | None) -> int:
    """The profile's for a given size. Otherwise two, to try the network, unless it only ever uses one."""
    if isinstance(cluster.nodes, int):
        return cluster.nodes if size else min(cluster.nodes, 2)
    return cluster.nodes.get(size or "") or min(max(cluster.nodes.values(), default=1), 2)


def _new_folder() -> Path:
    """It is below the working folder, which every node must see, and only its owner can read it."""
    try:
        Path("runs").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("doctor-%Y%m%d-%H%M-"), dir="runs")).absolute()
    except OSError as error:
        raise UserError(
            f"Cannot write to {Path('runs').absolute()}: {error.strerror}. Run this in a folder that you "
            "share with the nodes."
        ) from None


def _study(folder: Path, size: str, ranks: int) -> Study:
    """One run at the preset's own batch, on a corpus of the shape that `plan` assumes."""
    config = load_config(size, data=str(folder / "data"), overrides={"train.steps": _STEPS})
    shape = AssumedCorpus(seq_len=64, vocab_size=2048) if size == "tiny" else AssumedCorpus()
    seq_len = min(shape.seq_len, config.model.max_positions or shape.seq_len)
    settings = {
        "train": {"steps": _STEPS, "global_batch": max(config.train.global_batch, ranks)},
        "train.log_every": 1,
        "train.validate_rows": 0,
        "tracking.enabled": False,
    }
    values = {
        "out": str(folder),
        "data": str(folder / "data"),
        "assume": {"seq_len": seq_len, "vocab_size": shape.vocab_size},
        "sizes": {"trial": size},
        "objectives": {config.objective.name: {}},
        "set": settings,
    }
    (folder / "doctor.yaml").write_text(dump_yaml(values))
    return load_study(folder / "doctor.yaml")


def _run(job: JobFiles, script: str, title: str) -> str:
    """Queue the job and wait for it. Return SLURM's last state, if it has one. Leaving early cancels it."""
    with stop_requests() as stop_requested:
        id = slurm.enqueue(script, [])
        try:
            say(f"Submitted job {id}, {title}. Ctrl-C cancels it. Its log will be {job.log}")
            ending = _wait(job, id, stop_requested)
        except BaseException:
            slurm.cancel([id])
            raise
    deadline = time.monotonic() + _SECONDS_FOR_FILES
    while ending == "COMPLETED" and not _succeeded(job) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    return ending


def _wait(job: JobFiles, id: str, stop_requested: Callable[[], bool]) -> str:
    shown, steps = "", 0
    with Progress("step", _STEPS) as progress:
        while not stop_requested():
            try:
                queued = slurm.look_up([id]).get(id)
                if not queued or queued.ended:
                    return queued.state if queued else ""
                news = f"Job {id} is {queued.state} ({queued.reason})".removesuffix(" (None)")
            except slurm.SlurmError as error:  # a busy controller must not cost a place in the queue
                news = f"warning: {error}"
            if news != shown:
                say(shown := news)
            if (done := len(_run_of(job).metrics())) > steps:
                progress.advance(done - steps)
                steps = done
            time.sleep(_SECONDS_BETWEEN_POLLS)
    raise Interrupted(f"Cancelled job {id}.")


def _run_of(job: JobFiles) -> Run:
    return Run(job.folder / job.id.run)


def _succeeded(job: JobFiles) -> bool:
    return _last_exit_code(job) == 0 and len(_run_of(job).metrics()) == _STEPS


def _last_exit_code(job: JobFiles) -> int | None:
    attempts = job.attempts()
    return attempts[-1].exit_code if attempts else None


def _failure(job: JobFiles, ending: str) -> Check:
    log = last_attempt_in(job.log)
    if log is None:
        detail = f"it ended ({ending or 'unknown'}) and left no log. Can the nodes write to {job.log}?"
        return Check("job", False, detail)
    cause = explain_ending(log, ending, _last_exit_code(job), _run_of(job).first_error()).reason
    return Check("job", False, f"{cause.rstrip('.')}. See {job.log}")


def _beside_the_plan(job: JobFiles, planned: PlannedRun, cluster: Cluster) -> list[Check]:
    lines = _run_of(job).metrics()
    timed = lines[_STEPS // 2 :]
    seconds = median(line["seconds_per_step"] for line in timed)
    speed = f"{seconds:.3g} s a step, {median(line['tokens_per_s'] for line in timed):,.0f} tokens/s"
    if "mfu" in timed[0]:
        speed += f", {median(line['mfu'] for line in timed):.0%} MFU"
    if planned.gpu_hours:
        speed += f"; `plan` assumes {planned.gpu_hours * 3600 / planned.ranks / planned.steps:.3g} s a step"
    else:
        speed += "; `plan` has no figure without the profile's peak_tflops"
    peak = lines[-1]["peak_memory"]
    memory = f"{in_bytes(peak)} at its peak on rank 0; `plan` expects {in_bytes(planned.memory)}"
    risky = bool(cluster.memory_gib) and peak > planned.memory  # layouts are then chosen by that figure
    if risky:
        memory += ". Layouts that it picks may not fit, so lower the profile's memory_gib"
    return [Check("speed", True, speed), Check("memory", True, memory, warning=risky)]
