"""TF32: a GPU's tensor cores multiply fp32 matrices with 10 bits of mantissa, and still sum in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tf32_products(enabled: bool) -> Iterator[None]:
    """The switch is one for the whole process, so it is put back afterwards. A CPU does not read it."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, enabled
    try:
        yield
    finally:
        matmul.allow_tf32 = before
