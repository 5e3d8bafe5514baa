"""The public class: counts epochs and batches, and leaves the reading to a source."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from ..errors import Invalid, Mismatch, Unsupported
from .source import END, Position, Source, log

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class Batches:
    """An endless iterator over a `DataLoader`, which resumes at the batch where it stopped.

    The order and the random augmentation come from one seed. That is drawn from `loader.generator`, or else from
    torch's global generator, when you create the `Batches`. Iterating does not use or change the global generators of
    Python, NumPy and torch. `len(batches)` is the number of batches in an epoch.

    A map-style dataset resumes exactly, with any number of workers, and the skipped batches are not fetched. An
    iterable dataset resumes from its own `state_dict` or its loader's. If neither has one, it is read again up to the
    saved batch.

    Args:
        loader: A torch `DataLoader`.

    Example:
        loader = torch.utils.data.DataLoader(range(100), batch_size=10, shuffle=True)
        batches = tensorkeep.Batches(loader)
        with tensorkeep.Checkpointer(store, "demo", state={"data": batches}) as ckpt:
            next(batches)
            ckpt.save(1)
            second = next(batches)
            ckpt.restore(1)
            assert next(batches).equal(second)
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if not _is_dataloader(loader):
            raise Unsupported(
                f"cannot make Batches from a {type(loader).__name__}: it is not a torch DataLoader\n"
                "hint: wrap a dataset in torch.utils.data.DataLoader; batch_size=None takes ready-made batches"
            )
        # Imported late because they import torch.
        from .indexed import Indexed, can_index
        from .seeds import draw_seed
        from .streamed import Streamed

        self._loader = loader
        self._source: Source = Indexed(loader) if can_index(loader) else Streamed(loader)
        self._at = Position(draw_seed(loader.generator))
        # An iterable dataset shows its end only by being read, so after `next` the question waits until someone asks.
        self._may_have_ended = False
        self._epochs_seen_ending = 0

    def __repr__(self) -> str:
        return f"Batches({type(self._loader).__name__}, epoch={self._at.epoch})"

    @property
    def epoch(self) -> int:
        """The number of finished epochs. One ends when `next` returns its last batch, or `rest_of_epoch` ends."""
        self._settle()
        return self._at.epoch

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        try:
            return len(self._loader)
        except TypeError as error:
            raise Unsupported(
                f"cannot count the batches in an epoch: {error}\nhint: give the sampler or iterable dataset a __len__"
            ) from error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while (batch := self._fetch()) is END:
            self._finish_epoch()
        self._may_have_ended = True
        return batch

    def rest_of_epoch(self) -> Iterator[Any]:
        """Yields the remaining batches of the current epoch.

        If a run was saved at the last batch of an epoch, this yields nothing after the resume. So the code after your
        inner loop, such as validation, still runs once for that epoch.

        Example:
            batches = tensorkeep.Batches(torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
            while batches.epoch < 3:
                for batch in batches.rest_of_epoch():
                    model(batch)
        """
        self._settle()
        seen = self._epochs_seen_ending
        while self._epochs_seen_ending == seen:
            batch = self._fetch()
            if batch is END:
                self._finish_epoch()
            else:
                yield batch
                # The loop's body may have taken the last batch with `next`.
                self._settle()

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, and enough about the loader to notice that it changed."""
        self._settle()
        at = self._at
        return {"seed": at.seed, "epoch": at.epoch, "batch": at.batch, **self._shape(), **self._source.state_dict(at)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position, forwards or back. Nothing is read until the next batch is asked for."""
        from .prepared import is_shard
        from .streamed import Streamed

        at = _position(state)
        shape = self._shape()
        changed = [key for key in shape if state.get(key, shape[key]) != shape[key]]
        if "batch_size" in changed:
            # Rounded down: better to see a few samples twice than never.
            at.batch = at.batch * state["batch_size"] // shape["batch_size"]
        if changed:
            log.warning(
                "Batches cannot resume exactly, because the loader changed; it goes on from batch %d of epoch %d\n"
                "%shint: build the loader as the saved run did",
                at.batch,
                at.epoch,
                "".join(f"  {key}: saved {state[key]}, here {shape[key]}\n" for key in changed),
            )
        if "num_workers" in state and is_shard(self._loader) and not isinstance(self._source, Streamed):
            # A run that began by replaying this loader draws another order, and must go on in that one.
            self._source = Streamed(self._loader)
        self._source.load_state_dict(state, same_shape=not changed)
        self._at = at
        self._may_have_ended = False

    def _fetch(self) -> Any:
        at = self._at
        batch = self._source.fetch(at)
        if batch is not END:
            at.batch += 1
        elif at.batch == 0:
            self._source.finish_epoch()
            raise Invalid(
                f"cannot iterate the loader: it has no batches in epoch {at.epoch}\n"
                "hint: look for an empty dataset, drop_last with less than one batch of samples, "
                "or a sampler or dataset that can be iterated only once"
            )
        return batch

    def _settle(self) -> None:
        if self._may_have_ended and self._source.ends_at(self._at):
            self._finish_epoch()
        self._may_have_ended = False

    def _finish_epoch(self) -> None:
        self._at = Position(self._at.seed, self._at.epoch + 1)
        self._may_have_ended = False
        self._epochs_seen_ending += 1
        self._source.finish_epoch()

    def _shape(self) -> dict[str, int]:
        loader = self._loader
        shape = {
            "dataset_length": _length(loader.dataset),
            "batch_size": getattr(loader.batch_sampler, "batch_size", 0),
        }
        return {key: value for key, value in shape.items() if isinstance(value, int) and value > 0}


def _is_dataloader(loader: object) -> "TypeGuard[DataLoader[Any]]":
    # Whoever has a DataLoader has imported its module.
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(loader, data.DataLoader)


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _position(state: object) -> Position:
    values = []
    for key in ("seed", "epoch", "batch"):
        value = state.get(key) if isinstance(state, Mapping) else None
        if not isinstance(value, int) or value < 0:
            raise Mismatch(
                f'cannot restore Batches: the state\'s "{key}" is {value!r}, not a whole number\n'
                "hint: load a state that Batches.state_dict() returned"
            )
        values.append(int(value))
    return Position(*values)
