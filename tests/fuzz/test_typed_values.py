"""What people type: YAML, names with braces, numbers, and tables of runs."""

import json
import math

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from ambilm.errors import UserError, without_secrets
from ambilm.io.yaml import dump_yaml, parse_yaml
from ambilm.pipelines.readers import fields
from ambilm.pipelines.readers.braces import _count_names, expand_braces
from ambilm.pipelines.readers.sources import local_files
from ambilm.records.location import Location
from ambilm.scaling.points import read_points
from tests.fuzz.limits import json_values, read_or_refused, texts_of, within_limits

_TAGS = [
    f"!!{tag} "
    for tag in [
        "binary",
        "set",
        "omap",
        "pairs",
        "timestamp",
        "int",
        "float",
        "str",
        "null",
        "bool",
        "map",
        "seq",
        "merge",
    ]
]
_YAML = [
    *"[]{},\n'\"|>#a1",
    ": ",
    "- ",
    "? ",
    "  ",
    "&a ",
    "*a",
    "<<",
    "---\n",
    "0x",
    "1e3",
    ".nan",
    "aGk=",
    "\\ud83d",
]
names = st.text(st.characters(codec="utf-8"), max_size=6) | st.sampled_from(
    ["1.10", "null", "<<", "=", "~", "\x85", "a\u2028 b"]
)
settings_values = st.recursive(
    names | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


def is_plain(value):
    """Whether JSON holds the value as it is, in UTF-8."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(key) and is_plain(each) for key, each in value.items())
    if isinstance(value, list):
        return all(map(is_plain, value))
    return bool(json.dumps(value, ensure_ascii=False).encode())


@given(st.dictionaries(names, settings_values, max_size=3))
def test_yaml_gives_back_what_was_dumped(values):
    assert parse_yaml(dump_yaml(values), "the file") == values


@given(texts_of(*_YAML, *_TAGS, size=8), st.sampled_from(["{}", "a: {}", "[{}]", '"{}"', "{}: a"]))
def test_any_yaml_gives_plain_values_or_is_refused(text, frame):
    with read_or_refused():
        assert is_plain(parse_yaml(frame.format(text), "the file"))


@pytest.mark.parametrize(
    "text",
    [
        "!!binary aGk=",
        "!!set {a}",
        "!!omap [a: 1]",
        "? [a, b]\n: c",
        '"\\ud83d"',
        "- " * 100_000,
        f"[&a {'x' * 100_000}{', *a' * 300}]",
    ],
    ids=lambda text: text[:12],
)
def test_yaml_that_no_setting_could_hold_is_refused(text):
    with within_limits(), pytest.raises(UserError, match="Bad YAML"):
        parse_yaml(text, "the file")


@given(texts_of(*"{{}},,-\n\\aZ019", "..", "{1..3}", "{c..a}", "{09..1..4}", "{Y..b}", "{a,b}", size=10))
def test_braces_are_counted_before_they_are_expanded_as_the_library_does(name):
    with read_or_refused():
        found = expand_braces(name)
        if found != [name]:
            assert found == list(braceexpand(name, escape=False))
            assert len(found) <= _count_names(name)


@given(texts_of(*"{},*?[]~a\0\ud83d\udcff!-", "a/", "**", "{1..3}", size=8))
def test_any_name_gives_files_or_is_refused(save, name):
    folder = save("a/a", "words").removesuffix("a")
    with read_or_refused():
        assert Location(folder + name).identity
        assert all(path.is_file() for path in local_files(folder + name))


@pytest.mark.parametrize(
    "name",
    [
        "{" + "{a,b}" * 60 + ",c}",
        "{0..999999}" * 200,
        "{0..999999}" + "a" * 100_000,
        "{" + "0" * 4000 + "..999999}",
        "}{0..99999999999}{",
        "{" * 50_000 + "}" * 50_000,
        "*/" * 3000,
    ],
    ids=lambda name: name[:14],
)
def test_a_short_name_cannot_ask_for_endless_work(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with within_limits(), pytest.raises(UserError):
        local_files(name)


@pytest.mark.parametrize("piece", ["a", "://", "://a:", "://a?", "://a?.", "@"])
def test_secrets_are_dropped_from_a_long_message(piece):
    with within_limits():
        assert "SECRET" not in without_secrets(piece * 50_000 + " https://me:SECRET@host")


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4), st.sampled_from(".,")
)
def test_numbers_are_read_with_either_decimal_mark(values, mark):
    cells = [("here", repr(value).replace(".", mark)) for value in [*values, 0.5]]
    assert fields.numbers(cells) == [*values, 0.5]


@given(st.integers(10**6, 10**15), st.sampled_from(["", ",", ".", " ", "\u202f", "'"]))
def test_a_count_is_read_however_its_digits_are_grouped(count, mark):
    assert fields.count(f"{count:,}".replace(",", mark), "here") == count


numerals = texts_of(*"019,.-e+ 'KB−²٣_", "000", "e400", "inf", "nan", size=6)


@given(numerals, numerals)
def test_any_cell_is_a_finite_number_or_is_refused(first, second):
    with read_or_refused():
        assert all(map(math.isfinite, fields.numbers([("here", first), ("here", second)])))
    with read_or_refused():
        assert math.isfinite(fields.count(first, "here"))


@given(
    st.sampled_from(["parameters", "tokens", "loss", "flops", "objective", "Loss"]), numerals | json_values
)
def test_any_table_of_runs_is_read_or_refused(save, column, value):
    row = {"parameters": "125M", "tokens": 1e9, "loss": 3.5, "flops": 1e18, "objective": "a"}
    rows = [row, row | {column: value}]
    for points in (rows, save("runs.json", json.dumps(rows))):
        with read_or_refused():
            assert "".join(read_points(points, None)).encode()
