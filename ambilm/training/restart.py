"""Where a run that already has checkpoints goes on from. Nothing here imports torch.

Usually that is its newest checkpoint. But weights whose rate has decayed are a poor start for more training,
so a run whose budget grows goes back to the end of its plateau. What came after stays as a run of its own.
"""

import itertools
import shutil

from ambilm.errors import UserError
from ambilm.optimizers.config import optimizer_from
from ambilm.runs import tracking
from ambilm.runs.checkpoints import (
    Checkpoint,
    checkpoint_path,
    checkpoint_paths,
    complete_checkpoints,
    has_saved_before,
    last_saved,
)
from ambilm.runs.folder import Run

_UNFINISHED = ".unfinished"


def plateau_step(run: Run, steps: int) -> int | None:
    """The step that a budget of `steps` takes the run back to, if any. 0 is the checkpoint it forked from."""
    record = last_saved(run)
    if record is None or record.data is None or steps <= record.total_steps:
        return None
    optimizer = optimizer_from(record.config.values["optimizer"])
    if optimizer.schedule != "wsd" or record.step <= (end := optimizer.decay_start(record.total_steps)):
        return None
    if any(each.step == end and each.resumable for each in complete_checkpoints(run)):
        return end
    if record.fork_step >= max(end, 1):
        return 0
    if end:
        raise UserError(
            f"To train longer, {run.path} must go back to step {end}, where its rate began to decay. That "
            "checkpoint is gone or has no optimizer state. Put it back, or start a new run with init_from."
        )
    return None


def checkpoints_up_to(run: Run, plateau: int | None) -> list[Checkpoint]:
    """The complete ones that the run keeps when it goes back to `plateau`, or all if it does not."""
    return [each for each in complete_checkpoints(run) if plateau is None or each.step <= plateau]


def restart_point(run: Run, steps: int, plateau: int | None) -> Checkpoint | None:
    """The checkpoint to go on from, or None for a run that has yet to save one of its own."""
    found = checkpoints_up_to(run, plateau)
    if found and not (newest := found[-1]).resumable and newest.record.finished and newest.step != steps:
        raise UserError(
            f"{newest.path} has been cleared of its optimizer state, so it cannot train on. Start a new run "
            f"from its weights with init_from={run.path}."
        )
    if plateau is None and not checkpoint_paths(run) and has_saved_before(run):
        raise UserError(
            f"{run.path} has saved before, but {run.checkpoints} is now empty or gone. Put a checkpoint "
            "back, or train in another folder. Nothing was changed."
        )
    return found[-1] if found else None


def keep_shorter_run(run: Run, plateau: int) -> Run:
    """Move all that followed the `plateau` into a run of its own. A second call completes a killed one."""
    record = last_saved(run)
    assert record
    first = run.earlier(record.total_steps).path  # a budget can be reached twice, and then gets a number
    candidates = (Run(first.with_name(f"{first.name}-{n}") if n > 1 else first) for n in itertools.count(1))
    kept = next(each for each in candidates if not each.path.exists() or _is_half_made(each, record.step))
    kept.checkpoints.mkdir(parents=True, exist_ok=True)
    (kept.path / _UNFINISHED).touch()
    shutil.copytree(run.path / "tokenizer", kept.path / "tokenizer", dirs_exist_ok=True)
    for file in (run.metrics_file, run.config_file):
        shutil.copyfile(file, kept.path / file.name)
    tracking.hand_over(run, kept)
    run.move_results(plateau, kept.results)
    if run.saved_file.exists():
        run.saved_file.replace(kept.saved_file)
    for path in checkpoint_paths(run):  # the newest goes last, since it is what brings a second call here
        if path > checkpoint_path(run, plateau):
            path.rename(kept.checkpoints / path.name)
    (kept.path / _UNFINISHED).unlink()
    return kept


def _is_half_made(kept: Run, step: int) -> bool:
    return (kept.path / _UNFINISHED).exists() and not checkpoint_path(kept, step).exists()
