"""Properties of records on their way through `migrate`."""

import copy
import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ambilm import Metric, UserError
from ambilm.records import migrate
from ambilm.records.corpus_id import CorpusId
from ambilm.records.provenance import Provenance, Wanted
from ambilm.records.result import ITEMS_KEY, OWN_KEYS, Result
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.stats.items import ItemScores
from tests.compatibility.snapshots import RELEASED, SECOND_RELEASE
from tests.records.samples import result_of

NUMBERS = st.floats(-1e6, 1e6)
NAMES = st.text(max_size=8).filter(lambda name: not name.endswith("_stderr"))
# These are what `migrate.result_without_arrays` looks for, so a plugin's details must be able to hold them.
KEYS = st.sampled_from(["arrays", "metrics", ITEMS_KEY, "in_study"]) | st.text(max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | NUMBERS | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)
DETAILS = st.dictionaries(KEYS.filter(lambda key: key not in OWN_KEYS), JSON, max_size=2)


@st.composite
def metrics(draw):
    facts = {
        "higher_is_better": draw(st.none() | st.booleans()),
        "log_scale": draw(st.booleans()),
        "baseline": draw(st.none() | NUMBERS),
    }
    size, repeats = draw(st.integers(0, 4)), draw(st.integers(1, 2))
    if not size:
        return Metric(draw(NUMBERS), draw(st.none() | NUMBERS), **facts)

    def array(values, count):
        return np.array(draw(st.lists(values, min_size=count, max_size=count)))

    totals = array(draw(st.sampled_from([NUMBERS, st.integers(0, 2**40)])), repeats * size)
    ids = array(st.integers(0, 2**32 - 1), size)
    clusters = ids // 2**30 if draw(st.booleans()) else None
    items = ItemScores(totals.reshape(repeats, size), array(st.integers(1, 70_000), size), ids, clusters)
    items = replace(items, accuracy=draw(st.booleans()), pseudo=draw(st.booleans()))
    return Metric(items.values.mean(), draw(st.none() | NUMBERS), item_scores=items, **facts)


METRICS = st.dictionaries(NAMES, metrics(), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "record.json"


def assert_keeps(found, measured):
    assert list(found.metrics) == list(measured)
    for name, metric in measured.items():
        stored = found.metrics[name]
        assert (stored.value, stored.stderr) == (metric.value, metric.stderr)
        assert (stored.higher_is_better, stored.log_scale) == (metric.higher_is_better, metric.log_scale)
        assert (stored.baseline and stored.baseline.value) == metric.baseline
        assert stored.has_items == (metric.item_scores is not None)
        for key, value in asdict(metric.item_scores).items() if metric.item_scores else ():
            np.testing.assert_array_equal(getattr(found.item_scores(name), key), value)


@given(METRICS, DETAILS, st.booleans())
def test_a_result_survives_its_files_and_its_printed_form(file, measured, details, in_study):
    result = result_of("mine", 3, measured, details=details, in_study=in_study)
    result.write(file)
    printed = json.loads(json.dumps(result.as_dict()))
    assert migrate.result(printed) == printed
    for found in (Result.read(file), Result.from_dict(printed)):
        assert found == result and found.as_dict() == printed
        assert_keeps(found, measured)


@given(
    METRICS, DETAILS, st.sampled_from([None, "before", "after"]), st.sampled_from([2, None]), st.booleans()
)
def test_a_result_of_the_second_release_opens_whole_however_it_is_laid_out(
    file, measured, details, in_study, indent, sort_keys
):
    """A repeat by hand put `in_study` after the item scores, and `--json` printed one line."""
    result = result_of("mine", 3, measured, details=details, in_study=in_study == "before")
    stored = result.as_dict() | {"format": 1} | ({"in_study": True} if in_study else {})
    del stored["ambilm_version"]
    stored = dict(sorted(stored.items())) if sort_keys else stored
    file.write_text(json.dumps(stored, indent=indent) + "\n")
    untouched = copy.deepcopy(stored)
    assert migrate.result(migrate.result(stored)) == migrate.result(stored) and stored == untouched
    found = Result.read(file)
    assert found == replace(result, version="0.1.0", in_study=bool(in_study))
    assert_keeps(found, measured)


@given(
    st.dictionaries(
        st.sampled_from(["acc", "f1", "a/rmse", "pseudo_perplexity", "ter"]), st.none() | NUMBERS, min_size=1
    ),
    st.dictionaries(st.sampled_from(["limit", "shots"]), st.integers()),
)
def test_a_result_of_the_first_release_stands_for_its_settings_wherever_its_data_lies(values, settings):
    numbers = {
        key: n for name, value in values.items() for key, n in ((name, value), (f"{name}_stderr", 0.5))
    }
    stored = {"format": 1, "name": "a", "evaluation": "zeroshot", "model": "m", "step": 1, "kind": "exact"}
    result = Result.from_dict(stored | {"metrics": numbers, "settings": settings | {"data": "/gone"}})
    assert list(result.metrics) == list(values)
    for name, metric in result.metrics.items():
        assert math.isnan(metric.value) if values[name] is None else metric.value == values[name]
        assert metric.higher_is_better == metric.is_accuracy == (name in ("acc", "f1"))
        assert metric.log_scale == (name == "pseudo_perplexity") and metric.stderr == 0.5
    now = Provenance("weights", {"data": "bytes"}, settings, 1)
    assert result.why_stale(Wanted("zeroshot", now)) is None
    assert result.why_stale(Wanted("zeroshot", replace(now, settings={"seed": 1}))).cause == "settings"


@given(st.lists(st.tuples(st.binary(min_size=32, max_size=32), st.floats(1e-9, 1e9)), min_size=1, max_size=4))
def test_a_mix_that_was_spelled_out_equals_the_same_mix_today(mix):
    total = sum(weight for _, weight in mix)
    spelled = [f"corpus {digest.hex()[:16]} at {weight / total:.6g}" for digest, weight in mix]
    today = [CorpusId.of(digest.hex(), weight / total) for digest, weight in mix]
    assert [CorpusId(**each) for each in migrate.corpus_ids(spelled)] == today


def stored_files(pattern):
    return [file for folder in (RELEASED, SECOND_RELEASE) for file in sorted(folder.rglob(pattern))]


@st.composite
def damaged(draw, files):
    """A released record with one value, at any depth, removed or replaced."""
    holder = values = json.loads(draw(st.sampled_from(files)).read_text())
    key = draw(st.sampled_from(list(holder)))
    while isinstance(holder[key], dict) and holder[key] and draw(st.booleans()):
        holder = holder[key]
        key = draw(st.sampled_from(list(holder)))
    if draw(st.booleans()):
        del holder[key]
    else:
        holder[key] = draw(JSON)
    return json.dumps(values, indent=2) + "\n"


@given(damaged(stored_files("evaluations/*.json")))
def test_a_damaged_result_opens_or_is_named(file, text):
    file.write_text(text)
    try:
        result = Result.read(file)
        for metric, stored in result.metrics.items():
            assert (result.item_scores(metric) is not None) == stored.has_items
    except UserError as error:
        assert str(file) in str(error) or "item scores" in str(error)


@given(damaged(stored_files("checkpoint.json")))
def test_a_damaged_checkpoint_record_opens_or_is_named(file, text):
    file.write_text(text)
    try:
        record = CheckpointRecord.read(file)
    except UserError as error:
        assert str(file.parent) in str(error)
    else:
        assert CheckpointRecord.model_validate_json(record.model_dump_json()) == record
