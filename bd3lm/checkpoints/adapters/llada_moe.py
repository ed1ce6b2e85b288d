"""LLaDA-MoE: Qwen 3's mixture of experts, unshifted, with full attention."""

from collections.abc import Mapping
from typing import Any

from bd3lm.checkpoints.adapters.family import GREEDY, Family


class LLaDAMoE(Family):
    architectures = {"llada": "qwen3_moe"}
    conventions = {"grid": "prompt"}
    mask_tokens = ("<|mask|>",)
    stop_tokens = ("<|role_end|>",)
    sampler = GREEDY | {"window": 32}

    @classmethod
    def serves(cls, record: Mapping[str, Any]) -> bool:
        """It has the dense LLaDA's `model_type`."""
        return super().serves(record) and "num_experts" in record

    def transformer(self) -> dict[str, Any]:
        record, off = self.record, (None, False)
        self.require_values(qk_layernorm=(True,), moe_router_score_function=(None, "softmax"), clip_qkv=off)
        self.require_values(
            moe_router_enable_expert_bias=off, shared_expert_intermediate_size=off, norm_topk_prob=off
        )
        self.require_values(partial_rotary_factor=(1,), routed_scaling_factor=(None, 1))
        return (
            {"router_aux_loss_coef": 0.01, "rms_norm_eps": 1e-5}
            | super().transformer()
            | {
                "intermediate_size": record["dense_intermediate_size"],
                "moe_intermediate_size": record["expert_intermediate_size"],
                "num_key_value_heads": record.get("num_key_value_heads") or record["num_attention_heads"],
                "mlp_only_layers": [
                    index for index, sparse in enumerate(record["moe_layer_freq"]) if not sparse
                ],
                "norm_topk_prob": False,
            }
        )
