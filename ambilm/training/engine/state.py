"""Saving and loading an engine's weights, optimizer state and XLNet memory, as tensors free of any layout.

The ranks of a pipeline stage share the work in rounds. In a round each reads or writes one piece, so none
needs to hold more than that piece beyond its own state.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from ambilm.errors import AmbilmError, UserError
from ambilm.io.atomic import sync, write_atomically
from ambilm.models.weights import Weights, fitted_weights, initial_weights, with_unremarkable_rows
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.runs.checkpoints import RECORD, Checkpoint, CheckpointRecord, describe_file, draft_path
from ambilm.runs.tensor_store import join_parts, read_tensors, write_part
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.optimizer import new_state

T = TypeVar("T")


def load_weights(engine: Engine, weights: Weights, steps: int = 0) -> None:
    """Start from these weights, with the optimizer's initial state and its count of updates at `steps`."""
    config = engine.optimizer_config
    zero.reset_state(engine.optimizer, lambda flat, matrices: new_state(config, flat, steps, matrices))
    _scatter(engine, weights, None)


def load_checkpoint(engine: Engine, checkpoint: Checkpoint, seed: int) -> None:
    """Carry on from a checkpoint of any layout. In a fork, a head that it lacks starts afresh from `seed`."""
    config = engine.optimizer_config
    spec, initial = engine.model.spec, config.initial_state() | config.matrix_state()
    saved = {name.partition(".")[0] for name in read_tensors(checkpoint, "optimizer.")}
    if saved != initial.keys():
        engine.world.fail(
            UserError(
                f"{checkpoint.path} holds the optimizer state {sorted(saved)}, but these settings need "
                f"{sorted(initial)}. Keep its optimizer's settings, or take its weights alone with init_from."
            )
        )
    weights = initial_weights(spec, seed, read_tensors(checkpoint, "model."))
    load_weights(engine, with_unremarkable_rows(weights, spec, checkpoint.spec), checkpoint.record.adam_steps)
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
    draft = Draft(engine, path, tokenizer, record)
    for name, tensors in gather_files(engine, optimizer, lambda tensor: tensor.to("cpu", copy=True)):
        draft.write(name, tensors)
    draft.collect()
    if engine.world.is_main:
        draft.commit()
    draft.fail_if_any_rank_did()
    return engine.world.on_rank0(lambda: Checkpoint.open(path))


class Draft:
    """A checkpoint under its hidden name: each rank `write`s, all `collect`, and rank 0 `commit`s.

    `write` and `commit` touch neither the engine nor other ranks, so a thread may do them while training goes
    on. They only note a failure, because this rank must still join the collectives that are left.
    """

    def __init__(self, engine: Engine, path: Path, tokenizer: Tokenizer, record: CheckpointRecord) -> None:
        config, state = engine.optimizer_config, zero.partition_state(engine.optimizer)
        if undeclared := state.keys() - new_state(config, torch.empty(0), 0).keys():
            raise UserError(
                f"The optimizer {config.name} keeps {sorted(undeclared)}, which it does not declare."
            )
        self._world, self._path, self._folder = engine.world, path, draft_path(path)
        complete = {
            "model": engine.model.spec.model_dump(),
            "adam_steps": int(state.get("step", 0)),  # the stored name, whichever the optimizer
        }
        self._record = record.model_copy(update=complete, deep=True)  # the run's counters will move on
        self._parts: dict[str, tuple[Metadata, tuple[int, int]]] = {}
        """By file: its index, and its size and checksum."""
        self._failures: list[OSError] = []
        if self._world.is_main:
            with self._failure_noted():
                shutil.rmtree(self._folder, ignore_errors=True)
                tokenizer.save(self._folder / "tokenizer")
        self.fail_if_any_rank_did()

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Write one file, and empty `tensors` to free their memory."""
        if not self._failures:
            with self._failure_noted():
                index = write_part(self._folder, name, tensors)
                self._parts[f"{name}.distcp"] = index, describe_file(self._folder / f"{name}.distcp")
        tensors.clear()

    def collect(self) -> None:
        """Learn what the other ranks have written."""
        self.fail_if_any_rank_did()
        self._parts = {name: part for each in self._world.gather(self._parts) for name, part in each.items()}

    def commit(self) -> bool:
        """Give the checkpoint its index, its record and its real name. Return whether that worked."""
        folder, files = self._folder, {name: facts for name, (_, facts) in self._parts.items()}
        with self._failure_noted():
            join_parts(folder, (index for index, _ in self._parts.values()))
            for file in (folder / ".metadata", *(folder / "tokenizer").iterdir()):
                sync(file)
                files[str(file.relative_to(folder))] = describe_file(file)
            record = self._record.model_copy(update={"files": dict(sorted(files.items()))})
            write_atomically(folder / RECORD, json.dumps(record.model_dump(exclude_none=True), indent=1))
            sync(folder)
            folder.rename(self._path)
            sync(self._path.parent)
        return not self._failures

    def fail_if_any_rank_did(self) -> None:
        if errors := [str(error) for each in self._world.gather(self._failures) for error in each]:
            self._world.on_rank0(lambda: shutil.rmtree(self._folder, ignore_errors=True))
            self._world.fail(
                AmbilmError(f"Cannot write {self._path}: {errors[0]}. Earlier checkpoints are untouched.")
            )

    @contextmanager
    def _failure_noted(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failures.append(error)


def gather_files(
    engine: Engine, optimizer: bool, to_host: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The files that this rank writes, as a name and whole tensors. Each holds one layer or table."""
    model, stage, units = engine.model, engine.mesh.stage, _units(engine)
    for this_round in _rounds(list(units), stage.size()):
        files: dict[str, dict[str, Tensor]] = {}
        for writer, unit in enumerate(this_round):
            for name, parameter in units[unit].items():
                for key in (None, *(_state_keys(engine, name) if optimizer else ())):
                    file, prefix = ("model", "model") if key is None else ("optimizer", f"optimizer.{key}")
                    whole = model.placement.unshard(
                        zero.read_state(parameter, key), model.parameter_specs[name]
                    )
                    if writer == stage.rank():
                        files.setdefault(f"{file}-{unit}", {})[f"{prefix}.{name}"] = to_host(whole)
        yield from files.items()
    if engine.memory and model.placement.tensor_rank == 0:
        for layer in map(int, model.layers):
            kept = {
                f"memory.{lane}.{layer}": each[layer].to("cpu", copy=True)
                for lane, each in engine.memory.items()
            }
            yield f"memory-{engine.lanes.start}-{layer}", kept


def written_sizes(engine: Engine) -> list[int]:
    """The bytes of each weight and optimizer state that this rank writes."""
    stage, specs = engine.mesh.stage, engine.model.parameter_specs
    mine = list(_units(engine).values())[stage.rank() :: stage.size()]
    names = [name for unit in mine for name in unit]
    return [4 * math.prod(specs[name].shape) for name in names for _ in (None, *_state_keys(engine, name))]


def _state_keys(engine: Engine, name: str) -> list[str]:
    return list(engine.optimizer_config.state_of(name, engine.model.parameter_specs[name]))


def _units(engine: Engine) -> dict[str, dict[str, torch.nn.Parameter]]:
    """This stage's parameters, by layer or table."""
    units: dict[str, dict[str, torch.nn.Parameter]] = {}
    for name, parameter in engine.model.named_parameters():
        if name != "words.weight" or engine.model.placement.first:  # the last stage has a tied copy
            unit = "-".join(name.split(".")[: 2 if name.startswith("layers.") else 1])
            units.setdefault(unit, {})[name] = parameter
    return units


def _scatter(engine: Engine, tensors: Weights, key: str | None) -> None:
    """Set the weights, or their optimizer state `key`, from whole tensors.

    Each is read or drawn by one rank of the stage, which broadcasts it. Every rank keeps its own shard.
    """
    model, stage, device = engine.model, engine.mesh.stage, engine.world.device
    failures: list[AmbilmError] = []
    named = [pair for pair in model.named_parameters() if key is None or key in _state_keys(engine, pair[0])]
    for this_round in _rounds(named, stage.size()):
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
