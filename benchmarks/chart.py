"""Draws the chart of docs/reference/performance.md."""

from matplotlib import rc_context
from matplotlib.figure import Figure

PANELS = {"pause": "Training paused", "durable": "Until durable", "cold": "Cold load", "warm": "Warm load"}
COLOURS = {"tensorkeep": "#2563eb", "floor": "#d4d4d8"}


def draw(times, path):
    names = list(times)
    figure = Figure(figsize=(11, 0.3 * len(names) + 0.8), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(ncols=len(PANELS), sharey=True), PANELS.items(), strict=True):
        rows = [row for row, name in enumerate(names) if key in times[name]]
        colours = [COLOURS.get(names[row].split()[0].rstrip(":,"), "#71717a") for row in rows]
        axes.bar_label(axes.barh(rows, [times[names[row]][key] for row in rows], color=colours), fmt="%.2f", padding=3)
        axes.set(xticks=[], ylim=(len(names) - 0.5, -0.5), xmargin=0.3)
        axes.set_title(f"{title}, s", loc="left", fontsize=11)
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorkeep"}):
        figure.savefig(path, metadata={"Date": None})
