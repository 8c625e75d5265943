"""What users may rely on: the public names, the commands, and docs that match them."""

import re
import runpy
import subprocess
import sys

import ambilm
from tests.paths import ROOT


def command(*arguments, cwd=None):
    python = [sys.executable, "-X", "importtime", "-m", "ambilm"]
    done = subprocess.run([*python, *arguments], cwd=cwd, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    return done, [line for line in lines if not line.startswith("import time:")], imported


def test_every_public_name_loads_and_is_in_the_docs():
    page = (ROOT / "docs/reference/api.md").read_text()
    for name in ambilm.__all__:
        assert getattr(ambilm, name).__name__ == name
        assert re.search(rf"`{name}\b", page), f"docs/reference/api.md lacks {name}"


def test_help_imports_nothing_heavy():
    done, _, imported = command("--help")
    assert done.returncode == 0 and "prepare" in done.stdout
    assert not imported & {"torch", "mlflow", "transformers", "matplotlib"}
    assert command("--version")[0].stdout == f"ambilm {ambilm.__version__}\n"


def test_a_mistake_exits_2_with_one_message_before_any_work(tmp_path):
    done, messages, imported = command("train", "tiny", "--out", "run", "--set", "train.step=3", cwd=tmp_path)
    assert done.returncode == 2 and "Did you mean 'steps'" in messages[-1] and len(messages) == 2
    assert "torch" not in imported and not any(tmp_path.iterdir())


def test_the_configuration_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `make docs`"
