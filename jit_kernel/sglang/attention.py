"""Hooks that fuse the QK norm, RoPE and the KV store ahead of SGLang's attention.

Each is for one exact class, whose stock code it restates. A subclass may differ anywhere, and is left alone.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops import mla, qk_norm_rope
from .choice import Original, must_repeat_sglangs_bits, takes
from .layers import project, rms_obstacles

_MLA_BACKENDS = ("triton", "fa3", "flashinfer", "flashmla")  # whose decode reads the new token from the cache


def _slots_less_one(forward_batch: Any, layer_id: int) -> Tensor:
    """Worked out once in each pass through the layers, also when a graph's capture repeats one batch."""
    source = forward_batch.out_cache_loc
    if is_compiling():
        return source - 1
    last_source, last_layer, slots = vars(forward_batch).get("_jit_kernel_slots", (None, layer_id, None))
    slots = slots if last_source is source and last_layer < layer_id else source - 1
    vars(forward_batch)["_jit_kernel_slots"] = (source, layer_id, slots)
    return slots


def _kv_store(attention: Any, v: Tensor, is_neox: bool, forward_batch: Any) -> dict[str, Tensor]:
    """The arguments of our store, or none if SGLang's attention is to do it."""
    from sglang.srt.layers.attention import fused_set_kv_buffer as store
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    pool = store.get_token_to_kv_pool()
    # A subclass may translate slots, and another layout has no row for each slot.
    is_plain = type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache
    layer, slots = attention.attn, forward_batch.out_cache_loc
    has_scales = layer.k_scale is not None or layer.v_scale is not None
    obstacles = {
        "the cache is not the plain pool with a row for each slot": not is_plain,
        "this kind of cache has no fused store": not store.enable_fused_set_kv_buffer(forward_batch),
        "the cache has scales or another dtype": has_scales or v.dtype != torch.bfloat16,
        "not every token has a slot": slots is None or slots.shape != v.shape[:1],
    }
    variant = (attention.head_dim, is_neox, v.dtype, v.dtype)
    if not takes("the KV store", obstacles, qk_norm_rope.can_use_qk_norm_rope, *variant):
        return {}
    cache = store.create_fused_set_kv_buffer_arg(v, layer, forward_batch)
    # Padding goes to slot 0, which must stay as it is. Counted from slot 1 that is -1, which our op skips.
    slots = _slots_less_one(forward_batch, layer.layer_id)
    return {"v": v, "k_cache": cache.k_buffer[1:], "v_cache": cache.v_buffer[1:], "slots": slots}


def _is_table(rope: Any, positions: Tensor) -> bool:
    """A subclass that keeps these methods differs only in its table."""
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    methods = ("forward", "forward_cuda")
    reads_table = all(getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in methods)
    return reads_table and positions.dim() == 1 and rope.position_start == 0


def _is_plain_norm(norm: Any) -> bool:
    from sglang.srt.layers.layernorm import RMSNorm

    return type(norm) is RMSNorm and not any(rms_obstacles(norm).values())


def _takes_attention(attention: Any, x: Any, is_neox: bool, obstacles: dict[str, object]) -> bool:
    is_tensor = isinstance(x, Tensor)
    common = {
        "inference is to be deterministic": must_repeat_sglangs_bits(),
        "its input is quantised, or has no tokens": not (is_tensor and len(x)),
    }
    variant = (attention.head_dim, is_neox, x.dtype if is_tensor else None)
    return takes("QK norm + RoPE", common | obstacles, qk_norm_rope.can_use_qk_norm_rope, *variant)


def _attend(
    attention: Any, x: Tensor, positions: Tensor, table: Tensor, is_neox: bool, forward_batch: Any, **norm: Any
) -> Tensor:
    q, k, v = project(attention.qkv_proj, x).split([attention.q_size, attention.kv_size, attention.kv_size], -1)
    store: dict[str, Any] = _kv_store(attention, v, is_neox, forward_batch)
    qk_norm_rope.qk_norm_rope(q, k, positions, table, head_dim=attention.head_dim, is_neox=is_neox, **norm, **store)
    out = attention.attn(q, k, v, forward_batch, save_kv_cache=not store)
    return attention.o_proj(out.reshape(-1, attention.q_size))[0]


def _norm_weights(attention: Any) -> dict[str, Any]:
    return {"q_weight": attention.q_norm.weight.data, "k_weight": attention.k_norm.weight.data}


def _is_one_of(module: Any, *classes: str) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}".removeprefix("sglang.srt.models.") in classes


def qwen3(original: Original, attention: Any, positions: Tensor, hidden_states: Any, forward_batch: Any) -> Any:
    """Dense or with experts."""
    if _is_one_of(attention, "qwen3.Qwen3Attention", "qwen3_moe.Qwen3MoeAttention"):
        rope, norms = attention.rotary_emb, (attention.q_norm, attention.k_norm)
        are_plain = all(map(_is_plain_norm, norms)) and norms[0].variance_epsilon == norms[1].variance_epsilon
        obstacles = {
            "its RoPE is more than a table": not _is_table(rope, positions),
            "its norms differ from the plain ones": not are_plain,
            "SGLang's own fused kernel was asked for": attention.use_fused_qk_norm_rope,
        }
        if _takes_attention(attention, hidden_states, getattr(rope, "is_neox_style", True), obstacles):
            angles, eps = (positions, rope.cos_sin_cache, rope.is_neox_style), norms[0].variance_epsilon
            return _attend(attention, hidden_states, *angles, forward_batch, eps=eps, **_norm_weights(attention))
    return original(attention, positions, hidden_states, forward_batch)


def _as_table(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Positions and a table with a row for each token. The layers of one pass share them."""
    if not is_compiling() and (known := vars(cos).get("_jit_kernel_table")):
        return known
    table = torch.cat([each.flatten(0, -2).chunk(2, -1)[0] for each in (cos, sin)], -1)
    angles = torch.arange(len(table), device=table.device), table
    if not is_compiling():
        vars(cos)["_jit_kernel_table"] = angles
    return angles


def gemma3_angles(original: Original, rope: Any, x: Tensor, position_ids: Tensor) -> Any:
    """The same cos and sin from a third of the kernels, laid out so that our table is a view of them."""
    is_plain = _is_one_of(rope, "gemma3_causal.Gemma3RotaryEmbedding") and rope.rope_type in ("default", "linear")
    if not is_plain or rope.attention_scaling != 1 or is_compiling() or must_repeat_sglangs_bits():
        return original(rope, x, position_ids)
    angles = position_ids.reshape(-1, 1, 1) * rope.inv_freq.to(x.device, torch.float32)
    tokens, _, pairs = angles.shape
    rows = x.new_empty(tokens, 4, pairs)  # the cosines twice, then the sines twice
    torch.cos(angles.expand(-1, 2, -1), out=rows[:, :2])
    torch.sin(angles.expand(-1, 2, -1), out=rows[:, 2:])
    cos, sin = rows.view(*position_ids.shape, 4 * pairs).chunk(2, -1)
    vars(cos)["_jit_kernel_table"] = torch.arange(tokens, device=x.device), rows[:, 1:3].flatten(1)
    return cos, sin


def gemma3(
    original: Original, attention: Any, positions: Tensor, hidden_states: Any, position_embeddings: Any,
    forward_batch: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """By the angles that the model passes in. The layer's own `rotary_emb` lacks the global layers' scaling."""
    from sglang.srt.layers.layernorm import Gemma3RMSNorm

    if _is_one_of(attention, "gemma3_causal.Gemma3Attention") and position_embeddings is not None:
        q_norm, k_norm, (cos, sin) = attention.q_norm, attention.k_norm, position_embeddings
        are_plain = type(q_norm) is type(k_norm) is Gemma3RMSNorm and q_norm.eps == k_norm.eps
        obstacles: dict[str, object] = {
            "its norms differ from the plain ones": not are_plain,
            "its angles do not cover a head": cos.shape[-1] != attention.head_dim,
        }
        if _takes_attention(attention, hidden_states, True, obstacles):
            norm = {"eps": q_norm.eps, "weight_offset": 1.0, **_norm_weights(attention)}
            return _attend(attention, hidden_states, *_as_table(cos, sin), True, forward_batch, **norm)
    return original(attention, positions, hidden_states, position_embeddings, forward_batch, **kwargs)


def _takes_mla(attention: Any, positions: Tensor, forward_batch: Any, is_scaled: bool) -> bool:
    from sglang.srt.layers.attention.fused_set_kv_buffer import get_token_to_kv_pool
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla

    pool, dtype, slots = get_token_to_kv_pool(), attention.kv_a_layernorm.weight.dtype, forward_batch.out_cache_loc
    has_lora = forward_mla.kv_b_lora_correction(attention) or forward_mla._SGLANG_EXPERIMENTAL_LORA_OPTI
    is_quantised = attention.use_deep_gemm_bmm or getattr(attention.w_kc, "dtype", None) != dtype
    obstacles = {
        "inference is to be deterministic": must_repeat_sglangs_bits(),
        "it is sparse, scaled or split along the text": attention.use_dsa or is_scaled or attention.dcp_size > 1,
        "its absorbed weights are quantised or have an adapter": is_quantised or has_lora,
        "its sizes are not DeepSeek's": (attention.kv_lora_rank, attention.qk_rope_head_dim) != (512, 64),
        "its RoPE is more than a table": not _is_table(attention.rotary_emb, positions),
        "its norm differs from the plain one": not _is_plain_norm(attention.kv_a_layernorm),
        "its attention back end is not one that we know": attention.current_attention_backend not in _MLA_BACKENDS,
        "the cache is not the plain pool": type(pool) is not MLATokenToKVPool or not attention.save_kv_cache,
        "the cache has scales or another dtype": pool.dtype != dtype or attention.attn_mqa.k_scale is not None,
        "not every token has a slot": slots is None or slots.shape != positions.shape,
    }
    is_neox = getattr(attention.rotary_emb, "is_neox_style", False)
    return takes("MLA's norm + RoPE + store", obstacles, mla.can_use_mla_norm_rope_store, is_neox, dtype)


def mla_prepare(
    original: Original, attention: Any, positions: Tensor, hidden_states: Any, forward_batch: Any, zero_allocator: Any,
    llama_4_scaling: Any = None, prev_topk_indices: Any = None,
) -> Any:  # fmt: skip
    """Of DeepSeek V2 and V3, in decode."""
    from sglang.srt.layers.layer_boundary import get_attn_tp_context
    from sglang.srt.model_executor.forward_context import get_kv_layers

    is_ours = _is_one_of(attention, "deepseek_v2.DeepseekV2AttentionMLA") and forward_batch.forward_mode.is_decode()
    if not (is_ours and _takes_mla(attention, positions, forward_batch, llama_4_scaling is not None)):
        arguments = (positions, hidden_states, forward_batch, zero_allocator, llama_4_scaling, prev_topk_indices)
        return original(attention, *arguments)
    if attention.q_lora_rank is None:
        q = attention.q_proj(hidden_states)[0].view(-1, attention.num_local_heads, attention.qk_head_dim)
        latent = attention.kv_a_proj_with_mqa(hidden_states)[0]
    else:
        q, latent = get_attn_tp_context().fetch_qkv_latent().tensor_split([attention.q_lora_rank], -1)
        q = attention.q_b_proj_forward(attention.q_a_layernorm(q))
    q_nope, q_pe, k_pe = attention._split_q_nope_pe(q, latent)
    rope, norm, layer_id = attention.rotary_emb, attention.kv_a_layernorm, attention.attn_mqa.layer_id
    cache, slots = get_kv_layers().read(layer_id).key()[1:], _slots_less_one(forward_batch, layer_id)
    options = {"eps": norm.variance_epsilon, "is_neox": rope.is_neox_style}
    mla.mla_norm_rope_store(q_pe, latent, norm.weight.data, positions, rope.cos_sin_cache, cache, slots, **options)
    attention._kv_cache_saved_early = True
    rank = attention.kv_lora_rank
    k_nope = latent[:, None, :rank]
    if attention.current_attention_backend == "triton" and not is_compiling():
        # It takes whole heads. K is one already, and the product writes straight into Q's.
        whole_q = q.new_empty(*q_pe.shape[:2], latent.shape[1])
        whole_q[..., rank:] = q_pe
        absorbed = whole_q[..., :rank]
        torch.bmm(q_nope.transpose(0, 1), attention.w_kc, out=absorbed.transpose(0, 1))
        vars(k_nope)["_jit_kernel_heads"] = whole_q, latent[:, None]
    else:
        absorbed = torch.bmm(q_nope.transpose(0, 1), attention.w_kc).transpose(0, 1)
    return q_pe, k_pe, absorbed, k_nope, forward_batch, zero_allocator, positions, None, None, None


def mla_core(original: Original, attention: Any, *arguments: Any, **options: Any) -> Any:
    """Leaves out SGLang's concatenations where `mla_prepare` has made whole heads."""
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla

    heads = None if is_compiling() or options else getattr(arguments[3], "_jit_kernel_heads", None)
    if heads is None:
        return original(attention, *arguments, **options)
    k_nope, forward_batch, zero_allocator = arguments[3:6]
    out = attention.attn_mqa(*heads, k_nope, forward_batch, save_kv_cache=False)
    values = attention.project_mla_values(
        out.view(-1, attention.num_local_heads, attention.kv_lora_rank), zero_allocator
    )
    return forward_mla._finish_absorb_output(attention, values, None, None)
