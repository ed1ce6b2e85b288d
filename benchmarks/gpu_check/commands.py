"""The command line on GPUs, against the same commands in float32 on the CPU."""

import contextlib
import functools
import importlib.util
import io
import itertools
import json
import math
from collections.abc import Callable, Sequence
from functools import partial as bind
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bd3lm
from bd3lm.checkpoints.exports.modeling_block_diffusion import BlockDiffusionModel
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.models.architectures import model_class
from benchmarks.gpu_check.engine import check_warm_rules
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.warm_up import StepCounts

DIFFUSION = {
    "first-hitting": "sampling=bd3lm",
    "ancestral": "sampling.first_hitting=false sampling.num_steps=3",
    "speculative": "sampling=speculative sampling.draft_length=2",
    "confidence": "sampling=confidence",
    "entropy_bounded": "sampling=entropy_bounded",
    "remasking": "sampling=remasking sampling.num_steps=6",
    "ordered": "sampling=ordered sampling.order=margin",
    "guided": "sampling=ordered sampling.guidance=2 sampling.prompt=the",
}
if importlib.util.find_spec("llguidance"):
    DIFFUSION["constrained"] = "sampling=ordered sampling.regex='[a-t]{40}'"
STEPS = {"ancestral": "sampling.num_steps=3"}
AR = {"ar": "sampling=ar"}
SELF = "sampling=self_speculative sampling.draft_length=2 sampling.one_pass="
JOINT = AR | {"one-pass": SELF + "true", "two-pass": SELF + "false"}
DIT = "data.tokenizer=bytes model.n_blocks=2"
LLAMA = "model=pretrained model.name_or_path={scratch}/llama optim.lr=3e-3"
EXPERTS = "model=pretrained model.name_or_path={scratch}/qwen3_moe optim.lr=3e-3"
FAMILY = "checkpoint={scratch}/families"
WORDS = "data.train={scratch}/words.jsonl model.length=32 optim.lr=3e-3"
OWN = {"its own sampler": "sampling.prompt=w21"}
FEW = {name: DIFFUSION[name] for name in ("first-hitting", "confidence")}
MODELS = {
    "dit-bd3lm": (f"{DIT} algo=bd3lm process=masked", DIFFUSION),
    "dit-mdlm": (f"{DIT} algo=mdlm", DIFFUSION),
    "dit-ar": (f"{DIT} algo=ar", AR),
    "dit-joint": (f"{DIT} algo=joint", DIFFUSION | JOINT),
    "dit-uniform": (f"{DIT} process=uniform algo.time_conditioning=true", STEPS),
    "dit-hybrid": (f"{DIT} process=hybrid algo=mdlm", STEPS),
    "dit-complementary": (f"{DIT} noise=complementary algo=mdlm", {}),
    "dit-self-conditioned": (f"{DIT} algo.self_conditioning=true", FEW),
    "dit-certainty": ("{start} algo=certainty", {}),
    "dit-self-correcting": (
        "{start} algo=self_correcting",
        {"editing": "sampling=editing sampling.temperature=1.0"},
    ),
    "dit-sdtt": ("{start} algo=sdtt algo.student_steps=1 algo.round_length=6", {}),
    "llama-bd3lm": (f"{LLAMA} training.activation_checkpointing=true", DIFFUSION),
    "llama-mdlm": (
        f"{LLAMA} algo=mdlm model.shifted=false",
        {"windows": "sampling=confidence sampling.window=5"},
    ),
    "llama-ar": (f"{LLAMA} algo=ar", AR),
    "llama-joint": (f"{LLAMA} algo=joint", DIFFUSION | JOINT),
    "llama-lora": (f"{LLAMA} model.lora.rank=4 optim.lr=5e-3", {}),
    "experts": (f"{EXPERTS} optim=muon", FEW),
    "experts-lora": (f"{EXPERTS} model.lora.rank=4 optim.lr=5e-3 training.activation_checkpointing=true", {}),
    "gemma": ("model=pretrained model.name_or_path={scratch}/gemma3_text optim.lr=3e-3", FEW),
    "modernbert": ("model=pretrained model.name_or_path={scratch}/modernbert algo=mdlm optim.lr=3e-3", FEW),
    "llama-drafter": (f"{LLAMA} model.lora.noisy_only=true", JOINT),
    "llada2": (f"{FAMILY}/llada2 {WORDS} block_size=4", OWN),
    "llada-moe": (f"{FAMILY}/llada-moe {WORDS}", OWN),
    "diffusion-gemma": (
        f"{FAMILY}/diffusion-gemma {WORDS} algo=diffusion_gemma model.length=36 optim.lr=1e-3",
        {"renoising": "sampling=renoising sampling.max_passes=3 sampling.prompt=w21"},
    ),
    "duo": (
        f"{FAMILY}/duo data.train={{scratch}}/letters.jsonl model.length=8 optim.lr=3e-3",
        {"ancestral": "sampling.num_steps=3 sampling.length=8"},
    ),
}
# Training moves these so little that bf16's rounding is about 5% of the change.
SMALL_CHANGES = "dit-certainty", "dit-self-correcting", "llama-drafter", "diffusion-gemma"
TRAINING = (
    "data=files data.train={scratch}/text.jsonl data.valid_fraction=0.1 model.length=64 trainer.max_steps=12 "
    "loader.batch_size=4 loader.global_batch_size=8 lr_scheduler.warmup_steps=2 logging.tensorboard=false"
)
SAMPLING = "mode=sample sampling.num_samples=8 sampling.batch_size=3 sampling.length=32"
REWARDS = (
    "mode=rl data=files data.train={scratch}/prompts.jsonl data.valid_fraction=0.1 trainer.max_steps=8 "
    "rl.reward=regex rl.regex='[a-m].*' rl.updates=2 sampling.max_new_tokens=6 optim.lr=1e-3 "
    "loader.batch_size=4 loader.global_batch_size=8 lr_scheduler.warmup_steps=0 logging.tensorboard=false"
)
DFLASH = (
    "model=drafter algo=dflash model.name_or_path={scratch}/target/export data.train={scratch}/prompts.jsonl "
    "sampling.max_new_tokens=16 sampling.temperature=1.0"
)
DRAFTING = {"greedy": "sampling=drafter", "temperature 1": "sampling.temperature=1.0"}
DFLASH_SHAPES = {"dflash": "model.drafter.vocab_size=128", "dspark": "model.drafter.markov_rank=16"}
STUDY = (
    "data.train=[{scratch}/text.jsonl,{scratch}/pairs.jsonl] data.weights=[1,1] "
    "data.valid={pairs:{scratch}/held-out.jsonl} training.flops_budget=1e13 "
    "training.block_size_schedule=[[0,8],[6,2]] eval.reward=regex eval.regex='[a-z].*' "
    "sampling.max_new_tokens=6"
)
BASES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gemma3_text": {
        "head_dim": 32,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 30.0,
    },
    "modernbert": {"vocab_size": 258, "local_attention": 16, "cls_token_id": 256, "sep_token_id": 256},
}
REFERENCE = "trainer.accelerator=cpu trainer.devices=1"
UNTRAINED = f"{REFERENCE} optim.lr=0"


def placements(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"cpu": REFERENCE} | {
            s: f"trainer.accelerator=cpu trainer.devices=2 strategy={s}" for s in ("ddp", "fsdp")
        }
    found = {"cuda:0": "trainer.devices=[0]"}
    if torch.cuda.device_count() < 2:
        return found
    found["cuda:1"] = "trainer.devices=[1]"
    return found | {strategy: f"trainer.devices=2 strategy={strategy}" for strategy in ("ddp", "fsdp")}


def save_base(kind: str, folder: Path) -> None:
    """Save a small random model of transformers, with byte tokens."""
    import transformers

    settings = {"vocab_size": 257, "hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": 256, "eos_token_id": 256}
    config = transformers.AutoConfig.for_model(kind, **settings | BASES[kind], pad_token_id=None)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    model_class(kind)(config).save_pretrained(folder)
    tokenizer = Tokenizer.load("bytes")
    if kind == "modernbert":
        tokenizer.backend.add_special_tokens(["[MASK]"])
        named = json.dumps(tokenizer.settings | {"mask_token": "[MASK]"})
        tokenizer = Tokenizer({"tokenizer.json": tokenizer.backend.to_str(), "tokenizer_config.json": named})
    tokenizer.save(folder)


class Commands:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.folders = scratch, itertools.count()
        self.run = functools.cache(self._run)
        rng, words = np.random.default_rng(0), ["cat", "dog", "sat", "ran", "the", "on", "mat"]
        texts = (" ".join(rng.choice(words, rng.integers(3, 30))) for _ in range(400))
        (scratch / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        prompts = (" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(100))
        (scratch / "prompts.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
        for name, parts in (("words", [f" w{n}" for n in range(20, 27)]), ("letters", list("aaabbcd"))):
            texts = ("".join(rng.choice(parts, rng.integers(5, 30))).strip() for _ in range(400))
            (scratch / f"{name}.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
        for name, numbers in (("pairs", range(100)), ("held-out", range(100, 116))):
            pairs = ({"prompt": f"{n} is", "completion": words[n % 7]} for n in numbers)
            (scratch / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in pairs))
        (scratch / "families").symlink_to(Path(__file__).resolve().parents[2] / "tests/fixtures/open")
        for kind in BASES:
            save_base(kind, scratch / kind)

    def _run(self, *parts: str, callbacks: Sequence[Any] = ()) -> Any:
        line = " ".join(parts).replace("{scratch}", str(self.scratch))
        words = [self.checkpoint("dit-bd3lm") if word == "{start}" else word for word in line.split()]
        folders = f"hydra.run.dir={self.scratch}/{next(self.folders)}", f"data.cache_dir={self.scratch}/cache"
        with contextlib.redirect_stdout(io.StringIO()):
            return bd3lm.run(*words, *folders[: 1 + ("mode=sample" not in words)], callbacks=callbacks)

    def trained(self, model: str, place: str = REFERENCE, *callbacks: Any) -> Any:
        return self.run(TRAINING, MODELS[model][0], place, **({"callbacks": callbacks} if callbacks else {}))

    def checkpoint(self, model: str) -> str:
        return f"checkpoint={self.trained(model).folder}"

    def learned(self, model: str, place: str, *callbacks: Any) -> Tensor:
        """How far training has moved the validation's NELBO."""
        runs = self.trained(model, place, *callbacks), self.trained(model, UNTRAINED)
        return torch.tensor([run.metrics["val_nelbo"] for run in runs]).diff()

    def rewarded(self, model: str, place: str, *callbacks: Any) -> Tensor:
        """What the rollouts earned, and how far that moved the model."""
        # The replay has a stream for each pass of a block. With MDLM's 64, the reference would take minutes.
        rule = DIFFUSION["ancestral"] if "mdlm" in model else ""
        metrics = self.run(REWARDS, rule, self.checkpoint(model), place, callbacks=callbacks).metrics
        return torch.tensor([metrics["train_reward"], metrics["train_kl"] ** 0.5])

    def scored(self, model: str, place: str) -> Tensor:
        estimator = "eval.estimator=path" * ("ordered" in MODELS[model][1])
        scoring = "mode=eval data=run eval.num_draws=2", estimator, self.checkpoint(model), place
        metrics = self.run(*scoring).metrics
        return torch.tensor([metrics[key] for key in ("nelbo", "nll", "ar_nll") if key in metrics])

    def sampled(self, model: str, rule: str, place: str) -> Tensor:
        return self.tokens_of(self.checkpoint(model), rule, place)

    def tokens_of(self, checkpoint: str, rule: str, place: str) -> Tensor:
        """One-hot tokens, in float32 so that a seed gives the same ones."""
        length = "sampling.var_length=false" * ("regex" not in rule)
        folder = self.run(SAMPLING, "trainer.precision=32", length, rule, checkpoint, place).folder
        lines = (folder / "samples.jsonl").read_text().splitlines()
        return torch.nn.functional.one_hot(
            torch.tensor([json.loads(x)["token_ids"] for x in lines]), 258
        ).float()


def _compare_training(
    job: Job, title: str, tolerance: float, function: Callable[..., Tensor], place: str, counts: StepCounts
) -> None:
    """Callbacks do not reach other processes, so steps are counted only on one device."""
    callbacks = [] if "strategy" in place else [counts]
    if place == REFERENCE:  # This shows, without a GPU, whether rounding alone would fail the check.
        place += " trainer.precision=bf16"
    job.compare(title, tolerance, bind(function, place, *callbacks), bind(function, REFERENCE))
    if counts.totals:
        job.at_most(f"{title}, after warm-up", counts.totals)


def check_model(job: Job, model: str, place: str) -> None:
    """Train, score and sample with each rule. Then count what its own sampler does after warming up."""
    commands = Commands(job.scratch)
    tolerance = 0.2 if model in SMALL_CHANGES else 0.05
    _compare_training(
        job, "train", tolerance, bind(commands.learned, model), place, StepCounts(1, waits=True)
    )
    if "fsdp" in place:  # Only training shards a model.
        return
    job.compare("eval", 2e-3, bind(commands.scored, model, place), bind(commands.scored, model, REFERENCE))
    for name, rule in MODELS[model][1].items():
        # Rounding may turn one draw, and with it the rest of one sample in eight.
        sample = bind(commands.sampled, model, rule)
        job.compare(f"sample, {name}", 0.5, bind(sample, place), bind(sample, REFERENCE))
    if "strategy" not in place:
        loaded = bd3lm.load(commands.trained(model).folder, job.device, "bfloat16")
        fewer = {key: 4 for key in ("num_steps", "max_passes") if key in loaded.config.sampler}
        check_warm_rules(job, loaded, {"its own sampler": loaded.config.sampler | fewer})


def check_other_uses(job: Job, model: str, place: str) -> None:
    """Embed documents, and run the code of a `transformers` export, in float32."""
    commands = Commands(job.scratch)

    def embedded(place: str) -> Tensor:
        folder = commands.run("mode=embed data=run", commands.checkpoint(model), place).folder
        return torch.from_numpy(np.load(folder / "embeddings.npy"))

    job.compare("embed", 2e-3, bind(embedded, place), bind(embedded, REFERENCE))
    folder = bd3lm.run(
        "mode=export",
        commands.checkpoint(model),
        "export.keep_diffusion=true",
        f"hydra.run.dir={job.scratch}/out",
    ).folder
    prompt, cpu = torch.tensor([[256, *b"the cat sat"]]), torch.device("cpu")

    @torch.no_grad()
    def exported(method: str, device: torch.device) -> Tensor:
        network = BlockDiffusionModel.from_pretrained(folder / "export").to(device)
        if method == "generate":
            return network.generate(prompt.to(device), max_new_tokens=12, eos_token_id=[])
        return network(prompt.to(device)).logits[:, 1:, :257]  # BOS and MASK may have minus infinity.

    for method, tolerance in (("forward", 2e-3), ("generate", 0)):
        ours, exact = (bind(exported, method, device) for device in (job.device, cpu))
        job.compare(f"the export's {method}", tolerance, ours, exact)


def check_dflash(job: Job, shape: str, place: str) -> None:
    """Train a drafter from prompts, and decode with it."""
    commands, training = Commands(job.scratch), f"{TRAINING} {DFLASH} {shape}"
    # A random target's answers would leave nothing to learn.
    bd3lm.run("mode=export", commands.checkpoint("llama-ar"), f"hydra.run.dir={job.scratch}/target")

    def learned(place: str, *callbacks: Any) -> Tensor:
        options = {"callbacks": callbacks} if callbacks else {}
        metrics, untrained = (
            commands.run(training, place, **options).metrics,
            commands.run(training, UNTRAINED),
        )
        change = metrics["train_ce"] - untrained.metrics["train_ce"]
        return torch.tensor([change, metrics["val_acceptance_length"]])

    _compare_training(job, "train", 0.1, learned, place, StepCounts(1, waits=True))
    folder = commands.run(training, REFERENCE).folder
    for name, rule in DRAFTING.items():
        sample = bind(commands.tokens_of, f"checkpoint={folder}", rule)
        job.compare(f"sample, {name}", 0.5, bind(sample, place), bind(sample, REFERENCE))
    if "strategy" not in place:
        check_warm_rules(job, bd3lm.load(folder, job.device, "bfloat16"), {"drafter": {"temperature": 1.0}})


def check_study(job: Job, model: str, place: str) -> None:
    """Train on a mixture, within a budget, at two block sizes, and answer prompts in the validation."""
    commands = Commands(job.scratch)

    def figures(place: str, *callbacks: Any) -> Tensor:
        metrics = commands.run(MODELS[model][0], TRAINING, STUDY, place, callbacks=callbacks).metrics
        learned = metrics["val_nelbo_pairs"] - math.log(257)
        return torch.tensor([learned, metrics["val_reward"], metrics["train_flops"] / 1e10])

    _compare_training(job, "study", 0.1, figures, place, StepCounts(1, waits=True))


def check_rl(job: Job, model: str, place: str) -> None:
    """A step of RL must wait for its rollouts, so waits are not counted."""
    rewarded, counts = bind(Commands(job.scratch).rewarded, model), StepCounts(4, waits=False)
    _compare_training(job, "rl", 0.3, rewarded, place, counts)
    # Beside the reward, a model that had not moved could pass. The runs are cached.
    _compare_training(job, "rl, the movement alone", 0.3, lambda *args: rewarded(*args)[1:], place, counts)
