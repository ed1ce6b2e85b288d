"""Sample quality. Repetitive text gets a low perplexity, so the figures that expose it come along."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bd3lm import ranks
from bd3lm.data.statistics import token_entropy
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer, common_prefix_length
from bd3lm.errors import UserError, first_line
from bd3lm.evaluation.scores import perplexity, ratio_stderr
from bd3lm.samplers.outputs import Sample

_MAX_WINDOW = 1024
Score = tuple[float, int]  # -log p, and the tokens scored.


def repetition(tokens: Sequence[int]) -> float:
    """Return the share of a text's 4-grams that have occurred in it before."""
    grams = list(zip(*(tokens[shift:] for shift in range(4)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def diversity(texts: Sequence[Sequence[int]]) -> dict[str, float]:
    return {
        "entropy": float(np.mean([token_entropy(text) for text in texts])),
        "repetition": float(np.mean([repetition(text) for text in texts])),
        "mean_length": float(np.mean([len(text) for text in texts])),
    }


def sampling_metrics(samples: Sequence[Sample], given: int = 0) -> dict[str, float]:
    """Measure samples, of whose tokens templates have `given` so many."""
    generated = sum(len(sample.token_ids) for sample in samples) - given
    attempts = sum(sample.attempts for sample in samples)
    accepted = [count for sample in samples for count in sample.accepted]
    return {
        "tokens_per_nfe": generated / sum(sample.nfe for sample in samples),
        **({"acceptance_length": 1 + sum(accepted) / len(accepted)} if accepted else {}),
        **diversity([sample.token_ids for sample in samples]),
        "median_length": float(np.median([len(sample.token_ids) for sample in samples])),
        "max_length": max(len(sample.token_ids) for sample in samples),
        "redraw_rate": 1 - len(samples) / attempts,
        "low_entropy_rate": sum(sample.stop_reason == "low_entropy" for sample in samples) / len(samples),
    }


def real_texts(store: TokenStore, samples: Sequence[Sample], eos_id: int) -> list[list[int]]:
    """Return as many held-out texts as samples, no longer than the longest. They end at EOS if samples do."""
    length = max(len(sample.token_ids) for sample in samples)
    whole = any(s.stop_reason == "eos" for s in samples)
    count = min(len(samples), len(store))
    texts = []
    for first in np.arange(count) * len(store) // count:
        documents = range(first, first + 1 if whole else len(store))
        stream = (token for index in documents for token in [*store[index][:length].tolist(), eos_id])
        texts.append(list(itertools.islice(stream, length)))
    return texts


class Judge:
    """A transformers causal LM that reads text through its own tokenizer."""

    def __init__(self, name_or_path: str, device: torch.device) -> None:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        try:
            self.tokenizer = Tokenizer.load(name_or_path)
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name_or_path,
                dtype=torch.float32,
                trust_remote_code=False,
                use_kernels=False,
                weights_only=True,
            )
        except Exception as error:  # transformers and the Hub client have no common base class.
            raise UserError(f"Cannot load eval.judge={name_or_path}: {first_line(error)}") from error
        self.model.to(device).eval()
        self.window = min(getattr(self.model.config, "max_position_embeddings", _MAX_WINDOW), _MAX_WINDOW)
        self.start = [self.tokenizer.bos_id]
        self.end = [self.tokenizer.eos_id]
        self._encode = self.tokenizer.encode

    @torch.no_grad()
    def score(self, prompt: str, text: str, *later: str) -> tuple[float, int]:
        """Return -log p(text | prompt) and the tokens scored.

        Past the window, each has half a window of context.

        `later` documents follow, each after an EOS that is not scored.
        """
        ids, given = (self.start + self._encode(string) for string in (prompt + text, prompt))
        shared = common_prefix_length(ids, given)
        scored = [position >= max(shared, 1) for position in range(len(ids))]
        for document in map(self._encode, later):
            ids, scored = ids + self.end + document, scored + [False] * len(self.end) + [True] * len(document)
        done, total = max(shared, 1), 0.0
        while done < len(ids):
            end = min(max(self.window, done + self.window // 2), len(ids))
            window = torch.tensor(ids[max(end - self.window, 0) : end], device=self.model.device)
            logits = self.model(window[None], use_cache=False).logits[0, done - end - 1 : -1]
            costs = torch.nn.functional.cross_entropy(logits, window[done - end :], reduction="none")
            total, done = total + float(costs[scored[done:end]].sum()), end
        return total, sum(scored[1:])

    def score_tokens(self, tokenizer: Tokenizer, prompt: str, ids: Sequence[int]) -> tuple[Score, Score]:
        """BOS and EOS are not scored. First the judge starts afresh after each; then it reads on."""
        documents = list(_documents(tokenizer, prompt, ids))
        scores = [self.score(*document) for document in documents]
        apart = sum(total for total, _ in scores), sum(count for _, count in scores)
        if len(documents) < 2:
            return apart, apart
        return apart, self.score(*documents[0], *(text for _, text in documents[1:]))

    def of_samples(
        self, tokenizer: Tokenizer, samples: Sequence[Sample]
    ) -> tuple[dict[str, Any], list[float | None]]:
        """Return the samples' metrics, and each one's perplexity."""
        texts = [(s.prompt, s.token_ids[: len(s.token_ids) - (s.stop_reason == "eos")]) for s in samples]
        return self._judged(tokenizer, texts)

    def of_real_text(
        self, tokenizer: Tokenizer, samples: Sequence[Sample], held_out: TokenStore
    ) -> dict[str, Any]:
        """Return the same metrics for as many held-out texts."""
        real = real_texts(held_out, samples, tokenizer.eos_id)
        metrics = self._judged(tokenizer, [("", ids) for ids in real])[0] | diversity(real)
        return {f"reference_{key}": value for key, value in metrics.items()}

    def _judged(
        self, tokenizer: Tokenizer, texts: list[tuple[str, list[int]]]
    ) -> tuple[dict[str, Any], list[float | None]]:
        """Judge the texts, which the ranks share among them."""
        mine = {n: self.score_tokens(tokenizer, *texts[n]) for n in range(len(texts))[ranks.share()]}
        scores = [score for _, score in sorted(pair for part in ranks.gather(mine) for pair in part.items())]
        each = [perplexity(total / count) if count else None for _, (total, count) in scores]
        mean = float(np.mean(known)) if (known := [value for value in each if value]) else None
        return generative_perplexity([apart for apart, _ in scores]) | {"gen_ppl_mean": mean}, each


def _documents(tokenizer: Tokenizer, prompt: str, ids: Sequence[int]) -> Iterator[tuple[str, str]]:
    for is_border, run in itertools.groupby(ids, lambda token: token in (tokenizer.bos_id, tokenizer.eos_id)):
        if not is_border:
            yield prompt, tokenizer.decode_after(tokenizer.encode(prompt), list(run))
        prompt = ""


def generative_perplexity(scores: Sequence[tuple[float, int]]) -> dict[str, float | None]:
    """Return exp of the mean over all tokens, with its standard error between texts."""
    totals, counts = map(np.array, zip(*scores, strict=True))
    if not counts.sum():
        return {"gen_ppl": None, "gen_ppl_stderr": None}
    value, stderr = perplexity(totals.sum() / counts.sum()), ratio_stderr(totals, counts)
    return {"gen_ppl": value, "gen_ppl_stderr": None if stderr is None else value * stderr}
