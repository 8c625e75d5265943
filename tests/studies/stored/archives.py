"""Opening the archives of stored studies. `write.py` says what they hold."""

import json
import sys
import tarfile
from pathlib import Path

HOME, PYTHON = "/STORED", "/PYTHON"
"""These stand in the archives for the folder that they were written in, and for the interpreter."""


def replace_text(folder, old, new):
    """No checksum covers a file that holds a path, so the paths can be replaced."""
    for file in filter(Path.is_file, folder.rglob("*")):
        content = file.read_bytes()
        if old.encode() in content and b"\0" not in content:
            file.write_bytes(content.replace(old.encode(), new.encode()))


def unpack(commit, root):
    """Put that commit's studies in `root`, as if they had been written there. Return what it said of them."""
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)
        packed.extractall(root)
    replace_text(root, HOME, str(root))
    replace_text(root, PYTHON, sys.executable)
    return json.loads((root / "expected.json").read_text())
