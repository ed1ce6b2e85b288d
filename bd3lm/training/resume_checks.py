"""Decides whether a job may go on from a run's checkpoint."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bd3lm.checkpoints.checkpoint import parse_config
from bd3lm.errors import UserError
from bd3lm.training.callbacks.checkpointing import REWARD_FAILED

log = logging.getLogger(__name__)

# These may differ on resuming. transformers may write the same model's settings anew, and its tensors are
# checked when they load. `recipe` and `weights` are compared apart, and only warned of.
_FREE = (
    "noise", "noise_options", "entropy_floors", "alphabet", "transformer", "recipe", "weights", "labels",
    "reward_hash", "split", "matmul", "keep_overlap",
)  # fmt: skip
_NAMES = {
    "train_data_hash": "the training data",
    "data_hash": "the validation data",
    "tokenizer_hash": "the tokenizer",
    "answers": "the hash of the target and the answers' sampling.* settings",
    "data_weights": "data.weights",
    "monitor": "checkpointing.monitor",
    "rewards": "the reward",
    "start_weights": "the starting checkpoint",
}


def stays_stopped(state: dict[str, Any], config: dict[str, Any]) -> bool:
    """Return whether a callback such as `EarlyStopping` ended the run, and this job asks for no more."""
    before = state["run"].get("config", config)
    asks_more = config["trainer"]["max_steps"] > before["trainer"]["max_steps"]
    return state["stopped_early"] and not asks_more and config["callbacks"] == before["callbacks"]


def check_resume(folder: Path, state: dict[str, Any], identity: dict[str, Any], stop: int) -> None:
    """Refuse a job whose `identity`, which includes the model's config, is not that of the checkpoint."""
    step, advice = state["global_step"], "use another hydra.run.dir"
    before = state["run"] | asdict(parse_config(state["model_config"], folder)) | {"lora": state["lora"]}
    # A teacher may have moved. Its weights are compared once they are loaded.
    options, paths = before["algo_options"], before.get("frozen_paths", [])
    options |= {name: value for name, value in identity["algo_options"].items() if options.get(name) in paths}
    for key, value in identity.items():
        if key not in _FREE and before.get(key, value) != value:
            raise UserError(
                f"Cannot resume {folder}: {_NAMES.get(key, key)} has changed, from {before[key]} to "
                f"{value}. Undo that, or {advice} (checkpoint= keeps the weights)."
            )
    has_failed = (folder / "checkpoints" / REWARD_FAILED).exists()
    if before.get("reward_hash", identity.get("reward_hash")) != identity.get("reward_hash"):
        if not has_failed:
            raise UserError(
                f"Cannot resume {folder}: the code of the reward has been edited. "
                f"Undo that, or {advice} (checkpoint= keeps the weights)."
            )
        log.info("The reward has been edited since it failed. The run goes on with the new code.")
    if step > stop or (step == stop and not state["metrics"]):
        raise UserError(f"{folder} is at step {step} already. Raise trainer.max_steps={stop}, or {advice}.")
    old, new = (run["recipe"] | {"the starting weights": run["weights"]} for run in (state["run"], identity))
    changes = [f"{key} from {old[key]} to {new[key]}" for key in old if new.get(key, old[key]) != old[key]]
    if changes and step == stop:  # Its figures would be filed under settings that did not give them.
        raise UserError(f"{folder} has finished, and this command changes {changes[0]}: {advice}.")
    if changes:
        log.warning("This resumes step %d with changes: %s.", step, "; ".join(changes))
    log.info("Resuming from step %d.", step)
