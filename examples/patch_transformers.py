"""Puts jit-kernel's ops into transformers' Qwen3, Gemma 3 and Llama, for inference.

    python examples/patch_transformers.py Qwen/Qwen3-0.6B --prompt "The capital of France is"

takes a model's name or folder, and generates with the stock model and then the patched one.
"""

import argparse
import inspect
import sys
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import jit_kernel as jk

MODEL_TYPES = ("qwen3", "gemma3_text", "llama")
ACTIVATIONS = {"silu": jk.silu_and_mul, "gelu_pytorch_tanh": jk.gelu_tanh_and_mul}
# transformers renamed it between 5.17 and 5.27.
CACHE_KEYWORD = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def joined(*layers: nn.Linear) -> Any:
    """One matrix product for several projections. Their weights become views of it, so nothing is held twice."""
    weight = torch.cat([layer.weight for layer in layers])
    for layer, part in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
        layer.weight.data = part
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return partial(nn.functional.linear, weight=weight, bias=bias)


def patch_attention(attention: Any, config: Any, gemma: bool) -> None:
    project = joined(attention.q_proj, attention.k_proj, attention.v_proj)
    heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
    norm: dict[str, Any] = {"norm": False}
    if hasattr(attention, "q_norm"):
        weights = {"q_weight": attention.q_norm.weight, "k_weight": attention.k_norm.weight}
        norm = {**weights, "weight_offset": float(gemma), "eps": config.rms_norm_eps}
    window = {"sliding_window": attention.sliding_window} if hasattr(attention, "sliding_window") else {}
    eager = sys.modules[type(attention).__module__].eager_attention_forward

    def forward(
        hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        cache = kwargs.pop(CACHE_KEYWORD)
        q, k, v = project(hidden_states).unflatten(-1, (-1, attention.head_dim)).split(heads, dim=2)
        jk.qk_norm_rope(q, k, *position_embeddings, **norm)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
        out, scores = attend(attention, q, k, v, attention_mask, scaling=attention.scaling, **window, **kwargs)
        return attention.o_proj(out.flatten(2)), scores

    attention.forward = forward


def patch_layer(layer: Any, config: Any, gemma: bool) -> None:
    patch_attention(layer.self_attn, config, gemma)
    gate_and_up, eps = joined(layer.mlp.gate_proj, layer.mlp.up_proj), config.rms_norm_eps
    activation = ACTIVATIONS[config.hidden_activation if gemma else config.hidden_act]

    def forward(hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        residual, _ = layer.self_attn(layer.input_layernorm(hidden_states), attention_mask=attention_mask, **kwargs)
        x = hidden_states.clone()  # the caller may keep its tensor
        if gemma:
            residual = layer.post_attention_layernorm(residual)
            jk.gemma_fused_add_rmsnorm(x, residual, layer.pre_feedforward_layernorm.weight, eps)
        else:
            jk.fused_add_rmsnorm(x, residual, layer.post_attention_layernorm.weight, eps)
        x = layer.mlp.down_proj(activation(gate_and_up(x)))
        return residual.add_(layer.post_feedforward_layernorm(x) if gemma else x)

    layer.forward = forward


@torch.no_grad()
def patch(model: Any) -> Any:
    """Patch a causal LM in place, once it has its final device and a 16-bit dtype."""
    config = model.config.get_text_config()
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"model_type must be one of {', '.join(MODEL_TYPES)}, got {config.model_type}")
    gemma = config.model_type == "gemma3_text"
    body = getattr(model.model, "language_model", model.model)
    tables = {
        kind: jk.RopeConfig.from_hf(config, layer_type=kind).cos_sin_cache(device=model.device)
        for kind in (set(config.layer_types) if gemma else [None])
    }

    def positions_and_table(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor]:
        return position_ids.expand(x.shape[:2]), tables[layer_type]

    body.rotary_emb.forward = positions_and_table
    for module in body.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(
                jk.gemma_rmsnorm if gemma else jk.rmsnorm, weight=module.weight, eps=config.rms_norm_eps
            )
    for layer in body.layers:
        patch_layer(layer, config, gemma)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    inputs = tokenizer(args.prompt, return_tensors="pt").to(device)
    for form in ("stock", "patched"):
        if form == "patched":
            patch(model)
        model.generate(**inputs, max_new_tokens=2, do_sample=False)  # first calls load the kernels
        start = time.perf_counter()
        text = tokenizer.decode(model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0])
        print(f"{form} on {device}, {time.perf_counter() - start:.2f} s: {text!r}")


if __name__ == "__main__":
    main()
