"""A ranking as a figure: each task's curves, and the figure that ranks the rows."""

import math
from itertools import product
from typing import Any, BinaryIO

from rlbus.cli.labels import shortened
from rlbus.cli.ranking import Ranking
from rlbus.traces.analysis.comparisons import Group, Task
from rlbus.traces.analysis.curves import mean_curve
from rlbus.traces.analysis.inference import CONFIDENCE
from rlbus.traces.analysis.scores import counted, running
from rlbus.utils.extras import needs_extra
from rlbus.utils.text import printable

with needs_extra("report"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart, less the pale yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES: list[dict[str, Any]] = [
    {"linestyle": dashes, "color": colour} for dashes, colour in product(("-", "--"), _COLOURS)
]
_PANEL = 2.6, 2.0  # inches
_POINTS = 200
_SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a user's $ and \ stay what they are
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "rlbus",
}


def save(ranking: Ranking, file: BinaryIO, form: str) -> None:
    """Write the figure. The same runs give the same bytes."""
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(form)
    with matplotlib.rc_context(_SETTINGS):
        draw(ranking).savefig(file, format=form, dpi=300, metadata=undated)


def draw(ranking: Ranking) -> Figure:
    ranked = [group for group in ranking.groups if group.tasks]
    styles = dict(zip(ranked, _STYLES, strict=False))
    labels = [_key(label, group) for label, group in zip(ranking.labels, styles, strict=False)]
    tasks = [task for task in ranking.comparison.tasks if any(task.name in g.tasks for g in ranked)]
    panels = len(tasks) + bool(ranked[0].scores)
    across = panels if panels <= 3 else math.ceil(math.sqrt(panels))
    down = math.ceil(panels / across)
    width = max(across, 2) * _PANEL[0]
    # A character of the legend is about a fifteenth of an inch wide.
    keys_across = min(max(int(15 * width / (max(map(len, labels)) + 8)), 1), len(labels))
    height = down * _PANEL[1] + 0.18 * (math.ceil(len(labels) / keys_across) + 1)
    figure = Figure((width, height), layout="constrained")
    for place, task in enumerate(tasks, 1):
        _draw_task(figure.add_subplot(down, across, place), ranking, task, styles)
    if ranked[0].scores:
        _draw_aggregate(figure.add_subplot(down, across, panels), ranking, styles)
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        title=f"The best {len(styles)} of {len(ranked)}" if len(styles) < len(ranked) else None,
        loc="outside lower center",
        ncols=keys_across,
        frameon=False,
    )
    return figure


def _key(label: str, group: Group) -> str:
    count, total = sum(score.n for score in group.tasks.values()), len(group.members)
    return printable(label) + f" ({count} of {total} runs)" * (count < total)


def _draw_task(axes: Axes, ranking: Ranking, task: Task, styles: dict[Group, Any]) -> None:
    for group, style in reversed(styles.items()):  # the best on top
        if members := counted(group.members).get(task.name):
            x, mean, low, high = mean_curve([running(member) for member in members], _POINTS)
            axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
            axes.plot(x, mean, linewidth=1.2, marker="o" if len(x) == 1 else "", **style)
            if len(x) == 1:
                axes.vlines(x, low, high, color=style["color"], alpha=0.4)
    if task.step is not None:
        axes.axvline(task.step, color="0.5", linewidth=0.7, linestyle=":")
    metric = ranking.comparison.scoring.metric
    axes.set_title(printable(shortened(task.name, 36)))
    axes.set_xlabel(f"{ranking.comparison.unit.capitalize()}s")
    axes.set_ylabel("Return" if metric is None else printable(shortened(metric, 32)))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25, linewidth=0.5)


def _draw_aggregate(axes: Axes, ranking: Ranking, styles: dict[Group, Any]) -> None:
    for place, (group, style) in enumerate(styles.items()):
        low, centre, high = ranking.bar(group)
        if low is not None and high is not None:
            axes.plot([low, high], [place, place], linewidth=1.5, **style)
        axes.plot([centre or 0], [place], "o", color=style["color"], markersize=4)
        if not ranking.has_tasks:
            places = [place] * len(group.scores)
            axes.plot(group.scores, places, "|", color=style["color"], alpha=0.6)
    task = ranking.comparison.tasks[0]
    if not ranking.has_tasks and (margin := (task.high - task.low) / 10):
        # With few runs, Student's interval reaches scores that no run can have.
        axes.set_xlim(task.low - margin, task.high + margin)
    axes.set_ylim(len(styles) - 0.5, -0.5)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    shared = sum(task.shared for task in ranking.comparison.tasks)
    steps = {group.step for group in styles}
    step = steps.pop() if len(steps) == 1 else None
    title = f"{shared} task{'s' * (shared > 1)}" if ranking.has_tasks else "Score"
    axes.set_title(title if step is None else f"{title} at {ranking.comparison.unit} {step:,}")
    figure = "Normalised IQM" if ranking.has_tasks else "Mean"
    axes.set_xlabel(f"{figure}, with {CONFIDENCE:.0%} interval")
    axes.grid(axis="x", alpha=0.25, linewidth=0.5)
