"""torch.distributed.checkpoint, written a few tensors at a time and read without running code.

torch's `save` wants every tensor at once, and its `load` unpickles whatever `.metadata` holds. This is the
one module that relies on that file's contents: `storage_data`, whose values have a `relative_path`.
"""

import pickle
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ambilm.io.atomic import write_atomically
from ambilm.models.weights import LazyWeights, Weights
from ambilm.runs.checkpoints import Checkpoint, DamagedCheckpoint

METADATA = ".metadata"

_ALLOWED_CLASSES = {
    "torch": {"Size", "float32", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}

warnings.filterwarnings("ignore", message="torch.distributed is (disabled, )?unavailable or uninitialized")


def write_part(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> Metadata:
    """Write `tensors` to one file in `folder`, without involving other ranks."""
    scratch = folder / name
    try:
        # With copy-ahead, torch waits on a CUDA stream even for host tensors: in a new thread, GPU 0's.
        writer = dcp.FileSystemWriter(scratch, per_thread_copy_ahead=0)
        dcp.save(dict(tensors), storage_writer=writer, no_dist=True)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        # torch's serialiser reports a failed write as an error of its own, with the real one behind it.
        raise OSError(str(cause.__context__ or cause)) from error
    metadata = dcp.FileSystemReader(scratch).read_metadata()  # torch 2.11's `save` returns no storage_data
    (file,) = scratch.glob("*.distcp")
    file.rename(folder / f"{name}.distcp")
    (scratch / METADATA).unlink()
    scratch.rmdir()
    places = {
        index: replace(at, relative_path=f"{name}.distcp") for index, at in metadata.storage_data.items()
    }
    return Metadata(metadata.state_dict_metadata, storage_data=places, version=metadata.version)


def join_parts(folder: Path, parts: Iterable[Metadata]) -> None:
    """Make the parts one checkpoint that plain `torch.distributed.checkpoint.load` reads."""
    whole = Metadata({}, planner_data={}, storage_data={})
    for part in parts:
        whole.state_dict_metadata.update(part.state_dict_metadata)
        whole.storage_data.update(part.storage_data)
        whole.planner_data.update({name: (name,) for name in part.state_dict_metadata})
        whole.version = part.version
    write_atomically(folder / METADATA, pickle.dumps(whole))


def read_tensors(checkpoint: Checkpoint, prefix: str) -> Weights:
    """The tensors whose names start with `prefix`, under the rest of their names, read on demand."""
    reader = _Reader(checkpoint)
    entries = reader.metadata.state_dict_metadata

    def fetch(name: str) -> Tensor:
        entry = entries[prefix + name]
        if not isinstance(entry, TensorStorageMetadata):  # anything else would be unpickled
            raise DamagedCheckpoint(checkpoint.path, f"{prefix}{name} is not a tensor.")
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        try:
            dcp.load({prefix + name: tensor}, storage_reader=reader, no_dist=True)
        except CheckpointException as error:
            raise DamagedCheckpoint(checkpoint.path, f"{prefix}{name} cannot be read.") from error
        return tensor

    return LazyWeights((name.removeprefix(prefix) for name in entries if name.startswith(prefix)), fetch)


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.path)
        try:
            with (checkpoint.path / METADATA).open("rb") as file:
                self.metadata: Metadata = _Unpickler(file).load()
            if any(
                Path(at.relative_path).name != at.relative_path for at in self.metadata.storage_data.values()
            ):
                raise pickle.UnpicklingError("it names a file outside the checkpoint")
        except (pickle.UnpicklingError, EOFError, AttributeError, TypeError) as error:
            raise DamagedCheckpoint(checkpoint.path, f"{METADATA} is refused, because {error}.") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how early releases of Python 3.11 pickle an enum
            return lambda enum, member: enum.__members__.get(member)
        if name not in _ALLOWED_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)
