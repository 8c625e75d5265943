"""A result's files: what they keep, what they survive, and what reading them costs."""

import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ambilm import Metric, UserError, status
from ambilm.records.provenance import Provenance, Wanted
from ambilm.records.result import ITEMS_KEY, Result, move_result
from ambilm.runs.folder import Run
from tests.records.samples import result_of, store
from tests.studies.samples import make_study, pretend_submitted, pretend_trained


def loss_on(documents, seed=0, name="perplexity", **fields):
    """A result with as much in it as a perplexity's: two sums, two counts and two ids for each document."""
    rng, metrics = np.random.default_rng(seed), {}
    for metric in ("loss", "bits_per_byte"):
        counts = rng.integers(1, 4000, documents)
        mean = Metric.mean(counts * rng.uniform(2, 4, documents), counts, higher_is_better=False)
        items = replace(mean.item_scores, ids=rng.integers(2**32, size=documents))
        metrics[metric] = replace(mean, item_scores=items)
    return result_of(name, 10, metrics, **fields)


def is_whole(found, result):
    totals = (each.item_scores("loss").totals for each in (found, result))
    return found == result and np.array_equal(*totals)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(count):
    """Stop at that change to the disk. As after SIGKILL, no later change happens, not even a clean-up."""
    calls = itertools.count(1)

    def dying(original):
        def change(path, *arguments, **keywords):
            if next(calls) >= count:
                raise Killed
            return original(path, *arguments, **keywords)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for method in ("write_bytes", "replace", "rename", "unlink", "mkdir"):
            patch.setattr(Path, method, dying(getattr(Path, method)))
        yield


@pytest.mark.parametrize("old_format", [1, 2])
def test_a_kill_at_any_point_of_a_write_leaves_the_old_result_or_the_new(tmp_path, old_format):
    old, new, seen = loss_on(50, version="0.1.0"), loss_on(50, seed=1), []
    for count in itertools.count(1):
        (run := Run(tmp_path / str(count))).path.mkdir()
        if old_format == 1:
            store(run, old.name, 10, old.as_dict() | {"format": 1})
        else:
            run.record_evaluation(old)
        with contextlib.suppress(Killed), killed_at(count):
            run.record_evaluation(new)
            break
        [found] = run.evaluations()
        assert is_whole(found, old) or is_whole(found, new)
        seen.append(found == new)
    assert set(seen) == {False, True} and is_whole(run.evaluation(new.name, 10), new)
    assert sorted(file.suffix for file in run.results.iterdir()) == [".json", ".npz"]


def test_a_kill_at_any_point_of_a_move_leaves_the_result_whole_in_one_place(tmp_path):
    result, places = loss_on(50), set()
    for count in itertools.count(1):
        (folder := tmp_path / str(count)).mkdir()
        result.write(folder / "a.json")
        with contextlib.suppress(Killed), killed_at(count):
            move_result(folder / "a.json", folder / "replaced")
            break
        [file] = folder.rglob("*.json")
        assert is_whole(Result.read(file), result)
        places.add(file.parent == folder)
    assert places == {False, True} and [path.name for path in folder.iterdir()] == ["replaced"]


def test_results_of_one_name_that_are_moved_aside_each_keep_their_own_scores(tmp_path):
    run, results = Run(tmp_path), [loss_on(20, seed) for seed in (0, 1, 0)]
    neighbour = loss_on(20, seed=2, name="perplexity-step-10.b")
    run.record_evaluation(neighbour)
    moved = []
    for result in results:
        run.record_evaluation(result)
        moved.append(run.retire_result("perplexity", 10))
    assert all(is_whole(Result.read(file), result) for file, result in zip(moved, results, strict=True))
    assert is_whole(*run.evaluations(), neighbour)


def test_missing_or_damaged_item_scores_are_named_and_no_pickle_is_loaded(tmp_path):
    loss_on(50).write(file := tmp_path / "a.json")
    [items] = tmp_path.glob("*.npz")
    content, pickled = items.read_bytes(), io.BytesIO()
    np.savez(pickled, *[np.array([{"a": 1}], object)] * 6)
    flipped = content[:300] + bytes([content[300] ^ 1]) + content[301:]
    for damaged in (b"", content[:-40], flipped, pickled.getvalue()):
        items.write_bytes(damaged)
        with pytest.raises(UserError, match="item scores of loss in 'perplexity' are damaged"):
            Result.read(file).item_scores("loss")
    items.unlink()
    with pytest.raises(UserError, match=f"{items.name}, which is missing"):
        Result.read(file).item_scores("loss")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "has format 3, but this ambilm reads up to 2"),
        ({"metrics": {}}, "some of its `metrics` are missing"),
        ({"metrics": {"loss": "low"}}, "`metrics.loss` has a bad value"),
        ({"provenance": []}, "`provenance` is not an object"),
        ({ITEMS_KEY: {"metrics": {}, "file": "../other.npz"}}, "`packed_scores.file` has a bad value"),
    ],
)
def test_a_damaged_header_is_named(tmp_path, changes, message):
    (file := tmp_path / "a.json").write_text(json.dumps(loss_on(3).as_dict() | changes))
    with pytest.raises(UserError, match=message):
        Result.read(file)


MADE = Provenance("weights", {"data": "bytes"}, {"limit": 5}, 1)


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        (MADE, None),
        (replace(MADE, weights=None, inputs={"data": None}), None),
        (replace(MADE, settings={}), "settings"),
        (replace(MADE, inputs={}), "settings"),
        (replace(MADE, revision=2), "method"),
        (replace(MADE, weights="others"), "weights"),
        (replace(MADE, inputs={"data": "others"}), "input"),
    ],
)
def test_a_result_stands_unless_something_that_is_known_differs(now, cause):
    result = loss_on(3, provenance=MADE)
    stale = result.why_stale(Wanted("perplexity", now))
    assert (stale and stale.cause) == cause
    assert result.why_stale(Wanted("infill", now)).cause == "evaluation"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """By format, a run with one result of 1.5 million documents."""
    result, runs = loss_on(1_500_000, in_study=True), {n: Run(tmp_path_factory.mktemp("run")) for n in (1, 2)}
    store(runs[1], result.name, 10, result.as_dict() | {"format": 1})
    runs[2].record_evaluation(result)
    return runs


@pytest.mark.parametrize("format", [1, 2])
def test_reading_a_header_reads_no_item_scores(large, format):
    large[format].evaluations()  # the first call builds the parser
    tracemalloc.start()
    try:
        [result] = large[format].evaluations()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000 and len(result.item_scores("loss").counts) == 1_500_000


def test_status_holds_less_than_the_item_scores_of_even_small_results(tmp_path):
    labels = [f"p{index}" for index in range(8)]
    study = make_study(tmp_path, evaluations=[{label: {"method": "perplexity"}} for label in labels])
    [cell] = study.cells
    pretend_trained(study, cell)
    for label in labels:
        pretend_submitted(study, cell, label)
        cell.run.record_evaluation(loss_on(2800, name=label, evaluation="perplexity"))
    assert {each.state for each in status(study)} == {"done"}
    tracemalloc.start()
    try:
        status(study)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.8 * sum(file.stat().st_size for file in cell.run.results.iterdir())


_STATUS = """
import sys, ambilm
assert [each.state for each in ambilm.status(ambilm.load_study(sys.argv[1]))] == ["done"] * 60
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.parametrize("format", [1, 2])
def test_the_status_of_thirty_large_results_takes_under_300_megabytes(large, tmp_path, format):
    study = make_study(tmp_path, seeds=list(range(30)), evaluations=["perplexity"])
    assert sum(file.stat().st_size for file in large[format].results.iterdir()) > 40e6
    for cell in study.cells:
        pretend_trained(study, cell)
        pretend_submitted(study, cell, "perplexity")
        cell.run.results.mkdir()
        for file in large[format].results.iterdir():
            os.link(file, cell.run.results / file.name)
    kilobytes = subprocess.check_output([sys.executable, "-c", _STATUS, tmp_path / "study.yaml"])
    assert int(kilobytes) < 300_000
