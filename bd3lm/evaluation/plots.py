"""Loss curves and sweep plots, without a display or any global state."""

import contextlib
import csv
import io
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from matplotlib.transforms import Bbox

from bd3lm.evaluation.names import title
from bd3lm.terminal import printable

_REAL = "Real text"
_MARKERS = "os^Dvx+"  # Hollow and unlike, so that lines which coincide both show. There are ten colours.
PROGRESS = "step", "train_tokens", "train_flops"  # What a curve can be drawn against.
Curves = dict[str, dict[int, float]]


class CurveKind(NamedTuple):
    """`thin` is the figure that is drawn behind the `main` one, if the runs have it."""

    main: str
    unit: str
    thin: str = ""
    heading: str = ""


CURVES = {
    "loss": CurveKind(
        "val_nelbo", "Nats per token", "train_loss", "Training loss (thin) and validation NELBO (dots)"
    ),
    "reward": CurveKind(
        "val_reward", "Reward", "train_reward", "Rollouts (thin) and greedy validation (dots)"
    ),
    "acceptance": CurveKind("val_acceptance_length", "Validation acceptance length"),
}


def read_curves(run: Path) -> Curves:
    """Read each figure that a run has logged, by step. A resume replaces the steps that it repeats."""
    curves: Curves = defaultdict(dict)
    logs = sorted(run.glob("logs/version_*/metrics.csv"), key=lambda path: (len(path.parent.name), path))
    for path in logs:
        for line in csv.DictReader(io.StringIO(path.read_text(errors="replace"))):
            for name in filter(line.get, line):  # Most cells are empty.
                with contextlib.suppress(KeyError, TypeError, ValueError):  # The line is cut off.
                    value, step = float(line[name]), int(line["step"])
                    curves[name][step] = value
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def literal(text: object) -> str:
    """Return a label that matplotlib shows as it is.

    A legend would skip one that starts with an underscore.
    """
    label = printable(str(text))
    label = label if len(label) <= 70 else f"{label[:29]}…{label[-40:]}"  # Paths differ at their ends.
    return re.sub("^_", " _", label.replace("$", r"\$"))


def _panels(x: str, ys: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """Make a figure whose panels are each as wide as a column of a paper."""
    figure = Figure(figsize=(4.4 * len(ys), 3.1), dpi=160, layout="constrained")
    panels = list(figure.subplots(1, len(ys), squeeze=False)[0])
    for axes, y in zip(panels, ys, strict=True):
        axes.set_xlabel(literal(x), fontsize=9)
        axes.set_ylabel(textwrap.fill(literal(y), 40), fontsize=9)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _legend(figure: Figure, axes: Axes, below: bool = False) -> None:
    """Long labels go below the panels, where they hide nothing."""
    handles, labels = axes.get_legend_handles_labels()
    longest = max(map(len, labels), default=0)
    if not (below or 1 < len(labels) <= 20 or labels == [_REAL]):
        return
    if below or longest > 40:
        columns = max(65 * len(figure.axes) // (longest + 8), 1)
        figure.set_figheight(3.3 + 0.17 * -(-len(labels) // columns))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
    else:
        axes.legend(fontsize=8, frameon=False)


def image(figure: Figure, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    # Publishers refuse the Type 3 fonts that are the default. A glyph that the font lacks is shown as a box.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind)
    return buffer.getvalue()


def _aligned(runs: Sequence[Curves], name: str, x: str) -> tuple[np.ndarray, np.ndarray]:
    """Return points of `x`, and each run's values there. They cover the range that all runs have reached.

    Seeds log at slightly different counts of tokens and FLOPs, so values are interpolated.
    """
    curves = []
    for run in runs:
        progress = {0: 0.0} | run.get(x, {})
        if points := [(progress[step], y) for step, y in run.get(name, {}).items() if step in progress]:
            curves.append(np.array(points).T)
    if not curves:
        return np.zeros(0), np.zeros((1, 0))
    low, high = max(xs[0] for xs, _ in curves), min(xs[-1] for xs, _ in curves)
    at = np.unique(curves[0][0].clip(min(low, high), high))
    return at, np.array([np.interp(at, xs, ys) for xs, ys in curves])


def curves_plot(lines: Mapping[str, Sequence[Curves]], kind: CurveKind, x: str = "step") -> Figure:
    """Plot the mean of each line's runs, with a band of one standard deviation."""
    figure, (axes,) = _panels(title(x), [kind.unit])
    has_thin = any(kind.thin in run for runs in lines.values() for run in runs)
    counts = " or ".join(map(str, sorted({len(runs) for runs in lines.values()})))
    captions = [kind.heading] if has_thin else []
    captions += [] if counts == "1" else [f"Mean ± standard deviation over {counts} runs"]
    axes.set_title("\n".join(captions), fontsize=8, loc="left", color="0.35")
    for number, (name, runs) in enumerate(lines.items()):
        for curve in (kind.thin, kind.main):
            at, values = _aligned(runs, curve, x)
            mean, colour = values.mean(0), f"C{number % 10}"
            if curve == kind.thin:
                axes.plot(at, mean, color=colour, lw=0.7, alpha=0.5)
            else:
                axes.plot(
                    at, mean, color=colour, marker="o" if len(at) < 40 else "", ms=3.5, label=literal(name)
                )
            if len(values) > 1:
                std = values.std(0, ddof=1)
                axes.fill_between(at, mean - std, mean + std, color=colour, alpha=0.15, lw=0)
    _legend(figure, axes)
    return figure


def run_plot(run: Path, kind: CurveKind, named_sets: Collection[str]) -> Figure:
    """Plot one run, with a further curve for each named validation set."""
    curves = read_curves(run)
    own = {name: curves[key] for name in named_sets if (key := f"{kind.main}_{name}") in curves}
    sets = {name: [{"step": curves["step"], kind.main: curve}] for name, curve in own.items()}
    return curves_plot({"All sets": [curves]} | sets, kind)


class Point(NamedTuple):
    x: Any
    y: float
    error: float = 0.0
    note: str = ""


class Panel(NamedTuple):
    """`real` is the value that real text has. A reward is always drawn on a linear axis."""

    title: str
    series: Mapping[str, Sequence[Point]]
    real: float | None = None
    is_reward: bool = False


def _is_geometric(values: Collection[float]) -> bool:
    """Return whether they span a wide range, and lie more evenly on a log axis than on a linear one."""
    ordered = np.unique(list(values))
    if len(ordered) < 3 or ordered[0] <= 0 or ordered[-1] < 8 * ordered[0]:
        return False
    plain, logarithmic = (np.diff(scale).max() / np.ptp(scale) for scale in (ordered, np.log(ordered)))
    return bool(logarithmic < plain)


def _plain_ticks(axis: Axis, multiples: Sequence[int]) -> None:
    """Label a log axis with plain numbers. Its own labels are powers of ten, and may overlap."""
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def sweep_plot(key: str, panels: Sequence[Panel], caption: str = "", legend_below: bool = False) -> Figure:
    figure, places = _panels(key, [panel.title for panel in panels])
    for axes, panel in zip(places, panels, strict=True):
        everything = [point for points in panel.series.values() for point in points]
        numeric = all(type(point.x) in (int, float) for point in everything)
        for number, (name, points) in enumerate(panel.series.items()):
            xs, ys, errors, notes = zip(*(sorted(points) if numeric else points), strict=True)
            at = np.array(xs if numeric else [literal(x) for x in xs])
            joined = numeric and len(set(zip(xs, notes, strict=True))) == len(xs)
            axes.errorbar(
                at,
                ys,
                errors if any(errors) else None,
                fmt=_MARKERS[number % len(_MARKERS)] + ("-" if joined else ""),
                ms=5.5,
                fillstyle="none",
                capsize=3,
                label=literal(name),
            )
            for x, y, note in zip(at, ys, notes, strict=True):
                axes.annotate(
                    literal(note), (x, y), (0, 7), textcoords="offset points", ha="center", fontsize=7
                )
        if panel.real is not None:
            axes.axhline(panel.real, color="0.3", ls="--", lw=1, label=_REAL)
        ticks = sorted({point.x for point in everything}) if numeric else []
        if _is_geometric(ticks):
            axes.set_xscale("log")
            _plain_ticks(axes.xaxis, (1, 2, 5) if ticks[-1] < 100 * ticks[0] else (1,))
        if 0 < len(ticks) <= 8 and all(float(f"{tick:.4g}") == tick for tick in ticks):
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        if not numeric and sum(len(label.get_text()) for label in axes.get_xticklabels()) > 40:
            axes.tick_params("x", labelrotation=30, labelsize=7)
        heights = [point.y for point in everything] + [panel.real or everything[0].y]
        if _is_geometric(heights) and not panel.is_reward:
            axes.set_yscale("log")
            _plain_ticks(axes.yaxis, (1, 2, 5))
        axes.margins(0.1)
    places[0].set_title(textwrap.fill(caption, 60 * len(places)), fontsize=8, loc="left", color="0.35")
    _legend(figure, places[0], legend_below or len(panels[0].series) > 3)  # So many would hide the lines.
    _hide_crowded_notes(figure)
    return figure


def _hide_crowded_notes(figure: Figure) -> None:
    """Of notes that would print over each other, the last stays."""
    if notes := [note for axes in figure.axes for note in axes.texts if note.get_text()]:
        figure.draw_without_rendering()
    taken: list[Bbox] = []
    for note in reversed(notes):
        if (box := note.get_window_extent().padded(1)).count_overlaps(taken):
            note.remove()
        else:
            taken.append(box)


def samplers_plot(lines: Sequence[dict[str, Any]], x: str, real: dict[str, Any], caption: str) -> Figure:
    """Plot perplexity and entropy against `x`, or entropy and repetition if there was no judge.

    A reward comes first, and takes the place of those last two. It has a further panel for each of the first
    two named sets. MAUVE has one if it was measured.
    """
    rewards = [key.removesuffix("_stderr") for key in lines[0] if re.fullmatch("reward(_.+)?_stderr", key)]
    panels, shown = [], [name for name in rewards[:3] if all(name in line for line in lines)]
    shown += ["gen_ppl", "entropy"] if all(line.get("gen_ppl") for line in lines) else []
    shown += ["mauve"] if all(line.get("mauve") is not None for line in lines) else []
    for name in shown or ["entropy", "repetition"]:
        series = defaultdict(list)
        for line in lines:
            note = "" if line["level"] is None else f"{line['level']:g}"
            series[": ".join(filter(None, [line.get("checkpoint"), line["sampler"]]))].append(
                Point(line[x], line[name], line.get(f"{name}_stderr") or 0.0, note)
            )
        panels.append(
            Panel(title(name, with_unit=True), series, real.get(f"reference_{name}"), name in rewards)
        )
    return sweep_plot(title(x), panels, caption, legend_below=True)
