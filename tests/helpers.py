"""Small models and corpora."""

import functools
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from bd3lm.checkpoints import targets
from bd3lm.checkpoints.training_state import read_state
from bd3lm.data.batch import PackedBatch, Role, Segment
from bd3lm.data.documents import Document
from bd3lm.data.encoder import Encoder
from bd3lm.data.token_store import TokenStore, write_store
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.model import Model, load
from bd3lm.models.config import Drafter, ModelConfig
from bd3lm.training.gathering import map_tensors
from tests import forking

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
PUBLISHED = FIXTURES / "published-tiny"
DRAFTERS = FIXTURES / "drafters"
PROBE = "+callbacks.probe._target_=tests.parts.Probe"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3", "mistral", "ministral", "ministral3")
FAMILIES += ("gemma3_text", "phi3", "olmo2", "smollm3", "qwen3_moe")
ENCODERS = ("modernbert", "bert", "roberta")
WINDOW = 5


def from_hub(name, *more):
    """A folder with a public model's JSON files and `more`. The rest of the suite is offline."""
    script = "import sys, huggingface_hub as hub\n"
    script += "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    command, online = (
        [sys.executable, "-c", script, name, "*.json", *more],
        os.environ | {"HF_HUB_OFFLINE": "0"},
    )
    done = subprocess.run(command, env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{name} cannot be downloaded.")
    return done.stdout.strip()


def letters(count):
    """A tokenizer of `count` letters from a on. EOS and BOS are id `count`, and MASK the next."""
    vocabulary = {chr(ord("a") + index): index for index in range(count)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<eos>"])
    return Tokenizer({"tokenizer.json": backend.to_str(), "tokenizer_config.json": '{"eos_token": "<eos>"}'})


def transformer_config(family, vocab_size, positions=64):
    import transformers

    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": positions,
    }
    if family in ENCODERS:
        sizes["intermediate_size"] = 48
    elif family != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 48, "tie_word_embeddings": family != "qwen2"}
    if family in ("qwen3", "ministral", "ministral3"):
        sizes["head_dim"] = 16
    if family == "ministral3":  # So that its scaling of the queries shows.
        rope = {"rope_type": "default", "rope_theta": 100.0, "llama_4_scaling_beta": 0.5}
        sizes["rope_parameters"] = rope | {"original_max_position_embeddings": 4}
    sliding = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    last = vocab_size - 1
    sizes |= {
        "gemma3_text": sliding | {"head_dim": 16, "final_logit_softcapping": 2.0},
        "phi3": {"sliding_window": WINDOW},
        "smollm3": sliding | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
        "qwen3_moe": experts | {"use_sliding_window": True, "sliding_window": WINDOW},
        "modernbert": {"local_attention": 2 * WINDOW - 2, "cls_token_id": last, "sep_token_id": last},
    }.get(family, {})
    padding = 1 if family == "roberta" else None
    return transformers.AutoConfig.for_model(
        family, vocab_size=vocab_size, bos_token_id=last, eos_token_id=last, pad_token_id=padding, **sizes
    )


def randomise(module, scale=1.0):
    """Weights under which every input matters. Ours start partly at zero."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim >= 2:
                parameter.copy_(noise * scale * parameter.shape[-1] ** -0.5)
            else:
                parameter.copy_(0.3 * noise + (name.endswith("weight") or "adaLN" in name))
    return module


def make_model(algo="bd3lm", block_size=4, length=16, n_letters=9, family=None, scale=1.0, **changes):
    tokenizer = letters(n_letters)
    settings = {"hidden_size": 32, "n_blocks": 2, "n_heads": 2, "cond_dim": 8, "packing": "wrap"}
    settings["shifted"] = (
        "drafter" in changes if algo == "joint" else algo == "ar" or family not in (None, *ENCODERS)
    )
    if family:
        settings |= {"transformer": transformer_config(family, n_letters + 1).to_dict(), "n_heads": 4}
        settings["backbone"] = "pretrained"
    config = ModelConfig(
        algo=algo,
        block_size={"ar": 1, "mdlm": length}.get(algo, block_size),
        length=length,
        clean_causal=algo == "joint",
        vocab_size=tokenizer.vocab_size,
        mask_id=tokenizer.mask_id,
        **settings | changes,
    )
    return randomise(Model(config, tokenizer), scale).eval()


def joint_model(kind=None, **settings):
    """`kind` is None for our network, a family, or "<family> drafter"."""
    family, *drafts = (kind or "").split() or [None]
    drafter = {"drafter": Drafter(2, 3.0, 64)} if drafts else {}
    return make_model("joint", family=family, **drafter | settings)


def fixture_drafter(name):
    """Load `llama`, `qwen3` or `dspark`, and return it with what its authors' network gave."""
    folder = DRAFTERS / name
    model = load(folder / "drafter", target=folder / "target")
    return model, json.loads((folder / "expected.json").read_text())["cases"]


def small_drafter(folder, n_letters=3, block_size=4, family="llama", **shape):
    """A random drafter for a random target over a few letters, which is saved in `folder`."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    config = transformer_config(family, n_letters + 1)
    config.num_hidden_layers = 3
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"] * 3
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    letters(n_letters).save(Path(folder))
    target = targets.find_target(str(folder))
    config = targets.drafter_config(target, shape, block_size, length=32)
    model = replace(target, fresh=(targets.DRAFTER,)).build(Model, config, target.resolve_tokenizer())
    randomise(model.backbone.drafter)
    return model


def save_transformer(folder, family, positions=64):
    """A tiny random LM with byte tokens, as transformers saves one. An encoder's MASK is 257."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    is_encoder, tokenizer = family in ENCODERS, Tokenizer.load("bytes")
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model = kind.from_config(transformer_config(family, 257 + is_encoder, positions))
    randomise(model).eval().save_pretrained(folder)
    if is_encoder:
        tokenizer.backend.add_special_tokens(["[MASK]"])
        settings = json.dumps(tokenizer.settings | {"mask_token": "[MASK]"})
        tokenizer = Tokenizer(
            {"tokenizer.json": tokenizer.backend.to_str(), "tokenizer_config.json": settings}
        )
    tokenizer.save(Path(folder))
    return model


def make_batch(rows, length, fill=1, n_letters=9, seed=0):
    """Random segments of the given real lengths, each filled to a multiple of `fill`."""
    rng = np.random.default_rng(seed)

    def segment(size):
        extra = -size % fill
        tokens = np.r_[rng.integers(n_letters, size=size), np.full(extra, n_letters)]
        return Segment(tokens, np.repeat([Role.GIVEN, Role.TEXT, Role.FILL], [1, size - 1, extra]))

    segments = [[segment(size) for size in row] for row in rows]
    return PackedBatch.from_rows(segments, length, n_letters), [s for row in segments for s in row]


def make_store(folder, documents, tokenizer):
    documents = (d if isinstance(d, Document) else Document(d) for d in documents)
    write_store(folder, {"": documents}, Encoder(tokenizer))
    return TokenStore.open(folder)


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sentences(count):
    rng = np.random.default_rng(0)
    words = ["cat", "dog", "sat", "ran", "the", "a", "on", "mat", "big", "red"]
    return [" ".join(rng.choice(words, rng.integers(2, 7))) + "." for _ in range(count)]


def toy(corpus):
    return [
        *("data=files", f"data.train={corpus}", "data.tokenizer=bytes", "data.valid_fraction=0.1"),
        *("model.hidden_size=32", "model.n_blocks=2", "model.n_heads=2", "model.length=32"),
        *("loader.batch_size=4", "trainer.max_steps=3", "lr_scheduler.warmup_steps=2"),
        *("validation.num_samples=0", "logging.tensorboard=false"),
    ]


def spy(monkeypatch, owner, name, observe):
    """Show `observe` the arguments of each call."""
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        observe(*args, **kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, watched)


def counting_compiler(monkeypatch):
    """`torch.compile` then allows no graph break and builds no kernel. Returns the list of its graphs."""
    torch.compiler.reset()
    compile_, graphs = torch.compile, []

    def backend(graph, inputs, options=None):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(compile_, backend=backend, fullgraph=True))
    return graphs


def metrics(folder):
    path = Path(folder) / "metrics.json"
    return json.loads(path.read_text()) if path.exists() else None


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def state(folder, name="last.ckpt"):
    path = Path(folder) / "checkpoints" / name
    return (
        map_tensors(lambda x: x, read_state(path)) if path.is_dir() else torch.load(path, weights_only=True)
    )


def assert_same_state(first, second):
    for key in ("global_step", "state_dict", "ema", "optimizer", "lr"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start(*arguments, cwd=".", **environment):
    """Run the command line in a process of its own."""
    command = [sys.executable, ROOT / "main.py", *arguments]
    return forking.Popen(command, os.environ | environment, cwd, stdout=subprocess.PIPE)


def objective_entries(model, batch, static=False):
    """What the model's objective returns. With `static`, the network takes the path of compiled layers."""
    model.network.compiled = static
    return model.objective.forward(model.network, batch)


def finish(engine):
    """Step an engine until it is idle, and return the samples by request id."""
    samples = {}
    while engine.has_unfinished():
        samples |= {update.index: update.sample for update in engine.step() if update.sample}
    return samples
