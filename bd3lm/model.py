"""`bd3lm.load`, and the model that it returns. None of this changes process-wide state."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.adapters.family import Family
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.folder import OWN_FILES, NotACheckpoint, write_folder
from bd3lm.checkpoints.frozen import load_frozen
from bd3lm.checkpoints.loading import find
from bd3lm.checkpoints.overrides import ModelOverrides
from bd3lm.data.batch import PackedBatch, Role
from bd3lm.data.encoder import Encoder
from bd3lm.data.packing import PackedDataset
from bd3lm.data.record import NO_RECORD, TrainingRecord
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.likelihood import EstimatorSettings
from bd3lm.diffusion.noise.base import Noise, build_noise
from bd3lm.diffusion.objectives.bd3lm import OBJECTIVES, Objective, build_objective, run_objective
from bd3lm.diffusion.objectives.dflash import draft_logits
from bd3lm.diffusion.processes.base import Process, build_process, is_absorbing
from bd3lm.errors import UserError, first_line
from bd3lm.evaluation.scores import Scores, score_rows, warn_of_fill
from bd3lm.models.attention_mask import CLEAN, AttentionLayout
from bd3lm.models.backbones.base import BACKBONES, Backbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.devices import resolve_device, resolve_dtype
from bd3lm.models.fast.decoding import optimize_for_decoding
from bd3lm.models.fast.layers import use_fast_layers
from bd3lm.models.head import with_mask_column
from bd3lm.models.network import Inputs, Network, evaluating
from bd3lm.models.weights import named_weights
from bd3lm.samplers.requests import parse_template, token_list
from bd3lm.samplers.rules.ordered import OrderName, fixed_order
from bd3lm.settings import Count, Seed, Share, checked


@dataclass(frozen=True)
class Score:
    """A line of `documents.jsonl`. The sums are in nats, and `mc` gives no `nll_sum`."""

    index: int
    tokens: int
    nelbo_sum: float
    nll_sum: float | None = None
    ar_nll_sum: float | None = None


class Model(nn.Module):
    """A torch module with its `config`, its `tokenizer` and its `network`.

    Without a `backbone`, it gets the one that `config` names, with random weights.
    """

    backbone: Backbone
    network: Network
    _trained_on: TrainingRecord = NO_RECORD

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        attn_backend: str = "auto",
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        kind = BACKBONES[config.backbone]
        kind.check(config)
        same = (tokenizer.vocab_size, tokenizer.mask_id) == (config.vocab_size, config.mask_id)
        # Pretrained models often have more embeddings than their tokenizers have tokens.
        if not (same or (kind.pretrained and tokenizer.vocab_size <= config.vocab_size)):
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} tokens with MASK, and the model "
                f"{config.vocab_size}. Give the model's own as data.tokenizer."
            )
        self.config, self.tokenizer = config, tokenizer
        network = Network(config, kind.build(config) if backbone is None else backbone, attn_backend)
        use_fast_layers(network)
        # The two have the same submodules, so that both name their parameters as a checkpoint does.
        vars(self).update(network=network, _modules=network._modules)

    @functools.cached_property
    def objective(self) -> Objective:
        return build_objective(self.config)

    @functools.cached_property
    def process(self) -> Process:
        return build_process(self.config)

    @functools.cached_property
    def noise(self) -> Noise:
        return build_noise(self.config)

    @functools.cached_property
    def _frozen_networks(self) -> dict[str, Network]:
        return self.objective.frozen_networks(functools.partial(load_frozen, self))

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.config.parse_special)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.dtype

    def forward(self, token_ids: Tensor, mask_rate: float | Tensor | None = None) -> Tensor:
        """Map ids (batch, length) to log-probabilities (batch, length, vocabulary), with gradients.

        Each block sees itself and the blocks before it, as they are given. Entry i is for token i. A shifted
        model cannot predict the first token, so entry 0 then gives that token the probability 1.

        Args:
            mask_rate: the time, as a number or (batch, length). By default it is each block's share of masks.
        """
        config, tokens = self.config, self._checked_batch(token_ids)
        rows, length = tokens.shape
        batch = PackedBatch.from_boundaries(
            tokens.cpu().flatten(), torch.arange(rows + 1) * length, row_length=length
        )
        positions = torch.arange(length, device=self.device).expand(rows, -1)
        if mask_rate is None:
            if config.time_conditioning and not self.process.absorbing:
                raise UserError(
                    f"Under process={config.process} the ids do not show the time: give mask_rate."
                )
            blocks = (tokens == config.mask_id).float().split(config.block_size, 1)
            shares = torch.cat([block.mean(1, keepdim=True).expand_as(block) for block in blocks], 1)
            mask_rate = shares if self.process.absorbing else 1.0
        rate = torch.as_tensor(mask_rate, device=self.device).float()
        if rate.shape not in ((), tokens.shape) or rate.min() < 0 or rate.max() > 1:
            raise UserError("mask_rate must be a number or (batch, length), from 0 to 1.")
        rate = rate.expand(rows, length)
        # The clean stream is run apart where it differs: if it is causal, or has another time.
        streams = config.streams if config.clean_causal or config.takes_mask_rate else (CLEAN,)
        copies = len(streams)
        inputs = Inputs(
            tokens=tokens.repeat(1, copies),
            positions=positions.repeat(1, copies),
            mask_rate=torch.cat([rate * (stream != CLEAN) for stream in streams], 1),
        )
        layout = AttentionLayout.from_batch(batch, config.block_size, streams, config.clean_causal)
        output = self.network(inputs, plan=self.network.sdpa_plan(layout))
        hidden = output.hidden[0].unflatten(0, (rows, copies, length))
        if not config.shifted:
            return self.network.head.log_probs(hidden[:, -1].flatten(0, 1)).unflatten(0, tokens.shape)
        # A block's first token is predicted from the clean block before it.
        ends_block = (positions[..., None] + 1) % config.block_size == 0
        states = torch.where(ends_block, hidden[:, 0], hidden[:, -1]).flatten(0, 1)
        log_probs = self.network.head.log_probs(states).unflatten(0, tokens.shape)
        return torch.cat([F.one_hot(tokens[:, :1], config.vocab_size).log(), log_probs[:, :-1]], 1)

    def _checked_batch(self, token_ids: Tensor) -> Tensor:
        try:
            config, tokens = self.config, torch.as_tensor(token_ids, device=self.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"The model takes integer ids (batch, length): {first_line(error)}") from None
        if tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
            raise UserError(
                f"The model takes integer ids (batch, length), not {tokens.dtype} {tuple(tokens.shape)}."
            )
        if tokens.shape[1] > config.length:
            raise UserError(f"The model takes 1 to {config.length} tokens, and got {tokens.shape[1]}.")
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise UserError(f"Each id must be at least 0, and less than {config.vocab_size}.")
        if config.shifted and (tokens[:, 0] == config.mask_id).any():
            raise UserError("This model predicts from the token before, so the first id cannot be MASK.")
        return tokens.long()

    def log_probs(self, token_ids: str | Sequence[int] | Tensor) -> Tensor:
        """Return (masks, vocabulary): a row for each MASK, in order, with gradients.

        Ids are taken as they are. Text gets BOS, and is read as a template. The masks must lie in
        the last block. Unless it is the only one, the rest of that block is masked too, as in sampling.
        Where blocks follow the prompt, the last one is the last `block_size` ids, or starts at a text's gap.
        """
        config, size = self.config, self.config.block_size
        if not is_absorbing(config):
            raise UserError(f"log_probs predicts masks, so it cannot serve process={config.process}.")
        if isinstance(token_ids, str):
            gaps = parse_template("log_probs", token_ids, self._encoder, config)
            ids = self._row([self.tokenizer.bos_id, *gaps], config.length)
            offset = config.block_offset(1 + gaps.index(config.mask_id))
        else:
            ids = self._row(token_ids, config.length)
            offset = config.block_offset(len(ids))
        masks = np.flatnonzero(ids == config.mask_id)
        start = max((len(ids) - 1 + offset) // size * size - offset, 0)
        if (masks < start).any():
            raise UserError(
                f"There is a mask at position {masks[0]}, but masks may stand in the last block only, "
                f"which starts at {start}. Cut the text, or load the model with a larger block_size."
            )
        if (masks < config.shifted).any():
            raise UserError("This model predicts from the token before, so the first id cannot be MASK.")
        if not config.one_block:
            ids = np.pad(ids, (0, -(len(ids) + offset) % size), constant_values=config.mask_id)
        rate = (np.arange(len(ids)) >= start) * np.mean(ids[start:] == config.mask_id)
        return self._predict(ids, rate, masks - config.shifted, start)

    def block_log_probs(
        self,
        context_ids: Sequence[int] | Tensor,
        block_ids: Sequence[int] | Tensor,
        previous: Tensor | None = None,
        mask_rate: float | None = None,
    ) -> Tensor:
        """Return (block, vocabulary) for one noisy block after its clean context, with gradients.

        Args:
            previous: for self-conditioning, what this returned for the pass before. Under masking, only the
                rows of the masks are read.
            mask_rate: the time, for time conditioning. Under masking it is by default the share of masks.
        """
        config, block = self.config, self._row(block_ids, self.config.block_size)
        context = np.array(token_list("context_ids", context_ids, config), dtype=np.int64)
        ids, start = self._row(np.r_[context, block], config.length), len(context)
        if start % config.block_size and not (config.aligns_to_prompt or config.clean_causal):
            raise UserError(f"context_ids must be whole blocks of {config.block_size}, not {start} tokens.")
        if config.shifted and not start:
            raise UserError("This model predicts from the token before, so context_ids cannot be empty.")
        is_unknown = (block == config.mask_id) | (not self.process.absorbing)
        if mask_rate is None and config.time_conditioning and not self.process.absorbing:
            raise UserError(f"Under process={config.process} the ids do not show the time: give mask_rate.")
        time = is_unknown.mean() if mask_rate is None else checked("mask_rate", mask_rate, Share)
        rate = (np.arange(len(ids)) >= start) * (time if config.time_conditioning else 1.0)
        if previous is not None:
            if not config.self_conditioning:
                raise UserError("previous needs a model with algo.self_conditioning.")
            if (previous := torch.as_tensor(previous)).shape != (len(block), config.vocab_size):
                raise UserError(f"previous must have the shape ({len(block)}, {config.vocab_size}).")
            expected = self.network.expected_embedding(previous.to(self.device))
            expected = expected * torch.from_numpy(is_unknown[:, None]).to(self.device)
            previous = F.pad(expected, (0, 0, start, 0))[None]
        return self._predict(ids, rate, np.arange(start, len(ids)) - config.shifted, start, previous)

    def ar_log_probs(self, token_ids: Sequence[int] | Tensor) -> Tensor:
        """Return (tokens, vocabulary), where row i predicts token i + 1, with gradients."""
        if not self.config.is_causal:
            raise UserError(
                "ar_log_probs needs a causal model: algo=ar, algo=joint, or a pretrained one at block_size=1."
            )
        ids = self._row(token_ids, self.config.causal().length)
        return self._predict(ids, np.zeros(len(ids)), np.arange(len(ids)), len(ids))

    def draft_log_probs(self, token_ids: Sequence[int] | Tensor) -> Tensor:
        """Return a drafter's (drafts, vocabulary) for the tokens after the last id, with gradients.

        DSpark's bigram term follows the likeliest drafts.
        """
        if self.config.target is None:
            raise UserError("draft_log_probs needs a drafter, as model=drafter trains it.")
        ids = torch.from_numpy(self._row(token_ids, self.config.causal().length))
        return with_mask_column(draft_logits(self.network, ids), self.config.mask_id).log_softmax(-1)

    def _row(self, token_ids: Sequence[int] | Tensor, limit: int) -> np.ndarray:
        ids = token_list("input", token_ids, self.config)
        if not 0 < len(ids) <= limit:
            raise UserError(f"The model takes 1 to {limit} tokens, and got {len(ids)}.")
        return np.array(ids)

    def _predict(
        self, ids: np.ndarray, rate: np.ndarray, rows: np.ndarray, start: int, previous: Tensor | None = None
    ) -> Tensor:
        """Run one pass, in which a noisy block from `start` on sees just what it sees in training."""
        batch = PackedBatch.from_boundaries(torch.from_numpy(ids), torch.tensor([0, len(ids)]))
        starts_block = ((start - batch.position_ids) % self.config.clean_block == 0) & (
            batch.position_ids <= start
        )
        plan = self.network.sdpa_plan(
            AttentionLayout.from_batch(batch, self.config.block_size, [CLEAN], starts_block=starts_block)
        )
        tokens, positions = (x[None].to(self.device) for x in (batch.tokens, batch.position_ids))
        time, wanted = (torch.from_numpy(x).to(self.device) for x in (rate[None], rows))
        inputs = Inputs(
            tokens=tokens, positions=positions, mask_rate=time.float(), output_index=wanted, previous=previous
        )
        return self.network.head.log_probs(self.network(inputs, plan=plan).hidden[0])

    def score(
        self,
        texts: str | Sequence[str],
        estimator: Literal["mc", "exact", "orders", "path"] = "mc",
        *,
        seed: int = 1,
        num_draws: int = 8,
        num_orders: int = 8,
        order: OrderName = "leftmost",
        batch_size: int = 16,
    ) -> list[Score]:
        """Score each text as `mode=eval data.packing=documents` does. Dropout is off.

        `order` is that of `sampling=ordered`, for `path`.
        """
        chosen = EstimatorSettings(estimator=estimator, num_draws=num_draws, num_orders=num_orders).build(
            self.config, fixed_order("ordered", {"order": order})
        )
        rows, size = self._documents(texts), checked("batch_size", batch_size, Count)
        warn_of_fill(self.config)
        batches = (range(len(rows))[at : at + size] for at in range(0, len(rows), size))
        with evaluating(self.modules()):
            parts = [
                score_rows(self, rows, numbers, chosen, checked("seed", seed, Seed)) for numbers in batches
            ]
        scores = Scores.join(parts)
        scores = replace(scores, nll=None) if estimator == "mc" else scores
        return [Score(**line) for line in scores.by_owner(rows.units)]

    def loss(self, texts: str | Sequence[str] | PackedBatch, seed: int = 0) -> Tensor:
        """Return the training loss, with gradients.

        `seed` decides noise and dropout: give each step another.
        """
        self._require_weights()
        if not isinstance(texts, PackedBatch):
            rows = self._documents(texts)
            texts = rows.batch(range(len(rows)))
        if texts.max_seqlen > self.config.length:
            raise UserError(
                f"A segment of {texts.max_seqlen} tokens is past model.length={self.config.length}."
            )
        rngs = np.random.default_rng(checked("seed", seed, Seed)).spawn(len(texts.tokens) // texts.row_length)
        tokens, frozen = int((texts.roles == Role.TEXT).sum()), self._frozen_networks
        batch = self.objective.prepare_batch(texts, self.noise, rngs, tokens).to(self.device)
        device, mixed = self.device, self.dtype != torch.float32
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        with (
            torch.random.fork_rng([device] if on_gpu else []),
            torch.autocast(device.type, self.dtype, mixed),
        ):
            generator.manual_seed(seed)
            return run_objective(self.objective, self.network, batch, frozen)["loss"]

    def _documents(self, texts: str | Sequence[str]) -> PackedDataset:
        listed = checked("texts", [texts] if isinstance(texts, str) else list(texts), list[str])
        if not listed:
            raise UserError("texts is empty.")
        store = TokenStore.in_memory(self._encoder.encode(listed))
        return build_objective(replace(self.config, packing="documents")).pack(store, self.tokenizer)

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Move to `device`. Only the weights are cast, since rotary frequencies must keep their precision."""
        for parameter in self.to(device).parameters():
            parameter.data = parameter.data.to(dtype)
        return self

    def optimize_for_decoding(self) -> Self:
        """Convert the weights, in place, to decode faster. They cannot be trained or saved afterwards."""
        optimize_for_decoding(self.network)
        return self

    def _require_weights(self) -> None:
        if self.network.decodes_only:
            raise UserError("After optimize_for_decoding a model cannot be trained or saved. Load it again.")

    def weights(self) -> dict[str, Tensor]:
        """Return each parameter once, by name, and the buffers that a state dict would hold."""
        return {name: tensor.detach() for name, tensor in named_weights(self).items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder, which `load` and `checkpoint=` take. It replaces only a model."""
        self._require_weights()
        path, kind = Path(folder).expanduser().resolve(), BACKBONES[self.config.backbone]
        others = {file.name for file in path.glob("*")}.difference(OWN_FILES)
        if path.is_file() or others:
            raise UserError(
                f"Saving would replace {folder}, which is not just a model. Choose another folder."
            )
        if repr(type(self.backbone)) != repr(kind):  # By name, since a notebook's cell may have run again.
            raise UserError(
                f"A {type(self.backbone).__name__} would load again as a {kind.__name__}. "
                "Register it with bd3lm.register, and choose it with model.backbone."
            )
        # A loop of the user's own may have trained it on more than the record holds.
        record = (
            self._trained_on if self._trained_on is NO_RECORD else replace(self._trained_on, complete=False)
        )
        saved = Checkpoint(path, self.config, self.tokenizer, self.weights, trained_on=record)
        try:
            replace(saved, path=Path("It")).build_empty(Model, self.config, self.tokenizer)
        except UserError as error:
            raise UserError(
                f"This model would not load again. {error} Merge a peft adapter with merge_and_unload()."
            ) from None
        write_folder(saved, path)


def load(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    tokenizer: str | None = None,
    attn_backend: str = "auto",
    block_size: int | None = None,
    weights: Literal["ema", "live"] = "ema",
    algo: str | None = None,
    length: int | None = None,
    chat: bool | None = None,
    self_conditioning: bool | None = None,
    target: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a model folder, a run folder, a `.ckpt` file or a Hub id. No code from it is run.

    With an `algo`, it also converts a causal or masked LM of transformers.

    Args:
        device: `auto` is the GPU when there is one.
        dtype: `auto` is bfloat16 on a GPU that has it, and float32 elsewhere.
        tokenizer: a folder or Hub id, for a checkpoint that does not hold its own.
        block_size, algo, length, chat, self_conditioning: in place of the checkpoint's.
        target: the folder or Hub id of a drafter's target, if the drafter names none or that has moved.
        weights: `live` are those that the optimiser left, which only a `.ckpt` or a run folder has.
    """
    place, ema = resolve_device(device), checked("weights", weights, Literal["ema", "live"]) == "ema"
    shape = ModelOverrides(
        block_size=block_size, algo=algo, length=length, chat=chat, self_conditioning=self_conditioning
    )
    try:
        saved, resolved = find(checkpoint, tokenizer, ema, None if target is None else os.fspath(target))
        config = shape.applied(saved, 4 if saved.config.one_block else saved.config.block_size, learns=False)
    except NotACheckpoint:
        if algo is None or target is not None:
            raise
        saved = _converted(os.path.expanduser(checkpoint), shape)
        config, resolved = saved.config, saved.resolve_tokenizer(tokenizer)
    model = saved.build(Model, config, resolved, attn_backend, place, resolve_dtype(dtype, place))
    model._trained_on = saved.trained_on
    return model


def _converted(name: str, shape: ModelOverrides) -> Checkpoint:
    """Convert a transformers model as `model=pretrained` does, but for a longer default length."""
    facts, size = lm.describe(name), shape.block_size or 4
    facts["length"] = shape.length or min(facts["length"], Family.length) // size * size
    saved = lm.converted(name, shape.new(**facts, block_size=size))
    if shape.block_size not in (None, saved.config.block_size):
        raise UserError(f"block_size={size} cannot go with algo={shape.algo}. Leave it out.")
    tokenizer, packing = saved.resolve_tokenizer(), OBJECTIVES[saved.config.algo].default_packing
    config = replace(saved.config, packing=packing, row_specials=tokenizer.bos_id != tokenizer.eos_id)
    return replace(saved, config=config)
