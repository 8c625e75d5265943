"""NCCL's side of `doctor`, on lines in the formats of NCCL 2.28 and of older releases."""

import os
import socket
from types import SimpleNamespace

import pytest

from ambilm.diagnostics.network import check_transport, nccl_log, transports

START = """\
gpu07:4101:4101 [0] NCCL INFO Bootstrap: Using eth0:10.0.0.7<0>
gpu07:4101:4188 [0] NCCL INFO NET/IB : No device found.
gpu07:4101:4188 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.7<0>
gpu07:4101:4188 [0] NCCL INFO Using network Socket
gpu07:4101:4188 [0] NCCL INFO Channel 00/16 :    0   1   2   3
"""
NVLINK = "gpu07:4101:4190 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
TCP = "gpu07:4108:4197 [7] NCCL INFO Channel 03/0 : 7[7] -> 8[0] [send] via NET/Socket/0\n"
RDMA = "gpu07:4108:4197 [7] NCCL INFO Channel 01/0 : 7[7] -> 8[0] [send] via NET/IB/3(6)/GDRDMA/Shared\n"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (START, set()),
        (START + NVLINK + TCP, {"P2P", "NET/Socket"}),
        (RDMA + NVLINK, {"NET/IB/GDRDMA", "P2P"}),
        ("a:1:2 [1] NCCL INFO Channel 00 : 1[1] -> 0[0] via SHM/direct/direct", {"SHM"}),
        ("a:1:2 [0] NCCL INFO Channel 02 : 15[bd000] -> 0[7000] [receive] via NET/IBext/0", {"NET/IBext"}),
        (
            "[2025-11-03 09:14:02] a:1:2 [3] NCCL INFO Channel 04/0 : 3[3] -> 11[3] [send] via "
            "NET/AWS Libfabric/3/GDRDMA",
            {"NET/AWS Libfabric/GDRDMA"},
        ),
    ],
)
def test_transports_are_those_that_connections_use(log, expected):
    assert transports(log) == expected


@pytest.mark.parametrize(
    ("own", "other", "host", "warns", "words"),
    [
        (START + NVLINK, TCP, "gpu08", True, "NET/Socket, P2P. The nodes talk over TCP sockets"),
        (NVLINK, RDMA, "gpu08", False, "NCCL over NET/IB/GDRDMA, P2P"),
        (START + NVLINK, START + NVLINK, socket.gethostname(), False, "NCCL over P2P"),
        ("", "", "gpu08", True, "unknown"),
    ],
)
def test_tcp_between_nodes_is_a_warning_whichever_rank_uses_it(tmp_path, own, other, host, warns, words):
    def gather(value):
        return [value, host if isinstance(value, str) else transports(other)]

    (tmp_path / "log").write_text(own)
    world = SimpleNamespace(size=2, device=SimpleNamespace(type="cuda"), gather=gather)
    check = check_transport(world, tmp_path / "log")
    assert (check.ok, check.warning) == (True, warns) and words in check.detail


def test_the_users_own_nccl_settings_are_honoured_and_come_back(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN"})
    with nccl_log() as log:
        assert (os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_FILE"]) == ("INFO", str(log))
        log.write_text(TCP)
    assert os.environ == {"NCCL_DEBUG": "WARN"} and TCP in capsys.readouterr().err

    monkeypatch.setattr(socket, "gethostname", lambda: "gpu07.cluster")
    os.environ["NCCL_DEBUG_FILE"] = f"{tmp_path}/100%%-%h.%p"
    with nccl_log() as log:
        assert log == tmp_path / f"100%-gpu07.{os.getpid()}"
