"""Saving and loading an engine's weights, optimizer state and XLNet memory, as tensors free of any layout.

The ranks of a pipeline stage share the work in rounds. In a round each reads or writes one piece, so none
holds more than that piece beyond its own state.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from ambilm.errors import AmbilmError, UserError
from ambilm.io.atomic import sync, write_atomically
from ambilm.models.weights import Weights, fitted_weights, initial_weights
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.runs.checkpoints import RECORD, Checkpoint, CheckpointRecord, describe_file, draft_path
from ambilm.runs.tensor_store import join_parts, read_tensors, write_part
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.optimizer import new_state

T = TypeVar("T")


def load_weights(engine: Engine, weights: Weights, steps: int = 0) -> None:
    """Start from these weights, with the optimizer's initial state and its count of updates at `steps`."""
    zero.reset_state(engine.optimizer, lambda flat: new_state(engine.optimizer_config, flat, steps))
    _scatter(engine, weights, None)


def load_checkpoint(engine: Engine, checkpoint: Checkpoint, seed: int) -> None:
    """Carry on from a checkpoint of any layout. In a fork, a head that it lacks starts afresh from `seed`."""
    spec, initial = engine.model.spec, engine.optimizer_config.initial_state()
    saved = {name.partition(".")[0] for name in read_tensors(checkpoint, "optimizer.")}
    if saved != initial.keys():
        engine.world.fail(
            UserError(
                f"{checkpoint.path} holds the optimizer state {sorted(saved)}, but these settings need "
                f"{sorted(initial)}. Keep its optimizer's settings, or take its weights alone with init_from."
            )
        )
    weights = initial_weights(spec, seed, read_tensors(checkpoint, "model."))
    load_weights(engine, weights, checkpoint.record.adam_steps)
    for key, value in initial.items():
        stored = read_tensors(checkpoint, f"optimizer.{key}.")
        _scatter(engine, fitted_weights(spec, stored, partial(_filled, value)), key)
    memory = read_tensors(checkpoint, "memory.")
    for name in memory:
        lane, layer = name.split(".")
        if int(lane) in engine.lanes and layer in engine.model.layers:
            engine.memory.setdefault(int(lane), {})[int(layer)] = memory[name].to(engine.world.device)


def save_checkpoint(
    engine: Engine, path: Path, tokenizer: Tokenizer, record: CheckpointRecord, *, optimizer: bool = True
) -> Checkpoint:
    """Write a checkpoint that appears whole or not at all. Every rank must call this."""
    world, draft = engine.world, draft_path(path)
    config, state = engine.optimizer_config, zero.partition_state(engine.optimizer)
    if undeclared := state.keys() - new_state(config, torch.empty(0), 0).keys():
        raise UserError(f"The optimizer {config.name} keeps {sorted(undeclared)}, which it does not declare.")
    parts: list[Metadata] = []
    files: dict[str, tuple[int, int]] = {}
    failures: list[OSError] = []

    def attempt(work: Callable[..., object], *arguments: Any) -> None:
        """Note a failure to write, and go on: this rank must still join the collectives that are left."""
        try:
            if not failures:
                work(*arguments)
        except OSError as error:
            failures.append(error)

    def fail_if_any_rank_did() -> None:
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
            "adam_steps": int(state.get("step", 0)),  # the stored name, whichever the optimizer
            "files": dict(sorted(described.items())),
        }
        values = record.model_copy(update=complete).model_dump(exclude_none=True)
        write_atomically(draft / RECORD, json.dumps(values, indent=1))
        sync(draft)
        draft.rename(path)
        sync(path.parent)

    world.on_rank0(lambda: attempt(begin))
    fail_if_any_rank_did()
    for name, tensors in _gather(engine, list(config.initial_state()) if optimizer else ()):
        attempt(write, name, tensors)
        tensors.clear()
    fail_if_any_rank_did()
    written = world.gather((parts, files))
    world.on_rank0(lambda: attempt(finish, written))
    fail_if_any_rank_did()
    return world.on_rank0(lambda: Checkpoint.open(path))


def _gather(engine: Engine, state_keys: Sequence[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The files that this rank writes, as a name and whole tensors. Each holds one layer or table."""
    model, stage = engine.model, engine.mesh.stage
    units: dict[str, dict[str, torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if name != "words.weight" or model.placement.first:  # the last stage has a tied copy
            unit = "-".join(name.split(".")[: 2 if name.startswith("layers.") else 1])
            units.setdefault(unit, {})[name] = parameter
    for this_round in _rounds(list(units), stage.size()):
        files: dict[str, dict[str, Tensor]] = {}
        for writer, unit in enumerate(this_round):
            for key in (None, *state_keys):
                file, prefix = ("model", "model") if key is None else ("optimizer", f"optimizer.{key}")
                for name, parameter in units[unit].items():
                    whole = model.placement.unshard(
                        zero.read_state(parameter, key), model.parameter_specs[name]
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


def _scatter(engine: Engine, tensors: Weights, key: str | None) -> None:
    """Set the weights, or their optimizer state `key`, from whole tensors.

    Each is read or drawn by one rank of the stage, which broadcasts it. Every rank keeps its own shard.
    """
    model, stage, device = engine.model, engine.mesh.stage, engine.world.device
    failures: list[AmbilmError] = []
    for this_round in _rounds(list(model.named_parameters()), stage.size()):
        mine = None
        if stage.rank() < len(this_round) and not failures:
            try:
                mine = tensors[this_round[stage.rank()][0]]
            except AmbilmError as error:
                failures.append(error)
        for reader, (name, parameter) in enumerate(this_round):
            parameter_spec = model.parameter_specs[name]
            if reader == stage.rank() and mine is not None:
                whole = mine.to(device, torch.float32).contiguous()
            else:
                whole = torch.empty(parameter_spec.shape, device=device)
            dist.broadcast(whole, group=stage, group_src=reader)
            zero.write_state(parameter, model.placement.shard(whole, parameter_spec), key)
    zero.drop_gathered(engine.optimizer)
    if errors := [error for each in engine.world.gather(failures) for error in each]:
        engine.world.fail(errors[0])


def _filled(value: float, _name: str, shape: tuple[int, ...]) -> Tensor:
    return torch.full(shape, value, dtype=torch.float32)


def _rounds(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
