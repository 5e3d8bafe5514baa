"""Saves that do not wait for the copy from a GPU, and restores that upload while they read."""

IS_DEFAULT = False
"""Whether `snapshot="auto"` and restores use this package. Set it once `pytest -m cuda` has passed on a real GPU."""
