"""The shell code that goes into every job's script."""

import shutil
import subprocess

import pytest

from ambilm.cluster.script import shell_code
from ambilm.errors import Diverged, Interrupted, UserError
from tests.paths import ROOT

STOPPED = Interrupted.exit_code


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_finds_nothing():
    files = sorted((ROOT / "ambilm").rglob("*.sh"))
    result = subprocess.run(["shellcheck", *files], capture_output=True, text=True)
    assert files and result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("codes", "again"),
    [
        ([0], False),
        ([UserError.exit_code], False),
        ([Diverged.exit_code], False),
        ([STOPPED] * 3, True),
        ([STOPPED] * 4, False),
        ([1], True),
        ([1, 137], False),
        ([1, STOPPED, 1], True),
    ],
)
def test_which_exit_codes_earn_another_attempt(tmp_path, codes, again):
    (tmp_path / "stalls").write_text("".join(f"{code}\n" for code in codes))
    calls = f"supervise exits stalls '' 4 2; trap - EXIT; deserves_another_attempt {codes[-1]}"
    result = subprocess.run(["bash", "-c", shell_code("job.sh") + calls], cwd=tmp_path)
    assert result.returncode == (0 if again else 1)
