"""The lines that `patch` fuses in diffusers' models. Attention is not touched, so each back end stays in use."""

import sys
from collections.abc import Callable
from typing import Any

from ...kernels.template import Need
from ..fusions import (
    GATED_ACTIVATION,
    GATED_ADD,
    Fusion,
    Site,
    norm_kernel_for,
    of_activation,
    of_norms,
    qk_norm_rope_kernel,
)
from ..recognition import recognize
from ..rules import Rule
from ..steps import gates, norms
from ..steps.launch import Unfused
from . import diffusers_steps as steps

VERSIONS = ((0, 36), (1, 0))  # from, and up to


def _norm_rope(
    is_ours: Callable[..., bool], *options: Any, across_heads: bool = False, has_text: bool = False
) -> Fusion:
    """With `has_text`, some tokens are only normed."""

    def kernels(site: Site) -> list[Need] | None:
        if across_heads and getattr(site.module, "is_cross_attention", False):  # which is given no angles
            return None
        name = site.words.get("F", "apply_rotary_emb")
        # HunyuanVideo imports it inside the method.
        function = site.function(name) or getattr(sys.modules["diffusers.models.embeddings"], name, None)
        if function:
            steps.require_rope(recognize.of_function(is_ours, function, *options))
        width, heads = site.size("inner_dim"), site.size("heads")
        if not (width and heads):
            raise Unfused("the module does not state its head size")
        needs = [qk_norm_rope_kernel(site, width // heads, False, across_heads)]
        if has_text:
            norm = site.child("NORM1")
            needs.append(norm_kernel_for(norms.operands(norm), norm, width // heads, site.setting.dtype))
        return needs

    return Fusion("QK norm + RoPE", kernels)


_MODULATION = of_norms("norm + modulation", modulates=True)
_ADD_MODULATION = of_norms("gated add + norm + modulation", add=True, modulates=True)
_ACTIVATION_CONCAT = of_activation("activation + concat", lambda site: gates.op_for(site.child("ACT")))

_FLUX = [
    Rule(
        _norm_rope(steps.is_flux_rope),
        """
        Q = NORM1(Q)
        K = NORM2(K)
        if HASTEXT:
            Q2 = Q2.unflatten(-1, HEADS)
            K2 = K2.unflatten(-1, HEADS)
            V2 = V2.unflatten(-1, HEADS)
            Q2 = NORM3(Q2)
            K2 = NORM4(K2)
            Q = torch.cat([Q2, Q], dim=1)
            K = torch.cat([K2, K], dim=1)
            V = torch.cat([V2, V], dim=1)
        if R is not None:
            Q = F(Q, R, sequence_dim=1)
            K = F(K, R, sequence_dim=1)
        """,
        """
        if HASTEXT:
            Q, K = ours.flux_rope(
                F, R, (NORM3, NORM4, Q2.unflatten(-1, HEADS), K2.unflatten(-1, HEADS)), (NORM1, NORM2, Q, K)
            )
            V = torch.cat([V2.unflatten(-1, HEADS), V], dim=1)
        else:
            Q, K = ours.flux_rope(F, R, (NORM1, NORM2, Q, K))
        """,
    ),
    Rule(
        _ADD_MODULATION,
        """
        A = GATE * A
        H = H + A
        N = NORM(H)
        N = N * (1 + SCALE) + SHIFT
        """,
        "N, H = norms.add_norm(NORM, H, A, GATE, SCALE, SHIFT)",
    ),
    Rule(
        _ACTIVATION_CONCAT,
        """
        M = ACT(INPUT)
        O = O or {}
        A = self.attn(hidden_states=N, image_rotary_emb=R, **O)
        H = torch.cat([A, M], dim=2)
        """,
        """
        H = INPUT
        O = O or {}
        A = self.attn(hidden_states=N, image_rotary_emb=R, **O)
        H = gates.joined([A], ACT, H)
        """,
    ),
    Rule(_MODULATION, "NORM(X) * (1 + SCALE) + SHIFT", "norms.modulated(NORM, X, SCALE, SHIFT)"),
    Rule(
        _MODULATION,
        "NORM(X) * (1 + SCALE)[:, None, :] + SHIFT[:, None, :]",
        "norms.modulated(NORM, X, SCALE[:, None, :], SHIFT[:, None, :])",
    ),
    Rule(GATED_ADD, "A = GATE * A\nH = H + A", "H = gates.gated_add(H, GATE, A)"),
    Rule(GATED_ADD, "H = GATE * ADDEND\nH = R + H", "H = gates.gated_add(R, GATE, ADDEND)"),
]

_QWEN_ROPE = """
    if NORM1 is not None:
        Q = NORM1(Q)
    if NORM2 is not None:
        K = NORM2(K)
    if NORM3 is not None:
        Q2 = NORM3(Q2)
    if NORM4 is not None:
        K2 = NORM4(K2)
    if R is not None:
        T, T2 = R
        {choice}
        Q = F(Q, T, {options})
        K = F(K, T, {options})
        Q2 = F(Q2, T2, {options})
        K2 = F(K2, T2, {options})
    Q3 = torch.cat([Q2, Q], dim=1)
    K3 = torch.cat([K2, K], dim=1)
"""
_QWEN_FUSED = "Q3, K3 = ours.qwen_rope({function}, R, (NORM3, NORM4, Q2, K2), (NORM1, NORM2, Q, K), {options})"
_BY_DEVICE = "ROPE_PER_DEVICE.get(Q.device.type, DEFAULT)"  # as in diffusers 0.41

_QWEN_IMAGE = [
    Rule(
        _norm_rope(steps.is_qwen_rope, ("use_real", False)),
        _QWEN_ROPE.format(choice="", options="use_real=False"),
        _QWEN_FUSED.format(function="F", options="use_real=False"),
    ),
    Rule(
        _norm_rope(steps.is_qwen_rope),
        _QWEN_ROPE.format(choice=f"F = {_BY_DEVICE}", options=""),
        _QWEN_FUSED.format(function=_BY_DEVICE, options=""),
    ),
    Rule(
        _ADD_MODULATION,
        """
        H = H + G * A
        H2 = H2 + G2 * A2
        N = NORM1(H)
        M, G3 = self._modulate(N, P, I)
        O = MLP(M)
        H = H + G3 * O
        N2 = NORM2(H2)
        M2, G4 = self._modulate(N2, P2)
        """,
        """
        M, G3, H = ours.qwen_modulate(self, NORM1, P, I, H, G, A)
        O = MLP(M)
        H = gates.gated_add(H, G3, O)
        M2, G4, H2 = ours.qwen_modulate(self, NORM2, P2, None, H2, G2, A2)
        """,
    ),
    Rule(
        _MODULATION,
        "N = NORM(H)\nM, G = self._modulate(N, P, I)",
        "M, G = ours.qwen_modulate(self, NORM, P, I, H)[:2]",
    ),
    Rule(
        _MODULATION,
        "N = NORM(H)\nM, G = self._modulate(N, P)",
        "M, G = ours.qwen_modulate(self, NORM, P, None, H)[:2]",
    ),
]

_WAN = [
    Rule(
        _norm_rope(steps.is_wan_rope, across_heads=True),
        """
        Q = NORM1(Q)
        K = NORM2(K)
        Q = Q.unflatten(2, HEADS)
        K = K.unflatten(2, HEADS)
        V = V.unflatten(2, HEADS)
        if R is not None:
            DEF
            Q = F(Q, *R)
            K = F(K, *R)
        """,
        """
        V = V.unflatten(2, HEADS)
        if R is None:
            Q, K = ours.wan_norms(HEADS, NORM1, NORM2, Q, K)
        else:
            DEF
            Q, K = ours.wan_rope(F, R, HEADS, NORM1, NORM2, Q, K)
        """,
    ),
    Rule(
        of_norms("gated add + norm", add=True, in_float32=True),
        "H = (H.float() + A * G).type_as(H)\nN = NORM(H.float()).type_as(H)",
        "N, H = norms.add_norm(NORM, H, A, G, in_float32=True)",
    ),
    Rule(
        of_norms("add + norm + modulation", add=True, modulates=True, in_float32=True),
        "H = H + A\nN = (NORM(H.float()) * (1 + S) + T).type_as(H)",
        "N, H = norms.add_norm(NORM, H, A, None, S, T, in_float32=True)",
    ),
    Rule(
        of_norms("norm + modulation", modulates=True, in_float32=True),
        "(NORM(H.float()) * (1 + S) + T).type_as(H)",
        "norms.modulated(NORM, H, S, T, in_float32=True)",
    ),
    Rule(GATED_ADD, "(H.float() + A.float() * G).type_as(H)", "gates.gated_add(H, G, A, in_float32=True)"),
]

_FLUX_2 = [
    Rule(
        _norm_rope(steps.is_flux_rope),
        """
        Q = NORM1(Q)
        K = NORM2(K)
        if R is not None:
            Q = F(Q, R, sequence_dim=1)
            K = F(K, R, sequence_dim=1)
        """,
        "Q, K = ours.flux_rope(F, R, (NORM1, NORM2, Q, K))",
    ),
    Rule(_MODULATION, "N = NORM(H)\nN = (1 + SCALE) * N + SHIFT", "N = norms.modulated(NORM, H, SCALE, SHIFT)"),
    Rule(
        of_activation("gated activation + concat", lambda site: gates.op_for_halves(site.child("ACT"))),
        "M = ACT(M)\nH = torch.cat([H, M], dim=-1)",
        "H = gates.joined_halves(H, ACT, M)",
    ),
    Rule(GATED_ACTIVATION, "ACT(INPUT) * UP", "gates.gated(ACT, INPUT, UP)"),
]

_Z_IMAGE = [
    Rule(
        _norm_rope(steps.is_z_image_rope),
        """
        if NORM1 is not None:
            Q = NORM1(Q)
        if NORM2 is not None:
            K = NORM2(K)
        DEF
        if R is not None:
            Q = F(Q, R)
            K = F(K, R)
        """,
        "DEF\nQ, K = ours.z_image_rope(F, R, (NORM1, NORM2, Q, K))",
    ),
    Rule(
        _ADD_MODULATION,
        """
        H = H + GATE1 * ADDEND
        H = H + GATE2 * AFTER(MLP(NORM(H) * SCALE))
        """,
        """
        T, H = norms.add_scaled(NORM, H, ADDEND, GATE1, SCALE)
        H = H + GATE2 * AFTER(MLP(T))
        """,
    ),
    Rule(_MODULATION, "NORM(H) * SCALE", "norms.scaled(NORM, H, SCALE)"),
    Rule(
        of_activation("gated activation", lambda site: steps.gating_op(site.module)),
        "self._forward_silu_gating(INPUT, UP)",
        "ours.z_image_gated(self, INPUT, UP)",
    ),
]

_HUNYUAN_VIDEO = [
    Rule(
        _norm_rope(steps.is_flux_rope, has_text=True),
        """
        if NORM1 is not None:
            Q = NORM1(Q)
        if NORM2 is not None:
            K = NORM2(K)
        if R is not None:
            from ..embeddings import apply_rotary_emb
            if A.add_q_proj is None and E is not None:
                Q = torch.cat([apply_rotary_emb(Q[:, : -E.shape[1]], R, sequence_dim=1), Q[:, -E.shape[1] :]], dim=1)
                K = torch.cat([apply_rotary_emb(K[:, : -E.shape[1]], R, sequence_dim=1), K[:, -E.shape[1] :]], dim=1)
            else:
                Q = apply_rotary_emb(Q, R, sequence_dim=1)
                K = apply_rotary_emb(K, R, sequence_dim=1)
        if A.add_q_proj is not None and E is not None:
            Q2 = A.add_q_proj(E)
            K2 = A.add_k_proj(E)
            V2 = A.add_v_proj(E)
            Q2 = Q2.unflatten(2, HEADS)
            K2 = K2.unflatten(2, HEADS)
            V2 = V2.unflatten(2, HEADS)
            if NORM3 is not None:
                Q2 = NORM3(Q2)
            if NORM4 is not None:
                K2 = NORM4(K2)
            Q = torch.cat([Q, Q2], dim=1)
            K = torch.cat([K, K2], dim=1)
            V = torch.cat([V, V2], dim=1)
        """,
        """
        from ..embeddings import apply_rotary_emb
        if A.add_q_proj is not None and E is not None:
            T = NORM3, NORM4, A.add_q_proj(E).unflatten(2, HEADS), A.add_k_proj(E).unflatten(2, HEADS)
            V = torch.cat([V, A.add_v_proj(E).unflatten(2, HEADS)], dim=1)
        else:
            T = None if E is None else E.shape[1]
        Q, K = ours.hunyuan_rope(apply_rotary_emb, R, (NORM1, NORM2, Q, K), T)
        """,
    ),
    Rule(
        _ADD_MODULATION,
        """
        H = H + A * GATE1
        H2 = H2 + A2 * GATE2
        N = NORM1(H)
        N2 = NORM2(H2)
        N = N * (1 + SCALE1) + SHIFT1
        N2 = N2 * (1 + SCALE2) + SHIFT2
        """,
        """
        N, H = norms.add_norm(NORM1, H, A, GATE1, SCALE1, SHIFT1)
        N2, H2 = norms.add_norm(NORM2, H2, A2, GATE2, SCALE2, SHIFT2)
        """,
    ),
    Rule(
        _ACTIVATION_CONCAT,
        """
        M = ACT(INPUT)
        N, N2 = N[:, :-L, :], N[:, -L:, :]
        A, A2 = self.attn(hidden_states=N, encoder_hidden_states=N2, attention_mask=MASK, image_rotary_emb=R)
        A = torch.cat([A, A2], dim=1)
        H = torch.cat([A, M], dim=2)
        """,
        """
        H = INPUT
        N, N2 = N[:, :-L, :], N[:, -L:, :]
        T = self.attn(hidden_states=N, encoder_hidden_states=N2, attention_mask=MASK, image_rotary_emb=R)
        H = gates.joined(T, ACT, H)
        """,
    ),
    Rule(GATED_ADD, "H = GATE * ADDEND\nH = H + R", "H = gates.gated_add(R, GATE, ADDEND)"),
]

RULES = [
    *_FLUX, *_QWEN_IMAGE, *_WAN, *_FLUX_2, *_Z_IMAGE, *_HUNYUAN_VIDEO,
    Rule(GATED_ADD, "H = H + GATE * ADDEND", "H = gates.gated_add(H, GATE, ADDEND)"),
]  # fmt: skip
