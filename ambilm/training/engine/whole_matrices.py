"""Applying a function to whole matrices, of which every rank holds only pieces.

Tensor parallelism cuts a matrix into shards, and ZeRO cuts each shard anywhere. So the ranks of a pipeline
stage work in rounds. In a round, each becomes the owner of one matrix: it receives all of that matrix's
pieces, applies the function, and sends every piece back. No matrix is worked on twice, and no rank holds more
than one at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.distributed.mesh import DeviceMesh
from ambilm.models.placement import join_shards, shard_of
from ambilm.models.shapes import ParameterSpec
from ambilm.models.transformer import Transformer
from ambilm.training.engine.zero import Pieces, pieces_by_partition

_Matrix = tuple[ParameterSpec, Pieces, Tensor]
"""Its shape, how the replicas divide its shard, and this rank's piece of it."""


class WholeMatrices:
    """The pieces travel, and the function runs, in the run's `dtype`."""

    def __init__(self, optimizer: Any, model: Transformer, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self._mesh, self._device, self._dtype = mesh, model.device, dtype
        self._specs = {parameter: model.parameter_specs[name] for name, parameter in model.named_parameters()}
        self._pieces = pieces_by_partition(optimizer, mesh.replicas)

    def __call__(self, function: Callable[[Tensor], Tensor], partitions: Sequence[Tensor]) -> None:
        """Replace each matrix's part of the `partitions`' gradients. All ranks of a stage must call this."""
        matrices = [
            (self._specs[pieces.parameter], pieces, flat.grad[pieces.mine])  # type: ignore[index]
            for flat in partitions
            for pieces in self._pieces[flat]
        ]
        # By size, so that a round's owners finish together.
        matrices.sort(key=lambda matrix: sorted(matrix[0].shape), reverse=True)
        ranks = self._mesh.stage.size()
        for start in range(0, len(matrices), ranks):
            self._round(function, matrices[start : start + ranks])

    def _round(self, function: Callable[[Tensor], Tensor], matrices: Sequence[_Matrix]) -> None:
        stage, tensor = self._mesh.stage, self._mesh.placement.tensor_size
        held = [piece for _, _, piece in matrices]
        sent = [*map(len, held), *[0] * (stage.size() - len(held))]
        owned = matrices[stage.rank()] if stage.rank() < len(matrices) else None
        # The ranks of a stage are numbered [replica, tensor rank].
        received = [size for size in owned[1].sizes for _ in range(tensor)] if owned else [0] * stage.size()

        outgoing = torch.cat([piece.to(self._device, self._dtype) for piece in held])
        pieces = self._exchange(outgoing, sent, received)
        if owned:
            spec, parts = owned[0], pieces.split(received)
            shards = [torch.cat(parts[rank::tensor]).view(spec.local_shape(tensor)) for rank in range(tensor)]
            whole = function(join_shards(shards, spec))
            cut = [
                shard_of(whole, spec, rank, tensor).flatten().split(owned[1].sizes) for rank in range(tensor)
            ]
            pieces = torch.cat([piece for of_replica in zip(*cut, strict=True) for piece in of_replica])
        for piece, result in zip(held, self._exchange(pieces, received, sent).split(sent), strict=False):
            piece.copy_(result)

    def _exchange(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` are numbers of elements, by rank."""
        if self._mesh.stage.size() == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self._mesh.stage)
        return incoming
