"""A simulated H100, on which torch's real CUDA host code, Inductor and Triton run without a GPU.

    python -m simulator [--gpus N] [--no-values] COMMAND...

    library.py, device.c   CUDA's runtime, driver, cuBLAS and NCCL, with host memory as device memory
    operators.py           each operator's values, which the CPU computes in that same memory
    stand_ins.py           the operators that only CUDA has, from their definitions
    kernels.py             each Triton kernel's launch, with its alignment checked
    interpreter.py         its values, from Triton's interpreter, with every address checked
    groups.py              the size of each NCCL communicator
    counters.py            how often the host has launched a kernel, or waited for the device
    full_size.py           an engine of any size as rank 0 of many, without values

It is for tests and benchmarks, and is no part of the package. The guide to GPUs says what it cannot show.
"""
