"""Runs side by side: one HTML page, the tables, and their plots."""

import base64
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bd3lm.errors import not_one_of
from bd3lm.evaluation import tables
from bd3lm.evaluation.names import title
from bd3lm.evaluation.pages import render
from bd3lm.evaluation.plots import (
    CURVES,
    Panel,
    Point,
    curves_plot,
    image,
    read_curves,
    samplers_plot,
    sweep_plot,
)
from bd3lm.evaluation.results import CONTENTS, Run, differing_keys
from bd3lm.evaluation.summary import Line, Summary, is_one_data_set, resolved_differently, summarise
from bd3lm.storage import atomic, write_text

_HEADLINE = ("val_reward", "val_acceptance_length", "gen_ppl", "nelbo", "val_nelbo", "entropy")
_SHOWN = (
    *(
        "step",
        "val_reward_start",
        "val_reward",
        "val_acceptance_length",
        "val_nelbo",
        "val_ar_nll",
        "nelbo",
        "nll",
        "ar_nll",
        "ppl",
        "bits_per_byte",
        "seen_in_training",
        "gen_ppl",
        "gen_ppl_mean",
        "mauve",
    ),
    *(
        "entropy",
        "repetition",
        "redraw_rate",
        "reference_gen_ppl",
        "reference_entropy",
        "reference_repetition",
        "acceptance_length",
        "tokens_per_nfe",
        "tokens_per_second",
    ),
)
# The columns of the LaTeX table. Of each group, a line has the first that it measured.
_PRINTED = (
    ("val_reward",),
    ("nelbo", "val_nelbo"),
    ("nll",),
    ("ar_nll", "val_ar_nll"),
    ("ppl", "val_ppl"),
    ("gen_ppl",),
    ("entropy",),
    ("acceptance_length", "val_acceptance_length"),
    ("tokens_per_nfe",),
)
_COMPARABLE = {
    "data_hash": "validation data",
    "train_data_hash": "training data",
    "tokenizer_hash": "tokenizer",
    "packing": "packing",
    "separator": "packing (separator)",
    "row_specials": "packing (row specials)",
    "length": "packing (row length)",
    "judge": "judge",
    "rewards": "reward",
    "reward_hash": "the code of the reward",
}


def _listed(groups: dict[str, list[str]]) -> str:
    return "; ".join(f"{value} in {', '.join(names)}" for value, names in groups.items())


def comparability_warnings(runs: Sequence[Run]) -> list[str]:
    warnings = []
    # Prompts hash unlike documents, so each kind of data is compared among its own runs.
    kinds = [run for run in runs if run.mode != "rl"], [run for run in runs if run.mode == "rl"]
    for key, what in _COMPARABLE.items():
        for peers in kinds if key.endswith("data_hash") else [runs]:
            groups = defaultdict(list)
            for run in peers:
                if key in run.metrics:
                    groups[str(run.metrics[key])].append(run.name)
            if len(groups) > 1:
                warnings.append(
                    f"The runs differ in {what}, so their figures may not compare: {_listed(groups)}."
                )
    if biased := [run.name for run in runs if run.metrics.get("rl_estimator") in ("elbo", "one_step")]:
        warnings.append(f"The rl.estimator is a baseline with a biased gradient in {', '.join(biased)}.")
    return warnings + [
        f"{key.removesuffix('.name')}=auto did not resolve alike, which confounds the sweep: "
        f"{_listed(groups)}. Set it to compare like with like."
        for key, groups in resolved_differently(runs).items()
    ]


def _legend(run: Run, keys: Sequence[str]) -> str:
    named = (
        run.setting(key) if key.endswith((".name", ".reveal")) else f"{title(key)} {run.setting(key)}"
        for key in keys
        if run.setting(key)
    )
    return ", ".join(named)


def _panel(lines: Sequence[Line], axes: Sequence[str], x: str, metric: str) -> Panel:
    series, bounds = defaultdict(list), {line.is_bound(metric) for line in lines if line.spread(metric)}
    for line in lines:
        run, others = line.first, [key for key in axes if key != x]
        note = "≤" if len(bounds) > 1 and line.is_bound(metric) else ""
        if (spread := line.spread(metric)) is None:
            continue
        at = run.config.get(x)
        if x not in run.config and (measured := line.spread(x)):
            # Against another figure, a series runs along its last numeric setting.
            along = [key for key in others if type(run.config.get(key)) in (int, float)][-1:]
            at, others = measured.mean, [key for key in others if key not in along]
            note = " ".join([*map(run.setting, along), note]).strip()
        error = run.number(f"{metric}_stderr") if spread.std is None else spread.std
        series[_legend(run, others)].append(Point(at, spread.mean, error or 0.0, note))
    real = [spread.mean for line in lines if (spread := line.spread(f"reference_{metric}"))]
    bound = ", bound" if bounds == {True} else ""
    label = title(metric, with_unit=True)
    label = label.replace(")", f"{bound})") if label.endswith(")") else label + bound
    return Panel(label, series, statistics.mean(real) if real and is_one_data_set(lines) else None)


def _sweep_plot(summary: Summary, x: str, metric: str) -> Figure:
    lines, axes = summary.lines, summary.axes
    if x not in summary.keys and any(len({run.setting(x) for run in line.runs}) > 1 for line in lines):
        lines = [Line([run]) for line in lines for run in line.runs]
    counts = sorted({line.n for line in lines})
    caption = f"Mean ± standard deviation over {' or '.join(map(str, counts))} seeds"
    caption += "; for one seed, its standard error" if 1 in counts else ""
    # A low perplexity says little without the entropy.
    shown = [metric, "entropy"] if metric.startswith("gen_ppl") else [metric]
    panels = [_panel(lines, axes, x, name) for name in shown]
    caption = "± one standard error" if counts == [1] else caption
    marked = any("≤" in point.note for points in panels[0].series.values() for point in points)
    return sweep_plot(title(x, with_unit=True), panels, caption + ("; ≤ marks a bound" if marked else ""))


def _plots(runs: Sequence[Run], summary: Summary, x: str | None, metric: str | None) -> dict[str, Figure]:
    plots = {}
    summarised = {run.name for line in summary.lines for run in line.runs}
    named = {_legend(line.first, summary.axes): line.runs for line in summary.lines}
    named |= {f"{run.name} ({run.status})": [run] for run in runs if run.name not in summarised}
    for kind, (training, *_) in CURVES.items():
        curves = {
            name: [
                curve
                for run in group
                if (run.mode == "rl") == (kind == "reward")
                and (curve := read_curves(run.folder, kind))[training]
            ]
            for name, group in named.items()
        }
        if any(curves.values()):
            plots[kind] = curves_plot({name: group for name, group in curves.items() if group}, kind)
    # Seeds are not averaged here: a line of the summary shows its first.
    if compared := {name: group[0] for name, group in named.items() if "samplers" in group[0].metrics}:
        lines = [
            line | {"sampler": f"{name}: {line['sampler']}".removeprefix(": ")}
            for name, run in compared.items()
            for line in run.metrics["samplers"]
        ]
        real = next(iter(compared.values())).metrics
        plots["quality_by_tokens_per_nfe"] = samplers_plot(lines, "tokens_per_nfe", real, "")
    numeric = sorted({name for run in runs for name in run.metrics if run.number(name) is not None})
    xs = [*differing_keys(runs), *numeric]
    for key, value, choices in (("report.metric", metric, numeric), ("report.x", x, xs)):
        if value not in (None, *choices):
            raise not_one_of(key, value, choices)
    for name in [metric] if metric else [name for name in _HEADLINE if name in numeric][:2]:
        measured = [run for run in runs if run.number(name) is not None]
        part, swept = summarise(measured), sorted(differing_keys(measured), key=lambda key: key == "seed")
        swept = [key for key in swept if key not in (*CONTENTS, "imports")]
        speed = ["tokens_per_nfe"] if name == "gen_ppl" and "sampling.reveal" in part.keys else []
        for key in [x] if x else dict.fromkeys([*speed, *part.axes[:3], *swept[:3]]):
            plots[re.sub(r"[^\w.]", "_", f"{name}_by_{key}")] = _sweep_plot(part, key, name)
    return plots


def write_report(
    runs: Sequence[Run], folder: Path, x: str | None = None, metric: str | None = None
) -> list[str]:
    """Write the report's files, and return its warnings."""
    keys, summary = differing_keys(runs), summarise(runs)
    warnings, images = comparability_warnings(runs) + summary.warnings, {}
    for name, figure in _plots(runs, summary, x, metric).items():
        for kind in ("pdf", "png"):
            images[name] = image(figure, kind)
            with atomic(folder / f"{name}.{kind}") as scratch:
                scratch.write_bytes(images[name])
    theirs = [name for run in runs for name in run.metrics.get("callback_metrics", [])]
    shown = [name for name in dict.fromkeys([*_SHOWN, *theirs]) if any(run.figure(name) for run in runs)]
    shown = [name for name in shown if name not in keys]
    confounds = [key for key in resolved_differently(runs) if key in summary.keys]
    confounds += [key for key in ("algo.name", "block_size") if key in summary.keys]
    columns = list(dict.fromkeys([*summary.axes, *confounds]))
    page = render(
        "report.html",
        runs=runs,
        keys=keys,
        lines=summary.lines,
        columns=columns,
        warnings=warnings,
        metrics=shown,
        plots={name: base64.b64encode(png).decode() for name, png in images.items()},
    )
    write_text(folder / "report.html", page)
    write_text(folder / "report.csv", tables.runs_csv(runs, keys))
    write_text(folder / "summary.csv", tables.summary_csv(summary))
    printed = [
        next((name for name in group if line.spread(name)), None)
        for group in _PRINTED
        for line in summary.lines
    ]
    if any(run.number("seen_in_training") for run in runs):
        printed.append("seen_in_training")
    write_text(
        folder / "summary.tex",
        tables.summary_tex(summary, columns, list(filter(None, dict.fromkeys([*printed, metric])))),
    )
    return warnings
