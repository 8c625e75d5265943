"""What 9eeca77 wrote (`released/`), what c5c86df wrote (`second_release/`), and what both computed."""

import json
import shutil
from pathlib import Path

import pytest

from ambilm.records.result import Result
from tests.stats.reference import clustered_stderr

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


def with_clustered_errors(metrics, result):
    """Released `metrics` of documents with copies, whose errors are the reference's on the items of `result`.

    The releases counted each copy as a sample of its own.
    """
    corrected, stored = dict(metrics), Result.from_dict(result)
    for name in stored.metrics:
        items = stored.item_scores(name)
        labels = items.ids if items.clusters is None else items.clusters
        assert len(set(labels)) < len(labels)
        stderr = clustered_stderr(items.totals[0], items.counts, labels)
        corrected[f"{name}_stderr"] = float(stderr * metrics[name] if items.exponential else stderr)
    return corrected


def without_bootstrap_error(metrics):
    """The releases took the error of macro F1 from a bootstrap. It is now the jackknife's."""
    return {name: value for name, value in metrics.items() if name != "macro_f1_stderr"}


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
