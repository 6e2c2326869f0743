"""The code that follows a user's source and records its entry points, for device/signature.cuh.

An entry's label is a C++ expression. If its template arguments are to be deduced, " @ " and the call's types follow.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .declarations import KEYWORDS, TYPE_WORDS, Declaration, Unit
from .tokens import Doubt, Token, is_name, spelled

ENTRY_FILE = "the entry point"  # as diagnostics name that code
BAD_ENTRY = "The entry point must be one __global__ function."
DEDUCED = " @ "

_SCALARS = {"int": "long", "float": "double", "bool": "bool"}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_ELEMENTS = {
    **{f"int{bits}": f"signed {name}" for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    **{"bool": "bool", "float32": "float", "float64": "double"},
}
_OF_CUDA = {
    "float16": "__half", "bfloat16": "__nv_bfloat16", "float8_e4m3fn": "__nv_fp8_e4m3", "float8_e5m2": "__nv_fp8_e5m2",
    "complex64": "float2", "complex128": "double2",
}  # fmt: skip
_OF_TORCH = {
    "float16": "c10::Half", "bfloat16": "c10::BFloat16", "float8_e4m3fn": "c10::Float8_e4m3fn",
    "float8_e5m2": "c10::Float8_e5m2", "complex64": "c10::complex<float>", "complex128": "c10::complex<double>",
}  # fmt: skip
_USES = {"float16*": "FP16", "bfloat16*": "BF16", "float8_e4m3fn*": "FP8", "float8_e5m2*": "FP8"}


def macros_for(labels: Sequence[str]) -> list[str]:
    """Those that make device/half_types.cuh declare the types of these entries' arguments."""
    types = (kind for label in labels for kind in label.partition(DEDUCED)[2].split(","))
    return sorted({f"JIT_KERNEL_USES_{_USES[kind]}" for kind in types if kind in _USES})


def entry_code(index: int, pointer: str) -> str:
    return (
        f"__device__ jit_kernel_of<{index}, decltype({pointer})> jit_kernel_signature_{index}{{}};\n"
        f"__device__ decltype({pointer}) jit_kernel_entry_{index} = {pointer};\n"
    )


def variable_code(index: int, name: str) -> str:
    return (
        f"__device__ jit_kernel_variable<{index}, decltype({name})> jit_kernel_variable_{index}{{}};\n"
        f"__device__ const volatile void* jit_kernel_address_{index} = &{name};\n"
    )


class Described(NamedTuple):
    parameter_names: Sequence[Sequence[str]] = ()  # see `Entry.parameter_names`
    is_plain: bool = False


class Tail(NamedTuple):
    """What follows the sources, for any compiler."""

    code: str
    entries: dict[str, Described]  # by label
    variables: list[str]
    state: dict[str, bool] | None  # as in specs/interface.py, if it is known


def names_of(count: int, candidates: Sequence[Sequence[str]]) -> list[str]:
    """The names of that many parameters, from those of the kernels that an entry may mean."""
    fitting = {tuple(names) for names in candidates if len(names) == count or "..." in names}
    names = [*(fitting.pop() if len(fitting) == 1 else ()), "..."]
    names = names[: names.index("...")] + [""] * count
    return [names[index] or f"argument {index + 1}" for index in range(count)]


def unread_tail(labels: Sequence[str]) -> Tail:
    """For a source that the scanner cannot read."""
    code = "".join(entry_code(index, f"&{label.partition(DEDUCED)[0]}") for index, label in enumerate(labels))
    return Tail(code, dict.fromkeys(labels, Described()), [], None)


class Entry:
    """An entry's expression, with the kernels of the source that it may name."""

    def __init__(self, unit: Unit, kernels: Sequence[Declaration], tokens: list[Token]) -> None:
        self._unit, self._tokens = unit, tokens
        texts = [token.text for token in tokens]
        self._name_at = (texts.index("<") if "<" in texts else len(texts)) - 1
        self.name = texts[self._name_at]
        path = "::" + "".join(texts[: self._name_at + 1]).removeprefix("::")
        named = [each for each in kernels if f"::{each.namespace}{each.name}".endswith(path)]
        named = [each for each in named if f"::{each.namespace}{each.name}" == path] or named
        self.kernels = [each for each in named if each.template is not None or "<" not in texts]
        self._given = 0  # template arguments
        if self.kernels and "<" in texts:
            inside = range(self._name_at + 2, len(texts) - (texts[-1] == ">"))
            self._given = len(list(Unit([*tokens, Token(";", "", tokens[0].place)]).split(inside)))

    def _template_parameters(self, kernel: Declaration) -> Iterator[tuple[str, range, bool]]:
        """Each one's name if it has one, its tokens, and whether it may be left out."""
        texts = self._unit.texts
        for part in self._unit.split(kernel.template or range(0)):
            head = self._without_default(part)
            last = texts[head.stop - 1]
            is_named = len(head) > 1 and is_name(last) and last not in KEYWORDS and texts[head.stop - 2] != "::"
            yield last if is_named else "", part, head != part or "..." in texts[head.start : head.stop]

    def _without_default(self, part: range) -> range:
        index = part.start
        while index < part.stop and self._unit.texts[index] != "=":
            is_template = self._unit.texts[index] == "<"
            index = self._unit.after_angles(index) if is_template else self._unit.after(index)
        return range(part.start, min(index, part.stop))

    @property
    def lacks_arguments(self) -> bool:
        counts = [sum(not optional for *_, optional in self._template_parameters(each)) for each in self.kernels]
        return bool(counts) and self._given < min(counts)

    @property
    def is_open(self) -> bool:
        """Whether it may take a call's arguments to tell which function is meant."""
        return len(self.kernels) > 1 or self.lacks_arguments

    def _parameters(self, kernel: Declaration) -> list[range]:
        parts = (self._without_default(part) for part in self._unit.split(kernel.parameters))
        return [part for part in parts if self._text(part) != "void"]

    def _parameter_name(self, part: range) -> str:
        texts, index = self._unit.texts, part.start
        names: list[str] = []
        while index < part.stop:
            if texts[index] == "...":
                return "..."
            if texts[index] in TYPE_WORDS or (is_name(texts[index]) and texts[index] not in KEYWORDS):
                names[len(names) - (texts[index - 1] == "::") :] = [texts[index]]
            index = self._unit.after_angles(index) if texts[index] == "<" else self._unit.after(index)
        return names[-1] if len(names) > 1 and names[-1] not in TYPE_WORDS else ""

    def parameter_names(self) -> list[list[str]]:
        """Of each kernel that it may name. An unnamed parameter has "", and a pack has "..."."""
        return [list(map(self._parameter_name, self._parameters(each))) for each in self.kernels]

    def doubt(self) -> Doubt:
        first = self.kernels[0]
        what = "is overloaded" if len(self.kernels) > 1 else "is a template"
        advice = f'name one instance, as in "{first.name}<float>", or launch it from a jk.Module, which deduces types'
        return Doubt(self._unit.tokens[first.name_at].place, f"{first.name} {what}: {advice}. {BAD_ENTRY}")

    def mismatch(self, types: str) -> Doubt:
        first = self.kernels[0]
        wanted = " or ".join(f"({self._text(each.parameters)})" for each in self.kernels)
        reason = f"{first.name} takes {wanted}, and no one instance follows from ({types.replace(',', ', ')})"
        return Doubt(self._unit.tokens[first.name_at].place, f"{reason}; check the dtypes, or name the instance")

    def deduction(self, index: int, types: Sequence[str], uses_torchs_types: bool) -> tuple[str, str]:
        """Code in which the compiler chooses the function as a call would, and the expression of its address."""
        elements = _ELEMENTS | (_OF_TORCH if uses_torchs_types else _OF_CUDA)
        twin = f"jit_kernel_deduce_{index}"
        has_templates = any(each.template is not None for each in self.kernels)
        arguments = []
        for kind in types:
            if kind.endswith("*"):
                if kind[:-1] not in elements:
                    raise Doubt(self._unit.tokens[self.kernels[0].name_at].place, f"no type stands for {kind[:-1]}")
                arguments.append(f"static_cast<{elements[kind[:-1]]}*>(nullptr)")
            else:  # braces deduce nothing, so a Python float does not make a T a double
                arguments.append(f"{kind}()" if kind in _SCALARS and not has_templates else "{}")
        before, after = self._tokens[: self._name_at], self._tokens[self._name_at + 1 :]
        call = f"{spelled(before)}{twin}{spelled(after)}({', '.join(arguments)})"
        twins = "".join(self._twin(each, twin, types) for each in self.kernels)
        result = f"jit_kernel_deduced_{index}"
        return f"{twins}typedef decltype({call}) {result};\n", f"{result}::jit_kernel_get()"

    def _text(self, part: range) -> str:
        tokens = self._unit.tokens[part.start : part.stop]
        return spelled(token for token in tokens if token.text != "__grid_constant__")

    def _deducing(self, part: range, template_names: set[str]) -> str:
        """What stands for a kernel's parameter in its twin."""
        texts = self._unit.texts
        if len(self.kernels) == 1 and template_names.isdisjoint(texts[part.start : part.stop]):
            return "jit_kernel_any"  # the launch checks a fixed one, in better words
        for index in part:
            if "TensorAccessor" in texts[index] and texts[index + 1] == "<":
                return self._text(next(self._unit.split(range(index + 2, part.stop)))) + "*"
        return self._text(part)

    def _twin(self, kernel: Declaration, name: str, types: Sequence[str]) -> str:
        """A function with the kernel's template parameters, whose result's type holds the kernel's address."""
        texts, parts = self._unit.texts, self._parameters(kernel)
        template = list(self._template_parameters(kernel))
        declared, passed = [], []
        for each, part, is_optional in template:
            declared.append(self._text(part))
            if each:
                passed.append(f"{each}..." if "..." in texts[part.start : part.stop] else each)
            if not is_optional and len(part) == 2 and texts[part.start] in ("class", "typename"):
                given = (kind for at, kind in zip(parts, types, strict=False) if each in texts[at.start : at.stop])
                if scalar := next(filter(None, map(_SCALARS.get, given)), None):  # for when no tensor decides
                    declared[-1] += f" = {scalar}"
        head, instance = (f"template <{', '.join(declared)}>", f"<{', '.join(passed)}>") if template else ("inline", "")
        pointer = f"jit_kernel_pointer<void (*)({', '.join(map(self._text, parts))}), &{kernel.name}{instance}>"
        deducing = ", ".join(self._deducing(part, {each for each, *_ in template}) for part in parts)
        function = f"{head} __device__ auto {name}({deducing}) {{ return {pointer}(); }}"
        return "".join(f"{opening} {{ " for opening in kernel.scope) + function + " }" * len(kernel.scope) + "\n"
