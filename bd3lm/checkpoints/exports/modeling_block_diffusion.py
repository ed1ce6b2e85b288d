"""A block-diffusion language model, exported by bd3lm. It needs only torch and transformers.

A text is cut into blocks. A finished ("clean") block is encoded once, into a cache. The block that is being
written ("noisy") sees itself and that cache, and is filled in over several passes of the network.
"""

import itertools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import MaskedLMOutput


class BlockDiffusionConfig(transformers.PreTrainedConfig):
    """`bd3lm` describes the model, and `decoding` has what `generate` needs besides."""

    model_type = "block_diffusion"


@dataclass
class Cache:
    """Of the clean tokens: where each one's block starts, their keys and values, and the last's logits."""

    blocks: Tensor
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    last_logits: Any = None


@dataclass
class Pass:
    """One pass of the network. `positions` and `blocks`, the start of each token's block, are (length,)."""

    positions: Tensor
    blocks: Tensor
    cache: Cache
    noisy: bool
    window_by_block: bool

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: Any = None, window: Any = None
    ) -> Tensor:
        """A token sees its block and the earlier clean ones. q, k and v are (rows, heads, length, dim)."""
        cache, own = self.cache, self.blocks[:, None]
        if layer in cache.layers:
            k, v = (torch.cat(pair, 2) for pair in zip(cache.layers[layer], (k, v), strict=True))
        if not self.noisy:
            cache.layers[layer] = k, v
        seen = torch.cat([cache.blocks < own, self.blocks == own if self.noisy else self.blocks <= own], 1)
        if window and self.window_by_block:
            seen &= own - torch.cat([cache.blocks, self.blocks]) < window
        elif window:
            keys = torch.cat([torch.arange(len(cache.blocks), device=own.device), self.positions])
            seen &= (self.positions[:, None] - keys).abs() < window
        return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, this_pass: Pass, **options: Any) -> Any:
    scale, window = options.get("scaling"), options.get("sliding_window")
    return this_pass.attend(module.layer_idx, q, k, v, scale, window), None


transformers.AttentionInterface.register("block_diffusion", _attend)


class SelfConditioning(nn.Module):
    """Adds to a token's embedding what the last pass predicted for it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, embedded: Tensor, previous: Tensor) -> Tensor:
        x = F.rms_norm(previous.float(), previous.shape[-1:], eps=1e-6).to(embedded.dtype)
        return embedded + self.down(F.silu(self.gate(x)) * self.up(x))


class DiT(nn.Module):
    """The network of the BD3-LM paper: a transformer whose norms and gates depend on the noise level."""

    def __init__(self, c: Any) -> None:
        super().__init__()
        width, self.heads, self.has_time = c.hidden_size, c.n_heads, c.time_conditioning
        self.vocab_embed = nn.ParameterDict({"embedding": torch.empty(c.vocab_size, width)})
        mlp = nn.Sequential(nn.Linear(256, c.cond_dim), nn.SiLU(), nn.Linear(c.cond_dim, c.cond_dim))
        self.sigma_map = nn.ModuleDict({"mlp": mlp})
        self.blocks: Any = nn.ModuleList(nn.Module() for _ in range(c.n_blocks))
        for block in self.blocks:
            block.norm1, block.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
            block.attn_qkv, block.attn_out = (nn.Linear(width, n * width, bias=False) for n in (3, 1))
            block.mlp = nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            )
            block.adaLN_modulation = nn.Linear(c.cond_dim, 6 * width)
        self.output_layer: Any = nn.Module()
        self.output_layer.norm_final = nn.LayerNorm(width, bias=False)
        self.output_layer.adaLN_modulation = nn.Linear(c.cond_dim, 2 * width)
        self.output_layer.linear = nn.Linear(width, c.vocab_size)
        if c.self_conditioning:
            self.self_conditioning = SelfConditioning(width)

    @property
    def table(self) -> Tensor:
        return self.vocab_embed["embedding"]

    def forward(
        self, tokens: Tensor, this_pass: Pass, rate: Tensor, previous: Tensor | None, keep: int
    ) -> Tensor:
        x, device = F.embedding(tokens, self.table), tokens.device
        x = x if previous is None else self.self_conditioning(x, previous)
        sigma = -(1 - rate * self.has_time).clamp(min=1e-3).log()
        waves = sigma[..., None] * torch.exp(-math.log(10_000) / 128 * torch.arange(128, device=device))
        time = F.silu(self.sigma_map["mlp"](torch.cat([waves.cos(), waves.sin()], -1).to(x.dtype)))
        half = x.shape[-1] // self.heads // 2
        angles = this_pass.positions[:, None] * 10_000 ** -(torch.arange(half, device=device).double() / half)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        for index, block in enumerate(self.blocks):
            shift1, scale1, gate1, shift2, scale2, gate2 = block.adaLN_modulation(time).chunk(6, -1)
            qkv = block.attn_qkv(block.norm1(x) * (1 + scale1) + shift1)
            q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + gate1 * block.attn_out(this_pass.attend(index, rotate(q), rotate(k), v).flatten(2))
            x = x + gate2 * block.mlp(block.norm2(x) * (1 + scale2) + shift2)
        shift, scale = self.output_layer.adaLN_modulation(time).chunk(2, -1)
        return self.output_layer.linear((self.output_layer.norm_final(x) * (1 + scale) + shift)[:, -keep:])


class Converted(nn.Module):
    """A causal or masked LM of transformers, under the attention above and with an embedding for MASK."""

    def __init__(self, c: Any, decoding: Any) -> None:
        super().__init__()
        settings = transformers.AutoConfig.for_model(**c.transformer | {"dtype": torch.get_default_dtype()})
        kind = getattr(transformers, decoding["class"])
        self.lm = kind._from_config(
            settings, attn_implementation="block_diffusion", experts_implementation="eager"
        )
        # A model of transformers asks its direct children for these.
        self.all_tied_weights_keys = {f"lm.{a}": f"lm.{b}" for a, b in self.lm.all_tied_weights_keys.items()}
        self._keep_in_fp32_modules_strict = self.lm._keep_in_fp32_modules_strict
        self.mask_embedding = nn.Parameter(torch.empty(c.hidden_size))
        self.mask_id, self.first_position = c.mask_id, decoding["first_position"]
        self.is_diffusion_gemma = c.backbone == "diffusion_gemma"
        self.self_conditioning: Any = SelfConditioning(c.hidden_size) if c.self_conditioning else None
        if self.is_diffusion_gemma:  # Its layers have a scale for clean tokens, and another for noisy ones.
            for layer in self.lm.model.layers:
                layer.register_buffer("layer_scalar", torch.ones(1), persistent=False)
                for name in ("clean_scalar", "noisy_scalar"):
                    layer.register_buffer(name, torch.ones(1))
        if self.is_diffusion_gemma and c.self_conditioning:
            gemma = transformers.models.diffusion_gemma.modeling_diffusion_gemma
            self.self_conditioning = gemma.DiffusionGemmaSelfConditioning(settings)
            self.self_conditioning.post_norm = nn.Identity()

    @property
    def table(self) -> Tensor:
        return self.lm.get_input_embeddings().weight

    def forward(
        self, tokens: Tensor, this_pass: Pass, rate: Tensor, previous: Tensor | None, keep: int
    ) -> Tensor:
        embed, is_mask = self.lm.get_input_embeddings(), tokens == self.mask_id
        scale = getattr(embed, "embed_scale", 1)
        x = torch.where(
            is_mask[..., None], self.mask_embedding * scale, embed(tokens.masked_fill(is_mask, 0))
        )
        if previous is not None:
            x = self.self_conditioning(x, previous * (scale if self.is_diffusion_gemma else 1))
        if self.is_diffusion_gemma:
            x = F.rms_norm(x, x.shape[-1:], eps=self.lm.config.rms_norm_eps) if this_pass.noisy else x
            for layer in self.lm.model.layers:
                layer.layer_scalar = layer.noisy_scalar if this_pass.noisy else layer.clean_scalar
        positions = (this_pass.positions + self.first_position).expand(tokens.shape)
        unused = x.new_zeros(1, 1, 1, 1)  # Given a 4D mask, transformers builds none.
        options = {"use_cache": False, "logits_to_keep": keep, "this_pass": this_pass}
        output = self.lm(inputs_embeds=x, position_ids=positions, attention_mask=unused, **options)
        return output.logits[:, -keep:]


class BlockDiffusionModel(transformers.PreTrainedModel):
    config_class = BlockDiffusionConfig

    def __init__(self, config: BlockDiffusionConfig) -> None:
        super().__init__(config)
        self.spec = SimpleNamespace(**config.bd3lm)
        self.backbone = (
            DiT(self.spec) if self.spec.backbone == "dit" else Converted(self.spec, config.decoding)
        )
        self.post_init()

    def _run(
        self,
        tokens: Tensor,
        blocks: Tensor,
        start: int,
        cache: Cache,
        rate: Any = None,
        previous: Tensor | None = None,
        keep: int = 0,
    ) -> Tensor:
        """Return the last `keep` tokens' logits, or all for 0. Without a `rate` they are clean and cached."""
        c, noisy = self.spec, rate is not None
        positions = torch.arange(start, start + len(blocks), device=self.device)
        blocks = positions if c.clean_causal and not noisy else blocks
        this_pass = Pass(positions, blocks, cache, noisy, c.backbone == "diffusion_gemma")
        rate = torch.as_tensor(rate if noisy else 0.0, device=self.device).float()
        logits = self.backbone(tokens, this_pass, rate, previous, keep).float()
        logits = F.pad(logits, (0, c.vocab_size - logits.shape[-1]))
        logits = logits.index_fill(-1, blocks.new_tensor(c.mask_id), -math.inf)
        if not noisy:
            cache.blocks, cache.last_logits = torch.cat([cache.blocks, blocks]), logits[:, -1:]
        return logits

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, mask_rate: Any = None
    ) -> MaskedLMOutput:
        """Return `logits`, whose entry i is for token i. A block sees itself and those before it, as given.

        `mask_rate` is the noise level, if the model takes one. By default it is a block's share of masks.
        """
        c, size, length = self.spec, self.spec.block_size, input_ids.shape[1]
        if length > c.length or (attention_mask is not None and not attention_mask.all()):
            raise ValueError(f"The model takes rows of up to {c.length} tokens, without padding.")
        if mask_rate is None and c.time_conditioning and c.process != "masked":
            raise ValueError(f"Under {c.process} noise the ids do not show the noise level: give mask_rate.")
        if mask_rate is None:
            parts = (input_ids == c.mask_id).float().split(size, 1)
            mask_rate = torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in parts], 1)
        positions = torch.arange(length, device=self.device)
        blocks, cache = positions // size * size, Cache(positions[:0])
        clean = self._run(input_ids, blocks, 0, cache)
        logits = self._run(input_ids, blocks, 0, cache, mask_rate)
        if c.shifted:  # The position before predicts a token, and the clean text a block's first.
            logits = torch.where((positions[:, None] + 1) % size == 0, clean, logits)
            logits = torch.cat([F.one_hot(input_ids[:, :1], c.vocab_size).log(), logits[:, :-1]], 1)
        return MaskedLMOutput(logits=logits)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 32,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_p: float = 1.0,
        confidence_threshold: float | None = None,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """Continue each row, and return whole rows. One that has ended at `eos_token_id` is padded.

        Each pass keeps the tokens whose probability is above `confidence_threshold`, and at least one.
        """
        options = self.config.decoding | {"temperature": temperature if do_sample else 0.0, "top_p": top_p}
        options |= {} if confidence_threshold is None else {"confidence_threshold": confidence_threshold}
        ends = options["eos_token_id"] if eos_token_id is None else np.ravel(eos_token_id).tolist()
        if max_new_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise ValueError("generate needs max_new_tokens >= 1, temperature >= 0 and 0 < top_p <= 1.")
        if confidence_threshold is not None and (
            self.spec.process != "masked" or not 0 <= confidence_threshold <= 1
        ):
            raise ValueError("confidence_threshold is from 0 to 1, and only for a model with masks.")
        seed, rows = int(torch.randint(2**31, ())), []
        for number, row in enumerate(input_ids):
            prompt = (row if attention_mask is None else row[attention_mask[number] > 0]).tolist()
            entropy = [seed, 3, number, 1]  # bd3lm's own: 3 stands for sampling, and 1 for the first attempt.
            writer = Writer(self, SimpleNamespace(**options), entropy)
            rows.append(row.new_tensor(writer.continuation(prompt, max_new_tokens, ends)))
        padding = options["pad_token_id"] if pad_token_id is None else pad_token_id
        return torch.cat([input_ids, nn.utils.rnn.pad_sequence(rows, True, padding)], 1)


class Writer:
    """Writes one text, block by block. It draws as bd3lm does, so a seed gives the same text there."""

    def __init__(self, model: BlockDiffusionModel, options: Any, seed: list[int]) -> None:
        self.model, self.spec, self.options, self.seed = model, model.spec, options, seed
        self.cache = Cache(torch.zeros(0, dtype=torch.long, device=model.device))

    def continuation(self, prompt: list[int], count: int, ends: list[int]) -> list[int]:
        c, text, end, size = self.spec, list(prompt), len(prompt) + count, self.spec.block_size
        is_one_block, offset = size == c.length, 0
        if c.grid == "prompt":  # A block starts where the prompt ends, or the only one ends with the text.
            size, offset = (end, 0) if is_one_block else (size, -len(prompt) % size)
        if not prompt or end + -(end + offset) % size > c.length:
            raise ValueError(
                f"The prompt must not be empty, and must fit into {c.length} tokens with the new blocks."
            )
        if c.mask_id in prompt:
            raise ValueError("A prompt cannot hold MASK. To predict masks, call the model itself.")
        while len(text) < end and not set(ends) & set(text[len(prompt) :]):
            start, cached = (len(text) + offset) // size * size - offset, len(self.cache.blocks)
            if start > cached:
                blocks = (self._tensor(range(cached, start)) + offset) // size * size - offset
                self.model._run(self._tensor([text[cached:start]]), blocks, cached, self.cache, keep=1)
            # With a window, only that many masks are filled in, and those to its right are just seen.
            first, window = len(text) - start, self.options.window or size
            last = min(first + window - (0 if is_one_block else first % window), size)
            self.start, self.rng = start, np.random.default_rng([*self.seed, len(text)])
            self.block = self._tensor(text[start:] + [c.mask_id] * (size - first))
            self._fill_in(self._tensor([first <= at < last for at in range(size)]))
            text[start:] = self.block[:last].tolist()
        new = text[len(prompt) : end]
        return new[: next((at + 1 for at, token in enumerate(new) if token in ends), count)]

    def _fill_in(self, is_open: Tensor) -> None:
        c = self.spec
        self.expected: Tensor | None = None  # The last pass's expected embeddings, for self-conditioning.
        if c.process == "uniform":
            self.block = torch.where(is_open, self._noise(), self.block)
        if c.shifted or self.options.ar_first:  # The clean text predicts the block's first token.
            level = self._uniform(1)
            if is_open[0]:
                self.block[:1], is_open[0] = self._draw(self._filter(self.cache.last_logits[0]), level), False
        if c.process == "masked":
            self._by_confidence(is_open)
        elif is_open.any():
            self._by_renoising(is_open) if self.options.reveal == "renoising" else self._backwards(is_open)

    def _by_confidence(self, is_open: Tensor) -> None:
        while is_open.any():
            logits = self._predict(is_open, (self.block == self.spec.mask_id).float().mean())
            drawn = self._draw(self._filter(logits), self._uniform(len(logits)))
            confidence = logits.softmax(-1).gather(1, drawn[:, None])[:, 0].masked_fill(~is_open, -1)
            kept = confidence > self.options.confidence_threshold
            kept[confidence.argmax()] = True
            self.block, is_open = torch.where(kept, drawn, self.block), is_open & ~kept

    def _backwards(self, is_open: Tensor) -> None:
        """Undo uniform or hybrid noise, by drawing from its posterior at each lower noise level."""
        for rate, next_rate in itertools.pairwise([*self.options.rates, 0.0]):
            guess = self._filter(self._predict(is_open, rate))
            before, after = (self._noise_odds(min(t, 1 - 1e-6), guess[0]) for t in (rate, next_rate))
            stays = F.one_hot(self.block, len(after)) * (1 + after.sum())
            posterior = ((before - after)[self.block, None] + stays) * (guess + after)
            self.block = torch.where(is_open, self._draw(posterior, self._uniform(len(guess))), self.block)

    def _noise_odds(self, t: float, like: Tensor) -> Tensor:
        """Return the chance that the noise writes each token, over the chance that it keeps the true one."""
        share = self.spec.process_options.get("uniform_share")
        replaced = t if share is None else 2 * share / (1 - share) * (t * (1 - t)) ** 0.5
        odds = torch.full_like(like, replaced / (len(like) - 1))
        odds[self.spec.mask_id] = 0 if share is None else t
        return odds / (1 - t)

    def _by_renoising(self, is_open: Tensor) -> None:
        """DiffusionGemma's sampler: keep the draws of the lowest entropy, and give the others new noise."""
        o, best, n_stable = self.options, torch.full_like(self.block, -1), 0
        for left in range(o.max_passes, 0, -1):
            heat = o.last_temperature + (o.first_temperature - o.last_temperature) * left / o.max_passes
            logits = self._predict(is_open, 1.0, heat)
            drawn = self._draw(self._filter(logits), self._uniform(len(logits)))
            entropy = torch.special.entr(logits.softmax(-1)).sum(-1) * is_open
            rising, order = entropy.sort()
            kept = (rising.cumsum(0) - rising <= o.entropy_budget)[order.argsort()]
            self.block = torch.where(is_open, torch.where(kept, drawn, self._noise()), self.block)
            before, best = best, torch.where(is_open, logits.argmax(-1), self.block)
            n_stable = n_stable + 1 if best.equal(before) else 0
            if n_stable >= o.stable_passes and entropy[is_open].mean() < o.stop_entropy:
                break
        self.block = best

    def _predict(self, is_unknown: Tensor, rate: Any, temperature: float = 1.0) -> Tensor:
        """Run the block, and return the logits for each of its tokens."""
        previous = None if self.expected is None else self.expected[None] * is_unknown[:, None]
        blocks = torch.full_like(self.block, self.start)
        logits = self.model._run(self.block[None], blocks, self.start, self.cache, rate, previous)[0]
        logits = (logits.roll(1, 0) if self.spec.shifted else logits) / temperature
        if self.spec.self_conditioning:
            table = self.model.backbone.table
            self.expected = logits.softmax(-1)[:, : len(table)].to(table.dtype) @ table
        return logits

    def _filter(self, logits: Tensor) -> Tensor:
        if not self.options.temperature:
            return F.one_hot(logits.argmax(-1), logits.shape[-1]).double()
        probs = (logits.double() / self.options.temperature).softmax(-1)
        falling, order = probs.sort(descending=True, stable=True)
        nucleus = probs * (falling.cumsum(-1) - falling < self.options.top_p).gather(1, order.argsort())
        return nucleus / nucleus.sum(-1, keepdim=True)

    def _draw(self, probs: Tensor, levels: Tensor) -> Tensor:
        sums = probs.cumsum(-1)
        return torch.searchsorted(sums, levels[:, None] * sums[:, -1:] * (1 - 2**-52), right=True)[:, 0]

    def _noise(self) -> Tensor:
        tokens = self._tensor(self.rng.integers(self.spec.vocab_size - 1, size=len(self.block)))
        return tokens + (tokens >= self.spec.mask_id)

    def _uniform(self, count: int) -> Tensor:
        return self._tensor(self.rng.random(count))

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.model.device)
