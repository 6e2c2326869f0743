"""Our generation loop, for the logits processors and stopping criteria that the sampler knows.

The host reads a step's tokens while the GPU already takes the next, so the GPU never waits. With a streamer it
does wait, since what a streamer does to the model must take effect at the very next step.
"""

import contextlib
import inspect
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from ..ops.decode import sample
from .cache import length_of
from .decoder import CACHE_NAME, Decoder
from .guards import replaced_method

_SEEDS_AT_ONCE = 64
_CALLERS_MARK = "_is_user_defined"
# In the only order in which the sampler applies them.
_PROCESSORS = (
    generation.RepetitionPenaltyLogitsProcessor, generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor, generation.TemperatureLogitsWarper, generation.TopKLogitsWarper,
    generation.TopPLogitsWarper, generation.MinPLogitsWarper,
)  # fmt: skip


@dataclass
class Rules:
    """The settings that a call's processors and criteria ask for."""

    draws: bool
    returns_cache: bool
    max_length: int = sys.maxsize
    min_length: int = 0
    banned: list[int] = field(default_factory=list)  # below `min_length`
    stops: list[int] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of the sampler
    unpenalised: int | Tensor = 0  # how many tokens at the start of each row the penalty ignores
    length_criterion: Any = None  # which knows how many positions the model has


def rules_of(processors: Any, criteria: Any, config: Any, prompt: Tensor) -> Rules | None:
    """Returns None unless we know each of them by its exact class, and none has a replaced method."""
    rules, kinds = Rules(bool(config.do_sample), bool(config.return_dict_in_generate)), list(map(type, processors))
    if kinds != [kind for kind in _PROCESSORS if kind in kinds]:
        return None
    if any(map(replaced_method, (processors, criteria, *processors, *criteria))):
        return None
    for each in processors:
        state = vars(each)
        is_usual = state.get("filter_value", -math.inf) == -math.inf and state.get("min_tokens_to_keep", 1) == 1
        if not is_usual:
            return None
        if state.get("prompt_ignore_length") is not None:
            rules.unpenalised = each.prompt_ignore_length
        rules.options |= {
            name: state[name] for name in ("penalty", "temperature", "top_k", "top_p", "min_p") if name in state
        }
        if "eos_token_id" in state:
            if rules.banned not in ([], banned := each.eos_token_id.flatten().tolist()):
                return None
            length = each.min_length if "min_length" in state else each.prompt_length_to_skip + each.min_new_tokens
            rules.banned, rules.min_length = banned, max(rules.min_length, length)
    for each in criteria:
        if type(each) is generation.MaxLengthCriteria:
            rules.max_length = min(rules.max_length, each.max_length)
            rules.length_criterion = each if each.max_position_embeddings else rules.length_criterion
        elif type(each) is generation.EosTokenCriteria and config._pad_token_tensor is not None:
            rules.stops += each.eos_token_id.flatten().tolist()
            rules.options["pad"] = int(config._pad_token_tensor)
        else:
            return None
    factors = [rules.options[name] for name in ("temperature", "penalty") if name in rules.options]
    is_in_range = all(sample.LEAST_FACTOR <= factor <= sample.MOST_FACTOR for factor in factors)
    warps = bool({"temperature", "top_k", "top_p", "min_p"} & rules.options.keys())
    # The sampler penalises every token that it chooses.
    ignored = torch.as_tensor(rules.unpenalised)
    ignores_only_prompt = ignored.shape in ((), prompt.shape[:1]) and int(ignored.max()) <= prompt.shape[1]
    return rules if is_in_range and ignores_only_prompt and (rules.draws or not warps) else None


class _Sampler:
    def __init__(self, rules: Rules, prompt: Tensor, logits: Tensor) -> None:
        batch, vocabulary = logits.shape
        self._rules = rules
        self._seeds: list[Tensor] = []
        # The spare column takes the prompt's tokens that are ignored or lie outside the vocabulary.
        marks = logits.new_zeros(batch, sample.marks_width(vocabulary) + 8, dtype=torch.uint8)
        if "penalty" in rules.options:
            places = torch.arange(prompt.shape[1], device=prompt.device)
            is_ignored = places < torch.as_tensor(rules.unpenalised, device=prompt.device).view(-1, 1)
            marks.scatter_(1, prompt.clamp(max=vocabulary).masked_fill(is_ignored, vocabulary), sample.SEEN)
        for mark, tokens in ((sample.BANNED, rules.banned), (sample.STOPS, rules.stops)):
            for token in {each for each in tokens if 0 <= each < vocabulary}:
                marks[:, token] += mark
        candidates = logits.new_empty(logits.shape, dtype=torch.int64) if rules.draws else None
        self._chosen = torch.empty(2, batch, dtype=torch.int64, device="cpu", pin_memory=logits.is_cuda)
        self._arguments = {"marks": marks[:, :-8], "candidates": candidates, "report": self._chosen, **rules.options}
        self._is_done = torch.cuda.Event() if logits.is_cuda else None
        self._stream = torch.cuda.current_stream(logits.device) if logits.is_cuda else None

    def start(self, logits: Tensor, state: Tensor, length: int) -> None:
        if self._rules.draws and not self._seeds:  # from torch's generator, so that `manual_seed` repeats them
            self._seeds = list(state.new_empty(_SEEDS_AT_ONCE, len(logits)).random_(-(2**63), None))
        seeds, bans = self._seeds.pop() if self._seeds else None, length < self._rules.min_length
        sample.OP.routes[False](
            *sample.OP.arguments_from(logits=logits, state=state, seeds=seeds, bans=bans, **self._arguments)
        )
        if self._is_done:
            self._is_done.record(self._stream)

    def close(self) -> None:
        """torch does not know that a kernel writes the pinned memory, and would hand it out again at once."""
        if self._stream:
            self._stream.synchronize()

    def finish(self) -> tuple[list[int], list[int]]:
        """Returns the tokens and the statuses."""
        if self._is_done:
            self._is_done.synchronize()
        tokens, statuses = self._chosen.tolist()
        if sample.NO_DISTRIBUTION in statuses:
            raise RuntimeError("the logits to sample from contain nan or inf, or leave no token")
        return tokens, statuses


def _may_be_callers(cache: Any) -> bool:
    """A streamer cannot see a cache that generate() made. Some versions of transformers mark every other."""
    prepare = inspect.unwrap(generation.GenerationMixin._prepare_cache_for_generation)
    return getattr(cache, _CALLERS_MARK, _CALLERS_MARK not in prepare.__code__.co_names)


def run(
    model: Any, decoder: Decoder, rules: Rules, prompt: Tensor, outputs: Any, kwargs: dict[str, Any], streamer: Any
) -> tuple[Any, Any]:
    """Goes on from the `outputs` of the prefill, and returns the sequences and the cache."""
    logits = outputs.logits[:, -1].to(prompt.device).contiguous()
    most_positions = rules.length_criterion.max_position_embeddings if rules.length_criterion else None
    # The prompt's ids do not count the positions: it may have been embeddings, or have followed a cache.
    given = kwargs.get("position_ids")
    first_position = length_of(kwargs[CACHE_NAME]) if given is None else int(given.max()) + 1
    sampler, steps_behind = _Sampler(rules, prompt, logits), 0
    texts: list[list[int]] = []
    state = prompt.new_full((4, len(prompt)), sample.UNFINISHED)
    is_pad_known = 0 <= rules.options.get("pad", 0) < logits.shape[1]
    is_cache_visible = _may_be_callers(kwargs[CACHE_NAME])
    is_cache_kept = is_cache_visible or rules.returns_cache
    with contextlib.ExitStack() as stack:
        stack.callback(sampler.close)
        stack.callback(decoder.close)
        while True:
            length = prompt.shape[1] + len(texts)
            sampler.start(logits, state, length)
            is_last = length + 1 >= rules.max_length
            if most_positions and length == max(most_positions, prompt.shape[1]):
                rules.length_criterion(prompt.new_empty(0, length + 1), None)  # for its warning
            is_harmless = is_pad_known and decoder.may_run_ahead(
                first_position + len(texts), most_positions, is_cache_kept
            )
            following = decoder.advance() if is_harmless and not is_last else None
            if is_cache_visible:
                decoder.show_cache()
            try:
                tokens, statuses = sampler.finish()
                texts.append(tokens)
                if streamer is not None:
                    streamer.put(torch.tensor(tokens, device="cpu"))
                is_last = is_last or sample.UNFINISHED not in statuses
            except BaseException:
                is_last = True
                raise
            finally:
                if is_last and following is not None:
                    decoder.undo()
            if is_last:
                break
            steps_behind += 1
            if following is None and decoder.is_replaying:
                following = decoder.advance()
            if following is None:
                kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, num_new_tokens=steps_behind)
                arguments = model.prepare_inputs_for_generation(
                    state[sample.TOKENS, :, None], next_sequence_length=1, **kwargs
                )
                outputs, steps_behind = decoder(**arguments, return_dict=True), 0
                following = outputs.logits
                if decoder.is_replaying:
                    decoder.state[sample.STATUSES] = state[sample.STATUSES]
                    state = decoder.state
            logits = following[:, -1].to(prompt.device).contiguous()
    if streamer is not None:
        streamer.end()
    return torch.cat([prompt, prompt.new_tensor(texts).T], 1), kwargs[CACHE_NAME]
