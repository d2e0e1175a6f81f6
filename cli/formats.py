"""A ranking as plain text, Markdown, LaTeX or CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable
from typing import Any

import attrs
import click
from rich.cells import cell_len

from rlbus.cli.ranking import Ranking
from rlbus.traces.analysis.comparisons import Group
from rlbus.traces.analysis.export import spreadsheet_cell
from rlbus.traces.analysis.figures import flatten
from rlbus.traces.analysis.inference import CONFIDENCE
from rlbus.utils.text import printable

_TASKS_NOTE = f"Each task's mean raw score, with its {CONFIDENCE:.0%} interval."
_FIGURES = ("mean", "low", "high", "iqm", "p_value", "p_adjusted", "step")
_TASK_FIGURES = ("iqm_low", "iqm_high", "p_better")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # or a row's end would take them as its argument
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "…": r"\ldots{}",
    }
)

Rows = list[list[str]]


def figures(ranking: Ranking, group: Group) -> dict[str, Any]:
    """Return a group's row of the JSON."""
    names = _FIGURES + _TASK_FIGURES * ranking.has_tasks
    row = {"config": group.config, "n": len(group.scores)} | {n: getattr(group, n) for n in names}
    if ranking.comparison.unit != "step":
        row["unit"] = ranking.comparison.unit
    if ranking.has_tasks:
        row["tasks"] = {name: attrs.asdict(score) for name, score in group.tasks.items()}
    return row


def as_text(ranking: Ranking) -> str:
    lines = []
    for table in filter(None, (ranking.table(), ranking.task_table())):
        head, *rows = ("  ".join(row).rstrip() for row in _padded(table, printable))
        lines += [click.style(head, dim=True), *rows, ""]
    lines.append(click.style(printable(ranking.verdict()), bold=True))
    lines += map(printable, (*ranking.notes(), *(f"  {line}" for line in ranking.left_out())))
    return "\n".join(lines) + "\n"


def as_markdown(ranking: Ranking) -> str:
    blocks = []
    for table in filter(None, (ranking.table(), ranking.task_table())):
        head, *rows = _padded(table, _markdown)
        rule = ["-" * max(cell_len(cell), 3) for cell in head]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows)))
    blocks += [f"**{_markdown(ranking.verdict())}**", " ".join(map(_markdown, ranking.notes()))]
    return "\n\n".join(blocks) + "\n"


def as_latex(ranking: Ranking) -> str:
    notes = (ranking.score_note(), ranking.figures_note(), *ranking.gaps())
    tables = [_latex_table(ranking.table(), " ".join((ranking.verdict(), *notes)))]
    if ranking.has_tasks:
        tables.append(_latex_table(ranking.task_table(), _TASKS_NOTE))
    return "% Needs the package booktabs.\n" + "\n".join(tables)


def as_csv(ranking: Ranking) -> str:
    rows = [
        {"configuration": label, "standing": ranking.cells(group)[-1]}
        | flatten(figures(ranking, group))
        for label, group in zip(ranking.labels, ranking.groups, strict=True)
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    columns: list[Any] = sorted(names, key=lambda name: name.startswith("config/"))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in [columns, *([row.get(name) for name in columns] for row in rows)]:
        cells = map(spreadsheet_cell, row)
        writer.writerow(printable(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()


FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}


def _padded(table: Rows, escape: Callable[[str], str]) -> Rows:
    rows = [[escape(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    ]


def _markdown(text: str) -> str:
    r"""An underscore within a word means nothing, and stays as it is.

    >>> print(_markdown("a_b=_[x](y)|<i>"))
    a_b=\_\[x\](y)\|&lt;i&gt;
    """
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    r"""
    >>> print(_latex("a_b --c -1 to 2e-05"))
    a\_b -{}-c $-$1 to 2e-05
    """
    text = re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)


def _latex_table(table: Rows, caption: str) -> str:
    head, *rows = (f"{' & '.join(row).rstrip()} \\\\" for row in _padded(table, _latex))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
