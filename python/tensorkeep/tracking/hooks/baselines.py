"""The evaluation that many scripts make before they train, and so again before each resume."""

from collections.abc import Mapping
from typing import Any

from ... import lineage_link
from ...points import numbers_in


def without_known_baseline(values: Mapping[str, Any], step: int) -> Mapping[str, Any]:
    """Logging step 0 again would replace the whole curve, as if training had started over."""
    run = lineage_link.tracked
    if step or not (run and run.store and (numbers := numbers_in(values))):
        return values
    known = run.store.history(run.name, numbers)
    rows = zip(known["name"], known["step"], known["value"], strict=True)
    repeated = {name for name, at, value in rows if at == 0 and value == float(numbers[name])}
    return {name: value for name, value in numbers.items() if name not in repeated}
