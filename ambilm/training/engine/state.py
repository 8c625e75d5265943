"""Moving weights, Adam's moments and XLNet's memory between an engine and layout-free tensors.

The ranks of a stage take turns: each reads or writes one piece at the same time as the others, and holds no
more than that piece beyond its own state.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from ambilm.errors import AmbilmError
from ambilm.io.atomic import sync, write_atomically
from ambilm.models.weights import Weights, fitted_weights, initial_weights
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.runs.checkpoints import RECORD, Checkpoint, CheckpointRecord, describe_file, draft_path
from ambilm.runs.tensor_store import join_parts, read_tensors, write_part
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine

T = TypeVar("T")


def load_weights(engine: Engine, weights: Weights) -> None:
    """Start from these weights with a fresh optimizer."""
    zero.create_adam_state(engine.optimizer, steps=0)
    _distribute(engine, weights, None)


def load_checkpoint(engine: Engine, checkpoint: Checkpoint, seed: int) -> None:
    """Carry on from a checkpoint of any layout. In a fork, a head that it lacks starts afresh from `seed`."""
    spec = engine.model.spec
    zero.create_adam_state(engine.optimizer, checkpoint.record.adam_steps)
    _distribute(engine, initial_weights(spec, seed, read_tensors(checkpoint, "model.")), None)
    for moment in zero.MOMENTS:
        stored = read_tensors(checkpoint, f"optimizer.{moment}.")
        _distribute(engine, fitted_weights(spec, stored, lambda _, shape: torch.zeros(shape)), moment)
    memory = read_tensors(checkpoint, "memory.")
    for name in memory:
        lane, layer = name.split(".")
        if int(lane) in engine.lanes and layer in engine.model.layers:
            engine.memory.setdefault(int(lane), {})[int(layer)] = memory[name].to(engine.world.device)


def save_checkpoint(
    engine: Engine, path: Path, tokenizer: Tokenizer, record: CheckpointRecord, *, optimizer: bool = True
) -> Checkpoint:
    """Write a checkpoint that appears whole or not at all."""
    world, draft = engine.world, draft_path(path)
    parts: list[Metadata] = []
    files: dict[str, tuple[int, int]] = {}
    failures: list[OSError] = []

    def attempt(work: Callable[..., object], *arguments: Any) -> None:
        """A rank whose disk is full must still join the collectives that are left."""
        try:
            if not failures:
                work(*arguments)
        except OSError as error:
            failures.append(error)

    def agree() -> None:
        if errors := [str(error) for each in world.gather(failures) for error in each]:
            world.on_rank0(lambda: shutil.rmtree(draft, ignore_errors=True))
            world.fail(AmbilmError(f"Cannot write {path}: {errors[0]}. Earlier checkpoints are untouched."))

    def begin() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        tokenizer.save(draft / "tokenizer")

    def write(name: str, tensors: Mapping[str, Tensor]) -> None:
        parts.append(write_part(draft, name, tensors))
        files[f"{name}.distcp"] = describe_file(draft / f"{name}.distcp")

    def finish(written: Sequence[tuple[list[Metadata], dict[str, tuple[int, int]]]]) -> None:
        join_parts(draft, (part for each, _ in written for part in each))
        described = {name: facts for _, each in written for name, facts in each.items()}
        for file in (draft / ".metadata", *(draft / "tokenizer").iterdir()):
            sync(file)
            described[str(file.relative_to(draft))] = describe_file(file)
        complete = {
            "model": engine.model.spec.model_dump(),
            "adam_steps": zero.adam_steps(engine.optimizer),
            "files": dict(sorted(described.items())),
        }
        values = record.model_copy(update=complete).model_dump(exclude_none=True)
        write_atomically(draft / RECORD, json.dumps(values, indent=1))
        sync(draft)
        draft.rename(path)
        sync(path.parent)

    world.on_rank0(lambda: attempt(begin))
    agree()
    for name, tensors in _gather(engine, zero.MOMENTS if optimizer else ()):
        attempt(write, name, tensors)
        tensors.clear()
    agree()
    written = world.gather((parts, files))
    world.on_rank0(lambda: attempt(finish, written))
    agree()
    return world.on_rank0(lambda: Checkpoint.open(path))


def _gather(engine: Engine, moments: Sequence[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The files that fall to this rank: whole tensors, a layer or a table at a time."""
    model, stage = engine.model, engine.mesh.stage
    units: dict[str, dict[str, torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if name != "words.weight" or model.placement.first:  # the last stage has a tied copy
            unit = "-".join(name.split(".")[: 2 if name.startswith("layers.") else 1])
            units.setdefault(unit, {})[name] = parameter
    for turn in _turns(list(units), stage.size()):
        files: dict[str, dict[str, Tensor]] = {}
        for writer, unit in enumerate(turn):
            for moment in (None, *moments):
                file, prefix = ("model", "model") if moment is None else ("optimizer", f"optimizer.{moment}")
                for name, parameter in units[unit].items():
                    whole = model.placement.unshard(
                        zero.read_state(parameter, moment), model.parameter_specs[name]
                    )
                    if writer == stage.rank():
                        files.setdefault(f"{file}-{unit}", {})[f"{prefix}.{name}"] = whole.to(
                            "cpu", copy=True
                        )
        yield from files.items()
    if engine.memory and model.placement.tensor_rank == 0:
        for layer in map(int, model.layers):
            kept = {
                f"memory.{lane}.{layer}": each[layer].to("cpu", copy=True)
                for lane, each in engine.memory.items()
            }
            yield f"memory-{engine.lanes.start}-{layer}", kept


def _distribute(engine: Engine, tensors: Weights, moment: str | None) -> None:
    """Each tensor is read or drawn by one rank of the stage, which sends it to the others."""
    model, stage, device = engine.model, engine.mesh.stage, engine.world.device
    failures: list[AmbilmError] = []
    for turn in _turns(list(model.named_parameters()), stage.size()):
        mine = None
        if stage.rank() < len(turn) and not failures:
            try:
                mine = tensors[turn[stage.rank()][0]]
            except AmbilmError as error:
                failures.append(error)
        for reader, (name, parameter) in enumerate(turn):
            entry = model.parameter_specs[name]
            if reader == stage.rank() and mine is not None:
                whole = mine.to(device, torch.float32).contiguous()
            else:
                whole = torch.empty(entry.shape, device=device)
            dist.broadcast(whole, group=stage, group_src=reader)
            zero.write_state(parameter, model.placement.shard(whole, entry), moment)
    zero.drop_gathered(engine.optimizer)
    if errors := [error for each in engine.world.gather(failures) for error in each]:
        engine.world.fail(errors[0])


def _turns(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
