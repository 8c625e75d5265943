"""The parts, in order. They are divided so that each compiles little enough to end within its time limit."""

from functools import partial

from checks import fast_paths, lifecycle, throughput
from checks.short_runs import Part

PARTS: dict[str, Part] = {
    "doctor": lifecycle.doctor,
    "kernels": fast_paths.kernels,
    "variants": fast_paths.variants,
    "objectives": fast_paths.objectives,
    "dropout": partial(fast_paths.architectures, fast_paths.WITH_DROPOUT),
    "positions": partial(fast_paths.architectures, fast_paths.WITH_OTHER_POSITIONS),
    "recompilation": fast_paths.recompilation,
    "resume": lifecycle.resume,
    "evaluation": lifecycle.evaluation,
    "finetuning": lifecycle.finetuning,
    "export": lifecycle.export,
    "speed-125m-causal": partial(throughput.beside_the_trainer, "125m", "nxtuni"),
    "speed-125m-masked": partial(throughput.beside_the_trainer, "125m", "mskbi"),
    "speed-1.3b-causal": partial(throughput.beside_the_trainer, "1.3b", "nxtuni"),
    "speed-1.3b-masked": partial(throughput.beside_the_trainer, "1.3b", "mskbi"),
}
