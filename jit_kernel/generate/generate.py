"""The class that `patch` gives a model that generates, and the choice of a loop for each call."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMixin

from ..errors import JitKernelError
from ..kernels.template import Need
from ..ops.decode import attention, experts, matvec, sample
from ..ops.machinery.expect import HALVES
from ..patching import explain, subclass
from ..patching.plan import version_of
from ..torch_bridge import gpu, torch_internals
from . import loop
from .attention import has_latent_cache
from .cache import require_plain
from .decoder import CACHE_NAME, KEPT, Decoder, Kept, log, stay_eager
from .experts import has_known_experts
from .guards import is_library, replaced_method
from .tape import NoGraph

_LOOP_VERSIONS = ((5, 17), (5, 28))  # from, and up to: those whose `_sample` our loop is known to equal
_LOOP_METHODS = (
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)
_MIXIN = GenerationMixin()
_OTHER_MODES = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def kernels_for(model: Any) -> list[Need]:
    """Lists the kernels of a recorded step, beside the ones that the eager path needs too."""
    config, dtype = model.config.get_text_config(decoder=True), model.dtype
    sizes = {
        vars(module).get("head_dim")
        for module in model.modules()
        if "scaling" in vars(module) and "layer_idx" in vars(module)
    }
    if dtype not in HALVES or config.is_encoder_decoder:
        return []
    kernels = [matvec.KERNEL, sample.KERNEL]
    if any(has_latent_cache(each) or (has_known_experts(each) and each.is_transposed) for each in model.modules()):
        kernels.append(experts.KERNEL)
    of_attention = ((attention.KERNEL, attention.variant(size, size, dtype)) for size in sizes if size)
    return [*of_attention, *((kernel, {"dtype": dtype}) for kernel in kernels)]


def forget(model: nn.Module) -> None:
    KEPT.pop(model, None)


class _StandIn:
    """Stands for the model in transformers' own loop, whose steps it hands to a decoder."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **arguments: Any) -> Any:
        return self._decoder(**arguments)


def _require_servable(model: Any, config: Any, kwargs: dict[str, Any]) -> None:
    text = model.config.get_text_config(decoder=True)
    if gpu.index_of(next(model.parameters())) is None:
        raise NoGraph("the model is not on an NVIDIA GPU")
    if model.dtype not in HALVES:
        raise NoGraph("the model is not in bfloat16 or float16")
    if model.config.is_encoder_decoder or getattr(text, "attention_chunk_size", None):
        raise NoGraph("the model has an encoder, or attends in chunks")
    if text._attn_implementation not in ("sdpa", "eager"):
        raise NoGraph(f"its attention is {text._attn_implementation}")
    if subclass.stock_class(model)._sample is not GenerationMixin._sample or replaced_method(_MIXIN, ("_sample",)):
        raise NoGraph("the model has a loop of its own")
    if config.compile_config is not None or kwargs.get("synced_gpus"):
        raise NoGraph("the call asks for torch.compile, or for synced GPUs")
    if not kwargs.get("use_cache") or kwargs.get(CACHE_NAME) is None:
        raise NoGraph("the call has no cache of keys and values")
    require_plain(kwargs[CACHE_NAME])
    is_watched = torch_internals.is_traced() or torch_internals.has_function_mode() or torch.is_grad_enabled()
    if is_watched or torch_internals.is_any_autocast_enabled():
        raise NoGraph("autocast, gradients or a torch mode are on")
    if model.device.type == "cuda":
        with torch.cuda.device(model.device):
            if torch.cuda.is_current_stream_capturing():
                raise NoGraph("the caller is capturing a graph")


def _is_own_loop_alike(model: Any, prompt: Tensor, config: Any, kwargs: dict[str, Any]) -> bool:
    names = tuple(name for name in _LOOP_METHODS if hasattr(GenerationMixin, name))
    are_inherited = all(inspect.getattr_static(model, name) is vars(GenerationMixin)[name] for name in names)
    extras = config.output_scores or config.output_logits or config.output_attentions or config.output_hidden_states
    return (
        _LOOP_VERSIONS[0] <= version_of("transformers") < _LOOP_VERSIONS[1]
        and are_inherited
        and not replaced_method(_MIXIN, names)
        and not (extras or config.is_assistant)
        and (prompt.device, prompt.dtype) == (model.device, torch.int64)
    )


def _runs_users_code(model: Any, processors: Any, criteria: Any) -> bool:
    """Whether transformers' loop calls anything between two steps that is not surely a library's own."""
    for each in (processors, criteria, *processors, *criteria):
        holds_function = any(map(callable, vars(each).values()))
        if holds_function or not type(each).__module__.startswith("transformers.") or replaced_method(each):
            return True
    functions = (getattr(getattr(model, name), "__func__", None) for name in _LOOP_METHODS if hasattr(model, name))
    return not all(isinstance(each, FunctionType) and is_library(each.__code__, each.__globals__) for each in functions)


def _can_sample(logits: Tensor) -> bool:
    try:
        sample.KERNEL.load(dtype=logits.dtype)
    except (JitKernelError, ValueError) as error:
        explain.fell_back("the kernel of sample is unavailable")
        log.warning("transformers' loop runs instead of ours: %s", error)
        return False
    return True


def _sample(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
) -> Any:
    stock, config = subclass.stock_class(model)._sample, generation_config
    arguments = (input_ids, logits_processor, stopping_criteria, config)
    kept = KEPT.setdefault(model, Kept())
    try:
        _require_servable(model, config, kwargs)
        if not kept.lock.acquire(blocking=False):
            raise NoGraph("another call is using the model's graphs")
    except NoGraph as why:
        stay_eager(why)
        return stock(model, *arguments, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.callback(kept.lock.release)
        if model.device.type == "cuda":
            stack.enter_context(torch.cuda.device(model.device))
        rules = loop.rules_of(logits_processor, stopping_criteria, config, input_ids)
        is_own_loop = rules and _is_own_loop_alike(model, input_ids, config, kwargs)
        expects_changes = kwargs.get("streamer") is not None
        expects_changes |= not is_own_loop and _runs_users_code(model, logits_processor, stopping_criteria)
        decoder = Decoder(model, kept, (stopping_criteria.max_length or 2**30) - input_ids.shape[1], expects_changes)
        stack.callback(decoder.close)
        stand_in = _StandIn(model, decoder)
        if not (rules and is_own_loop):
            return stock(stand_in, *arguments, **kwargs)
        for_model = {name: value for name, value in kwargs.items() if name not in ("streamer", "synced_gpus")}
        outputs = model._prefill(input_ids, config, for_model)
        if not _can_sample(outputs.logits):
            vars(stand_in)["_prefill"] = lambda *args, **kwargs: outputs
            return stock(stand_in, *arguments, **kwargs)
        with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
            sequences, cache = loop.run(model, decoder, rules, input_ids, outputs, for_model, kwargs.get("streamer"))
        return (
            GenerateDecoderOnlyOutput(sequences, **{CACHE_NAME: cache}) if config.return_dict_in_generate else sequences
        )


def _eagerly(stock: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(stock, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        stay_eager(f"the call asks for {_OTHER_MODES[name]}")
        return getattr(stock, name)(*args, **kwargs)

    return method


@functools.cache
def class_for(stock: Any) -> type:
    @functools.wraps(stock._sample)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _sample(*args, **kwargs)

    others = {name: _eagerly(stock, name) for name in _OTHER_MODES if hasattr(stock, name)}
    return subclass.derive(stock, "_sample", {"_sample": method, **others})
