"""What keys and figures are called in a table or a plot, and which way a figure should go."""

import re

_TITLES = {
    "val_nelbo": "Validation NELBO",
    "val_ppl": "Validation perplexity",
    "val_reward": "Validation reward",
    "val_acceptance_length": "Validation acceptance length",
    "rl.estimator": "Estimator",
    "nelbo": "NELBO",
    "nll": "NLL",
    "val_ar_nll": "Validation NLL of the AR stream",
    "ar_nll": "NLL of the AR stream",
    "ar_ppl": "Perplexity of the AR stream",
    "ppl": "Perplexity",
    "nll_ppl": "Perplexity of the NLL",
    "gen_ppl": "Generative perplexity",
    "gen_ppl_mean": "Mean generative perplexity",
    "mauve": "MAUVE",
    "tokens_per_nfe": "Tokens per pass",
    "step": "Training step",
    "train_tokens": "Training tokens",
    "train_flops": "Training FLOPs",
    "training.flops_budget": "Budget of FLOPs",
    "reward_hash": "Code of the reward",
    "data_hash": "Validation data",
    "train_data_hash": "Training data",
    "optim.lr": "Learning rate",
    "optim._target_": "Optimiser",
    "algo.name": "Algorithm",
    "trainer.max_steps": "Training steps",
    "model.length": "Context length",
    "sampling.reveal": "Sampler",
    "sampling.p_nucleus": "Nucleus p",
    "model.lora.rank": "LoRA rank",
}
_UNITS = dict.fromkeys(["val_nelbo", "nelbo", "nll", "val_ar_nll", "ar_nll"], "nats per token") | {
    "entropy": "nats"
}


def title(name: str, with_unit: bool = False) -> str:
    # A figure of a named set, or of one reward, has that name at its end.
    for figure in ("val_nelbo", "val_ppl", "val_reward", "reward", "nelbo", "ppl"):
        if name.startswith(f"{figure}_") and name not in _TITLES and not name.endswith(("stderr", "start")):
            return f"{title(figure, with_unit)}: {name.removeprefix(f'{figure}_')}"
    words = name.removesuffix(".name").removeprefix("sampling.").replace(".", " ").replace("_", " ")
    unit = f" ({_UNITS[name]})" if with_unit and name in _UNITS else ""
    return _TITLES.get(name, words[:1].upper() + words[1:]) + unit


def higher_is_better(name: str) -> bool:
    """Return whether it is one of our figures that should be high. A loss, and any other name, is not."""
    own = name.removeprefix("val_").removeprefix("train_")
    return own.startswith(("reward", "acceptance_length", "mauve", "tokens_per_"))


def lower_is_better(name: str) -> bool:
    """Return whether it is a loss. Some figures are neither, such as `step` or `entropy`."""
    return not higher_is_better(name) and bool(re.search(r"(^|_)(loss|nelbo|nll|ppl|bits)(_|$)", name))
