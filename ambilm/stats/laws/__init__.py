"""Scaling laws with an irreducible term, fitted to plain arrays. Start reading at `law.py`."""
