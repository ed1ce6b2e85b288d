"""What keys and figures are called in a table or a plot."""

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
    words = name.removesuffix(".name").removeprefix("sampling.").replace(".", " ").replace("_", " ")
    unit = f" ({_UNITS[name]})" if with_unit and name in _UNITS else ""
    return _TITLES.get(name, words[:1].upper() + words[1:]) + unit
