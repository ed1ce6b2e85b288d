"""Slow, dense twins in float64, written from the mathematics. They share no code with the package."""

import functools
import math

import torch
import torch.nn.functional as F


def sees(query, key, block_size, causal=False, offset=0):
    """Each is (is noisy, position), within one segment."""
    i, j = (query[1] + offset) // block_size, (key[1] + offset) // block_size
    if query[0]:
        return j == i if key[0] else j < i
    return not key[0] and (key[1] <= query[1] if causal else j <= i)


def rotate(x, positions):
    half = x.shape[-1] // 2
    angles = positions.double()[:, None, None] * 10000.0 ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def self_conditioning(model, table, previous):
    """What is added to the embeddings. `previous`, (n, vocabulary), has probabilities, or a row of zeros."""
    if previous is None:
        return 0
    gate, up, down = (
        getattr(model.backbone.self_conditioning, x).weight.double() for x in ("gate", "up", "down")
    )
    mean = previous @ table.detach().double()
    unit = mean / (mean.square().mean(1, keepdim=True) + 1e-6).sqrt()
    return ((F.silu(unit @ gate.T) * (unit @ up.T)) @ down.T).to(table.dtype)


def dit(model, tokens, positions, mask, rates, previous=None):
    """(hidden states, logits) of one sequence."""
    w = {name.removeprefix("backbone."): p.double() for name, p in model.named_parameters()}

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name, shift, scale):
        centred = x - x.mean(-1, keepdim=True)
        unit = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return unit * w[f"{name}.weight"] * (1 + scale) + shift

    sigma = -(1 - rates).clamp(min=1e-3).log() * model.config.time_conditioning
    angles = sigma[:, None] * 10000.0 ** (-torch.arange(128).double() / 128)
    c = F.silu(
        dense(F.silu(dense(torch.cat([angles.cos(), angles.sin()], 1), "sigma_map.mlp.0")), "sigma_map.mlp.2")
    )
    x = w["vocab_embed.embedding"][tokens] + self_conditioning(model, w["vocab_embed.embedding"], previous)
    for layer in (f"blocks.{index}" for index in range(model.config.n_blocks)):
        shift1, scale1, gate1, shift2, scale2, gate2 = dense(c, f"{layer}.adaLN_modulation").chunk(6, 1)
        qkv = dense(norm(x, f"{layer}.norm1", shift1, scale1), f"{layer}.attn_qkv")
        q, k, v = qkv.view(len(x), 3, model.config.n_heads, -1).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", rotate(q, positions), rotate(k, positions)) / math.sqrt(
            q.shape[-1]
        )
        attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -math.inf).softmax(-1), v)
        x = x + gate1 * dense(attended.flatten(1), f"{layer}.attn_out")
        inner = F.gelu(dense(norm(x, f"{layer}.norm2", shift2, scale2), f"{layer}.mlp.0"), approximate="tanh")
        x = x + gate2 * dense(inner, f"{layer}.mlp.2")
    hidden = norm(x, "output_layer.norm_final", *dense(c, "output_layer.adaLN_modulation").chunk(2, 1))
    return hidden, dense(hidden, "output_layer.linear")


def transformer(model, tokens, positions, mask, noisy=None, previous=None):
    """transformers' own attention under an additive mask, with MASK as one more embedding row."""
    import transformers

    settings = transformers.AutoConfig.for_model(**model.config.transformer)
    is_encoder = "bert" in settings.model_type
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    plain = kind.from_config(settings, attn_implementation="sdpa", experts_implementation="eager").eval()
    own = dict(model.backbone.lm.named_parameters())
    weights = {k.replace(".base.", "."): w for k, w in own.items() if not k.endswith((".up", ".down"))}
    for name, module in plain.named_modules():
        if f"{name}.up" in own and noisy is not None:
            drafter = model.config.drafter
            change = own[f"{name}.up"] @ own[f"{name}.down"] * drafter.alpha / drafter.rank
            module.register_forward_hook(lambda _, x, out, c=change: out + noisy[:, None] * (x[0] @ c.T))
    table = torch.cat([model.backbone.lm.get_input_embeddings().weight, model.backbone.mask_embedding[None]])
    scale = settings.hidden_size**0.5 if "gemma" in settings.model_type else 1
    distance, window = (positions[:, None] - positions).abs(), getattr(settings, "sliding_window", None)
    near = distance <= window if is_encoder and window else distance < (window or math.inf)
    full, sliding = (torch.where(seen, 0.0, -1e30)[None, None] for seen in (mask, mask & near))
    by_type = {"full_attention": full, "sliding_attention": sliding}
    inputs = {
        "inputs_embeds": (table[tokens] * scale + self_conditioning(model, table, previous))[None],
        "position_ids": positions[None] + 2 * (settings.model_type == "roberta"),
        "attention_mask": by_type if getattr(settings, "layer_types", None) else sliding,
    }
    return F.pad(torch.func.functional_call(plain, weights, kwargs=inputs).logits[0].double(), (0, 1))


def both_streams(model, clean, noisy, rates=None, offset=0, previous=None):
    """(2 * length, vocabulary): the output at each position of one segment's clean copy, then its noisy."""
    config, n = model.config, len(clean)
    places = [(False, i) for i in range(n)] + [(True, i) for i in range(n)]
    causal = config.algo == "joint"
    mask = torch.tensor([[sees(q, k, config.block_size, causal, offset) for k in places] for q in places])
    tokens, positions = torch.tensor([*clean, *noisy]), torch.arange(n).repeat(2)
    previous = None if previous is None else F.pad(previous, (0, 0, n, 0))
    if config.transformer:
        logits = transformer(model, tokens, positions, mask, torch.arange(2 * n) >= n, previous)
    else:
        rates = torch.tensor([0.0] * n + list([0.0] * n if rates is None else rates)).double()
        logits = dit(model, tokens, positions, mask, rates, previous)[1]
    return logits.index_fill(1, torch.tensor(config.mask_id), -math.inf).log_softmax(1)


def log_probs(model, clean, noisy, rates=None, offset=0, previous=None):
    """(length, vocabulary): the prediction for each token of one segment."""
    n, size = len(clean), model.config.block_size
    source = [n + i for i in range(n)]
    if is_shifted(model):
        source = [i - 1 if (i + offset) % size == 0 else n + i - 1 for i in range(n)]
    return both_streams(model, clean, noisy, rates, offset, previous)[source]


def next_token(model, tokens):
    """(length, vocabulary): row i is a causal clean stream's prediction of token i + 1."""
    return both_streams(model, tokens, tokens)[: len(tokens)]


def is_shifted(model):
    return model.config.shifted


def likelihood(model, tokens, given=1, change=lambda probs: probs):
    """(f, e) of one segment by the plain recursions: its probability under first-hitting, and its NELBO."""
    size, mask_id, tokens = model.config.block_size, model.config.mask_id, list(tokens)
    memory = model.__dict__.setdefault("reference_memory", {})
    f, e = 1.0, 0.0
    for start in range(0, len(tokens), size):
        block = range(start, min(start + size, len(tokens)))

        def p(masked, i, block=block):
            noisy = tuple(mask_id if j in masked else token for j, token in enumerate(tokens[: block.stop]))
            if noisy not in memory:  # The clean copy of this block is not seen, so it may be the noisy one.
                with torch.no_grad():
                    memory[noisy] = log_probs(model, noisy, noisy).exp()
            return float(change(memory[noisy][i])[tokens[i]])

        @functools.cache
        def both(masked, p=p):
            if not masked:
                return 1.0, 0.0
            terms = [(p(masked, i), *both(masked - {i})) for i in masked]
            return (
                sum(chance * rest for chance, rest, _ in terms) / len(masked),
                sum(-math.log(max(chance, 1e-300)) + rest for chance, _, rest in terms) / len(masked),
            )

        unknown = frozenset(i for i in block if i >= given)
        if is_shifted(model) and start in unknown:
            f, e = f * p(unknown, start), e - math.log(max(p(unknown, start), 1e-300))
            unknown -= {start}
        f, e = f * both(unknown)[0], e + both(unknown)[1]
    return f, e


def nucleus(probs, p, rule="covering"):
    kept, total = torch.zeros_like(probs), 0.0
    for rank, index in enumerate(sorted(range(len(probs)), key=lambda i: -probs[i])):
        if rank and (total + probs[index] > p if rule == "within" else total >= p):
            break
        kept[index], total = probs[index], total + probs[index]
    return kept / kept.sum()
