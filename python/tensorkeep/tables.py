"""Shows records as tables in notebooks."""

from datetime import datetime
from typing import TypeVar

_MAX_ROWS = 50


class Row:
    def _cells(self) -> dict[str, object]:
        raise NotImplementedError

    def _repr_html_(self) -> str | None:
        return Table([self])._repr_html_()


R = TypeVar("R", bound=Row)


class Table(list[R]):
    """An ordinary list, but for how a notebook shows it. Columns with nothing in them are left out."""

    def _repr_html_(self) -> str | None:
        from html import escape

        if not self:
            return None
        rows = [{name: _spell(value) for name, value in record._cells().items()} for record in self[:_MAX_ROWS]]
        names = [name for name in rows[0] if any(row[name] for row in rows)]
        # The classes keep a notebook from taking text between dollar signs for mathematics.
        head = '<table class="tex2jax_ignore mathjax_ignore"><tr>' + "".join(f"<th>{name}</th>" for name in names)
        body = "".join("</tr><tr>" + "".join(f"<td>{escape(row[name])}</td>" for name in names) for row in rows)
        more = f"<p>and {len(self) - len(rows):,} more</p>" if len(self) > len(rows) else ""
        return f"{head}{body}</tr></table>{more}"


def _spell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    if isinstance(value, dict):
        return ", ".join(f"{name}={number:.4g}" for name, number in value.items())
    if isinstance(value, list):
        return ", ".join(value)
    return "" if value is None else str(value)
