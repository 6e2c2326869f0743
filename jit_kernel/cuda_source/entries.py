"""The code that follows a user's source and records its entry points, for device/signature.cuh."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..specs.dtypes import DTYPES
from ..specs.spec import EntryName
from .declarations import KEYWORDS, TYPE_WORDS, Declaration, Unit
from .instances import address_of, bare_name
from .tokens import NeedsNvcc, Token, is_name, spelled

ENTRY_FILE = "the entry point"  # as diagnostics name that code
BAD_ENTRY = "The entry point must be one __global__ function."

_SCALARS = {"int": "long", "float": "double", "bool": "bool"}
# The other C++ type of a dtype, which is tried if no function takes the first.
_ALTERNATIVES = {"int8_t": "char", "int64_t": "long long", "uint64_t": "unsigned long long"}


def entry_code(index: int, pointer: str) -> str:
    return (
        f"__device__ jit_kernel_of<{index}, decltype({pointer})> jit_kernel_signature_{index}{{}};\n"
        f"JIT_KERNEL_ADDRESS(jit_kernel_entry_{index}, {pointer});\n"
    )


def variable_code(index: int, name: str) -> str:
    """The kernel shows the variable's symbol. A constant could not, since a __managed__ one has no fixed address."""
    return (
        f"__device__ jit_kernel_variable<{index}, decltype(({name}))> jit_kernel_variable_{index}{{}};\n"
        f'extern "C" __global__ void jit_kernel_address_{index}(const volatile void** jit_kernel_out) '
        f"{{ *jit_kernel_out = __builtin_addressof({name}); }}\n"
    )


class Described(NamedTuple):
    parameter_names: Sequence[Sequence[str]] = ()  # see `Candidates.parameter_names`
    is_plain: bool = False


class Tail(NamedTuple):
    """The code that follows the sources, for any compiler."""

    code: str
    entries: dict[EntryName, Described]
    variables: list[str]
    constants: frozenset[str] = frozenset()  # the variables that nothing can change
    is_literal: bool = False  # whether it names instances that host code chose, so that no macro may change it


def names_of(count: int, candidates: Sequence[Sequence[str]]) -> list[str]:
    """Returns the names of that many parameters, from those of the kernels that an entry may mean."""
    fitting = {tuple(names) for names in candidates if len(names) == count or "..." in names}
    names = [*(fitting.pop() if len(fitting) == 1 else ()), "..."]
    names = names[: names.index("...")] + [""] * count
    return [names[index] or f"argument {index + 1}" for index in range(count)]


def unread_tail(names: Sequence[EntryName]) -> Tail:
    """Makes the tail of a source that the scanner cannot read."""
    code = "".join(entry_code(index, f"&{name.expression}") for index, name in enumerate(names))
    return Tail(code, dict.fromkeys(names, Described()), [])


def tail_of_instances(signatures: Sequence[str], is_overloaded: Callable[[str], bool], variables: list[str]) -> Tail:
    """Makes the tail for kernels that the C++ compiler has chosen already. `is_overloaded` takes a bare name."""
    code = []
    for index, signature in enumerate(signatures):
        address = address_of(signature, is_overloaded=is_overloaded(bare_name(signature)))
        code.append(entry_code(index, address if signature.endswith(")") else f"jit_kernel_returning_void({address})"))
    code += (variable_code(index, name) for index, name in enumerate(variables))
    return Tail("".join(code), dict.fromkeys(map(EntryName, signatures), Described()), variables, is_literal=True)


class Candidates:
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
        """Gives each one's name if it has one, its tokens, and whether it may be left out."""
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
        """Whether the expression leaves out a template argument that has no default."""
        remaining = [list(self._template_parameters(each))[self._given :] for each in self.kernels]
        return bool(remaining) and all(any(not is_optional for *_, is_optional in each) for each in remaining)

    @property
    def is_open(self) -> bool:
        """Whether it may take a call's arguments to tell which function is meant."""
        return len(self.kernels) > 1 or self.lacks_arguments

    def has_defaults_after(self, count: int) -> bool:
        """Whether a call with that many arguments leaves the others to their defaults."""
        return any(self._defaults(each, count) for each in self.kernels)

    def _defaults(self, kernel: Declaration, count: int) -> list[range]:
        left_out = list(self._unit.split(kernel.parameters))[count:]
        return left_out if all(self._without_default(part) != part for part in left_out) else []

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
        """Returns those of each kernel that it may name. An unnamed parameter has "", and a pack has "..."."""
        return [list(map(self._parameter_name, self._parameters(each))) for each in self.kernels]

    def ambiguity(self) -> NeedsNvcc:
        first = self.kernels[0]
        what = "is overloaded" if len(self.kernels) > 1 else "is a template"
        advice = f'name one instance, as in "{first.name}<float>", or launch it from a jk.Module, which deduces types'
        return NeedsNvcc(self._unit.tokens[first.name_at].place, f"{first.name} {what}: {advice}. {BAD_ENTRY}")

    def mismatch(self, types: Sequence[str]) -> NeedsNvcc:
        first = self.kernels[0]
        wanted = " or ".join(f"({self._text(each.parameters)})" for each in self.kernels)
        reason = f"{first.name} takes {wanted}, and no one instance follows from ({', '.join(types)})"
        return NeedsNvcc(self._unit.tokens[first.name_at].place, f"{reason}; check the dtypes, or name the instance")

    def address(self) -> str:
        """Returns the expression of the kernel's address, for when there is no choice to make."""
        expression = spelled(self._tokens)
        if len(self.kernels) != 1:
            return f"&{expression}"
        if self.kernels[0].template is None:  # CUDA may have a function of that name, such as `norm`
            return f"jit_kernel_returning_void(&{expression})"
        return f"&{expression}{'<>' * (self._tokens[-1].text == self.name)}"

    def choice(
        self, index: int, types: Sequence[str] | None, class_for: Callable[[str, str], str | None]
    ) -> tuple[str, str]:
        """Returns code in which the compiler chooses the function as a call would, and the expression of its address.

        Each kernel gets a twin, since device code cannot call a kernel. With no `types`, the twins take nothing.
        """
        twin, result = f"jit_kernel_twin_{index}", f"jit_kernel_chosen_{index}"
        before, after = self._tokens[: self._name_at], self._tokens[self._name_at + 1 :]
        callee = f"{spelled(before)}{twin}{spelled(after)}"
        code = "".join(self._twin(each, twin, types) for each in self.kernels)
        elements = [self._element(kind[:-1], class_for) if kind.endswith("*") else None for kind in types or ()]
        has_templates = any(each.template is not None for each in self.kernels)
        # Braces deduce nothing, so a Python float does not make a T a double.
        scalars = [f"{kind}()" if kind in _SCALARS and not has_templates else "{}" for kind in types or ()]

        def call(alternatives: dict[str, str]) -> str:
            arguments = (
                f"jit_kernel_null<JitKernelLate, {alternatives.get(element, element)}>()" if element else scalar
                for element, scalar in zip(elements, scalars, strict=True)
            )
            return f"decltype({callee}({', '.join(arguments)}))"

        code += f"template <class JitKernelLate> __device__ {call({})} {twin}_call(int);\n"
        if _ALTERNATIVES.keys() & set(elements):  # in a class, so that its kernel is instantiated only if it is needed
            code += f"template <class JitKernelLate> struct {twin}_other : {call(_ALTERNATIVES)} {{}};\n"
            code += f"template <class JitKernelLate> __device__ {twin}_other<JitKernelLate> {twin}_call(long);\n"
        code += f"typedef decltype({twin}_call<void>(0)) {result};\n"
        counts = {len(self._defaults(each, len(types))) for each in self.kernels} if types is not None else {0}
        for at in range(len(elements), len(elements) + min(counts - {0}, default=0)):
            code += f"__device__ auto jit_kernel_default_{index}_{at} = {result}::jit_kernel_default_{at}();\n"
        return code, f"{result}::jit_kernel_get()"

    def _element(self, dtype: str, class_for: Callable[[str, str], str | None]) -> str:
        place = self._unit.tokens[self.kernels[0].name_at].place
        if dtype not in DTYPES:
            raise NeedsNvcc(place, f"no type stands for {dtype}")
        if not self.is_open:  # the launch checks the dtype
            return "void"
        element = class_for(dtype, self.name)
        if not element:
            classes = " or ".join(f'"{self.name}<{each}>"' for each in DTYPES[dtype].classes[:2])
            raise NeedsNvcc(place, f"the source has several types for {dtype}, so name the instance, as in {classes}")
        return element

    def _text(self, part: range) -> str:
        tokens = self._unit.tokens[part.start : part.stop]
        return spelled(token for token in tokens if token.text != "__grid_constant__")

    def _deducing(self, part: range, template_names: set[str]) -> str:
        """Returns what stands for a kernel's parameter in its twin."""
        texts = self._unit.texts
        if not self.is_open or (len(self.kernels) == 1 and template_names.isdisjoint(texts[part.start : part.stop])):
            return "jit_kernel_any"  # the launch checks a fixed one, in better words
        for index in part:
            if "TensorAccessor" in texts[index] and texts[index + 1] == "<":
                return self._text(next(self._unit.split(range(index + 2, part.stop)))) + "*"
        return self._text(part)

    def _twin(self, kernel: Declaration, name: str, types: Sequence[str] | None) -> str:
        """Writes a function with the kernel's template parameters, whose result's type holds the kernel's address."""
        texts, parts = self._unit.texts, self._parameters(kernel)
        template = list(self._template_parameters(kernel))
        declared, passed = [], []
        for each, part, is_optional in template:
            declared.append(self._text(part))
            if each:
                passed.append(f"{each}..." if "..." in texts[part.start : part.stop] else each)
            if not is_optional and len(part) == 2 and texts[part.start] in ("class", "typename"):
                given = (
                    kind for at, kind in zip(parts, types or (), strict=False) if each in texts[at.start : at.stop]
                )
                if scalar := next(filter(None, map(_SCALARS.get, given)), None):  # for when no tensor decides
                    declared[-1] += f" = {scalar}"
        head, instance = (f"template <{', '.join(declared)}>", f"<{', '.join(passed)}>") if template else ("inline", "")
        pointer = f"jit_kernel_pointer<void (*)({', '.join(map(self._text, parts))}), &{kernel.name}{instance}>"
        defaults = self._defaults(kernel, len(types)) if types is not None else []
        taken = parts[: len(parts) - len(defaults)] if types is not None else []
        members = ""
        for at, part in enumerate(defaults, len(taken)):
            value = self._parameter_name(parts[at])  # an unnamed one is not read, so any value will do
            body = f"return {value};" if value else f"using JitKernelT = {self._text(parts[at])}; return JitKernelT();"
            members += f"static __device__ constexpr auto jit_kernel_default_{at}({self._text(part)}) {{ {body} }}"
        deducing = ", ".join(self._deducing(part, {each for each, *_ in template}) for part in taken)
        body = f"struct jit_kernel_result : {pointer} {{ {members} }}; return jit_kernel_result();"
        function = f"{head} __device__ auto {name}({deducing}) {{ {body} }}"
        return "".join(f"{opening} {{ " for opening in kernel.scope) + function + " }" * len(kernel.scope) + "\n"
