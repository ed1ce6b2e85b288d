"""Runs side by side: one HTML page, the tables, and their plots."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bd3lm.evaluation import tables
from bd3lm.evaluation.pages import render
from bd3lm.evaluation.plots import image
from bd3lm.evaluation.report_plots import ReportSettings, report_plots
from bd3lm.evaluation.results import Run, differing_keys
from bd3lm.evaluation.summary import resolved_differently, summarise
from bd3lm.storage import atomic, write_text

_SHOWN = (
    *(
        "step",
        "train_tokens",
        "train_flops",
        "reward",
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
    ("reward", "val_reward"),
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


def write_report(runs: Sequence[Run], folder: Path, asked: ReportSettings) -> tuple[str, list[str]]:
    """Write the report's files. Return the table of its main figures, and its warnings."""
    keys, summary = differing_keys(runs), summarise(runs)
    warnings, images = comparability_warnings(runs) + summary.warnings, {}
    for name, figure in report_plots(runs, summary, asked, warnings).items():
        for kind in ("pdf", "png"):
            images[name] = image(figure, kind)
            with atomic(folder / f"{name}.{kind}") as scratch:
                scratch.write_bytes(images[name])
    warnings, metric = list(dict.fromkeys(warnings)), asked.metric
    theirs = [name for run in runs for name in run.metrics.get("callback_metrics", [])]
    shown = [
        name
        for name in dict.fromkeys([*_SHOWN, *theirs, metric or "step"])
        if any(run.figure(name) for run in runs)
    ]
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
    main = list(filter(None, dict.fromkeys([*printed, metric if metric in shown else None])))
    write_text(folder / "summary.tex", tables.summary_tex(summary, columns, main))
    return tables.summary_text(summary, columns, main), warnings
