"""The four samplers on a trained model: tokens a pass, speed beside first-hitting, and quality."""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import bd3lm
from bd3lm.evaluation import plots, quality
from benchmarks import common

SETTINGS: list[dict[str, Any]] = [
    {"reveal": "bd3lm"},
    *({"reveal": "speculative", "draft_length": depth} for depth in ("auto", 1, 3)),
    *({"reveal": "confidence", "confidence_threshold": level} for level in (0.9, 0.03, 0.005)),
    *({"reveal": "entropy_bounded", "entropy_budget": budget} for budget in (0.5, 3.0, 6.0)),
]


def speed(sampler: bd3lm.BD3LMSampler, model: Any, seed: int) -> float:
    start = common.now(model.device)
    (sample,) = sampler.generate(model, seed=seed)
    return len(sample.token_ids) / (common.now(model.device) - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--judge", help="a causal LM; without one, quality is not measured")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(SETTINGS)), help="which settings")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    model, settings = (bd3lm.load(arguments.checkpoint), [SETTINGS[index] for index in arguments.only])
    judge = quality.Judge(arguments.judge, model.device) if arguments.judge else None
    samplers = [bd3lm.BD3LMSampler(length=arguments.length, entropy_threshold=0, **s) for s in settings]
    samplers[0].generate(model, seed=0)
    rounds = [[speed(sampler, model, seed) for sampler in samplers] for seed in range(arguments.repeats)]
    speeds, series = [median(column) for column in zip(*rounds, strict=True)], {}
    print(f"{common.describe(model.device)}; block {model.config.block_size}; speed at batch 1\n")
    print(
        "| Sampler | Tokens a pass | Tokens/s | Speed-up | Generative ppl | Entropy | Repetition |\n"
        + "|---" * 7
        + "|"
    )
    for setting, sampler, rate in zip(settings, samplers, speeds, strict=True):
        # The automatic depth depends on the batch, and these figures are for a batch of one.
        if setting.get("draft_length") == "auto":
            samples = [sampler.generate(model, seed=seed)[0] for seed in range(arguments.samples)]
        else:
            samples = sampler.generate(model, num_samples=arguments.samples, seed=0)
        figures, judged = quality.sampling_figures(samples), ""
        if judge is not None:
            scores = [judge.score_tokens(model.tokenizer, "", sample.token_ids) for sample in samples]
            value, stderr = quality.generative_perplexity(scores).values()
            series.setdefault(setting["reveal"], []).append((figures["tokens_per_nfe"], value, stderr))
            judged = f"{value:.0f} ± {stderr:.0f}"
        print(
            f"| {' '.join(map(str, setting.values()))} | {figures['tokens_per_nfe']:.2f} "
            f"| {rate:,.0f} "
            f"| {rate / speeds[0]:.2f} | {judged} | {figures['entropy']:.2f} | {figures['repetition']:.3f} |",
            flush=True,
        )
    if arguments.plot:
        arguments.plot.write_bytes(
            plots.sweep_plot("tokens a pass", "generative perplexity (lower is better)", series)
        )


if __name__ == "__main__":
    main()
