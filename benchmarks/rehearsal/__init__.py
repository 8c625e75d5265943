"""A training step on the meta device, priced as if on H100s. `../rehearse.py` is its command."""
