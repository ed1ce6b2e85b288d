"""An adapter for lm-evaluation-harness. `python -m bd3lm.harness` is its command line."""

import inspect
import logging
import os
import zlib
from collections import abc, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from bd3lm import ranks
from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.loading import find
from bd3lm.checkpoints.overrides import ModelOverrides
from bd3lm.data.documents import Conversation
from bd3lm.data.encoder import Encoder
from bd3lm.data.tokenizer import Tokenizer, common_prefix_length
from bd3lm.diffusion.likelihood import MAX_EXACT_TOKENS, EstimatorSettings
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import UserError, not_one_of
from bd3lm.evaluation.continuations import Tokens, score_continuations
from bd3lm.imports import import_all
from bd3lm.model import Model
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.devices import resolve_device, resolve_dtype
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.requests import RequestBuilder
from bd3lm.samplers.rules.base import RULES
from bd3lm.samplers.rules.ordered import OrderName, fixed_order
from bd3lm.samplers.sampler import make_sequences
from bd3lm.samplers.sequence import Sequence
from bd3lm.settings import Count, checked

log = logging.getLogger(__name__)
_Start = tuple[Checkpoint, ModelConfig, Tokenizer]
# Generation settings that we lack, each with the value at which it changes nothing.
_NEUTRAL = {
    **dict.fromkeys(
        ["num_beams", "num_return_sequences", "n", "length_penalty", "typical_p", "use_cache"], 1
    ),
    **dict.fromkeys(["min_p", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "min_tokens", "early_stopping"], 0),
}


@register_model("bd3lm")
class BD3LMHarness(TemplateLM):
    """Takes a `checkpoint`, or a `pretrained` causal LM that is converted untrained at `block_size`.

    Args:
        estimator: `auto` is `exact` where that is affordable, then `orders`, and `mc` with time.
        draws: the orders or noise draws of the random estimators.
        add_bos: start contexts with BOS. By default, as transformers would for a pretrained
            backbone, and always for ours.
        sampling: the reveal rule of `generate_until`. With one of the AR stream's, that stream scores too.
            By default the model's own, the one that uses its drafter, and otherwise `bd3lm`.
        window, order: those `sampling.*` keys. `path` follows the order too.
        block_size, algo: in place of the checkpoint's.
        imports: the files or modules of the user's own parts, with semicolons between them.
        max_length: in place of the model's length. A pretrained backbone reaches as far as it did before.
        enable_thinking, chat_template_args: variables of the chat template.
        think_end_token: a text or an id. Only what is generated after its last occurrence is the answer.
        trust_remote_code: the harness passes it on for its data sets. No code of a model is ever run.
    """

    def __init__(
        self,
        checkpoint: str | None = None,
        pretrained: str | None = None,
        block_size: int | None = None,
        tokenizer: str | None = None,
        device: str = "auto",
        dtype: str = "float32",
        batch_size: int | str = 8,
        max_batch_size: int | None = None,
        estimator: Literal["auto", "mc", "exact", "orders", "path"] = "auto",
        draws: int = 8,
        add_bos: bool | None = None,
        sampling: str | None = None,
        seed: int = 0,
        imports: str = "",
        max_length: int | None = None,
        trust_remote_code: bool = False,
        algo: str | None = None,
        window: int | None = None,
        order: OrderName | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if unknown:
            known = [name for name in inspect.signature(BD3LMHarness).parameters if name != "unknown"]
            raise not_one_of("model_args", min(unknown), known)
        if enable_thinking and think_end_token is None:
            raise UserError(
                "enable_thinking=True needs think_end_token, to tell the answer from the thinking."
            )
        self._template_options = dict(chat_template_args or {})
        self._template_options |= {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        import_all([name for name in imports.split(";") if name])
        if (checkpoint is None) == (pretrained is None):
            raise UserError("Give checkpoint=, or else pretrained= with a block_size.")
        # The harness asks for cuda:0 unless told otherwise, whatever the machine has.
        self._device = resolve_device("auto" if device == "cuda:0" else device)
        if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            ranks.join(on_gpu=self._device.type == "cuda")
            self._device = resolve_device(self._device.type)
        self._rank, self._world_size = ranks.rank(), ranks.world_size()
        checked("max_length", max_length, Count | None)
        overrides = ModelOverrides(block_size=block_size, algo=algo)
        start = (
            _checkpoint(checkpoint, tokenizer, overrides, max_length)
            if checkpoint
            else _convert(str(pretrained), overrides)
        )
        saved, config, resolved = start
        precision = resolve_dtype(dtype, self._device)
        # Each batch has its own width, and flex attention would compile for each.
        self.model = saved.build(Model, config, resolved, "sdpa", self._device, precision)
        self.batch_size = (max_batch_size or 8) if str(batch_size).startswith("auto") else int(batch_size)
        checked("batch_size", self.batch_size, Count)
        self._tokenizer, self._scorer = resolved, self.model
        self._explicit_keys = {
            key: value for key, value in {"reveal": sampling, "window": window}.items() if value
        }
        self._explicit_keys |= (
            {"order": order} if order and (sampling == "ordered" or estimator != "path") else {}
        )
        sampling = self._sampling({}).reveal
        if RULES[sampling].causal:
            RULES[sampling]().resolve(config)
            config = config.causal()
            self._scorer = Model(config, self._tokenizer, "sdpa", self.model.backbone)
        self._encoder = Encoder(self._tokenizer, config.parse_special)
        self._seed, self._think_end = seed, None if think_end_token is None else str(think_end_token)
        if self._think_end and self._think_end.isdigit():
            self._think_end = self._tokenizer.decode([int(self._think_end)])
        if not is_absorbing(config):
            raise UserError(f"The harness scores through masks, so it cannot serve process={config.process}.")
        if estimator == "auto":
            affordable = config.maskable <= MAX_EXACT_TOKENS
            only_mc = config.time_conditioning or config.self_conditioning
            estimator = "mc" if only_mc else "exact" if affordable else "orders"
        self._estimator = EstimatorSettings(estimator=estimator, num_draws=draws, num_orders=draws).build(
            config, fixed_order("ordered", {"order": order or "leftmost"})
        )
        usual = not self.model.backbone.pretrained or self._tokenizer.adds_bos
        usual = config.sampler.get("inject_bos", usual)
        self._add_bos, self._templated = usual if add_bos is None else add_bos, False
        if (max_length or 0) > config.length:
            raise UserError(
                f"max_length={max_length} is past the {config.length} tokens that this model sees."
            )
        # The harness counts inputs, and only next-token prediction scores a token that is no input.
        self.max_length = min(max_length or config.length, config.length - config.has_noise)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(ranks.gather(tensor.cpu()))

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any] | None:
        gathered = ranks.gather(obj)
        return gathered if self.rank == dst else None

    def barrier(self) -> None:
        ranks.barrier()

    @property
    def tokenizer_name(self) -> str:
        template = f"{self._template}{self._template_options or ''}"
        return f"bd3lm-{self._tokenizer.fingerprint()}-{zlib.crc32(template.encode()):08x}"

    @property
    def _template(self) -> str:
        return self._encoder.chat.template()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UserError("--apply_chat_template takes no name here: the model's own template is used.")
        self._templated = chat_template
        return self._template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, Any]], add_generation_prompt: bool = True
    ) -> str:
        self._templated = True
        return self._encoder.rendered(
            Conversation(chat_history, (), self._template_options), leave_open=not add_generation_prompt
        )

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> Tokens:
        bos = self._add_bos if add_special_tokens is None else add_special_tokens
        if self._templated and add_special_tokens is None:  # The template's markers are tokens, BOS included.
            return self._encoder.parsed(string)
        return ([self.prefix_token_id] if bos else []) + self._encoder.encode([string])[0]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """A token that spans both is scored. The harness would give it to the context, where it is free."""
        whole, given = self.tok_encode(context + continuation), self.tok_encode(context.rstrip())
        shared = common_prefix_length(whole, given)
        return whole[:shared], whole[shared:]

    def _warn_of_cuts(self, lengths: abc.Sequence[int], room: int) -> None:
        if cut := [length - room for length in lengths if length > room]:
            log.warning(
                f"{len(cut)} of {len(lengths)} contexts lose their start, few-shot examples first, to fit "
                f"max_length={self.max_length}. max_length={self.max_length + max(cut) + 1} would keep them."
            )

    def _loglikelihood_tokens(
        self, requests: abc.Sequence[tuple[Any, Tokens, Tokens]], **unused: Any
    ) -> list[tuple[float, bool]]:
        pairs, results = [(context, continuation) for _, context, continuation in requests], {}
        self._warn_of_cuts([len(context) + len(rest) - 1 for context, rest in pairs], self.max_length)
        for number, result in self._score(pairs, greedy=True):
            results[number] = result
            self.cache_hook.add_partial("loglikelihood", requests[number][0], result)
        return [results[number] for number in range(len(pairs))]

    def loglikelihood_rolling(self, requests: abc.Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        # For a pretrained backbone the harness's own back end repeats BOS here, if the tokenizer adds one.
        repeats = self._add_bos and self.model.backbone.pretrained
        totals = []
        for at in range(0, len(requests), self.batch_size):
            texts = [request.args[0] for request in requests[at : at + self.batch_size]]
            windows = [
                (number, make_disjoint_window(window))
                for number, text in enumerate(texts)
                for window in get_rolling_token_windows(
                    self.tok_encode(text, repeats), self.prefix_token_id, self.max_length, 1
                )
            ]
            scores = dict(self._score([pair for _, pair in windows], greedy=False))
            for number, text in enumerate(texts):
                totals.append(sum(scores[n][0] for n, (owner, _) in enumerate(windows) if owner == number))
                self.cache_hook.add_partial("loglikelihood_rolling", (text,), totals[-1])
        return totals

    def _score(
        self, pairs: abc.Sequence[tuple[Tokens, Tokens]], greedy: bool
    ) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Cut each context to fit, as the harness's own back ends do, and score the pairs."""
        if (longest := max((len(rest) for _, rest in pairs), default=0)) > self.max_length:
            raise UserError(f"A continuation of {longest} tokens is past the model's {self.max_length}.")
        cut = [
            ((context or [self.prefix_token_id])[len(rest) - self.max_length - 1 :], rest)
            for context, rest in pairs
        ]
        return score_continuations(self._scorer, cut, self._estimator, self._seed, self.batch_size, greedy)

    def generate_until(self, requests: abc.Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups = defaultdict(list)
        for number, request in enumerate(requests):
            groups[repr(request.args[1])].append(number)
        texts: dict[int, str] = {}
        for numbers in groups.values():
            options = normalize_gen_kwargs(requests[numbers[0]].args[1])
            for index, text in self._generate([requests[n].args[0] for n in numbers], options):
                texts[numbers[index]] = text
                self.cache_hook.add_partial("generate_until", requests[numbers[index]].args, text)
        return [texts[number] for number in range(len(requests))]

    def _sampling(self, options: dict[str, Any]) -> SamplerSettings:
        """Return the model's own rule, unless another was named, with the task's filters."""
        settings: dict[str, Any] = self._explicit_keys | {
            "temperature": options.get("temperature", 0.0),
            "top_k": top_k if (top_k := options.get("top_k") or 0) > 0 else None,  # vLLM's "off" is -1.
            "p_nucleus": options.get("top_p") or 1.0,
            "repetition_penalty": options.get("repetition_penalty") or "auto",
            "var_length": True,
            "entropy_threshold": 0,
        }
        sampling = SamplerSettings.from_keywords(settings | {"batch_size": self.batch_size})
        return sampling.with_model_defaults(self.model.config, self.model.tokenizer, settings)

    def _generate(self, contexts: abc.Sequence[str], options: dict[str, Any]) -> Iterator[tuple[int, str]]:
        known = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
        for key in sorted(options.keys() - known):
            if options[key] is not None and options[key] != _NEUTRAL.get(key):
                raise UserError(f"The task's generation setting {key}={options[key]} is not supported.")
        new, stops = options["max_gen_toks"], [stop for stop in options["until"] if stop]
        # Cut as the harness's own back ends do. Where that would leave nothing, the window slides.
        room = max(self.max_length - new, 0)
        encoded = [self.tok_encode(context) or [self.prefix_token_id] for context in contexts]
        self._warn_of_cuts([len(ids) + new for ids in encoded], room + new if room else self.max_length)
        # Thinking may hold a stop string, so with it they count only once the text is finished.
        changes = {"max_new_tokens": new, "stop": None if self._think_end else stops}
        changes["seed"] = self._seed * self.world_size + self.rank
        sampling = self._sampling(options).for_count(len(encoded)).model_copy(update=changes)
        builder = RequestBuilder(sampling, self.model.config, self._tokenizer)
        engine = Engine(self.model, sampling)
        requests = [builder.from_ids("", ids[-room:], [], self._templated) for ids in encoded]
        engine.warn_about(requests)
        for event in engine.run(make_sequences(sampling, requests)):
            if isinstance(event, Sequence) and event.stop_reason is not None:
                yield event.index, self._answer(event.continuation, stops)

    def _answer(self, ids: Tokens, stops: abc.Sequence[str]) -> str:
        """Return what follows the thinking, up to the first stop, without special tokens."""
        backend = self._tokenizer.backend

        def position_of(text: str | None) -> list[int]:
            token = backend.token_to_id(text or "")
            return [
                at for at, each in enumerate(ids) if each == token and each in self._tokenizer.special_ids
            ]

        # Special tokens are left out of the text, so those that mark something are looked for among the ids.
        start = max(position_of(self._think_end), default=-1) + 1
        end = min((at for stop in stops for at in position_of(stop) if at >= start), default=len(ids))
        text = backend.decode(ids[start:end], skip_special_tokens=True)
        if self._think_end:
            text = text.split(self._think_end)[-1].lstrip()
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _checkpoint(
    name: str, tokenizer: str | None, overrides: ModelOverrides, max_length: int | None
) -> _Start:
    saved, resolved = find(name, tokenizer)
    config = overrides.applied(saved, 4 if saved.config.one_block else saved.config.block_size, learns=False)
    if max_length is not None and max_length > config.length:
        if not BACKBONES[config.backbone].pretrained:
            log.warning(
                "max_length=%d is past the %d tokens that the model has learned.", max_length, config.length
            )
        length = max_length if config.one_block else max_length + -max_length % config.block_size
        config = ModelOverrides(length=length).applied(
            replace(saved, config=config, assumed=()), config.block_size, False
        )
    return saved, config, resolved


def _convert(name: str, overrides: ModelOverrides) -> _Start:
    if overrides.algo is not None:
        raise UserError("algo= goes with checkpoint=.")
    facts, size = lm.describe(name), overrides.block_size or 1
    if not facts["shifted"]:
        raise UserError(
            f"{name} is an encoder. Convert it with mode=train or bd3lm.load, and give that as checkpoint=."
        )
    config = ModelConfig(block_size=size, length=facts.pop("length") // size * size, **facts)
    saved = lm.converted(name, config)
    return saved, saved.config, saved.resolve_tokenizer()


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
