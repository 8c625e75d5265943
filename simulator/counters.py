"""What the simulated device has counted in this process."""

import ctypes


def launches() -> int:
    """Return how many kernels have been launched, but for cuBLAS's and NCCL's."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "simulator_launches").value


def waits() -> int:
    """Return how often the host has waited for the device, as it does to read a value."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "simulator_waits").value


def last_grid() -> tuple[int, ...]:
    """Return the number of programs along each of the three axes of the latest launch."""
    return tuple((ctypes.c_uint * 3).in_dll(ctypes.CDLL(None), "simulator_grid"))
