"""`Batches`: a DataLoader's batches, resumable at any one of them. Importing this imports neither torch nor NumPy."""

from .iterator import Batches

__all__ = ["Batches"]
