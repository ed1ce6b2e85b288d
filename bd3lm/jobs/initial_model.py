"""Which model a job means: a checkpoint with the user's changes, a pretrained transformer, or a new one."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field

from bd3lm.checkpoints import targets
from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.frozen import find_frozen
from bd3lm.checkpoints.history import History
from bd3lm.checkpoints.loading import find, newest_run
from bd3lm.checkpoints.overrides import SIZES, ModelOverrides
from bd3lm.checkpoints.training_state import latest_state, read_metadata
from bd3lm.data.corpus import Corpus
from bd3lm.data.encoder import Encoder
from bd3lm.data.record import NO_RECORD, TrainingRecord
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.compatibility import with_all_options
from bd3lm.diffusion.objectives.bd3lm import OBJECTIVES, Objective
from bd3lm.errors import UserError
from bd3lm.jobs.job import Job
from bd3lm.model import Model
from bd3lm.models.attention.backends import Backend, Task, choose_backend
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.lora import LoRA
from bd3lm.models.network import Network
from bd3lm.models.weights import WeightLoader
from bd3lm.settings import AutoFlag, Name, Seed, Settings, checked

log = logging.getLogger(__name__)

_ON_CAUSAL_LM = "pretrained", "drafter"


class ModelSource(Settings):
    """Where the weights and the tokenizer come from."""

    section = "model"
    config_keys: ClassVar = {
        "checkpoint": "checkpoint",
        "seed": "seed",
        "tokenizer": "data.tokenizer",
        "vocab_size": "data.vocab_size",
        "bos_as_eos": "data.bos_as_eos",
    }

    checkpoint: Name | None
    name: Name
    name_or_path: Name | None
    attn_backend: Backend
    seed: Seed
    tokenizer: Name
    vocab_size: int | None
    bos_as_eos: bool

    def model_post_init(self, context: Any) -> None:
        if self.tokenizer == "bpe":
            checked("data.vocab_size", self.vocab_size, Annotated[int, Field(ge=257, le=2**20)])
        if self.checkpoint == "":
            raise UserError("This run needs checkpoint= to name a model folder, a run or a .ckpt.")
        if self.checkpoint is None and self.name_or_path is not None and self.name not in _ON_CAUSAL_LM:
            raise UserError("model.name_or_path goes with model=pretrained or model=drafter.")
        if self.checkpoint is None and self.name_or_path is None and self.name in _ON_CAUSAL_LM:
            raise UserError(
                f"model={self.name} needs model.name_or_path: a transformers model's Hub id or folder."
            )


class Packing(Settings):
    """None means "from the checkpoint"."""

    section = "data"

    packing: Literal["auto", "documents", "wrap"] | None = None
    separator: bool | None = None
    row_specials: AutoFlag | None = None
    parse_special: bool | None = None

    def applied(self, config: ModelConfig, tokenizer: Tokenizer | None, has_prompts: bool) -> ModelConfig:
        objective = OBJECTIVES[config.algo]
        usual = config.packing if objective.refines else objective.default_packing
        automatic = {
            "packing": "documents" if has_prompts else usual,
            "row_specials": tokenizer is not None and tokenizer.bos_id != tokenizer.eos_id,
        }
        changes: dict[str, Any] = {k: automatic[k] if v == "auto" else v for k, v in self if v is not None}
        return replace(config, **changes)


@dataclass(frozen=True)
class InitialModel:
    """A new model has no tokenizer until `with_tokenizer`, so that settings are checked before that work.

    Its weights are those of the checkpoint `saved`, or of the causal LM `converted`, or else random.
    """

    source: ModelSource
    packing: Packing
    config: ModelConfig
    tokenizer: Tokenizer | None
    saved: Checkpoint | None
    converted: Checkpoint | None = None

    @property
    def weights(self) -> str:
        return str(self.saved.path if self.saved else self.source.name_or_path)

    @property
    def history(self) -> History:
        return self.saved.history if self.saved else History()

    @property
    def trained_on(self) -> TrainingRecord:
        return self.saved.trained_on if self.saved else NO_RECORD

    def record_to_extend(self, objective: Objective | None = None) -> TrainingRecord:
        """Return what the starting weights, and the teachers of the `objective`, have trained on."""
        records = [self.saved.record_to_extend] if self.saved else []

        def load(checkpoint: str | None = None) -> Network:
            if checkpoint is None:
                return self.build_empty()[0].network
            saved, tokenizer = find_frozen(checkpoint)
            records.append(saved.record_to_extend)
            return saved.build_empty(Model, saved.config, tokenizer)[0].network

        if objective is not None:
            objective.frozen_networks(load)
        return functools.reduce(TrainingRecord.merged, records) if records else TrainingRecord()

    def unused(self) -> dict[str, str]:
        config, unused = self.config, {}
        if OBJECTIVES[config.algo].resolve_block_size(-1, config.length) != -1 and not config.draft_block:
            unused["block_size"] = f"algo={config.algo} has blocks of {config.block_size}"
        if self.tokenizer is not None or self.source.tokenizer != "bpe":
            unused["data.vocab_size"] = "no tokenizer is trained"
        if self.tokenizer is not None:
            unused["data.bos_as_eos"] = "this model has its own tokenizer"
        if config.packing == "documents":
            unused |= dict.fromkeys(["data.separator", "data.row_specials"], "it is for data.packing=wrap")
        return unused

    def check_attention(self, task: Task, pattern: str, device: torch.device, dtype: torch.dtype) -> None:
        config = self.config
        head_dim = (config.transformer or {}).get("head_dim") or config.hidden_size // config.n_heads
        choose_backend(self.source.attn_backend, task, pattern, device, dtype, frozenset([head_dim]))

    def for_prompts(self) -> "InitialModel":
        """Choose the packing again, now that the data has turned out to have prompts."""
        return replace(self, config=self.packing.applied(self.config, self.tokenizer, has_prompts=True))

    def with_tokenizer(self, corpus: Corpus) -> tuple["InitialModel", Tokenizer]:
        if self.tokenizer is not None:
            return self, self.tokenizer
        tokenizer = corpus.tokenizer(self.source.tokenizer, self.source.vocab_size or 0)
        tokenizer = tokenizer.with_bos_as_eos() if self.source.bos_as_eos else tokenizer
        config = replace(self.config, vocab_size=tokenizer.vocab_size, mask_id=tokenizer.mask_id)
        config = Packing(row_specials=self.packing.row_specials).applied(config, tokenizer, has_prompts=False)
        return replace(self, config=config, tokenizer=tokenizer), tokenizer

    def with_tokenizer_of(self, started: dict[str, Any]) -> "InitialModel":
        """Take the tokenizer from the checkpoint of the run that is being resumed."""
        sizes = {name: started["model_config"][name] for name in ("vocab_size", "mask_id")}
        return replace(self, config=replace(self.config, **sizes), tokenizer=Tokenizer(started["tokenizer"]))

    @property
    def encoder(self) -> Encoder:
        assert self.tokenizer is not None
        return Encoder(self.tokenizer, self.config.parse_special)

    def of(self, saved: Checkpoint) -> "InitialModel":
        """Describe the model that this job has trained."""
        return replace(self, config=saved.config, saved=saved)

    def build_empty(self) -> tuple[Model, WeightLoader]:
        """Build the model without its weights, and return it with the loader that has them."""
        assert self.tokenizer is not None
        torch.manual_seed(self.source.seed)  # For new weights, and for adapters that are added later.
        if start := self.saved or self.converted:
            return start.build_empty(Model, self.config, self.tokenizer, self.source.attn_backend)
        model = Model(self.config, self.tokenizer, self.source.attn_backend)
        return model, WeightLoader(torch.nn.Module(), {}, "")


def initial_model(job: Job, learns: bool, has_prompts: bool) -> InitialModel:
    """Describe the model that a job starts from.

    A job that `learns` starts a new model by default, and any other takes the newest run's.
    """
    source = job.read(ModelSource)
    _check_algo_choice(job)
    options: dict[str, Any] = {f"{part}_options": job.options(part) for part in ("algo", "process")}
    options["backbone_options"] = job.options("model")
    settings = job.read(ModelOverrides, **options)
    explicit = job.read(ModelOverrides, only_explicit=True, **options)
    if source.name == "pretrained":  # A YAML file of the user's need not name the backbone.
        settings = settings.model_copy(update={"backbone": "pretrained"})
    if "model.name" in job.explicit_keys:  # Naming a model asks for its backbone and its sizes.
        explicit = explicit.model_copy(
            update={name: getattr(settings, name) for name in ("backbone", *SIZES)}
        )
    lora = job.read(LoRA) if learns else LoRA()
    if lora.noisy_only and explicit.algo is None:
        settings, explicit = (each.model_copy(update={"algo": "joint"}) for each in (settings, explicit))
    checkpoint: str | Path | None = source.checkpoint
    if checkpoint is None and source.name_or_path is None and not learns:
        checkpoint = newest_run(Path("outputs"))
        log.info("Using the newest run: checkpoint=%s", checkpoint)
    start = source.checkpoint or source.name_or_path
    target = source.name_or_path if source.checkpoint else None
    if learns and start and not Path(start).expanduser().exists():
        state = read_metadata(job.folder / "checkpoints")
        # A run that has saved no longer needs its starting weights.
        if state and state["run"]["weights"] == start:
            checkpoint = (latest_state(job.folder / "checkpoints") or (start,))[0]
    saved = converted = tokenizer = None
    if checkpoint is not None:
        saved, tokenizer = find(
            checkpoint, None if source.tokenizer == "bpe" else source.tokenizer, target=target
        )
        if source.name == "pretrained" and BACKBONES[saved.config.backbone].pretrained:
            explicit = explicit.model_copy(update={"backbone": None})  # That preset suits each of them.
        if saved.config.target is not None:
            explicit = _for_saved_drafter(job, explicit, saved)
        if saved.config.foreign and learns and explicit.length is None:  # As when a causal LM is converted.
            size = explicit.block_size or (1 if saved.config.one_block else saved.config.block_size)
            wanted = min(settings.length or saved.config.length, saved.config.length)
            explicit = explicit.model_copy(
                update={"length": max(wanted + -wanted % size, min(2 * size, saved.config.length))}
            )
        config = explicit.applied(saved, settings.block_size or 4, learns)
    elif source.name_or_path is not None and source.name == "drafter":
        if not learns:
            raise UserError(f"A new drafter has learned nothing. mode={job.mode} needs its checkpoint=.")
        converted = _new_drafter(source.name_or_path, settings, explicit)
        config, tokenizer = converted.config, converted.resolve_tokenizer(source.tokenizer)
    elif source.name_or_path is not None:
        converted = _converted(source.name_or_path, settings, explicit)
        config, tokenizer = converted.config, converted.resolve_tokenizer(source.tokenizer)
    else:
        config = settings.new(vocab_size=2, mask_id=1)
    if lora.noisy_only:
        config = _with_drafter(config, lora, saved)
    packing = job.read(Packing, only_explicit=saved is not None and not learns)
    return InitialModel(
        source, packing, packing.applied(config, tokenizer, has_prompts), tokenizer, saved, converted
    )


def _check_algo_choice(job: Job) -> None:
    """In `algo=ar algo.name=mine`, the name decides alone, so it must be a kind of `ar`."""
    choice, name = job.overrides.get("algo.name", "").removeprefix("algo="), job.config["algo"]["name"]
    if choice in ("ar", "mdlm", "joint") and not issubclass(OBJECTIVES[name], base := OBJECTIVES[choice]):
        raise UserError(
            f"algo.name={name} would replace algo={choice}. To change that loss, derive from {base.__name__}."
        )


def _with_drafter(config: ModelConfig, lora: LoRA, saved: Checkpoint | None) -> ModelConfig:
    """It keeps the frozen model's shift, which small adapters would be slow to unlearn."""
    drafter = lora.drafter(config)
    if saved and not saved.config.is_causal:
        raise UserError(f"model.lora.noisy_only needs an autoregressive model, and {saved.path} is not one.")
    return with_all_options(replace(config, drafter=drafter, shifted=saved.config.shifted if saved else True))


def _converted(name: str, settings: ModelOverrides, explicit: ModelOverrides) -> Checkpoint:
    facts = lm.describe(name)
    explicit.refuse_contradictions(facts, name, *SIZES[:3])
    facts["length"] = explicit.length or min(settings.length or facts["length"], facts["length"])
    return lm.converted(name, settings.new(**facts))


def _new_drafter(name: str, settings: ModelOverrides, explicit: ModelOverrides) -> Checkpoint:
    target = targets.find_target(name)
    explicit.refuse_contradictions(vars(target.config), name, *SIZES[:3])
    values = {key: getattr(settings, key) for key in ("algo", "algo_options", "length", "dropout", "process")}
    values["self_conditioning"] = bool(settings.self_conditioning)
    values |= {"chat": settings.chat} if isinstance(settings.chat, bool) else {}
    options = BACKBONES.options("drafter", settings.backbone_options)
    config = targets.drafter_config(target, options.drafter, settings.block_size or 0, **values)
    return replace(target, config=config, fresh=(targets.DRAFTER,))


def _for_saved_drafter(job: Job, explicit: ModelOverrides, saved: Checkpoint) -> ModelOverrides:
    """A drafter keeps its shape and its loss. The keys that `model=drafter` brings do not change them."""
    own, asked = saved.config.backbone_options["drafter"], explicit.backbone_options.get("drafter", {})
    for name in job.explicit_names("model.drafter"):
        if asked.get(name) not in (None, "auto", own.get(name)):
            raise UserError(f"model.drafter.{name}={asked[name]} contradicts {saved.path}. Leave it out.")
    typed = {name: value for name, value in explicit.algo_options.items() if f"algo.{name}" in job.overrides}
    return explicit.model_copy(update={"backbone_options": {}, "algo_options": typed})
