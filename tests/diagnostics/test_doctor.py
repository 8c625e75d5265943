import os
import re
import socket

import pytest

from ambilm.diagnostics.doctor import doctor
from ambilm.errors import UserError
from tests.distributed.ranks import run_ranks


def examine(folder, uri):
    """The second rank finds a file where the first has a folder."""
    os.chdir(folder / os.environ["RANK"])
    return doctor(["out/runs"], uri)


def test_each_finding_names_its_ranks_and_stops_no_other(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    (tmp_path / "1" / "out").touch()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        first, second = run_ranks(2, examine, tmp_path, f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
    assert first == second
    assert [(check.name, check.ok, check.ranks) for check in first] == [
        *((name, True, (0, 1)) for name in ("versions", "stack", "collective", "device")),
        *((name, True, (0, 1)) for name in ("driver", "transport", "bandwidth")),
        ("write out/runs", True, (0,)),
        ("write out/runs", False, (1,)),
        ("tracking", False, (0, 1)),
    ]
    assert "all-reduce over 2 rank(s)" in first[2].detail and "secret" not in first[-1].detail
    assert float(re.match(r"(\S+) GB/s bus bandwidth", first[6].detail)[1]) > 0


def test_the_options_of_a_cluster_job_are_refused_without_a_cluster():
    with pytest.raises(UserError, match="Give --cluster too"):
        doctor(nodes=2)
