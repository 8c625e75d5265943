"""The released names, parameters, config keys, presets and flags remain. Optional ones may be added."""

import pytest

import ambilm
from ambilm.runs.presets import as_released, read_layer
from tests.compatibility.interface import PRESETS, describe, incompatibilities, preset_values
from tests.compatibility.snapshots import expected

# The members that the changelog lists as gone, each with the owner under which its own members are described.
REMOVED = (
    ("demo() ->", "unigram_perplexity", "demo() -> .unigram_perplexity"),
    ("demo() ->", "unigram_accuracy", "demo() -> .unigram_accuracy"),
    ("report() ->", "fits", "report() -> .fits"),
    ("demo() -> .report", "fits", "demo() -> .report.fits"),
)


def still_promised():
    released = expected("interface")
    for owner, member, described_as in REMOVED:
        del released[owner][member]
        released = {name: each for name, each in released.items() if not name.startswith(described_as)}
    released["RunConfig.data"]["workers"]["default"] = None  # The changelog lists it. It changes no batch.
    released["cluster profile"]["utilisation"]["default"] = None  # The changelog lists it.
    released["cluster profile"]["cpus_per_rank"]["default"] = None  # The changelog lists it.
    return released


def test_the_interface_is_compatible_with_the_release():
    assert incompatibilities(still_promised(), describe()) == []


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_sets_what_it_set_in_the_release(name):
    # A preset that has changed is known by what it was, so that the command which began a run resumes it.
    presets, values = expected("presets"), preset_values(as_released(read_layer(name)))
    released = presets["defaults"] | presets["changes"][name] | {"data.workers": None}
    assert {key: values.get(key, "gone") for key in released} == released


def test_the_comparison_catches_a_name_that_is_removed(monkeypatch):
    monkeypatch.setattr(ambilm, "__all__", [name for name in ambilm.__all__ if name != "cancel"])
    assert incompatibilities(still_promised(), describe()) == [
        "ambilm: cancel is gone",
        "cancel() is gone",
    ]


@pytest.mark.parametrize(
    ("owner", "member"),
    [
        ("RunConfig.optimizer", "betas"),
        ("objective unilm.shares", "seq2seq"),
        ("cluster profile.container", "mounts"),
        ("report() -> .table", "rows"),
        ("$ ambilm eval perplexity", "--suffix"),
    ],
)
def test_the_comparison_catches_a_key_field_or_flag_that_is_removed(owner, member):
    current = expected("interface")
    del current[owner][member]
    assert incompatibilities(expected("interface"), current) == [f"{owner}: {member} is gone"]


@pytest.mark.parametrize(
    ("train", "compatible"),
    [
        (lambda config, out, *, nproc=1: None, True),
        (lambda config, out, *, quiet=False, nproc=1: None, True),
        (lambda config, out=None, nproc=1: None, True),
        (lambda config, out: None, False),
        (lambda config, folder, *, nproc=1: None, False),
        (lambda out, config, *, nproc=1: None, False),
        (lambda config, *, out, nproc=1: None, False),
        (lambda config, /, out, *, nproc=1: None, False),
        (lambda config, out, *, nproc=2: None, False),
        (lambda config, out, *, nproc: None, False),
        (lambda config, out, *, device, nproc=1: None, False),
    ],
)
def test_the_comparison_tells_additions_from_changes_that_break_a_call(monkeypatch, train, compatible):
    monkeypatch.setitem(vars(ambilm), "train", train)
    released = {"train()": expected("interface")["train()"]}
    assert (incompatibilities(released, describe()) == []) is compatible
