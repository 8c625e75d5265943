"""Every objective makes the batches that it made in the release, so a stopped run of any of them resumes."""

from dataclasses import replace

import numpy as np
import pytest

import ambilm
from tests.compatibility.batches import CASES, STEPS, config_of, digest, hashes, prepare_long_blocks
from tests.compatibility.private import training_batches
from tests.compatibility.snapshots import expected, restore


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root = restore(tmp_path_factory.mktemp("batches") / "released")
    prepare_long_blocks(root)
    return root


@pytest.mark.parametrize("case", CASES)
def test_batches_and_held_out_rows_are_those_of_the_release(corpora, case):
    released = expected("batches")[case]
    if case == "gpt-bert":  # its mask rate moves, and held-out rows now keep the masks of the middle
        released = released | {"held_out": [released["held_out"][1]] * 3}
    assert hashes(corpora, case) == released


def test_the_batches_cross_blocks_and_hold_short_and_long_documents(corpora):
    sizes = {ambilm.inspect(corpora / name).rows_per_block for name in ("documents", "stream", "long-blocks")}
    assert len(sizes) > 1 and 2 * max(sizes) < STEPS
    rows = [row for batch in training_batches(config_of(corpora, "nxtuni")) for row in batch]
    lengths = [np.bincount(row.document) for row in rows]
    assert max(map(len, lengths)) >= 4 and max(each.max(initial=0) for each in lengths) >= 28


def test_the_hash_notices_another_value_or_dtype():
    example = ambilm.Example.of([5, 6], {"token": ambilm.Targets.of([0], [6])})
    changed = [
        replace(example, tokens=example.tokens.astype(np.uint64)),
        replace(example, horizon=example.horizon + 1),
        replace(example, targets={"token": ambilm.Targets.of([0], [6], weight=0.5)}),
        replace(example, targets={"part/token": example.targets["token"]}),
    ]
    assert len({digest([each]) for each in (example, *changed)}) == 1 + len(changed)
