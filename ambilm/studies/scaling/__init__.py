"""Scaling laws with an irreducible term, for any runs. Start reading at `law.py`."""
