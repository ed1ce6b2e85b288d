"""A DFlash drafter beside `sampling=ar`, transformers and llama.cpp: greedy, one prompt at a time, in turns.

Each decoder writes as many tokens as the target's own answer has before it begins to repeat.
"""

import argparse
import functools
import json
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import bd3lm
from bd3lm.evaluation.scores import ratio_stderr
from bd3lm.models.fast.timing import machine
from bd3lm.samplers.prompts import read_prompts
from bd3lm.samplers.requests import RequestBuilder
from benchmarks import common

OUR_AR = "`sampling=ar`"
_RENAMED = {r"^fc\.": "encoder.fc.", r"^hidden_norm\.": "encoder.output_norm_enc."}


class Result(NamedTuple):
    """`passes` and `decoding`, in seconds, are those after the first token. `whole` includes the prompt."""

    ids: list[int]
    passes: int
    decoding: float
    whole: float


Decoder = Callable[[list[int], int], Result]


def before_repeating(ids: list[int], run: int) -> int:
    """Count the tokens before the first `run` of them that has occurred before."""
    runs = [tuple(ids[at : at + run]) for at in range(len(ids) - run + 1)]
    return next((at for at, each in enumerate(runs) if each in runs[:at]), len(ids))


def ours(model: bd3lm.Model, reveal: str, prompt: list[int], count: int) -> Result:
    engine = bd3lm.Engine(model, reveal=reveal, batch_size=1)
    engine.add_request(prompt, bd3lm.SamplingParams(temperature=0, max_new_tokens=count, inject_bos=False))
    start, updates, ends = common.now(model.device), [], []
    while engine.has_unfinished():
        updates += engine.step()
        ends.append(common.now(model.device))
    return Result(updates[-1].sample.token_ids, len(ends) - 1, ends[-1] - ends[0], ends[-1] - start)


def transformers_decoders(model: bd3lm.Model, export: Path) -> dict[str, Decoder]:
    import transformers

    transformers.logging.set_verbosity_error()
    load = {"dtype": model.dtype, "use_kernels": False}
    target = transformers.AutoModelForCausalLM.from_pretrained(model.config.target.name, **load)
    drafter = transformers.MuseGlimmerAssistantModel.from_pretrained(export, key_mapping=_RENAMED, **load)
    ends: list[float] = []
    target.to(model.device).register_forward_hook(lambda *_: ends.append(common.now(model.device)))

    def generate(prompt: list[int], count: int, **options: Any) -> Result:
        ids, start = torch.tensor([prompt], device=model.device), common.now(model.device)
        ends.clear()
        rows = target.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
        )
        end = common.now(model.device)
        return Result(rows[0, len(prompt) :][:count].tolist(), len(ends) - 1, end - ends[0], end - start)

    drafting = {"assistant_model": drafter.to(model.device), "speculation_type": "dflash"}
    return {
        "transformers": generate,
        "transformers with the drafter": functools.partial(generate, **drafting),
        "transformers with prompt lookup": functools.partial(generate, prompt_lookup_num_tokens=3),
    }


def llama_server(url: str, prompt: list[int], count: int) -> Result:
    asked = {"prompt": prompt, "n_predict": count, "temperature": 0, "top_k": 1, "cache_prompt": False}
    body, start = json.dumps(asked | {"return_tokens": True}).encode(), time.perf_counter()
    with urllib.request.urlopen(f"{url}/completion", body) as response:
        reply = json.load(response)
    timings, whole = reply["timings"], time.perf_counter() - start
    passes = timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0)
    return Result(reply["tokens"], passes, timings["predicted_ms"] / 1000, whole)


def acceptance(samples: list[bd3lm.Sample], counts: list[int]) -> str:
    """Return the acceptance length of the rounds that begin within each sample's first `count` tokens."""
    tokens, rounds = [], []
    for sample, count in zip(samples, counts, strict=True):
        ends = 1 + np.cumsum([0, *(accepted + 1 for accepted in sample.accepted)])
        rounds.append(int((ends[:-1] < count).sum()))
        tokens.append(max(min(ends[rounds[-1]], count) - 1, 0))
    error = ratio_stderr(np.array(tokens), np.array(rounds)) or 0
    return f"{sum(tokens) / sum(rounds):.3f} ± {error:.3f} on {sum(tokens):,} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("prompts", help="a file of prompts. The acceptance length is measured on all")
    parser.add_argument("--timed", type=int, default=16, help="how many of them are timed")
    parser.add_argument("--tokens", type=int, default=160, help="the most tokens of an answer")
    parser.add_argument("--run", type=int, default=8, help="a text repeats once so many tokens recur")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, nothing is timed")
    parser.add_argument("--export", type=Path, help="the drafter's export, to time transformers too")
    parser.add_argument("--server", nargs=2, action="append", default=[], metavar=("TITLE", "URL"))
    arguments = parser.parse_args()
    model = bd3lm.load(arguments.checkpoint).optimize_for_decoding()  # As `mode=sample` does.
    builder = RequestBuilder(bd3lm.SamplingParams(max_new_tokens=1), model.config, model.tokenizer)
    prompts = [list(builder.from_prompt(each).prefix) for each in read_prompts(arguments.prompts)]
    sampler = bd3lm.BD3LMSampler(
        temperature=arguments.temperature, max_new_tokens=arguments.tokens, batch_size=8
    )
    samples = sampler.generate(model, prompts=prompts, seed=0, inject_bos=False)
    counts = [before_repeating(sample.token_ids, arguments.run) for sample in samples]
    print(f"{machine(model.device)}. The acceptance length on {len(prompts)} prompts:")
    print(f"  Before a repeat: {acceptance(samples, counts)}")
    print(
        f"  Whole answers: {acceptance(samples, [len(sample.token_ids) for sample in samples])}", flush=True
    )
    timed = [pair for pair in zip(prompts, counts, samples, strict=True) if pair[1] > 1][: arguments.timed]
    if arguments.temperature or not timed:
        return

    decoders: dict[str, Decoder] = {
        OUR_AR: functools.partial(ours, model, "ar"),
        "`sampling=drafter`": functools.partial(ours, model, "drafter"),
        **(transformers_decoders(model, arguments.export) if arguments.export else {}),
        **{title: functools.partial(llama_server, url) for title, url in arguments.server},
    }
    sums = {title: np.zeros(5) for title in decoders}
    for decode in decoders.values():  # To warm up.
        decode(timed[0][0], 16)
    for prompt, count, sample in timed:
        for title, decode in decoders.items():
            ids, *costs = decode(prompt, count)
            sums[title] += [len(ids) - 1, *costs, ids == sample.token_ids[:count]]
    print(f"\n{len(timed)} prompts, and {sums[OUR_AR][0]:,.0f} tokens after the first.\n")
    print("| Decoder | Acceptance length | Tokens/s | Over our AR | The same, with the prompt | Same text |")
    print("|---" * 6 + "|")
    base = sums[OUR_AR][0] / sums[OUR_AR][2:4]
    for title, (tokens, passes, decoding, whole, same) in sums.items():
        ratios = " | ".join(f"{ratio:.2f}" for ratio in tokens / np.array([decoding, whole]) / base)
        print(f"| {title} | {tokens / passes:.2f} | {tokens / decoding:.1f} | {ratios} | {same:.0f} |")


if __name__ == "__main__":
    main()
