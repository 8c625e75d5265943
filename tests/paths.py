"""Where tests find the project's own files, and public data sets that are no part of it."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
PUBLIC_DATA = ROOT.parent / "shared" / "data"
"""A test that reads this folder skips where it is absent."""
