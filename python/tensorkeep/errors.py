"""The errors, grouped by what the caller can do about them."""


class TensorkeepError(Exception):
    """The base class of tensorkeep's errors. A message says what failed and why, and usually ends with a hint.

    An invalid argument raises a `TensorkeepError` that is also a `ValueError`.
    """


class NotFound(TensorkeepError, KeyError):
    """There is no such store, run, checkpoint or key, or the checkpoint was dropped."""

    # KeyError would show the message in quotes, with its line breaks escaped.
    __str__ = Exception.__str__


class Damaged(TensorkeepError):
    """Stored data is missing or fails its checksum. tensorkeep raises this instead of returning wrong values."""


class Mismatch(TensorkeepError):
    """The checkpoint does not fit the registered objects."""


class Unsupported(TensorkeepError, TypeError):
    """A value cannot be stored, or stored data needs a newer tensorkeep."""


class Conflict(TensorkeepError):
    """The request conflicts with what is in the store, or a tensor on a GPU changed before it was copied."""


class RunTakenOver(Conflict):
    """A job that started later has saved into the same run, so this one must stop."""


class StorageError(TensorkeepError, OSError):
    """The storage failed. `errno` and `filename` say how and where."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class Invalid(TensorkeepError, ValueError):
    """An argument is invalid. Catch it as `ValueError`."""


class NameTaken(Conflict, ValueError):
    """Two things were given one name. Catch it as `Conflict` or `ValueError`."""


class Torn(Conflict):
    """A tensor changed on its GPU before it was copied, so its save committed nothing. Catch it as `Conflict`."""


class Preempted(SystemExit):
    """A signal asked the process to stop, and its state is saved. The exit status is 128 + `signal`."""

    @property
    def signal(self) -> int:
        """The number of the signal."""
        return int(self.args[0]) - 128
