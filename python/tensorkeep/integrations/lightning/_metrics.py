"""What has been logged so far. Schedulers, early stopping and the choice of the best checkpoint depend on it."""

import sys
from typing import Any

from ...live.handles import is_a

_FIELDS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def capture(trainer: Any, is_within_epoch: bool) -> dict[str, Any]:
    """Every rank must call this, since a metric may be reduced over all of them."""
    latest = {name: _on_host(one) for name, one in trainer.callback_metrics.items() if is_a(one, "torch", "Tensor")}
    if not is_within_epoch:
        return {"latest": latest}
    sums: dict[str, Any] = {
        key: {
            "meta": {name: getattr(one.meta, name) for name in _FIELDS} | {"reduce_fx": one.meta.reduce_fx.__name__},
            "sync": {"_should": one.meta.sync.should, "rank_zero_only": one.meta.sync.rank_zero_only},
            "state": _state_of(one) if one.is_tensor else None,
        }
        for key, one in trainer.fit_loop.epoch_loop._results.items()
        if one.meta.on_epoch and not one.has_reset and one.meta.sync.group is None
    }
    # Lightning clears those of a validation right after it has saved.
    used_up = {one.meta.metric_attribute for one in trainer.fit_loop.epoch_loop.val_loop._results.values()}
    used_up -= {one["meta"]["metric_attribute"] for one in sums.values()}
    counting = {name: one for name, one in _objects(trainer).items() if one._update_count and name not in used_up}
    objects = {name: _state_of(one) for name, one in counting.items()}
    return {"latest": latest, "sums": sums, "objects": objects}


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    device, connector, objects = trainer.strategy.root_device, trainer._logger_connector, _objects(trainer)
    connector._callback_metrics.update({name: one.to(device) for name, one in saved["latest"].items()})
    if "sums" not in saved:
        return
    for name in saved["objects"].keys() & objects.keys():
        _set_state(objects[name], saved["objects"][name], device)
    results = trainer.fit_loop.epoch_loop._results
    library = sys.modules[type(results).__module__]
    for key, one in saved["sums"].items():
        meta = library._Metadata(**one["meta"])
        meta.sync = library._Sync(fn=trainer.strategy.reduce, **one["sync"])
        if one["state"]:
            results[key] = library._ResultMetric(meta, True).to(device)
            _set_state(results[key], one["state"], device)
        elif meta.metric_attribute in objects:
            results[key] = library._ResultMetric(meta, False)
            results[key].update(objects[meta.metric_attribute], 1)
    # Or else Lightning would clear the sums at the next batch, as at an epoch's first.
    connector._first_loop_iter = False


def _objects(trainer: Any) -> dict[str, Any]:
    """Their state dicts leave out what they have added up."""
    return {name: one for name, one in trainer.lightning_module.named_modules() if is_a(one, "torchmetrics", "Metric")}


def _state_of(metric: Any) -> dict[str, Any]:
    return {name: _on_host(getattr(metric, name)) for name in (*metric._defaults, "_update_count")}


def _set_state(metric: Any, state: dict[str, Any], device: Any) -> None:
    for name, value in state.items():
        setattr(metric, name, _moved(value, device))


def _on_host(value: Any) -> Any:
    return _moved(value, "cpu")


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [_moved(one, device) for one in value]
    return value.detach().to(device) if is_a(value, "torch", "Tensor") else value
