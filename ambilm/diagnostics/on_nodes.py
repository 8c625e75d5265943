"""What each rank of `doctor --cluster` runs: `python -m ambilm.diagnostics.on_nodes SETTINGS.yaml RUN`.

It leaves its findings beside the settings, as JSON in `rank-RANK.checks`, and then trains. A `.json`
file there would be taken for the record of a job.
"""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from ambilm.diagnostics.doctor import doctor
from ambilm.diagnostics.synthetic import synthetic_corpus
from ambilm.distributed.launch import launcher_variables, order_cuda_streams
from ambilm.errors import AmbilmError, exit_on_error
from ambilm.io.atomic import write_atomically
from ambilm.runs.presets import load_config
from ambilm.settings import read_yaml
from ambilm.training.pretrain import train

_NEEDED_TO_TRAIN = ("stack", "collective", "device")


def _examine(file: Path, run: Path) -> None:
    settings, rank = read_yaml(file), int(launcher_variables()["RANK"])
    config = load_config(settings["run"])
    order_cuda_streams(config.parallel.tensor)  # as training would, but the checks start CUDA before it
    os.environ.setdefault("NCCL_DEBUG_FILE", str(file.with_name(f"nccl-{rank}.log")).replace("%", "%%"))
    checks = doctor(settings["paths"], settings["tracking_uri"])
    if rank == min(min(check.ranks) for check in checks):  # ranks that could not meet each write their own
        write_atomically(file.with_name(f"rank-{rank}.checks"), json.dumps(list(map(asdict, checks))))
    if failed := [check.name for check in checks if not check.ok and check.name in _NEEDED_TO_TRAIN]:
        raise AmbilmError(f"Nothing was trained, because the check `{failed[0]}` failed.")

    import torch

    from ambilm.distributed.world import join

    # Here and not on the login node, since writing shards imports torch.
    join().on_rank0(lambda: synthetic_corpus(Path(config.data.sources[0].path), **settings["corpus"]))
    if torch.cuda.is_available():  # the bandwidth's buffer is no part of training's peak
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    train(config, run)


if __name__ == "__main__":
    with exit_on_error():
        _examine(Path(sys.argv[1]), Path(sys.argv[2]))
