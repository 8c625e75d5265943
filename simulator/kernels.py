"""Inductor's Triton kernels on the simulated device.

ptxas compiles each for an H100, and it is launched as usual, which does nothing. What it was promised of its
arguments is then checked, and Triton's interpreter runs its source.
"""

import math
from typing import Any

import torch

from simulator import counters

_ELEMENTS_PER_PROGRAM = 2**18  # the interpreter's time goes by the program, and hardly by its size


def install(interpret: bool) -> None:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # Nothing can be timed here, so the configuration with the fewest programs wins.
    CachingAutotuner.bench = lambda _, launcher, *args, **kwargs: 1 / launcher.config.kwargs.get("XBLOCK", 1)
    if not interpret:
        return
    launch = CachingAutotuner.run

    def launch_and_interpret(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        result = launch(tuner, *args, **kwargs)
        _interpret(tuner, args)
        return result

    CachingAutotuner.run = launch_and_interpret


def _interpret(tuner: Any, args: tuple[Any, ...]) -> None:
    from simulator.interpreter import run_kernel

    kernel = tuner.fn if tuner.fn.fn else tuner._reload_kernel().fn  # one from the cache has no source
    constants = tuner.launchers[0].config.kwargs
    names = [name for name in kernel.arg_names if name not in constants]
    arguments = constants | dict(zip(names, args, strict=False))
    _check_alignment(tuner, kernel, arguments)
    grid = counters.last_grid()
    if tuner.inductor_meta.get("grid_type") == "Grid1D":  # the same elements in fewer, larger blocks
        row = arguments.get("R0_BLOCK") or 2 * arguments.get("r0_numel", 1)
        room = max(_ELEMENTS_PER_PROGRAM // (arguments["XBLOCK"] * row), 1)
        merged = 1 << (min(room, grid[0]).bit_length() - 1)
        if "xmask = xindex < xnumel" not in kernel.src:  # without a mask, the blocks must come out even
            merged = math.gcd(grid[0], merged)
        arguments["XBLOCK"] *= merged
        grid = (math.ceil(grid[0] / merged), 1, 1)
    with torch._C._DisableTorchDispatch():
        run_kernel(kernel, arguments, grid)


def _check_alignment(tuner: Any, kernel: Any, arguments: dict[str, Any]) -> None:
    """A kernel that was promised a multiple of 16 loads 16 bytes at once, which a GPU traps if it is not."""
    for (index,), promises in tuner.triton_meta["configs"][0].items():
        name = kernel.arg_names[index]
        argument = arguments[name]
        number = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
        if ["tt.divisibility", 16] in promises and number % 16:
            raise RuntimeError(
                f"misaligned address: {name} of {kernel.__name__} is {number % 16} past a multiple of 16"
            )
