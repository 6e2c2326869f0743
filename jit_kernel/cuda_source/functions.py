"""Tells the functions that run on the device from those of the host."""

import functools
import re
from collections.abc import Iterable, Iterator

from .declarations import Declaration, Kind, Unit
from .names import Names

# A macro of a library that NVRTC reads, which stands for __device__.
DEVICE_MACRO = re.compile(r"[A-Z_\d]*(DEVICE|GLOBAL|_HD\b|_CCCL_API|INLINE_CONSTANT)[A-Z_\d]*")

_RUNS_ON_DEVICE = frozenset({"__device__", "__global__", "constexpr", "consteval", "default", "delete"})
# Device code can neither make one of these classes nor be given one.
_ONLY_ON_THE_HOST = re.compile(r"\w*stream|Tensor\w*|(basic_)?string|vector|(unordered_)?(map|set)")


class Functions:
    def __init__(self, unit: Unit, names: Names, *, default_device: bool) -> None:
        """With `default_device`, a function that says nothing else is for the device."""
        self._unit, self._names, self.default_device = unit, names, default_device
        bodiless = (each for each in self._all(unit.walk()) if each.body is None)
        self._prototypes = {self._outline(each) for each in bodiless if self._is_marked(each)}
        self.is_for_host = functools.cache(self._is_for_host)

    def _all(self, declarations: Iterable[Declaration]) -> Iterator[Declaration]:
        for each in declarations:
            if each.kind is Kind.FUNCTION:
                yield each
            elif each.kind is Kind.CLASS:
                yield from self._all(each.members)

    def _outline(self, function: Declaration) -> tuple[str, ...]:
        """Returns its name and its parameters' types, as far as they can be told without knowing C++."""
        types = (index for index in function.parameters if not self._names.is_declared_here(index))
        return function.name, *(self._unit.texts[index] for index in types)

    def _is_marked(self, function: Declaration) -> bool:
        if self.default_device and "__host__" not in function.words:
            return True
        return bool(function.words & _RUNS_ON_DEVICE) or any(map(DEVICE_MACRO.fullmatch, function.words))

    def host_classes_of(self, function: Declaration) -> list[str]:
        """Returns the classes of the host's that a call must pass."""
        if not any(map(self._names.is_left_out, function.parameters)):
            return []
        parameters = self._unit.split(function.parameters)
        required = (part for part in parameters if "=" not in self._unit.texts[part.start : part.stop])
        return [
            name for name in map(self._names.left_out_class, required) if name and _ONLY_ON_THE_HOST.fullmatch(name)
        ]

    def _is_for_host(self, each: Declaration) -> bool:
        if each.kind is not Kind.FUNCTION:
            return False
        if not self._is_marked(each):  # a definition takes its annotation from an earlier declaration
            return each.body is None or self._outline(each) not in self._prototypes
        if self._names.is_from_library(each):
            return "thrust" in self._unit.texts[each.start : each.end] or any(map(self._names.is_left_out, each.tokens))
        return not each.is_kernel and bool(self.host_classes_of(each))

    def needs_body(self, function: Declaration) -> bool:
        """Whether its body can decide a constant or a type."""
        words = self._unit.texts[function.start : function.name_at]
        is_deduced = "auto" in words and "->" not in function.words and not function.is_kernel
        return is_deduced or bool(function.words & {"constexpr", "consteval"})
