"""Studies that earlier commits stored open whole, and go on. `write.py` says what the archives hold."""

import itertools
import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import ambilm
from ambilm.cluster import slurm as commands
from ambilm.errors import UserError
from ambilm.io import atomic
from ambilm.runs.folder import Run
from ambilm.runs.saved import SavedWork
from ambilm.studies.config import TRIAL_SEED
from ambilm.studies.job_record import JobRecord, recorded_jobs
from ambilm.training.restart import restore_version
from tests.studies.samples import AMBILM

FINISHED = ["lengthened", "tuned"]
QUEUED = [("9eeca77", "matched"), ("c5c86df", "budgets"), ("c5c86df", "tuning")]


def study(name):
    return ambilm.load_study(f"{name}.yaml")


def states(name):
    return [[each.run, each.task, each.state] for each in ambilm.status(study(name))]


def is_masked(run):
    """The releases scored such a run by a pseudo-likelihood that saw the rest of each word."""
    return "mskbi" in run


def with_outdated(states):
    """The states that a release gave, as they are now that its masked runs' scores are outdated."""
    return [
        [run, task, "outdated" if is_masked(run) and (task, state) == ("perplexity", "done") else state]
        for run, task, state in states
    ]


def outdated_jobs(states):
    return [(run, task) for run, task, state in with_outdated(states) if state == "outdated"]


def would_submit(name):
    return [(each.run, each.task) for each in ambilm.submit(study(name), dry_run=True)]


def assert_has_scores(name, expected):
    frame = ambilm.results(study(name))
    found = {(row.run, row.evaluation, row.metric): row.value for row in frame.itertuples()}
    assert expected and [[*key, found.get(tuple(key))] for *key, _ in expected] == expected


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def queue_as_stored(monkeypatch):
    """Have `squeue` answer as it did. The tests on the private cluster put the jobs back in a real queue."""

    def answer(rows):
        queue = {}
        for id, name, _ in rows:
            queue[id] = commands.Queued(name, "PENDING", "JobHeldUser")
        monkeypatch.setattr(commands, "look_up", lambda ids: {id: queue[id] for id in ids if id in queue})

    return answer


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_study_stays_finished_with_the_same_scores(stored, name):
    expected = stored("c5c86df")[name]
    before = contents(name)
    assert states(name) == with_outdated(expected["states"])
    assert would_submit(name) == outdated_jobs(expected["states"])
    assert_has_scores(name, expected["scores"])
    assert contents(name) == before


@pytest.mark.parametrize(("commit", "name"), QUEUED)
def test_a_half_way_study_knows_its_queued_jobs_and_its_scores(stored, queue_as_stored, commit, name):
    expected = stored(commit)[name]
    queue_as_stored(expected["queue"])
    before = contents(name)
    found = states(name)
    if commit == "9eeca77":  # it had no word for a job that is held
        found = [[run, task, state.replace("held", "waiting")] for run, task, state in found]
    # The run of `tuning` has yet to begin, and has its queued trials' seed. So it needs trials of today.
    anew = ["trial-s-nxtuni-lr0.001-anew", "trial-s-nxtuni-lr0.002-anew"] if name == "tuning" else []
    assert [each for each in found if each[0] not in anew] == with_outdated(expected["states"])
    assert would_submit(name) == [(run, "train") for run in anew] + outdated_jobs(expected["states"])
    if "scores" in expected:
        assert_has_scores(name, expected["scores"])
    assert contents(name) == before


def test_a_stored_matched_budget_still_guards_against_edits(stored):
    stored("c5c86df")
    file = Path("lengthened.yaml")
    file.write_text(file.read_text().replace('"match": "flops"', '"match": "tokens"'))
    with pytest.raises(UserError, match=r"ran with .*match=\"?'?nxtuni × 1, with a decay of 0.4 at 15"):
        ambilm.results(study("lengthened"))


def test_a_study_that_was_lengthened_can_go_back_and_forth(stored):
    expected = stored("c5c86df")["lengthened"]
    file = Path("lengthened.yaml")
    longer = file.read_text()
    for text, scores in ((longer.replace(": 15", ": 10"), "scores at 10 steps"), (longer, "scores")):
        file.write_text(text)
        assert ambilm.submit(study("lengthened"), only=["train"]) == []
        assert_has_scores("lengthened", expected[scores])


def test_a_kill_at_any_point_of_going_back_loses_nothing(stored, monkeypatch):
    stored("c5c86df")
    original = Run(Path("lengthened/s-nxtuni-s0").absolute())
    wanted = {10: SavedWork.read(original.earlier(10)).last, 15: SavedWork.read(original).last}
    lines = {10: original.earlier(10).metrics(), 15: original.metrics()}
    moves_left = [0]

    def mortal(move):
        def moved(*arguments):
            moves_left[0] -= 1
            if moves_left[0] == 0:
                raise KeyboardInterrupt
            return move(*arguments)

        return moved

    def go_back(run, steps):
        version = SavedWork.read(run).version_to_restore(steps)
        if version:
            restore_version(run, version)

    monkeypatch.setattr(Path, "rename", mortal(Path.rename))
    monkeypatch.setattr(Path, "replace", mortal(Path.replace))
    for fatal_move in itertools.count(1):
        run = Run(shutil.copytree(original.path, original.path.with_name(f"copy-{fatal_move}")))
        moves_left[0] = fatal_move
        with suppress(KeyboardInterrupt):
            go_back(run, 10)
            break
        for steps in (10, 15, 10):
            go_back(run, steps)
            work = SavedWork.read(run)
            assert work.last == wanted[steps] == work.checkpoints[-1].record, (fatal_move, steps)
            assert run.metrics() == lines[steps] and work.config.steps == steps
            assert [result.step for result in run.evaluations()] == [steps]
    assert fatal_move > 5


@pytest.mark.parametrize("content", ["", "[1]", '{"format": 1', "format: 1"])
@pytest.mark.parametrize("name", ["train.json", "train.yaml", "perplexity.yaml"])
def test_a_damaged_file_of_a_stored_job_is_named(stored, name, content):
    stored("c5c86df")
    Path("tuned/jobs/s-nxtuni-s0", name).write_text(content)
    with pytest.raises(UserError, match=name):
        ambilm.results(study("tuned"))


@pytest.mark.parametrize(("commit", "name"), [*QUEUED, ("c5c86df", "lengthened")])
def test_a_kill_while_records_are_rewritten_loses_nothing(stored, monkeypatch, commit, name):
    """A record is rewritten in the new format only when its job is cancelled or submitted."""
    stored(commit)
    files = [study(name).files(job) for job in recorded_jobs(Path(name).absolute())]
    before = [JobRecord.read(each) for each in files]

    def killed(_):
        raise KeyboardInterrupt

    for each, record in zip(files, before, strict=True):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(atomic, "sync", killed)
            record.write(each)
        assert JobRecord.read(each) == record
        record.write(each)
        assert json.loads(each.record.read_text())["format"] == 2 and JobRecord.read(each) == record


@pytest.mark.skipif(not shutil.which("unshare"), reason="a read-only mount needs unshare")
def test_a_read_only_folder_gives_its_status_and_its_report(stored, tmp_path):
    """Permissions would not stop root, so the folder is mounted read-only, in a namespace of its own."""
    expected = stored("c5c86df")["tuned"]
    script = 'mount --bind tuned tuned && mount -o remount,ro,bind tuned && ! touch tuned/a && exec "$@"'
    unshare = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")

    def run(*arguments):
        done = subprocess.run([*unshare, *AMBILM, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    found = json.loads(run("status", "tuned.yaml", "--json"))
    assert [[each["run"], each["task"], each["state"]] for each in found] == expected["states"]
    run("report", "tuned.yaml", "--out", "elsewhere")
    assert repr(expected["scores"][0][-1]) in (tmp_path / "elsewhere/scores.csv").read_text()


def put_back_in_the_queue(slurm, folder, rows):
    """Queue the stored scripts as they were queued, and give the stored receipts their new ids."""
    ids = {}
    for old, name, dependency in rows:
        stem = folder / "jobs" / name.partition("/")[2]
        after = re.sub(r"\d+", lambda match: ids[match[0]], dependency.replace("(unfulfilled)", ""))
        options = [] if dependency == "(null)" else [f"--dependency={after}"]
        ids[old] = slurm.run("sbatch", "--parsable", *options, f"{stem}.sbatch").stdout.strip()
        receipt = Path(f"{stem}.json")
        receipt.write_text(receipt.read_text().replace(f'"{old}"', f'"{ids[old]}"'))
    return ids


def release_until_the_queue_is_empty(slurm):
    """The stored profiles hold every job, also those that are queued later."""

    def release():
        for id, (_, reason) in slurm.queue().items():
            if reason.startswith("JobHeld"):
                slurm.run("scontrol", "release", id, code=None)

    slurm.drain(meanwhile=release)


@pytest.mark.parametrize(("commit", "name"), QUEUED)
def test_queued_jobs_go_on_and_none_is_queued_twice(slurm, stored, tmp_path, commit, name):
    expected = stored(commit)[name]
    ids = put_back_in_the_queue(slurm, tmp_path / name, expected["queue"])

    def run(command):
        arguments = (command, f"{name}.yaml", f"--cluster={name}-profile.yaml", "--json")
        return json.loads(slurm.run(*AMBILM, *arguments, cwd=tmp_path).stdout)

    if name != "tuning":  # there `submit` would replace the stored job that follows the trials
        again = run("submit")
        assert [(each["run"], each["task"]) for each in again] == outdated_jobs(expected["states"])
        assert again or slurm.queue().keys() == set(ids.values())
    release_until_the_queue_is_empty(slurm)
    assert {each["state"] for each in run("status")} <= {"done", "not applicable"} and run("submit") == []
    assert {file.read_text() for file in tmp_path.glob(f"{name}/jobs/s-*/*.exits")} == {"0\n"}
    if name == "tuning":
        choices = json.loads((tmp_path / "tuning/choices.json").read_text())["objectives"]
        seeds = {label: choice["config"]["train"]["seed"] for label, choice in choices.items()}
        assert seeds == {"nxtuni under 0.1.0": 0, "nxtuni": TRIAL_SEED}
        rate = Run(tmp_path / "tuning/s-nxtuni-s0").record().optimizer.lr
        assert rate == choices["nxtuni"]["values"]["optimizer.lr"] == 4e-3
    else:
        assert_has_scores(name, [score for score in expected["scores"] if not is_masked(score[0])])


def test_a_stored_backlog_takes_more_jobs_and_can_be_cancelled(slurm, stored, tmp_path):
    expected = stored("c5c86df")["budgets"]
    ids = put_back_in_the_queue(slurm, tmp_path / "budgets", expected["queue"])
    file = Path("budgets.yaml")
    file.write_text(file.read_text().replace('"evaluations": {', '"evaluations": {"more": "perplexity",'))
    Path("roomy.yaml").write_text('{"time": "00:30:00", "directives": ["--hold"], "max_jobs": 20}')

    def run(command):
        arguments = (command, file, "--cluster=roomy.yaml", "--json")
        return json.loads(slurm.run(*AMBILM, *arguments, cwd=tmp_path).stdout)

    assert [each["task"] for each in run("submit")] == ["more", "more"]
    held = [each for each in run("status") if each["state"] == "held"]
    assert held[0]["slurm_id"] == ids[expected["queue"][0][0]]
    names = slurm.run("squeue", "--noheader", "--format=%j").stdout.split()
    assert sorted(names) == sorted(
        ["budgets/.study/report", *(f"budgets/{j['run']}/{j['task']}" for j in held)]
    )
    assert len(run("cancel")) == len(held) == 5 and not slurm.queue()
