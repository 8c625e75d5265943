"""Gradients in bf16 runs under ZeRO 1: their sum in fp32, their reduction, and the update."""
