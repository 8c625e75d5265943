"""What 9eeca77 wrote (`released/`), what c5c86df wrote (`second_release/`), and what both computed."""

import json
import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released")
SECOND_RELEASE = Path(__file__).with_name("second_release")
EXPECTED = Path(__file__).with_name("expected")

PLACEHOLDER = "/RELEASED"
"""Stands in the stored files for the folder that they were written in."""

# These hold absolute paths. No checksum covers a file that holds one, so the paths can be replaced.
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".log")


def replace_in_text_files(folder, old, new):
    for file in folder.rglob("*"):
        if file.suffix in _TEXT_SUFFIXES and old.encode() in (content := file.read_bytes()):
            file.write_bytes(content.replace(old.encode(), new.encode()))


def restore(root, files=RELEASED):
    """Copy the released files to the new folder `root`, as if they had been written there."""
    shutil.copytree(files, root)
    replace_in_text_files(root, PLACEHOLDER, str(root))
    return root


def expected(name, root=PLACEHOLDER):
    text = (EXPECTED / f"{name}.json").read_text(encoding="utf-8")
    return json.loads(text.replace(PLACEHOLDER, str(root)))


def without_corrected_errors(values):
    """A result without what the changelog lists as changed: macro F1's baseline, and the
    standard errors, for which the releases counted the copies in the stored data as independent items."""
    if isinstance(values, list):
        return [without_corrected_errors(each) for each in values]
    if not isinstance(values, dict):
        return values
    kept = {key: without_corrected_errors(value) for key, value in values.items() if "stderr" not in key}
    if "baselines" in kept:
        kept["baselines"] = {key: each for key, each in kept["baselines"].items() if "macro_f1" not in key}
    return kept


def assert_holds(found, released, where="result"):
    """`found` has all that `released` has, and may have more keys. Floats may differ as among CPUs."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in found, f"{where} lacks {key!r}"
            assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for index, value in enumerate(released):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=2e-5, abs=1e-6), f"{where} was {released}, is {found}"
    else:
        assert found == released, f"{where} was {released!r}, is {found!r}"
