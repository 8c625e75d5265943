"""The files of a Hugging Face checkpoint, in a folder or on the hub. Only reading a tensor imports torch."""

import hashlib
import pickle
import pickletools
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ambilm.errors import UserError
from ambilm.settings import read_json

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SAFETENSORS = "model.safetensors"
INDEX = ".index.json"
_SAMPLES, _SAMPLE_BYTES = 512, 2**15
_PICKLED = "pytorch_model.bin"


class Files:
    """`name` is a folder, or else a model on the hub."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self._folder = path if path.is_dir() else None
        self._unpickled: tuple[Path, dict[str, Tensor]] | None = None
        if self._folder is None and (path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
            raise UserError(
                f"There is no model at '{name}'. Give a run, a checkpoint, or a Hugging Face name or folder."
            )

    def config(self) -> dict[str, Any]:
        if path := self.find(CONFIG):
            return read_json(path)
        if self._folder is None:
            raise UserError(self._not_on_hub(f"it has no {CONFIG}, or cannot be reached"))
        raise UserError(
            f"{self.name} is not a run, a checkpoint or a Hugging Face model: it has no {CONFIG}."
        )

    @cached_property
    def tensors(self) -> dict[str, Path]:
        """The file that holds each tensor. Those of a hub model are downloaded."""
        for name in (SAFETENSORS, _PICKLED):
            if path := self.find(name):
                return dict.fromkeys(_names(path), path)
            if index := self.find(name + INDEX):
                return {tensor: path for path in self._shards(index) for tensor in _names(path)}
        hint = "" if self._folder else " Check the connection."
        raise UserError(f"{self.name} has neither {SAFETENSORS} nor {_PICKLED}, whole or in shards.{hint}")

    def digest(self) -> str:
        """Of samples from all over the weights' files. Any training changes them."""
        digest = hashlib.sha256()
        for path in sorted(set(self.tensors.values())):
            with path.open("rb") as file:
                for start in range(0, size := path.stat().st_size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:32]

    def generation_config(self) -> dict[str, Any]:
        return read_json(path) if (path := self.find(GENERATION_CONFIG)) else {}

    def read(self, name: str) -> "Tensor":
        path = self.tensors[name]
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                tensor: Tensor = file.get_tensor(name)
        else:
            tensor = self._unpickle(path)[name]
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(f"{name} in {path} is {tensor.dtype}. Use a checkpoint that is not quantised.")
        return tensor.float()

    def _unpickle(self, path: Path) -> dict[str, "Tensor"]:
        import torch

        if self._unpickled is None or self._unpickled[0] != path:
            try:
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except (pickle.UnpicklingError, RuntimeError, EOFError):
                raise UserError(
                    f"{path} is damaged, or holds more than tensors. ambilm runs no code from a checkpoint."
                ) from None
            self._unpickled = path, state
        return self._unpickled[1]

    def _shards(self, index: Path) -> Iterator[Path]:
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict):
            raise UserError(f"{index} has no weight_map.")
        for name in sorted(set(map(str, places.values()))):
            if Path(name).name != name or not (path := self.find(name)):
                raise UserError(f"{index} names the shard {name}, which is not beside it.")
            yield path

    def find(self, file: str) -> Path | None:
        """The local path of one of the model's files, downloaded if need be. None if it has no such file."""
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None

        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file))
        except EntryNotFoundError:  # offline, this also stands for a file that is not in the cache
            return None
        except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
            raise UserError(self._not_on_hub(type(error).__name__)) from error

    def _not_on_hub(self, cause: str) -> str:
        return (
            f"'{self.name}' is not a path here, and the Hugging Face hub gave no such model ({cause}). "
            "Check the name and the connection; a gated model also needs HF_TOKEN."
        )


def _names(path: Path) -> list[str]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                return list(file.keys())
        return _pickled_names(path)
    except (SafetensorError, ValueError, OSError, StopIteration, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def _pickled_names(path: Path) -> list[str]:
    """The keys of a state dict, picked from the pickle's opcodes. That runs no code and needs no torch."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        opcodes = list(pickletools.genops(pickled))
    else:
        with path.open("rb") as file:
            for _ in range(4):  # before torch 1.6: a magic number, a version, system details, the state
                opcodes = list(pickletools.genops(file))
    strings = [
        str(text) for opcode, text, _ in opcodes if "UNICODE" in opcode.name or "STRING" in opcode.name
    ]
    modules = strings.index("_metadata") if "_metadata" in strings else len(strings)
    return [text for text in strings[:modules] if re.search("[._]", text)]
