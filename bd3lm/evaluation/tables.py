"""A report's tables, for a spreadsheet, the terminal and LaTeX. Users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

from bd3lm.evaluation.names import title
from bd3lm.evaluation.results import Run, written
from bd3lm.evaluation.summary import SEEDS, Line, Summary, is_one_data_set
from bd3lm.terminal import printable

_TEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # After a line break they would be its argument.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "≤": r"$\leq$",
    "±": r"$\pm$",
}


def _one_line(value: object) -> str:
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def _cell(value: object) -> object:
    """Spreadsheets take text that starts like a formula for one."""
    if value is None or isinstance(value, int | float):
        return value
    text = _one_line(value)
    return "'" + text if re.match(r"\s*[=+\-@]", text) else text


def as_csv(table: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([map(_cell, line) for line in table])
    return buffer.getvalue()


def runs_csv(runs: Sequence[Run], keys: Sequence[str]) -> str:
    apart = {*keys, "samplers"}  # Those are a table of their own, `tradeoff.csv`.
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics if name not in apart))
    lines = (
        [run.name, run.status, *map(run.config.get, keys), *map(run.metrics.get, metrics), run.error]
        for run in runs
    )
    return as_csv([["run", "status", *keys, *metrics, "error"], *lines])


def summary_csv(summary: Summary) -> str:
    keys, runs = summary.keys, [run for line in summary.lines for run in line.runs]
    numeric = (name for run in runs for name in run.metrics if run.number(name) is not None)
    settings = {*keys, *SEEDS, "block_size", "length", "dropout", "valid_fraction"}
    metrics = [
        name for name in dict.fromkeys(numeric) if name not in settings and not name.endswith("stderr")
    ]
    columns = (f"{name}_{part}" for name in metrics for part in ("mean", "std"))
    table: list[list[object]] = [[*keys, "n", *columns, "upper_bounds", "runs"]]
    for line in summary.lines:
        figures = (value for name in metrics for value in (line.spread(name) or (None, None))[:2])
        bounds, names = " ".join(filter(line.is_bound, metrics)), " ".join(run.name for run in line.runs)
        table.append([*map(line.first.config.get, keys), line.n, *figures, bounds, names])
    return as_csv(table)


def _tex(text: str) -> str:
    """pdflatex stops at a character that it has no glyph for, so those are spelt out."""

    def escaped(mark: str) -> str:
        plain = mark.isascii() or (mark <= "ÿ" and unicodedata.normalize("NFD", mark)[0].isascii())
        return _TEX.get(mark, mark if plain else f"U+{ord(mark):04X}")

    return "".join(map(escaped, _one_line(text)))


def _main_figures(
    summary: Summary, keys: Sequence[str], metrics: Sequence[str]
) -> tuple[list[list[str]], str]:
    """Return the table's rows, of which the first is its header, and what its ± stands for."""

    def label(line: Line, key: str) -> str:
        return line.first.setting(key) or ("none" if key in line.first.config else "")

    once = all(len(line.runs) == 1 for line in summary.lines)
    body = [
        [
            *(label(line, key) for key in keys),
            str(line.n),
            *map((line.first if once else line).figure, metrics),
        ]
        for line in summary.lines
    ]
    real = Line([run for line in summary.lines for run in line.runs])
    references = [real.spread(f"reference_{metric}") for metric in metrics]
    if any(references) and is_one_data_set(summary.lines):
        cells = ["" if spread is None else written(spread.mean, None, False) for spread in references]
        body.append(["Real text", *[""] * len(keys), *cells])
    errors = "Each run with its standard error" if once else "Mean and standard deviation over n seeds"
    return [[*map(title, keys), "n", *map(title, metrics)], *body], errors


def summary_text(summary: Summary, keys: Sequence[str], metrics: Sequence[str]) -> str:
    rows, errors = _main_figures(summary, keys, metrics)
    rows = [list(map(_one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), f"{errors}."])


def summary_tex(summary: Summary, keys: Sequence[str], metrics: Sequence[str]) -> str:
    def row(cells: Iterable[str]) -> str:
        return " & ".join(map(_tex, cells)) + r" \\"

    (header, *body), errors = _main_figures(summary, keys, metrics)
    lines = [
        rf"% Needs booktabs. {errors}; \leq marks an upper bound.",
        rf"\begin{{tabular}}{{{'l' * len(keys)}{'r' * (1 + len(metrics))}}}",
        r"\toprule",
        row(header),
        r"\midrule",
        *map(row, body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
