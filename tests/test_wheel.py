"""The wheel that users install, which the editable install of the other tests says nothing about."""

import shutil
import subprocess
import sys
import zipfile

import ambilm
from tests.paths import ROOT

BUILD_FILES = ("LICENSE", "README.md", "pyproject.toml", "setup.cfg")


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    package = tmp_path / "ambilm"
    shutil.copytree(ROOT / "ambilm", package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, tmp_path)
    expected = {str(path.relative_to(tmp_path)) for path in package.rglob("*") if path.is_file()}

    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    with zipfile.ZipFile(tmp_path / f"dist/ambilm-{ambilm.__version__}-py3-none-any.whl") as wheel:
        found = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert found == expected, "list the file's kind under package_data in setup.cfg"
