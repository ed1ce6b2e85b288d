"""Run folders as a report reads them: the settings that took effect, and the figures."""

import contextlib
import fcntl
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from bd3lm.checkpoints.migrations import settings_for_report
from bd3lm.errors import UserError
from bd3lm.evaluation.runs import FORMAT_VERSION, TRAINING_MODES, FollowUp, is_locked, natural_order
from bd3lm.settings import flatten
from bd3lm.storage import check_version, read_json, read_jsonl

# The figure that says what a setting came to, where the checkpoint, the algorithm or `auto` decides it.
_DECIDED = {
    "noise.name": "noise",
    "algo.name": "algo",
    "algo.time_conditioning": "time_conditioning",
    "algo.self_conditioning": "self_conditioning",
    "process.name": "process",
    "model.backbone": "backbone",
    "block_size": "block_size",
    "model.length": "length",
    "model.dropout": "dropout",
    "data.packing": "packing",
    "data.separator": "separator",
    "data.valid_fraction": "valid_fraction",
    "rl.estimator": "rl_estimator",
    "sampling.reveal": "sampler",
    **{f"sampling.{name}": name for name in ("temperature", "p_nucleus", "window")},
    "sampling.draft_length": "options.draft_length",
    "sampling.one_pass": "options.one_pass",
}
_AUTOMATIC = _DECIDED | {
    "data.row_specials": "row_specials",
    "trainer.precision": "precision",
    "trainer.accelerator": "device",
    "sampling.var_length": "var_length",
    "sampling.entropy_threshold": "entropy_threshold",
}
# Hashes of what the same settings may stand for. They count as settings, so that no mean mixes them.
CONTENTS = ("data_hash", "train_data_hash", "tokenizer_hash", "reward_hash")
_NETWORK = ("model.name", "model.hidden_size", "model.n_blocks", "model.n_heads", "model.cond_dim")
_TOKENIZER = ("data.tokenizer", "data.vocab_size", "data.bos_as_eos")
# Settings that only training uses. An evaluation has its model's.
_TRAINING = (
    *_TOKENIZER,
    *("algo.", "process.", "noise.", "model.", "optim.", "lr_scheduler.", "training.", "callbacks.", "rl."),
    *("loader.global_batch_size", "loader.batch_size", "trainer.max_steps", "trainer.gradient_clip_val"),
)
# Settings that both use. The model's get the prefix `train_`.
_BOTH = ("checkpoint", "block_size", "model.length", "trainer.precision", "data.")


@dataclass
class Run:
    """`config` is by dotted key. `chosen` are the user's keys, and `automatic` those that were `auto`."""

    folder: Path
    name: str
    mode: str = ""
    status: str = "failed"
    error: str | None = "It ended before it kept a record."
    config: dict[str, Any] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)
    automatic: set[str] = field(default_factory=set)
    metrics: dict[str, Any] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    knows_training: bool = False

    def setting(self, key: str) -> str:
        return "" if self.config.get(key) is None else str(self.config[key])

    def label(self, keys: Sequence[str]) -> str:
        return " ".join(f"{key}={self.setting(key)}" for key in keys if self.setting(key))

    def number(self, metric: str) -> float | None:
        return value if type(value := self.metrics.get(metric)) in (int, float) else None

    def is_bound(self, metric: str) -> bool:
        return metric in str(self.metrics.get("upper_bounds", "")).split()

    def figure(self, metric: str) -> str:
        value = self.number(metric)
        return "" if value is None else written(value, self.number(f"{metric}_stderr"), self.is_bound(metric))


def written(value: float, error: float | None, is_bound: bool) -> str:
    digits = 0 if isinstance(value, int) or abs(value) >= 1000 else 1 if abs(value) >= 20 else 3
    return (
        ("≤ " if is_bound else "")
        + f"{value:,.{digits}f}"
        + ("" if error is None else f" ± {error:,.{digits}f}")
    )


def differing_keys(runs: Iterable[Run]) -> list[str]:
    """A key that only some runs have, such as an option of one sampler, must differ among those."""
    values = defaultdict(set)
    for run in runs:
        for key in run.config:
            values[key].add(run.setting(key))
    return [key for key, seen in values.items() if len(seen) > 1]


def _in_effect(config: dict[str, Any], chosen: Collection[str] = ()) -> dict[str, Any]:
    """Flatten a config, without the defaults that a job's mode or starting weights overrule."""
    flat = flatten(settings_for_report(config))
    overruled = {key for key in flat if key.startswith("rl.") and flat.get("mode") != "rl"}
    if flat.get("checkpoint") and flat.get("model.name") == "micro":  # Any other was named, and so checked.
        overruled |= set(_NETWORK) - set(chosen)
    if flat.get("checkpoint") or flat.get("model.name_or_path"):
        overruled |= set(_TOKENIZER if flat.get("data.tokenizer") == "bpe" else _TOKENIZER[1:])
    return {key: value for key, value in flat.items() if key not in overruled}


def _read_run(run: Run) -> None:
    folder = run.folder
    record = read_json(folder / "run.json")
    check_version(record, FORMAT_VERSION, folder / "run.json")
    run.mode, run.status, run.error = record["mode"], record["status"], record["error"]
    run.chosen = set(record.get("chosen") or ())
    run.config = _in_effect(record["config"], run.chosen)
    if run.status == "running":
        with contextlib.suppress(FileNotFoundError), (folder / ".lock").open() as lock:
            if is_locked(lock, fcntl.LOCK_SH):
                return
        run.status, run.error = "failed", "It was killed."
    # A subfolder with a record of its own is another job, which may have seen earlier weights.
    made = [folder / mode for mode in get_args(FollowUp) if not (folder / mode / "run.json").exists()]
    for part in (folder, *made) if run.status == "finished" else ():
        figures = read_json(part / "metrics.json") if (part / "metrics.json").exists() else {}
        if (training := figures.pop("training", None)) and part == folder:
            _adopt(run, _in_effect(training))
        for key, value in figures.items():
            if key == "upper_bounds":
                run.metrics[key] = f"{run.metrics.get(key, '')} {value}".strip()
            elif run.metrics.setdefault(key, value) != value:
                run.metrics[f"{part.name}_{key}"] = value
        if (part / "samples.jsonl").exists():
            run.samples = read_jsonl(part / "samples.jsonl", 4)
    if run.mode not in TRAINING_MODES and not run.knows_training:  # The job's defaults are not the model's.
        unknown = {key for key in run.config.keys() - run.chosen if key.startswith(_TRAINING)}
        run.config = {key: value for key, value in run.config.items() if key not in unknown}
    outcome = flatten(run.metrics)
    run.automatic = {
        key for key, name in _AUTOMATIC.items() if run.config.get(key) == "auto" and name in outcome
    }
    run.config |= {
        key: outcome[name]
        for key, name in _AUTOMATIC.items()
        if name in outcome and key in {*_DECIDED, *run.automatic}
    }
    run.config |= {key: outcome[key] for key in CONTENTS if outcome.get(key)}


def _adopt(run: Run, training: dict[str, Any]) -> None:
    """Give an evaluation its model's training settings.

    `seed` becomes the model's, unless the evaluation was given its own.
    """
    reads_no_data = run.mode.startswith("sample") and not run.config.get("eval.judge")
    theirs = (*_TRAINING, "data.") if reads_no_data else _TRAINING
    run.config = {key: value for key, value in run.config.items() if not key.startswith(theirs)}
    run.config |= {key: value for key, value in training.items() if key.startswith(theirs)}
    run.config |= {f"train_{key}": value for key, value in training.items() if key.startswith(_BOTH)}
    run.config["train_seed" if "seed" in run.chosen else "seed"] = training.get("seed")
    run.knows_training = True


def _mark_steps(evaluations: Sequence[Run]) -> None:
    """Where one training is evaluated at several steps, the step is a setting. Otherwise it is an outcome."""
    kept, steps = defaultdict(list), defaultdict(set)
    for run in evaluations:
        if (path := Path(run.setting("checkpoint"))).parent.name == "checkpoints":
            kept[path.parent].append(run)
    for runs in kept.values():  # A run that was trained on is still one curve.
        longest = max(run.config["trainer.max_steps"] for run in runs)
        for run in runs:
            run.config["trainer.max_steps"] = longest
    for run in evaluations:
        steps[run.label(sorted(run.config.keys() - {"checkpoint"}))].add(run.number("step"))
    for run in evaluations if any(len(seen) > 1 for seen in steps.values()) else ():
        run.config["step"] = run.metrics.get("step")


def find_runs(roots: Sequence[Path], skip: Path) -> list[Run]:
    """Return the runs under `roots`, other than comparisons. One that cannot be read counts as failed."""
    runs: dict[Path, Run] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"report.runs: there is no folder {root}.")
        folders = {path.parent for mark in ("run.json", ".hydra") for path in root.rglob(mark)}
        for folder in sorted(folders, key=natural_order):
            if folder.resolve() == skip.resolve():
                continue
            name = str(folder.relative_to(root) if len(roots) == 1 and folder != root else folder)
            run = runs[folder.resolve()] = Run(folder, name)
            try:
                if (folder / "run.json").exists():
                    _read_run(run)
            except (UserError, KeyError, TypeError, ValueError, AttributeError, OSError) as error:
                run.status, run.error, run.metrics = "failed", f"Its files are damaged: {error}", {}
    _mark_steps([run for run in runs.values() if run.knows_training])
    return [run for run in runs.values() if run.mode not in ("report", "tradeoff", "chat", "export")]
