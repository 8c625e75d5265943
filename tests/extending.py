"""The examples of docs/guides/extending/, installed as a reader would: one new file in a package."""

import importlib
import pickle
import re
import sys
from contextlib import contextmanager

import pytest

from ambilm.huggingface.family import FAMILIES
from ambilm.models.heads.base import HEADS
from ambilm.optimizers.config import OPTIMIZERS
from tests.distributed.ranks import run_ranks
from tests.paths import ROOT

_REGISTRIES = {"optimizer": OPTIMIZERS, "head": HEADS, "model-family": FAMILIES}


def files_of(page):
    """The path that the page says to save each example as, and its code."""
    text = (ROOT / f"docs/guides/extending/{page}.md").read_text()
    return dict(re.findall(r"Save \w+ as\s+`(\S+\.py)`.*?```python\n(.*?)```", text, re.DOTALL))


@contextmanager
def installed(page, folder, edit=lambda code: code):
    """The files go to `folder`, which joins their package's path, so that the source tree stays as it is."""
    registry, modules = _REGISTRIES[page], []
    with pytest.MonkeyPatch.context() as patch:
        assert registry.built_in
        patch.setattr(registry, "_registered", dict(registry._registered))
        patch.delitem(vars(registry), "built_in")
        for path, code in files_of(page).items():
            if not (file := folder / path).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(edit(code))
            modules.append(path.removesuffix(".py").replace("/", "."))
            if name := modules[-1].rpartition(".")[0]:
                package = importlib.import_module(name)
                patch.setattr(package, "__path__", [*package.__path__, str(file.parent)])
        patch.syspath_prepend(folder)
        try:
            yield
        finally:
            for module in modules:
                sys.modules.pop(module, None)


def run_ranks_with(page, folder, size, work, *arguments):
    """`run_ranks`, with the page's files installed in each rank before the arguments are unpickled."""
    return run_ranks(size, _with_files, page, folder, pickle.dumps((work, arguments)))


def _with_files(page, folder, call):
    with installed(page, folder):
        assert _REGISTRIES[page].built_in
        work, arguments = pickle.loads(call)
        return work(*arguments)
