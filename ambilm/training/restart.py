"""Where a run that already has checkpoints goes on from. Nothing here imports torch.

Usually that is its newest checkpoint. But weights whose rate has decayed are a poor start for more training,
so a run whose budget grows goes back to the end of its plateau. What came after stays as a run of its own.
"""

import itertools
import math
import shutil

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.optimizers.config import optimizer_from
from ambilm.records import migrate
from ambilm.runs import tracking
from ambilm.runs.checkpoints import Checkpoint, checkpoint_path, checkpoint_paths, last_saved, note_saved
from ambilm.runs.folder import Run
from ambilm.runs.saved import SavedWork, Version

_UNFINISHED = ".unfinished"


def plateau_step(run: Run, work: SavedWork, steps: int) -> int | None:
    """Find the step that a budget of `steps` takes the run back to, if any. 0 is the one it forked from."""
    record = work.last
    if record is None or record.data is None or steps <= record.total_steps:
        return None
    optimizer = optimizer_from(record.config.values["optimizer"])
    if optimizer.schedule != "wsd" or record.step <= (end := optimizer.decay_start(record.total_steps)):
        return None
    if work.can_resume_at(end):
        return end
    if record.fork_step >= max(end, 1):
        return 0
    if end:
        raise UserError(
            f"To train longer, {run.path} must go back to step {end}, where its rate began to decay. That "
            "checkpoint is gone or has no optimizer state. Put it back, or start a new run with init_from."
        )
    return None


def checkpoints_up_to(work: SavedWork, plateau: int | None) -> list[Checkpoint]:
    """List the complete checkpoints that a run keeps when it goes back to `plateau`. None keeps all."""
    return [each for each in work.checkpoints if plateau is None or each.step <= plateau]


def restart_point(run: Run, work: SavedWork, steps: int, plateau: int | None) -> Checkpoint | None:
    """Find the checkpoint to go on from, or None for a run that has yet to save one of its own."""
    found = checkpoints_up_to(work, plateau)
    if found and not (newest := found[-1]).resumable and newest.record.finished and newest.step != steps:
        raise UserError(
            f"{newest.path} has been cleared of its optimizer state, so it cannot train on. Start a new run "
            f"from its weights with init_from={run.path}."
        )
    has_saved = work.last or migrate.saved_without_a_record(run.results)
    if plateau is None and not work.has_checkpoint_folders and has_saved:
        raise UserError(
            f"{run.path} has saved before, but {run.checkpoints} is now empty or gone. Put a checkpoint "
            "back, or train in another folder. Nothing was changed."
        )
    return found[-1] if found else None


def keep_shorter_run(run: Run, plateau: int) -> Run:
    """Move all that followed the `plateau` into a run of its own. A second call completes a killed one."""
    return _set_aside(run, plateau)


def restore_version(run: Run, version: Version) -> Run | None:
    """Take a run back to where it stood under another budget. A second call completes a killed one.

    Whatever it has done since becomes a run of its own, which is returned.
    """
    kept, record = version.kept_in, version.record
    shared_step = _last_shared_step(run, kept) if kept else record.step
    last, last_line = last_saved(run), next(run.metrics_backwards(), {})
    furthest_step = max(last.step if last else 0, last_line.get("step", 0))
    set_aside = _set_aside(run, shared_step) if furthest_step > shared_step else None
    if kept:
        _bring_back(run, kept)
        return set_aside
    run.rewind_metrics(record.step)
    if checkpoint_path(run, record.step).is_dir():
        note_saved(run, checkpoint_path(run, record.step))
    record.config.write(run.config_file)  # last, since its budget is what brings a second call here
    return set_aside


def _last_shared_step(run: Run, kept: Run) -> int:
    """Two versions of a run have the same lines of metrics, clock readings and all, up to where they part."""
    step = 0
    for ours, theirs in zip(run.metrics(), kept.metrics(), strict=False):
        if ours != theirs:
            break
        step = ours["step"]
    return step


def _set_aside(run: Run, step: int) -> Run:
    """Move the checkpoints and results that follow `step` into a folder under `earlier/`."""
    last = last_saved(run)
    newest = last if last and last.step > step else None
    first = run.earlier(newest.total_steps if newest else run.record().steps).path
    # A budget can be reached twice, and then gets a number.
    candidates = (Run(first.with_name(f"{first.name}-{n}") if n > 1 else first) for n in itertools.count(1))
    newest_step = newest.step if newest else 0
    kept = next(each for each in candidates if not each.path.exists() or _is_half_made(each, newest_step))
    kept.checkpoints.mkdir(parents=True, exist_ok=True)
    (kept.path / _UNFINISHED).touch()
    shutil.copytree(run.path / "tokenizer", kept.path / "tokenizer", dirs_exist_ok=True)
    for file in (run.metrics_file, run.config_file):
        shutil.copyfile(file, kept.path / file.name)
    tracking.hand_over(run, kept)
    run.move_results(step, kept.results)
    if newest and run.saved_file.exists():
        run.saved_file.replace(kept.saved_file)
    for path in checkpoint_paths(run):  # the newest goes last, since it is what brings a second call here
        if path > checkpoint_path(run, step):
            path.rename(kept.checkpoints / path.name)
    (kept.path / _UNFINISHED).unlink()
    return kept


def _is_half_made(kept: Run, step: int) -> bool:
    return (kept.path / _UNFINISHED).exists() and not checkpoint_path(kept, step).exists()


def _bring_back(run: Run, kept: Run) -> None:
    """Undo `_set_aside`. The run must have nothing beyond the step at which the two parted."""
    for file in (run.metrics_file, run.config_file):
        write_atomically(file, (kept.path / file.name).read_bytes())
    tracking.hand_over(kept, run)
    for other in run.all_earlier():
        if other.path != kept.path:  # it may have been set aside with steps that both versions took
            _take_work(run, other, up_to=_last_shared_step(other, kept))
    _take_work(run, kept, up_to=math.inf)
    if kept.saved_file.exists():
        kept.saved_file.replace(run.saved_file)
    if _holds_only_copies(kept):
        shutil.rmtree(kept.path)


def _take_work(run: Run, source: Run, up_to: float) -> None:
    """Move the results and checkpoints of the steps `up_to` this one into the run."""
    source.move_results(0, run.results, up_to)
    run.checkpoints.mkdir(exist_ok=True)
    for path in checkpoint_paths(source):  # the newest goes last, since it is what brings a second call here
        step = int(path.name.rpartition("-")[2])
        if step <= up_to and not (run.checkpoints / path.name).exists():
            path.rename(run.checkpoints / path.name)


def _holds_only_copies(kept: Run) -> bool:
    """A user may have put something there, as fine-tuning that model would have."""
    copies = (kept.metrics_file, kept.config_file, kept.logs, kept.path / "tokenizer")
    for path in kept.path.iterdir():
        is_empty_folder = path.is_dir() and not any(path.iterdir())
        if not (path in copies or path.name.startswith(".") or is_empty_folder):
            return False
    return True
