"""A cluster profile: what to ask SLURM for, and what to run each rank in."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ambilm.errors import UserError
from ambilm.settings import Settings, read_yaml, require_format

FORMAT = 1
_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_CPUS_PER_GPU = 4  # on one core, the trainer and its data workers would keep the GPU waiting
_EVALUATION_TIME = "04:00:00"
_WHOLE_NODE = re.compile(r"--exclusive(=.*)?|--mem=0|--switches=.*|--contiguous")
_SECONDS_OF_USEFUL_WORK = 120  # SLURM may send its warning a minute early, and the ranks must start first

# The options that ambilm writes itself. A second copy would silently win, or break requeueing.
_OWN_DIRECTIVES = {
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "set `gpus_per_node` or `ranks_per_node`"),
    **dict.fromkeys(("array", "chdir", "dependency", "error", "job-name", "output"), "ambilm decides it"),
    **dict.fromkeys(("no-requeue", "open-mode", "requeue", "wait", "wrap"), "ambilm decides it"),
    **dict.fromkeys(("gpus-per-task", "gpu-bind"), "every rank must see all of its node's GPUs"),
    **{key: f"set `{key}`" for key in ("account", "nodes", "partition", "time")},
    **dict.fromkeys(("cluster", "clusters"), "export SLURM_CLUSTERS, which status and cancel follow too"),
    "cpus-per-task": "set `cpus_per_rank`",
    "signal": "set `save_before`",
}


def one_line(text: str) -> str:
    """Refuse text that an `#SBATCH` line cannot carry."""
    if not text or not text.isprintable() or "\\" in text:
        raise ValueError(f"{text!r} must be one line of text, without backslashes")
    return text


_Line = Annotated[str, AfterValidator(one_line)]


class Container(Settings):
    """What each rank runs inside."""

    runtime: Literal["pyxis", "apptainer", "command"]
    """`command` puts `arguments`, and nothing else, in front of each rank."""
    image: _Line | None = None
    """For pyxis, an enroot image or its address; for Apptainer, a `.sif` file."""
    mounts: tuple[_Line, ...] = ()
    """More `SOURCE:TARGET` pairs. The working folder, the study's folder and its data are always mounted."""
    arguments: tuple[str, ...] = ()
    """More options for `srun` (pyxis) or `apptainer exec`, or the whole of your own command."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.runtime != "command" and not self.image:
            raise ValueError(f"{self.runtime} needs an image")
        if self.runtime == "command" and (self.image or self.mounts or not self.arguments):
            raise ValueError("give your own command whole, with its image and mounts, as `arguments`")
        return self


def _check_directives(directives: tuple[str, ...]) -> tuple[str, ...]:
    for directive in directives:
        if not (option := re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", directive)):
            raise ValueError(f"write '{directive}' as one long option, such as --qos=high")
        if option[1] in _OWN_DIRECTIVES:
            raise ValueError(f"remove --{option[1]}: {_OWN_DIRECTIVES[option[1]]}")
    return directives


def _seconds(time: str) -> int:
    if not (parts := _TIME.fullmatch(time)):
        raise ValueError(f"time must look like 12:00:00 or 2-00:00:00, not '{time}'")
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def asks_for_gpus(directive: str) -> bool:
    return directive.startswith("--gpus") or (directive.startswith("--gres=") and "gpu" in directive)


_Directives = Annotated[tuple[_Line, ...], AfterValidator(_check_directives)]


class EvaluationJobs(Settings):
    """What each evaluation or fine-tuning asks for. It runs on one node."""

    ranks: PositiveInt = 1
    """GPUs, or processes on a node without any. Fine-tuning gets more if its layout needs them."""
    time: str | None = None
    """Unset, four hours or the profile's `time`, whichever is less."""
    partition: _Line | None = None
    """Unset, the profile's."""
    directives: _Directives | None = None
    """Unset, the profile's without `--exclusive` and `--mem=0`, and with GPUs and `--mem` scaled down."""


class Cluster(Settings):
    """A cluster profile."""

    format: Literal[1] = 1
    """The version of this layout of keys."""
    partition: _Line | None = None
    """Unset, the cluster's default."""
    account: _Line | None = None
    """Unset, your default."""
    time: str = "24:00:00"
    """Each job's limit, as `[DAYS-]HH:MM:SS`. Training that needs longer saves and requeues itself."""
    nodes: PositiveInt | dict[str, PositiveInt] = 1
    """Nodes per training job: one number, or one for each size of the study."""
    gpus_per_node: NonNegativeInt = 0
    """Each GPU gets one rank."""
    ranks_per_node: PositiveInt | None = None
    """For nodes without GPUs. Unset, 1."""
    cpus_per_rank: PositiveInt | None = None
    """Cores for each rank and its data workers. Unset, 4 with GPUs and 1 without."""
    memory_gib: PositiveFloat | None = None
    """The memory of one GPU, or one CPU rank's share. Layouts are chosen to fit it."""
    peak_tflops: PositiveFloat | None = None
    """One GPU's dense bf16 peak, from which `plan` works out hours."""
    utilisation: float | None = Field(None, gt=0, le=1)
    """The share of that peak which `plan` assumes. Unset, an estimate by size and rows a GPU."""
    save_before: int = Field(300, gt=0, lt=2**16)
    """Seconds before the time limit at which training is told to save."""
    retries: NonNegativeInt = 2
    """How many crashes a job is requeued after, with no checkpoint saved between them."""
    setup: tuple[str, ...] = ()
    """Shell lines that run first in every job, such as `module load`. They are run as written."""
    directives: _Directives = ()
    """More `sbatch` options, one per entry, such as `--qos=high`."""
    python: _Line | None = None
    """The interpreter on the nodes. Unset, the one that submits, or `python` in a container."""
    container: Container | None = None
    """Unset, ranks run on the node itself."""
    evaluation: EvaluationJobs = Field(default_factory=EvaluationJobs)
    max_jobs: int | None = Field(None, ge=3)
    """The most jobs that the site lets you have in the queue. The rest are queued as room appears."""

    @property
    def node_ranks(self) -> int:
        return self.gpus_per_node or self.ranks_per_node or 1

    @property
    def rank_cpus(self) -> int:
        return self.cpus_per_rank or (_CPUS_PER_GPU if self.gpus_per_node else 1)

    @property
    def seconds(self) -> int:
        """The time limit."""
        return _seconds(self.time)

    def for_evaluation(self, ranks: int) -> Self:
        """The profile of an evaluation's job, which has `ranks` on one node."""
        if ranks > self.node_ranks:
            raise UserError(
                f"It needs {ranks} ranks on one node, and the profile's nodes have {self.node_ranks}."
            )
        own = self.evaluation
        shares = (self._share_of(each, ranks) for each in self.directives if not _WHOLE_NODE.fullmatch(each))
        changes = {
            "gpus_per_node" if self.gpus_per_node else "ranks_per_node": ranks,
            "time": own.time or min(self.time, _EVALUATION_TIME, key=_seconds),
            "partition": own.partition or self.partition,
            "directives": tuple(shares) if own.directives is None else own.directives,
        }
        return self.model_copy(update=changes)

    def without_gpus(self) -> Self:
        directives = tuple(each for each in self.directives if not asks_for_gpus(each))
        return self.model_copy(update={"gpus_per_node": 0, "ranks_per_node": 1, "directives": directives})

    def _share_of(self, directive: str, ranks: int) -> str:
        """A directive that asks for a node's GPUs or memory, for only `ranks` of its ranks."""
        if asks_for_gpus(directive):
            return re.sub(
                r"(^--gpus[\w-]*=(?:[^:,]+:)?|\bgpu:(?:[^:,]+:)?)\d+(?=,|$)", rf"\g<1>{ranks}", directive
            )
        if memory := re.fullmatch(r"--mem=(\d+)([MGT]?)B?", directive, re.IGNORECASE):
            megabytes = int(memory[1]) * 1024 ** "MGT".index(memory[2].upper() or "M")
            return f"--mem={-(-megabytes * ranks // self.node_ranks)}M"
        return directive

    def nodes_for(self, size: str) -> int:
        if isinstance(self.nodes, int):
            return self.nodes
        if size not in self.nodes:
            raise UserError(
                f"The profile's `nodes` has no entry for the size '{size}'. Add `{size}: N` there."
            )
        return self.nodes[size]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for time in (self.time, self.evaluation.time or self.time):
            if _seconds(time) < self.save_before + _SECONDS_OF_USEFUL_WORK:
                raise ValueError(
                    f"a job of {time} would be told to save as soon as it starts. Make time at least "
                    f"{_SECONDS_OF_USEFUL_WORK} seconds more than save_before ({self.save_before})"
                )
        if self.gpus_per_node and self.ranks_per_node:
            raise ValueError("each GPU gets one rank, so ranks_per_node goes only with gpus_per_node: 0")
        return self


def load_cluster(path: str | Path) -> Cluster:
    """Read a cluster profile."""
    values = read_yaml(Path(path))
    require_format(values.get("format", FORMAT), FORMAT, path)
    return Cluster.parse(values, str(path))
