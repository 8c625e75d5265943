"""Claiming a device, with torch's view of CUDA made up."""

import os

import pytest
import torch

from ambilm.distributed import device
from ambilm.distributed.device import claim_device, describe_driver
from ambilm.errors import UserError

CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023\n"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build\n"
COMPILER = "GCC version:  gcc version 11.4.0 (Ubuntu 11.4.0-1ubuntu1~22.04)\n"


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Call it to set the scene. It returns the list of the GPUs that then get selected."""

    def arrange(gpus=0, driver=CLOSED, cuda="13.0", **variables):
        selected = []
        if driver:
            (tmp_path / "version").write_text(driver + COMPILER)
        monkeypatch.setattr(device, "_DRIVER_FILE", tmp_path / "version")
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus - 1)
        monkeypatch.setattr(torch.cuda, "set_device", selected.append)
        return selected

    return arrange


@pytest.mark.parametrize(
    "given", [{"SLURM_GPUS_ON_NODE": "8"}, {"SLURM_STEP_GPUS": "0"}, {"SLURM_JOB_GPUS": "0"}]
)
def test_a_job_that_was_given_gpus_is_refused_the_cpu(node, given):
    node(CUDA_VISIBLE_DEVICES="0", **given)
    with pytest.raises(
        UserError, match=r"driver is 535\.104\.05.* CUDA 13\.0, which needs driver 580 or newer"
    ):
        claim_device()


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "0"},
        {"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": ""},
        {"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": "-1"},
    ],
)
def test_the_cpu_is_used_where_no_gpu_was_given_or_the_user_hid_them(node, variables):
    node(**variables)
    assert claim_device(3) == torch.device("cpu")


@pytest.mark.parametrize(
    ("driver", "cuda", "start", "end"),
    [
        (OPEN, "12.8", "the NVIDIA driver is 580.65.06,", "needs driver 525 or newer"),
        (OPEN, "14.0", "the NVIDIA driver is 580.65.06,", "needs a driver that supports it"),
        (None, None, "no NVIDIA driver is loaded,", "built without CUDA"),
    ],
)
def test_the_driver_is_set_beside_what_torch_needs(node, driver, cuda, start, end):
    node(driver=driver, cuda=cuda)
    assert describe_driver().startswith(start) and describe_driver().endswith(end)


def test_a_rank_takes_its_own_gpu_and_a_lone_process_keeps_the_current_one(node):
    selected = node(gpus=4)
    assert (claim_device(1), claim_device()) == (torch.device("cuda:1"), torch.device("cuda:3"))
    assert selected == [1, 3] and os.environ == {}
    with pytest.raises(UserError, match="4 GPUs, too few for 5 processes"):
        claim_device(4)


def test_a_task_that_slurm_shows_one_gpu_takes_that(node):
    node(gpus=1, SLURM_LOCALID="5")
    assert claim_device(5) == torch.device("cuda:0") and os.environ["LOCAL_RANK"] == "0"
