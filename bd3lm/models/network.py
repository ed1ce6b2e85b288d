"""The network. Training, scoring, embedding and decoding all call it."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bd3lm.errors import UserError
from bd3lm.models.attention.backends import Backend, Task, choose_backend, plan_class
from bd3lm.models.attention.sdpa import TiledSDPA
from bd3lm.models.attention_mask import AttentionLayout, AttentionPlan, with_window
from bd3lm.models.backbones.base import Backbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.flops import PassSize, visible_pairs
from bd3lm.models.head import Head
from bd3lm.models.kv_cache import Cache
from bd3lm.settings import checked


@dataclass(kw_only=True)
class Inputs:
    """What one forward pass takes. The first three are (rows, seq), with the streams side by side.

    Attributes:
        mask_rate: each token's time, which is 0 in the clean stream.
        layout: the coordinates that the attention mask is built from. It is unused if a `plan` is given.
        n_outputs: only this many positions at the end of each row are used. None means all.
        output_index: (n,) the positions to return, in the flattened (rows, n_outputs). None means all.
        outputs_per_stream: how many of the `output_index` each stream has. None makes them one group.
        n_padded: how many of the `output_index` are only padding.
        previous: (rows, seq, hidden size) for self-conditioning: each unknown token's `expected_embedding`
            under the previous pass, and zeros elsewhere.
        is_real: (rows, seq) false at the padding. With it, a mixture of experts reports on its routers.
    """

    tokens: Tensor
    positions: Tensor
    mask_rate: Tensor | None = None
    layout: AttentionLayout | None = None
    n_outputs: int | None = None
    output_index: Tensor | None = None
    outputs_per_stream: list[int] | None = None
    n_padded: int = 0
    previous: Tensor | None = None
    is_real: Tensor | None = None


class Output(NamedTuple):
    """What one forward pass returns.

    Attributes:
        hidden: for each stream, (n, hidden size): the states that predict its scored tokens.
        features: (rows, seq, layers * hidden size): the states after the layers that were asked for.
        aux: losses of the backbone's own, such as a router's. Each is a mean over the pass. The entry
            `expert_load`, (layers, experts), is no loss, and is only logged.
    """

    hidden: list[Tensor]
    features: Tensor | None
    aux: dict[str, Tensor]


class Network(nn.Module):
    """The weights: a backbone with its head, and the choice of an attention back end. It keeps no cache.

    Attributes:
        compiled: whether the layers are compiled for training, and so need the same shapes in every batch.
        decodes_only: whether the weights have been converted for decoding, and cannot be trained or saved.
    """

    def __init__(self, config: ModelConfig, backbone: Backbone, attn_backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        self.attn_backend: str = checked("model.attn_backend", attn_backend, Backend)
        self.compiled = self.decodes_only = False
        if config.router_loss_weight is not None and not (backbone.has_router_loss or config.base_is_frozen):
            raise UserError("model.router_loss_weight is for training a mixture of experts. Leave it out.")
        if config.self_conditioning and not (
            hasattr(backbone, "self_conditioning")
            and "previous" in inspect.signature(backbone.forward).parameters
        ):
            raise UserError(
                f"model.backbone={config.backbone} does not take a previous pass: "
                "set algo.self_conditioning=false."
            )

    @property
    def head(self) -> Head:
        head = self.backbone.head
        return replace(head, compiles=True) if self.compiled and type(head) is Head else head

    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.parameters() if not x.is_meta), torch.device("meta"))

    @property
    def dtype(self) -> torch.dtype:
        """The type that attention runs in: autocast's, or else that of the weights."""
        kind = self.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if autocast else next(self.parameters()).dtype

    def as_frozen(self) -> "Network":
        """Make it a teacher. It ignores a batch's `previous`, which is the student's prediction."""
        self.config = replace(self.config, self_conditioning=False)
        return self.requires_grad_(False).eval()

    def expected_embedding(self, logits: Tensor) -> Tensor:
        """Map (..., vocabulary) to the mean of the tokens' embeddings under that prediction."""
        table = self.backbone.embedding_table.detach()
        return (logits.softmax(-1)[..., : len(table)].to(table.dtype) @ table).to(table.dtype)

    def backend_for(self, task: Task, pattern: str) -> str:
        pattern = "window" if self.backbone.window else pattern
        head_dims = frozenset(size for _, size in self.backbone.cache_shapes())
        return choose_backend(self.attn_backend, task, pattern, self.device, self.dtype, head_dims)

    def plan(self, layout: AttentionLayout, n_outputs: int | None = None) -> AttentionPlan:
        """Build the attention back end's form of the mask."""
        backend = self.backend_for("training" if torch.is_grad_enabled() else "scoring", layout.pattern)
        return self._plan(plan_class(backend, self.compiled), layout, n_outputs or layout.seq_len)

    def sdpa_plan(self, layout: AttentionLayout) -> AttentionPlan:
        """Build a plan for a pass of any width and pattern, which only SDPA serves well."""
        return self._plan(TiledSDPA, layout, layout.seq_len)

    def _plan(self, kind: Any, layout: AttentionLayout, n_outputs: int) -> AttentionPlan:
        return with_window(
            lambda window: kind(replace(layout, window=window), n_outputs, self.device), self.backbone.window
        )

    def forward(
        self,
        batch: Inputs,
        *,
        layers: Sequence[int] = (),
        plan: AttentionPlan | None = None,
        cache: Cache | None = None,
        **inputs: Any,
    ) -> Output:
        """Run the backbone once. `head` turns the hidden states into log-probabilities.

        Args:
            layers: the numbers of the layers whose outputs are wanted as `features`.
            plan, cache: for decoding and scoring, which use one plan for several passes.
            inputs: further keywords for a backbone that takes them.
        """
        if not isinstance(batch, Inputs):
            raise UserError("A network takes a whole batch. For token ids, call the model.")
        if plan is None:
            assert batch.layout is not None
            plan = self.plan(batch.layout, None if layers else batch.n_outputs)
        mask_rate = batch.mask_rate if self.config.takes_mask_rate else None
        if self.config.self_conditioning and batch.previous is not None:
            inputs["previous"] = batch.previous
        if self.backbone.has_router_loss and batch.is_real is not None:
            inputs["is_real"] = batch.is_real
        # The last layer computes only the positions that are used, unless it is compiled or recorded.
        selects_afterwards = self.compiled or bool(layers)
        arguments = batch.tokens, batch.positions, plan, mask_rate, cache
        recording: Any = _recording(self.backbone, layers) if layers else contextlib.nullcontext()
        with recording as outputs:
            result = self.backbone(*arguments, None if selects_afterwards else batch.output_index, **inputs)
        hidden, aux = result if isinstance(result, tuple) else (result, {})
        if selects_afterwards:
            if batch.n_outputs is not None:
                hidden = hidden.unflatten(0, (len(batch.tokens), -1))[:, -batch.n_outputs :].flatten(0, 1)
            hidden = hidden if batch.output_index is None else hidden[batch.output_index]
        features = None
        if layers:
            features = torch.cat([outputs[number].reshape(*batch.tokens.shape, -1) for number in layers], -1)
        sizes = batch.outputs_per_stream
        return Output([hidden] if sizes is None else list(hidden.split(sizes)), features, aux)

    def flops(self, batch: Inputs, output: Output) -> int:
        """Count the pass that gave `output`, with the head, and with its backward pass if it has one."""
        (rows, seq), layout = batch.tokens.shape, batch.layout
        window, pairs = self.backbone.window, visible_pairs(layout, seq) if layout else 0
        size = PassSize(
            tokens=rows * seq,
            outputs=sum(map(len, output.hidden)) - batch.n_padded,
            context=rows * (layout.seq_len - seq) if layout else 0,
            pairs=pairs,
            sliding_pairs=visible_pairs(layout, seq, window) if layout and window else pairs,
            learns=output.hidden[0].requires_grad,
        )
        total = self.backbone.flops(size)
        if self.config.self_conditioning and batch.previous is not None:
            total += size.products(self.backbone.self_conditioning, size.tokens)
            total += 2 * size.outputs * self.backbone.embedding_table.numel()  # The expected embeddings.
        return total


@contextlib.contextmanager
def _recording(backbone: Backbone, wanted: Sequence[int]) -> Iterator[list[Tensor]]:
    """Collect the output of each layer, in the order in which they run."""
    count, outputs = len(backbone.layers), list[Tensor]()
    if absent := [number for number in wanted if not -count <= number < count]:
        raise UserError(f"There is no layer {absent[0]}: this network has {count}, counted from 0.")

    def record(layer: nn.Module, inputs: object, output: Any) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for layer in dict.fromkeys(backbone.layers):
            hooks.enter_context(layer.register_forward_hook(record))
        yield outputs


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn dropout off for a while, and then leave each module in the mode that it had."""
    training = [module for module in modules if module.training]
    for module in training:
        vars(module)["training"] = False  # `Module.__setattr__` is too slow to run around each pass.
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
