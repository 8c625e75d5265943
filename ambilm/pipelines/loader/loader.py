"""The data path, from a corpus's manifest to the batch of a training step.

1. The manifest lists a corpus's shards. A shard is a WebDataset tar, and each of its samples is a *block*: up
   to 64 rows of unmasked tokens. An index beside the shard gives each block's byte range and checksum.
2. A *lane* is one place in the global batch, and gets one row at each step. `order.Order` computes from the
   seed and the step which row of which block that is. A rank has some of the lanes, and shares them out among
   its workers. They share lanes and not steps, so each reads only the blocks of its own lanes.
3. torch's `DataLoader` runs a `webdataset.DataPipeline` in each worker, or with 0 workers in the trainer:

       BatchStream.read_blocks   range reads from disk, HTTP or S3, made by threads ahead of need and checked
                                 against the index           -> {"url", "stream"}, in the order of first use
       tar_file_expander         the three files of a block  -> {"fname", "data"}
       group_by_keys             one sample for each block   -> {"pieces.npy", "starts.npy", "tokens.npy"}
       BatchStream.make_batches  holds each block while a lane reads it, and has the objective mask each
                                 row's documents with a generator seeded by (seed, step, lane)
                                                             -> for each step, one `Example` for each lane

4. `DataLoader` asks its workers in rotation, so one answer from each makes up the rank's batch.

Nothing here has state to save: a batch depends on the corpora, the objective, the seed and the step alone.
That is why webdataset's own shuffling and splitting by node are not used.
"""

from collections.abc import Generator
from contextlib import closing
from itertools import pairwise

import torch
from torch.utils.data import DataLoader
from webdataset import DataPipeline
from webdataset.tariterators import group_by_keys, tar_file_expander

from ambilm.errors import UserError
from ambilm.example import Example
from ambilm.objectives import Objective
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.batches import BatchStream
from ambilm.pipelines.loader.masker import Masker
from ambilm.pipelines.loader.torch_loader import from_workers


class Loader:
    """The rows of `lanes`, a part of `range(global_batch)`, at each step of a run.

    Each of `workers` processes runs up to `prefetch` steps ahead; with none, rows are masked on demand.
    Neither changes any row.
    """

    def __init__(
        self,
        data: CorpusMix,
        objective: Objective,
        *,
        seed: int,
        global_batch: int,
        total_steps: int,
        lanes: range,
        isolate_documents: bool = True,
        added_tokens: tuple[str, ...] = (),
        workers: int = 0,
        prefetch: int = 2,
    ) -> None:
        self._masker = Masker(data, objective, isolate_documents, added_tokens)
        if not lanes or min(lanes) < 0 or max(lanes) >= global_batch:
            raise ValueError(f"{lanes} is not a part of a batch of {global_batch} rows")
        if not 0 <= seed < 2**32 or workers < 0 or prefetch < 1:
            raise UserError(
                "The seed must be from 0 to 2^32 - 1, workers at least 0 and prefetch at least 1."
            )
        self._seed, self._global_batch, self._total_steps = seed, global_batch, total_steps
        self._lanes, self._workers, self._prefetch = lanes, min(workers, len(lanes)), prefetch
        self.holdout = self._masker.holdout
        """Validation rows. They are few, and are read directly."""

    def steps(self, start: int = 0) -> Generator[list[Example], None, None]:
        """One row per lane, for each step from `start` to the last. Closing it stops the workers."""
        shares, steps = max(self._workers, 1), range(start, self._total_steps)
        edges = [len(self._lanes) * share // shares for share in range(shares + 1)]
        streams = [
            BatchStream(self._masker, self._seed, self._global_batch, steps, self._lanes[low:high])
            for low, high in pairwise(edges)
        ]
        pipelines = [
            DataPipeline(stream.read_blocks, tar_file_expander, group_by_keys, stream.make_batches)
            for stream in streams
        ]
        if not self._workers:
            # Without a generator of its own, DataLoader would draw a seed from torch's global one.
            yield from DataLoader(pipelines[0], batch_size=None, collate_fn=list, generator=torch.Generator())
            return
        with closing(from_workers(pipelines, self._prefetch)) as parts:
            for _ in steps:
                yield [row for _ in pipelines for row in next(parts)]
