"""Records a layer's attention as our kernel, which reads the cache where it lies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.decode import attention, sample
from ..ops.machinery.expect import HALVES
from ..patching.recognition.trial import agree, random
from ..torch_bridge import torch_internals
from .experts import indexed_product
from .stand_ins import Cached, Opaque, StandInCache, Stored
from .states.kind import Inputs
from .tape import NoGraph, RecordedCall, Recorder


class Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


def _scoring(
    function: Callable[..., Any], module: Any, query: Tensor, kv_heads: int, options: dict[str, Any], recorder: Recorder
) -> Scoring:
    """Tries the model's attention function on the CPU, since one may ignore an option or have sinks."""
    heads, head_dim = query.shape[1], query.shape[3]
    scale, softcap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or 0.0
    sizes = torch.logspace(0, 2, heads, device="cpu")[:, None, None] / (scale * head_dim**0.5)  # up to past any cap
    key, value = random(2, 1, kv_heads, 6, head_dim)
    query = random(1, heads, 1, head_dim, seed=1) * sizes
    own = {name: each for name, each in torch_internals.parameters_of(module).items() if each is not None}
    tried = {
        name: 1 + random(heads, seed=2 + at) for at, (name, each) in enumerate(own.items()) if each.shape == (heads,)
    }
    given = {id(own[name]): each for name, each in tried.items()}
    options = {
        name: given.get(id(each), Opaque(name, recorder) if isinstance(each, Tensor) else each)
        for name, each in options.items()
    }
    try:
        got = function(torch_internals.twin_of(module, type(module), tried), query, key, value, None, **options)[0]
    except AttributeError as error:
        raise NoGraph(f"its attention has weights of its own, `{error.name}`") from None
    key, value = (each.repeat_interleave(heads // kv_heads, 1) for each in (key, value))
    scores = query @ key.mT * scale
    for cap in dict.fromkeys((softcap, 0.0)):
        capped = (scores / cap).tanh() * cap if cap else scores
        for name in (None, *tried):
            with_sink = torch.cat([capped, tried[name].view(1, heads, 1, 1)], -1) if name else capped
            if agree(got.half(), (with_sink.softmax(-1)[..., :6] @ value).transpose(1, 2).half()):
                return Scoring(float(scale), float(cap), own[name] if name else None)
    raise NoGraph(f"{function.__name__} is no plain attention")


def has_latent_cache(module: Any) -> bool:
    """MLA caches one short vector for a token, from which `expand_kv` makes the keys and values of all heads."""
    return hasattr(type(module), "expand_kv") and "kv_b_proj" in torch_internals.children_of(module)


def _expands_plainly(module: Any, stored: Stored, heads: int) -> bool:
    """Whether each key is a part of the projection and then the shared vector, and each value the rest."""
    latent, shared = (random(2, 1, 3, each.shape[3], seed=at) for at, each in enumerate((stored.key, stored.value)))
    projected = random(2, 1, 3, len(module.kv_b_proj.weight), seed=2)
    twin = torch_internals.twin_of(module, type(module), {})
    vars(twin)["kv_b_proj"] = lambda x: (
        projected.view(*x.shape[:-1], -1) if torch.equal(x.flatten(), latent.flatten()) else None
    )
    by_head = projected.view(2, 3, heads, -1).transpose(1, 2)
    own, values = by_head.tensor_split([module.qk_nope_head_dim], -1)
    wanted = torch.cat([own, shared.expand(-1, heads, -1, -1)], -1), values
    return agree(type(module).expand_kv(twin, latent, shared), wanted)


class AttentionRecording:
    def __init__(self, recorder: Recorder, cache: StandInCache, inputs: Inputs) -> None:
        self._recorder, self._cache, self._inputs = recorder, cache, inputs
        self._workspaces: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def expand_kv(self, module: Any, latent: Any, shared: Any) -> tuple[Cached, Cached]:
        """Stands in for that method of MLA's. The projection is left to `attend`."""
        stored = self._stored(latent, shared)
        return Cached(stored, 0, self._recorder, module), Cached(stored, 1, self._recorder, module)

    def _stored(self, key: Any, value: Any) -> Stored:
        are_cached = type(key) is type(value) is Cached and (key.part, value.part) == (0, 1)
        if not (are_cached and key.stored is value.stored and key.expanded_by is value.expanded_by):
            self._recorder.refuse("its attention does not read a layer of the cache")
        return key.stored

    def attend(
        self, function: Callable[..., Any], module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        stored, recorder = self._stored(key, value), self._recorder
        if query.dtype not in HALVES or query.shape[2] != 1:
            recorder.refuse(f"we have no decode attention for queries of {list(query.shape)} in {query.dtype}")
        if options.get("dropout") or options.get("output_attentions"):
            recorder.refuse("its attention has dropout, or must give its weights")
        q, k, v = (each[:, :, 0] for each in (query, stored.key, stored.value))
        with torch_internals.unwatched(), torch.autocast("cpu", enabled=False):
            window = self._cache.window_of(attention_mask)
            scoring = _scoring(
                function, module, query, q.shape[1] if key.expanded_by else k.shape[1], options, recorder
            )
        if self._inputs.windows.setdefault(stored.layer, window) != window:
            recorder.refuse("layers that share keys and values have different windows")
        if key.expanded_by:
            return self._attend_to_latents(key.expanded_by, stored, q, scoring)[:, None], None
        return self._add(stored.layer, q, k, v, scoring)[:, None], None

    def _attend_to_latents(self, module: Any, stored: Stored, q: Tensor, scoring: Scoring) -> Tensor:
        """The projection's part for keys moves into the queries, and that for values follows the attention."""
        (batch, heads, _), recorder = q.shape, self._recorder
        weight, bias = torch_internals.linear_operands(module.kv_b_proj) or (None, True)
        with torch_internals.unwatched():
            if weight is None or bias is not None or not _expands_plainly(module, stored, heads):
                recorder.refuse("its latent cache is expanded by more than one plain product")
            every_head = torch.arange(heads, device=q.device)[None]
        self._keep(every_head)
        own, latent_dim = module.qk_nope_head_dim, stored.key.shape[3]
        for_keys, for_values = weight.unflatten(0, (heads, -1)).tensor_split([own], 1)
        k = torch.cat([stored.key[:, :, 0], stored.value[:, :, 0]], 2)
        absorbed = q.new_empty(batch, heads, k.shape[2])
        absorbed[:, :, latent_dim:] = q[:, :, own:]
        if batch == 1:
            latent_part = absorbed[:, :, :latent_dim]
            indexed_product(recorder, q[:, :, :own], for_keys, every_head, latent_part, is_transposed=True)
        else:  # every token takes every head's matrix, which is what cuBLAS is good at
            absorbed[:, :, :latent_dim] = torch.bmm(q[:, :, :own].transpose(0, 1), for_keys).transpose(0, 1)
        mixed = self._add(stored.layer, absorbed, k, k[:, :, :latent_dim], scoring, is_latent=True)
        if batch > 1:
            return torch.bmm(mixed.transpose(0, 1), for_values.mT).transpose(0, 1).contiguous()
        out = q.new_empty(batch, heads, for_values.shape[1])
        return indexed_product(recorder, mixed, for_values, every_head, out, is_transposed=False)

    def _keep(self, *tensors: Tensor) -> None:
        self._recorder.give(*tensors)
        self._inputs.kept += tensors

    def _add(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, is_latent: bool = False) -> Tensor:
        inputs, sizes = self._inputs, (q.shape[0], q.shape[1], k.shape[1], q.shape[2], v.shape[2])
        q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
        out = q.new_empty(*q.shape[:2], v.shape[2])
        with torch_internals.unwatched():
            if sizes not in self._workspaces:
                self._workspaces[sizes] = attention.workspace(*sizes, device=q.device)
                self._keep(*self._workspaces[sizes])
            partials, arrivals = self._workspaces[sizes]
            tables = {"place": inputs.places[layer], "lengths": inputs.state[sample.LENGTHS], "pads": inputs.pads}
            call = RecordedCall.of(
                attention.OP, q=q, k=k, v=v, out=out, partials=partials, arrivals=arrivals, is_latent=is_latent,
                **scoring._asdict(), **tables,
            )  # fmt: skip
            try:
                attention.OP.checked(list(call.but(cache=q.new_empty(1)).arguments.values()))
            except (TypeError, ValueError) as error:
                self._recorder.refuse(f"our attention kernel does not take it ({str(error).partition(': ')[2]})")
        self._recorder.add(call)
        inputs.attended.append(layer)
        return out
