"""The parts of `../gpu_check.py`. `parts.py` lists them."""
