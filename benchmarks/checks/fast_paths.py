"""The fast paths against the plain one: each kernel alone, and then in training."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from ambilm.distributed.world import join
from ambilm.models.fast.job import Job
from ambilm.models.fast.regions import graphs_compiled
from ambilm.objectives import OBJECTIVES
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.config import RunConfig
from ambilm.runs.tensor_store import read_tensors
from checks.short_runs import Checks, Findings, Layer, Setup, fast_paths_of, rounded

VARIANTS = ("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre")
_PHASES = [{"objective": "nxtuni", "share": 0.5}, {"objective": "mskbi", "share": 0.5}]
_WITH_PARTS: dict[str, Layer] = {
    "mixture": "gpt-bert",
    "schedule": {"objective": {"name": "schedule", "phases": _PHASES}},
}
Recipes = Mapping[str, Sequence[Layer]]
# Two paths may draw other masks, so only the size of dropout's noise can be compared. At a rate that drops
# next to nothing the same kernels run, and the results must agree as closely as without dropout.
_FAINT = {"model": {"dropout": 1e-6}}
WITH_DROPOUT: Recipes = {
    "nxtuni": ["nxtuni", {"model": {"dropout": 0.1}}],
    "hybpre-faint": ["hybpre", _FAINT],
    "bert-base": ["bert-base"],
}
WITH_OTHER_POSITIONS: Recipes = {
    "modern-gqa": ["hybpre", "modern", {"model": {"kv_heads": 2}}],
    "relative": ["xlnet", {"model": {"positions": "relative"}}],
    "xlnet-base": ["xlnet-base"],
}

# The fast path may be this many times as far from the plain one as the yardstick is, plus a share of the
# value. That share is what the tests allow bf16 against fp32.
_TIMES_THE_YARDSTICK = 2
_LOSS_SHARE, _GRADIENT_SHARE = 2e-3, 2e-2
_FEW_ELEMENTS = 256  # smaller tensors are compared as one, since the error of a few numbers is mostly luck
_LATE_COMPILATIONS = 2  # Inductor builds another variant of a reduction when a length first passes a bound


def kernels(setup: Setup) -> Checks:
    """Heads of width 64, 80 and 128."""
    for size in ("125m",) if setup.tiny else ("125m", "1.3b", "2.7b", "6.7b"):
        yield from _probes(setup, size, setup.config(size=size), torch.bfloat16, training=True)
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        yield from _probes(setup, f"evaluation-{name}", setup.config(), dtype, training=False)
    # The engine's own probes run as it starts, and a fallback fails the check.
    yield "engine", lambda: {"fast_paths": fast_paths_of(setup.train(setup.config(train__steps=1)))}


def variants(setup: Setup) -> Checks:
    for name in VARIANTS:
        yield name, partial(_beside_plain, setup, [name])


def objectives(setup: Setup) -> Checks:
    for name in OBJECTIVES.built_in:
        if name not in VARIANTS:
            yield name, partial(_beside_plain, setup, [_WITH_PARTS.get(name, name)])


def architectures(recipes: Recipes, setup: Setup) -> Checks:
    for name, layers in recipes.items():
        yield from _probes(setup, name, setup.config(*layers), torch.bfloat16, training=True)
        yield name, partial(_beside_plain, setup, layers)


def recompilation(setup: Setup) -> Checks:
    yield "hybpre", partial(_count_compilations, setup, "hybpre")
    yield "dropout", partial(_count_compilations, setup, *WITH_DROPOUT["nxtuni"])


def _probes(setup: Setup, name: str, config: RunConfig, dtype: torch.dtype, training: bool) -> Checks:
    from ambilm.models.transformer import model_probes  # slow to import

    spec = config.model_spec(Corpus.open(setup.corpus()).vocabulary.size, setup.seq_len)
    for path, probe in model_probes(Job(spec, join().device, dtype, setup.fast_paths, training)).items():
        yield f"{name}/{path.name.lower()}", probe


@dataclass(frozen=True)
class _Outcome:
    losses: np.ndarray
    """Of each step, and then of the held-out rows."""
    gradients: dict[str, Tensor]
    """Adam's first moments, which are a mean of the steps' gradients."""
    fast_paths: str

    @classmethod
    def of(cls, setup: Setup, config: RunConfig) -> "_Outcome":
        run = setup.train(config)
        lines, moments = (
            run.metrics(),
            dict(read_tensors(complete_checkpoints(run)[-1], "optimizer.exp_avg.")),
        )
        if small := [name for name in sorted(moments) if moments[name].numel() < _FEW_ELEMENTS]:
            moments["small tensors"] = torch.cat([moments.pop(name).flatten() for name in small])
        losses = np.array([*(line["loss"] for line in lines), lines[-1]["val_loss"]], float)  # None is NaN
        outcome = cls(losses, moments, fast_paths_of(run))
        shutil.rmtree(run.path)
        return outcome

    def errors(self, plain: "_Outcome") -> dict[str, float]:
        """Relative to `plain`: the worst loss, and the norm of each gradient's difference."""
        errors = {"loss": float(np.abs(self.losses / plain.losses - 1).max())}
        for name, gradient in plain.gradients.items():
            # Each row of a matrix counts alike, or the values' gradient would hide the queries' and keys'.
            rows = gradient.norm(dim=-1, keepdim=True)
            scale = rows + 0.01 * rows.mean() + 1e-20
            difference, size = (self.gradients[name] - gradient) / scale, gradient / scale
            errors[name] = float(difference.norm() / size.norm().clamp(min=1e-20))
        return errors


def _beside_plain(setup: Setup, layers: Sequence[Layer]) -> Findings:
    """The yardstick is the plain path again, with other rounding (fp32) and other draws (its micro-batch)."""
    config = partial(setup.config, *layers)
    fast, plain = _Outcome.of(setup, config()), _Outcome.of(setup, config(train__fast_paths=False))
    yardstick = _Outcome.of(
        setup, config(train__fast_paths=False, train__precision="fp32", train__micro_batch=3)
    )
    errors = fast.errors(plain)
    allowed = {
        name: _TIMES_THE_YARDSTICK * noise + (_LOSS_SHARE if name == "loss" else _GRADIENT_SHARE)
        for name, noise in yardstick.errors(plain).items()
    }
    too_far = [name for name in errors if not errors[name] <= allowed[name]]
    worst = max(plain.gradients, key=lambda name: errors[name] / allowed[name])
    return {
        "ok": not too_far,
        **({"too_far": too_far} if too_far else {}),
        "fast_paths": fast.fast_paths,
        "loss": rounded(fast.losses[-1]),
        "loss_error": rounded(errors["loss"]),
        "worst_gradient": worst,
        "its_error": rounded(errors[worst]),
        "allowed": rounded(allowed[worst]),
    }


def _count_compilations(setup: Setup, *layers: Layer) -> Findings:
    """After a few short runs, a longer one on other rows, in micro-batches of another size, adds nothing."""
    graphs = [graphs_compiled()]
    for seed, (rows, steps) in enumerate([(1, 2), (16, 2), (5, 4 if setup.tiny else 30)]):
        settings = {"steps": steps, "global_batch": 16, "micro_batch": rows, "seed": seed}
        run = setup.train(setup.config(*layers, train=settings))
        graphs.append(graphs_compiled())
        seconds = [line["seconds_per_step"] for line in run.metrics()[1:]]
        shutil.rmtree(run.path)
    added = np.diff(graphs).tolist()
    return {
        "ok": added[-1] <= _LATE_COMPILATIONS,
        "graphs_by_run": added,
        "slowest_over_median_step": rounded(max(seconds) / median(seconds)),  # a library's own stalls
    }
