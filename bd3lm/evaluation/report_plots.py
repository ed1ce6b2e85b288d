"""Which plots a report has, and which runs make up each of their lines."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from pydantic import field_validator

from bd3lm.errors import not_one_of
from bd3lm.evaluation.names import title
from bd3lm.evaluation.plots import (
    CURVES,
    PROGRESS,
    CurveKind,
    Curves,
    Panel,
    Point,
    curves_plot,
    read_curves,
    samplers_plot,
    sweep_plot,
)
from bd3lm.evaluation.results import CONTENTS, Run, differing_keys
from bd3lm.evaluation.runs import GROUP_KEYS
from bd3lm.evaluation.summary import Line, Summary, is_one_data_set, summarise
from bd3lm.settings import Name, Settings

_HEADLINE = ("reward", "val_reward", "val_acceptance_length", "gen_ppl", "nelbo", "val_nelbo", "entropy")


class ReportSettings(Settings):
    section = "report"

    runs: Name | list[Name] = "outputs"
    metric: str | None = None
    x: str | None = None
    group_by: str | list[str] | None = None

    @field_validator("x", "group_by")
    @classmethod
    def _as_keys(cls, value: Any) -> Any:
        """A sweep over `algo=` is one over the key `algo.name`."""
        if isinstance(value, list):
            return [GROUP_KEYS.get(each, each) for each in value]
        return GROUP_KEYS.get(value, value)

    @property
    def is_over_training(self) -> bool:
        """Whether the horizontal axis may be a curve's: the steps, tokens or FLOPs so far."""
        return self.x in (None, *PROGRESS)

    @property
    def groups(self) -> list[str] | None:
        return [self.group_by] if isinstance(self.group_by, str) else self.group_by


def _legend(run: Run, keys: Sequence[str]) -> str:
    values = {key: run.setting(key) or "none" for key in keys if key in run.config}
    return ", ".join(
        x if key.endswith((".name", ".reveal", ".order")) else f"{title(key)} {x}"
        for key, x in values.items()
    )


def _grouped(lines: Sequence[Line], keys: Sequence[str], warnings: list[str]) -> list[Line]:
    """Join the lines that agree in `keys`. That is a mean over other settings than the seed, so it warns."""
    groups = defaultdict(list)
    for line in lines:
        groups[tuple(map(line.first.setting, keys))].append(line)
    joined = [Line([run for line in group for run in line.runs]) for group in groups.values()]
    for line in joined:
        if axes := summarise(line.runs).axes:
            warnings.append(f"With report.group_by, a plot averages runs that differ in {', '.join(axes)}.")
    return joined


def _panel(lines: Sequence[Line], axes: Sequence[str], x: str, metric: str, is_grouped: bool) -> Panel:
    series, bounds = defaultdict(list), {line.is_bound(metric) for line in lines if line.spread(metric)}
    for line in lines:
        run, others = line.first, [key for key in axes if key != x]
        note = "≤" if len(bounds) > 1 and line.is_bound(metric) else ""
        if (spread := line.spread(metric)) is None:
            continue
        at = run.config.get(x)
        if x not in run.config and (measured := line.spread(x)):
            # Against another figure, a series runs along its last numeric setting.
            numeric = [key for key in others if type(run.config.get(key)) in (int, float)]
            along = [] if is_grouped else numeric[-1:]
            at, others = measured.mean, [key for key in others if key not in along]
            note = " ".join([*map(run.setting, along), note]).strip()
        error = run.number(f"{metric}_stderr") if spread.std is None else spread.std
        series[_legend(run, others)].append(Point(at, spread.mean, error or 0.0, note))
    real = [spread.mean for line in lines if (spread := line.spread(f"reference_{metric}"))]
    bound = ", bound" if bounds == {True} else ""
    label = title(metric, with_unit=True)
    label = label.replace(")", f"{bound})") if label.endswith(")") else label + bound
    reference = statistics.mean(real) if real and is_one_data_set(lines) else None
    return Panel(label, series, reference, is_reward="reward" in metric)


def _sweep_plot(
    summary: Summary, x: str, metric: str, groups: list[str] | None, warnings: list[str]
) -> Figure:
    lines, axes = summary.lines, summary.axes
    if x not in summary.keys and any(len({run.setting(x) for run in line.runs}) > 1 for line in lines):
        lines = [Line([run]) for line in lines for run in line.runs]
    elif groups is not None:  # Against another figure, each line of the summary stays a point of its own.
        lines = (
            _grouped(lines, [*groups, x], warnings)
            if any(x in line.first.config for line in lines)
            else lines
        )
    axes = axes if groups is None else groups
    counts = sorted({line.n for line in lines})
    caption = f"Mean ± standard deviation over {' or '.join(map(str, counts))} seeds"
    caption += "; for one seed, its standard error" if 1 in counts else ""
    # A low perplexity says little without the entropy.
    shown = [metric, "entropy"] if metric.startswith("gen_ppl") else [metric]
    panels = [_panel(lines, axes, x, name, groups is not None) for name in shown]
    caption = "± one standard error" if counts == [1] else caption
    marked = any("≤" in point.note for points in panels[0].series.values() for point in points)
    return sweep_plot(title(x, with_unit=True), panels, caption + ("; ≤ marks a bound" if marked else ""))


def _curve_plots(
    runs: Sequence[Run],
    summary: Summary,
    logs: Mapping[str, Curves],
    asked: ReportSettings,
    warnings: list[str],
) -> dict[str, Figure]:
    """Draw the figures that the runs have logged while they trained."""
    x, plots = asked.x if asked.x in PROGRESS else "step", {}
    kinds = dict(CURVES)
    if asked.metric and asked.is_over_training:
        kinds[_file_name(f"{asked.metric}_over_{x}")] = CurveKind(
            asked.metric, title(asked.metric, with_unit=True)
        )
    summarised = {run.name for line in summary.lines for run in line.runs}
    for plot, kind in kinds.items():
        logged = {run.name for run in runs if {kind.main, x} <= logs[run.name].keys()}
        lines = [line for line in summary.lines if any(run.name in logged for run in line.runs)]
        keys = summary.axes
        if asked.groups is not None and asked.is_over_training:
            keys, lines = asked.groups, _grouped(lines, asked.groups, warnings)
        named = {_legend(line.first, keys): line.runs for line in lines}
        named |= {f"{run.name} ({run.status})": [run] for run in runs if run.name in logged - summarised}
        if named:
            curves = {name: [logs[run.name] for run in group] for name, group in named.items()}
            plots[plot] = curves_plot(curves, kind, x)
    return plots


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name)


def report_plots(
    runs: Sequence[Run], summary: Summary, asked: ReportSettings, warnings: list[str]
) -> dict[str, Figure]:
    x, metric, logs = asked.x, asked.metric, {run.name: read_curves(run.folder) for run in runs}
    numeric = sorted({name for run in runs for name in run.metrics if run.number(name) is not None})
    logged = sorted({name for curves in logs.values() for name in curves})
    for key, given, choices in (
        ("report.metric", metric, [*numeric, *(logged if asked.is_over_training else [])]),
        ("report.x", x, [*differing_keys(runs), *numeric, *(name for name in PROGRESS if name in logged)]),
    ):
        if given not in (None, *choices):
            raise not_one_of(key, given, dict.fromkeys(choices))
    if absent := [key for key in asked.groups or () if not any(key in run.config for run in runs)]:
        raise not_one_of("report.group_by", absent[0], differing_keys(runs))
    plots = _curve_plots(runs, summary, logs, asked, warnings)
    named = {_legend(line.first, summary.axes): line.runs for line in summary.lines}
    # Seeds are not averaged here: a line of the summary shows its first.
    if compared := {name: group[0] for name, group in named.items() if "samplers" in group[0].metrics}:
        lines = [
            line | {"checkpoint": name} for name, run in compared.items() for line in run.metrics["samplers"]
        ]
        real = next(iter(compared.values())).metrics
        plots["quality_by_tokens_per_nfe"] = samplers_plot(lines, "tokens_per_nfe", real, "")
    for name in [name for name in ([metric] if metric else _HEADLINE) if name in numeric][:2]:
        measured = [run for run in runs if run.number(name) is not None]
        ends = [run.number(x) or 0 for run in measured] if x in PROGRESS else []
        if ends and max(ends) < 1.05 * min(ends) and name in logged:
            continue  # Runs of one budget differ only by the rounding to whole steps.
        part, swept = summarise(measured), sorted(differing_keys(measured), key=lambda key: key == "seed")
        swept = [key for key in swept if key not in (*CONTENTS, "imports")]
        speed = ["tokens_per_nfe"] if name == "gen_ppl" and "sampling.reveal" in part.keys else []
        for key in [x] if x else dict.fromkeys([*speed, *part.axes[:3], *swept[:3]]):
            plots[_file_name(f"{name}_by_{key}")] = _sweep_plot(part, key, name, asked.groups, warnings)
    return plots
