"""LLaDA: Llama's arithmetic under OLMo's names, unshifted, with full attention."""

import re
from typing import Any

from bd3lm.checkpoints.adapters.family import GREEDY, Family

_OFF = "alibi", "scale_logits", "input_emb_norm", "attention_layer_norm", "clip_qkv", "multi_query_attention"
_OUTER = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "attn_out": "self_attn.o_proj",
}
_INNER |= {f"{part}_proj": f"self_attn.{part}_proj" for part in "qkv"}
_INNER |= {"ff_proj": "mlp.gate_proj", "up_proj": "mlp.up_proj", "ff_out": "mlp.down_proj"}


class LLaDA(Family):
    architectures = {"llada": "llama"}
    conventions = {"grid": "prompt"}
    mask_tokens = ("<|mdm_mask|>",)
    stop_tokens = ("<|eot_id|>",)
    sampler = GREEDY | {"window": 32}

    def transformer(self) -> dict[str, Any]:
        record = self.record
        self.require_values(
            block_type=("llama",), activation_type=("silu",), layer_norm_type=("rms",), rope=(True,)
        )
        self.require_values(**dict.fromkeys(_OFF, (None, False)))
        return {
            "model_type": "llama",
            "vocab_size": record.get("embedding_size") or record["vocab_size"],
            "hidden_size": record["d_model"],
            "intermediate_size": record.get("mlp_hidden_size") or record["mlp_ratio"] * record["d_model"],
            "num_hidden_layers": record["n_layers"],
            "num_attention_heads": record["n_heads"],
            "num_key_value_heads": record.get("n_kv_heads") or record["n_heads"],
            "max_position_embeddings": record["max_sequence_length"],
            "tie_word_embeddings": record["weight_tying"],
            "bos_token_id": None,
            **{key: record[key] for key in ("rope_theta", "rms_norm_eps", "eos_token_id")},
        }

    def rename(self, name: str) -> str:
        match = re.fullmatch(r"model\.transformer\.(?:blocks\.(\d+)\.)?(\w+)\.weight", name)
        if not match or match[2] not in (_INNER if match[1] else _OUTER):
            return name
        return (
            f"model.layers.{match[1]}.{_INNER[match[2]]}.weight" if match[1] else f"{_OUTER[match[2]]}.weight"
        )
