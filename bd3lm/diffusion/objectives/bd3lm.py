"""The BD3-LM objective, from which all others derive.

    loss = sum over blocks b and their masked tokens i of  weight(b) * -log p(x_i | noisy b, clean blocks < b)

One training pass goes: `prepare_batch` (on the host) -> `forward` (on the device) -> `loss`.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from bd3lm.data.batch import PackedBatch
from bd3lm.data.packing import DocumentDataset, PackedDataset, WrappedDataset
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.noise.base import Noise
from bd3lm.diffusion.processes.base import Process, build_process
from bd3lm.diffusion.self_conditioning import with_previous_pass
from bd3lm.diffusion.streams import NoisedBatch, Stream, Targets, noisy_stream, token_costs
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.experts import EXPERT_LOAD
from bd3lm.models.head import Head
from bd3lm.models.network import Network, Output
from bd3lm.registry import Registry, register
from bd3lm.settings import Settings

log = logging.getLogger(__name__)

# Keys of a `generation_config.json` with which transformers changes the logits, and which we do not have.
_UNAPPLIED = (
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "min_p"),
)


class Objective(Settings):
    """Autoregressive across blocks, and diffusion within each (Arriola et al., 2025).

    The fields of a subclass are its `algo.*` keys.

    Attributes:
        always_shifted: token i is predicted from position i - 1, whatever the backbone.
        clean_causal: a clean token sees only the tokens up to itself, and predicts the next.
        learns_length: with `documents` packing, the model learns where a text ends.
        predicts_visible: the model learns to predict a token that is not masked too, so it can correct one.
        refines: it trains on from a `checkpoint=`, whose block size and packing it keeps.
    """

    section = "algo"
    always_shifted: ClassVar[bool] = False
    clean_causal: ClassVar[bool] = False
    learns_length: ClassVar[bool] = True
    predicts_visible: ClassVar[bool] = False
    refines: ClassVar[bool] = False
    default_packing: ClassVar[Literal["documents", "wrap"]] = "documents"

    config: InstanceOf[ModelConfig] = Field(exclude=True, repr=False)

    @functools.cached_property
    def _process(self) -> Process:
        return build_process(self.config)

    # The loss.

    def prepare_batch(
        self,
        batch: PackedBatch,
        noise: Noise,
        rngs: Sequence[np.random.Generator],
        total_tokens: int,
        quantiles: Sequence[np.ndarray] = (),
    ) -> NoisedBatch:
        """Draw the noise for a batch, and return the inputs of its pass. Each row has its own generator."""
        blocks = Blocks(batch, self.config)
        if self.config.aligns_to_prompt:  # The quantiles are for blocks that align to the segment's start.
            quantiles = ()
        streams = self.streams(blocks, blocks.draw(noise, rngs, quantiles), rngs)
        return NoisedBatch.from_streams(blocks, streams, total_tokens)

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        """Return the copies of the rows that the network runs: the clean one, and then the noisy ones."""
        config, streams = self.config, []
        if not config.one_block:  # With one block there is no earlier text to see.
            ones = np.ones(len(blocks.tokens))
            scored, zeros = blocks.predicted_from_clean, np.zeros_like(ones)
            streams.append(
                Stream(blocks.tokens, scored, weight=ones, rate=zeros, shifted=config.shifted, clean=True)
            )
        if config.has_noise:
            streams += [noisy_stream(blocks, self._process, each, rngs) for each in (draw, draw.rest) if each]
        return streams

    def frozen_networks(self, load: Callable[..., Network]) -> dict[str, Network]:
        """Return networks that are not trained, such as a teacher, by name. `forward` gets each as a keyword.

        `load(checkpoint)` loads a network, and `load()` gives the weights that the run started from.
        Only training and `Model.loss` call this.
        """
        return {}

    def renewed_at(self, step: int) -> Collection[str]:
        """Name the frozen networks, of those from `load()`, that take the live weights after `step` steps."""
        return ()

    def forward(self, network: Network, batch: NoisedBatch, **frozen: Network) -> dict[str, Tensor]:
        """Run the network, and return scalars. The entry `loss` is minimised, and every entry is logged."""
        return self.loss(network.head, network(batch).hidden, batch.targets)

    def loss(self, head: Head, hidden: Sequence[Tensor], streams: Sequence[Targets]) -> dict[str, Tensor]:
        """Sum weight * cost over the scored tokens. Both lists have an item for each stream."""
        states = torch.cat(list(hidden))  # (n, hidden size)
        targets = Targets(*map(torch.cat, zip(*streams, strict=True)))  # (n,) each
        if self._process.absorbing:  # Under masking, the cost is the cross-entropy.
            return {"loss": head.loss(states, targets.clean, targets.weight)}
        return {"loss": (targets.weight * self.costs(head, states, targets)).sum()}

    def costs(self, head: Head, hidden: Tensor, targets: Targets) -> Tensor:
        """Return each scored token's cost before its weight, (n,). Under masking it is -log p."""
        return token_costs(head, self._process, hidden, targets)

    # How text is packed into rows for it.

    @staticmethod
    def resolve_block_size(requested: int, length: int) -> int:
        """Return the block size that this objective uses when the user's `block_size` is `requested`."""
        return requested

    def eos_multiple(self, has_prompts: bool) -> int:
        """A document's last segment is padded with EOS to a multiple of this."""
        return self.config.block_size

    def extra_eos(self) -> int:
        """Return a fixed number of EOS to append, up to the row's end. At 0, `eos_multiple` decides."""
        return self.config.block_size - 1 if self.config.aligns_to_prompt else 0

    def pack(self, store: TokenStore, tokenizer: Tokenizer) -> PackedDataset:
        config = self.config
        common = store, config.length, tokenizer.bos_id, tokenizer.eos_id
        if config.packing == "wrap":
            return WrappedDataset(*common, config.separator, config.row_specials)
        fill = self.eos_multiple(has_prompts=store.has_prompts)
        # A conversation's answers can be one segment only if the block boundaries do not depend on the
        # prompt, and no prompt is dropped.
        has_fixed_blocks = fill % config.block_size == 0 and not config.aligns_to_prompt
        joins_turns = has_fixed_blocks and not config.prompt_dropout
        return DocumentDataset(*common, fill, self.extra_eos(), joins_turns)

    # Its defaults and its limits.

    def for_network(self) -> "Objective":
        """Return the objective to use for the network that `config` describes."""
        return self

    def default_noise(self, has_prompts: bool) -> str:
        """Resolve `noise=auto`. Each choice is unbiased, and so trains on all states that sampling visits."""
        config = self.config
        if config.time_conditioning or not self._process.absorbing:
            return "loglinear"
        is_dit_on_plain_text = not (
            BACKBONES[config.backbone].pretrained or has_prompts or config.clean_causal
        )
        # That is where complementary masks were measured to win at equal compute (docs/results.md).
        return (
            "complementary" if is_dit_on_plain_text and 16 <= config.block_size < config.length else "count"
        )

    def check_training(self) -> None:
        """Raise `UserError` if the config's noise or data settings cannot be trained with."""

    def conclude(self, steps: int) -> dict[str, Any]:
        """Return further entries for the `metrics.json` of a run that has ended after so many steps."""
        return {}

    # How it is sampled. Whatever a drafter has learned from, the samples are to be its frozen model's own.

    def default_rule(self) -> str | None:
        """Return the reveal rule to use if the user names none."""
        if self.config.drafter is None:
            return None
        return "self_speculative" if self.config.has_noise else "ar"

    def sampling_defaults(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return `SamplingParams` values for the keys that the user leaves out, or at `auto`."""
        if not self.config.base_is_frozen:
            return {}
        penalty = float(tokenizer.generation_settings().get("repetition_penalty") or 1)
        return {"var_length": True, "entropy_threshold": 0.0, "repetition_penalty": penalty}

    def warn_before_sampling(self, tokenizer: Tokenizer, from_ar_stream: bool) -> None:
        """Log what a user should know about the samples."""
        if not self.config.base_is_frozen:
            return
        if not from_ar_stream:
            log.warning(
                "This draws from the drafter. For the model's own text, use sampling=self_speculative."
            )
        if keys := ", ".join(filter(tokenizer.generation_settings().get, _UNAPPLIED)):
            log.warning("The frozen model's generation_config.json has %s, which is not applied.", keys)


OBJECTIVES: Registry[Objective] = Registry("algo", Objective)
register("bd3lm")(Objective)


def build_objective(config: ModelConfig) -> Objective:
    return OBJECTIVES.options(config.algo, config.algo_options, config=config).for_network()


def check_nothing_else_learns(objective: Objective) -> None:
    """After a backward pass, refuse weights that the objective holds: no optimiser would train them."""
    for name, value in (vars(objective) | (objective.__pydantic_private__ or {})).items():
        tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
        if any(isinstance(x, torch.nn.Parameter) and x.grad is not None for x in tensors):
            raise UserError(
                f"{type(objective).__name__}.{name} gets gradients, but only the network is trained. "
                "Make it a part of a backbone of your own, or freeze it with requires_grad_(False)."
            )


def run_objective(
    objective: Objective, network: Network, batch: NoisedBatch, frozen: Mapping[str, Network]
) -> dict[str, Tensor]:
    """Call `forward`, check what it returns, and add the backbone's own losses, such as a router's.

    Each of those is averaged over the passes that have gradients, and left to `forward` if that returns it.
    """
    aux: dict[str, list[Tensor]] = defaultdict(list)
    wants_gradients = torch.is_grad_enabled()

    def collect(module: Network, inputs: object, output: Output) -> None:
        if torch.is_grad_enabled() == wants_gradients:
            for name, value in output.aux.items():
                aux[name].append(value)

    if network.config.self_conditioning:
        batch = with_previous_pass(network, batch, objective._process)
    with network.register_forward_hook(collect):
        entries = objective.forward(network, batch, **frozen)
    is_valid = isinstance(entries, dict) and all(torch.is_tensor(x) and x.ndim == 0 for x in entries.values())
    if not (is_valid and "loss" in entries):
        raise UserError(
            f'{type(objective).__name__} must return a dict of scalar tensors, with "loss" among them.'
        )
    if "loss" in aux:
        raise UserError('The backbone calls a loss of its own "loss". Give it another name.')
    added = {
        name: batch.token_fraction * torch.stack(aux[name]).mean(0) for name in aux if name not in entries
    }
    losses = (value for name, value in added.items() if name != EXPERT_LOAD)
    return entries | added | {"loss": sum(losses, entries["loss"])}
