import os
import resource

import psutil
import pytest
import torch
import torch.distributed as dist

from ambilm.distributed.world import join
from ambilm.errors import UserError
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks
from tests.training.runs import small


def descriptors_per_group():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 2048))
    world, before = join(), psutil.Process().num_fds()
    groups = [dist.new_group() for _ in range(10)]
    added = (psutil.Process().num_fds() - before) / len(groups)
    world.gather(None)
    return added, resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def test_an_unused_group_costs_no_descriptor_per_peer_and_the_limit_is_raised(monkeypatch):
    monkeypatch.delenv("TORCH_GLOO_LAZY_INIT", raising=False)
    lazy, limit = run_ranks(4, descriptors_per_group)[1]
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "0")
    eager, _ = run_ranks(4, descriptors_per_group)[1]
    assert eager - lazy == pytest.approx(3, abs=0.5) and limit == 2048


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a torch that sees no GPU")
def test_training_is_refused_where_slurm_gave_gpus_that_torch_cannot_use(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="SLURM gave this job GPUs"):
        run_ranks(1, train, small(corpus), tmp_path)
    assert not any(tmp_path.iterdir())


def queues_when_the_stack_is_first_used(config, out):
    import ambilm.training.rank

    ambilm.training.rank.run_rank = lambda *_: os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")
    return train(config, out)


@pytest.mark.parametrize(
    ("parallel", "given", "expected"),
    [({"tensor": 2}, None, "1"), ({"tensor": 2}, "4", "4"), ({"pipeline": 2}, None, None), ({}, None, None)],
)
def test_only_tensor_parallelism_gets_one_cuda_queue(
    corpus, tmp_path, monkeypatch, parallel, given, expected
):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    if given:
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", given)
    config = small(corpus, {"parallel": parallel})
    assert run_ranks(2, queues_when_the_stack_is_first_used, config, tmp_path) == [expected] * 2
