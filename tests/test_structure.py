"""The shape of the package, beyond the layers that import-linter holds."""

import configparser
import graphlib
import re
import sys
from importlib.metadata import packages_distributions

import grimp
import pytest

from tests.paths import ROOT

# fsspec imports it when it meets an s3:// URL.
USED_THROUGH_ANOTHER = {"s3fs"}
STANDARD = {*sys.stdlib_module_names, "compression"}  # that one from Python 3.14


@pytest.fixture(scope="module")
def graph():
    """Every import, also those inside functions and under TYPE_CHECKING."""
    return grimp.build_graph("ambilm", include_external_packages=True, cache_dir=None)


def canonical(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_no_module_imports_itself_through_others(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_every_import_is_a_declared_dependency_and_every_dependency_is_imported(graph):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [lines for name, lines in setup["options.extras_require"].items() if name != "dev"]
    lines = "\n".join([setup["options"]["install_requires"], *extras]).splitlines()
    declared = {canonical(line) for line in lines if line}
    providers = packages_distributions()
    outside = {name for name in graph.modules if name.partition(".")[0] not in {"ambilm", *STANDARD}}
    provided_by = {name: set(map(canonical, providers.get(name, ()))) for name in outside}
    assert {name for name, candidates in provided_by.items() if not candidates & declared} == set()
    assert declared - set().union(*provided_by.values()) == USED_THROUGH_ANOTHER
