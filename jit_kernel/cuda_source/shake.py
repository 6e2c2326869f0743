"""Keeps the declarations that some names reach, and of host functions only what decides a type or an overload.

Names stand for entities, so too much may be kept but never too little. What is missing fails to compile.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .declarations import KEYWORDS, Declaration, Kind, Unit
from .names import HOST_NAMESPACES, Names
from .tokens import Directive, Doubt, Token, is_name, tokens_of

DEVICE_MEMORY = frozenset({"__device__", "__constant__", "__managed__"})
FROM_LIBCUDACXX = "<libcu++>"  # stands for the file of the names that are taken from there

_RUNS_ON_DEVICE = frozenset({"__device__", "__global__", "constexpr", "consteval", "default", "delete"})
# A macro of a library that NVRTC reads, which stands for __device__.
_DEVICE_MACRO = re.compile(r"[A-Z_\d]*(DEVICE|GLOBAL|_HD\b|_CCCL_API|INLINE_CONSTANT)[A-Z_\d]*")
_UNEVALUATED = frozenset({"sizeof", "decltype", "noexcept", "alignof", "requires", "typeid", "__alignof__"})
_BUILT_IN = re.compile(r"(u?(char|short|int|long|longlong)|float|double)[1-4]|dim3|size_t|ptrdiff_t|initializer_list")
_FROM_HEADERS = re.compile(r"(__)?(half2?|nv_bfloat162?|nv_fp8\w+)")  # there once a kernel names them
_ASKS_FOR_CONSTRUCTOR = re.compile(r"\w*(constructible|convertible)\w*")
_LIBRARY_NAMESPACES = frozenset({"cub", "thrust", "cutlass", "cute", "cuda", "cooperative_groups", "nvcuda"})
_BEFORE_RESULT = (")", "]", "}", "const", "mutable", "noexcept", "&", "&&", "constexpr")  # and its "->"
_STARTS_LITERAL, _SUFFIX = frozenset("0123456789.\"'"), re.compile(r"_\w{1,64}$")
_CALLED_UNSEEN = ("begin", "end", "get")  # by a range-based for, or a structured binding


def is_constant(unit: Unit, variable: Declaration) -> bool:
    head = unit.texts[variable.start : variable.name_at]
    after_pointer = head[len(head) - head[::-1].index("*") :] if "*" in head else head
    return "constexpr" in variable.words or "const" in after_pointer


def opens_std(texts: list[str]) -> bool:
    return any(texts[index + 1 : index + 3] == ["std", ";"] for index, text in enumerate(texts) if text == "namespace")


class Shaker:
    def __init__(self, unit: Unit, library_files: set[str], *, default_device: bool) -> None:
        """With `default_device`, a function that says nothing else is for the device."""
        self.reached: set[str] = set()
        self.kept: set[Declaration] = set()
        self.dropped_bodies: list[range] = []
        self.names = Names(unit, library_files)
        self._unit, self._default_device = unit, default_device
        self._all = list(unit.walk())
        bodiless = (each for each in self._functions(self._all) if each.body is None)
        self._prototypes = {self._outline(each) for each in bodiless if self._is_marked(each)}
        self._needs_the_host = functools.cache(self._names_host_types)
        self._opens_std = opens_std(unit.texts)
        self._waiting: dict[str, list[list]] = defaultdict(list)  # by name: [declaration, names that it still needs]
        self._new_names: list[str] = []
        self._unevaluated: set[str] = set()
        self._hosts: list[tuple[Declaration, frozenset[str]]] = []  # with the names that their classes declare
        self._declared: set[Declaration] = set()  # the host functions whose declarations stay

    def _functions(self, declarations: Iterable[Declaration]) -> Iterator[Declaration]:
        for each in declarations:
            if each.kind is Kind.FUNCTION:
                yield each
            elif each.kind is Kind.CLASS:
                yield from self._functions(each.members)

    def _outline(self, function: Declaration) -> tuple[str, ...]:
        """Its name and its parameters' types, as far as they can be told without knowing C++."""
        texts = self._unit.texts
        return function.name, *(texts[index] for index in function.parameters if not self.names.is_declared_here(index))

    def _is_marked(self, function: Declaration) -> bool:
        if self._default_device and "__host__" not in function.words:
            return True
        return bool(function.words & _RUNS_ON_DEVICE) or any(map(_DEVICE_MACRO.fullmatch, function.words))

    def _is_host_function(self, each: Declaration) -> bool:
        """A definition takes its annotation from an earlier declaration."""
        if each.kind is not Kind.FUNCTION:
            return False
        if self._is_marked(each):
            return self._needs_the_host(each)
        return each.body is None or self._outline(each) not in self._prototypes

    def _names_host_types(self, function: Declaration) -> bool:
        """Whether a function that is marked for the device too could only be called on the host."""
        if not self.names.is_librarys(function):
            if "__host__" not in function.words or not any(map(self.names.is_host_class, function.parameters)):
                return False
            parameters = self._unit.split(function.parameters)
            required = (part for part in parameters if "=" not in self._unit.texts[part.start : part.stop])
            return any(self.names.is_host_class(index) for part in required for index in part)
        whole = range(function.start, function.end)
        return "thrust" in self._unit.texts[whole.start : whole.stop] or any(map(self.names.is_left_out, whole))

    def _is_host_variable(self, each: Declaration) -> bool:
        is_on_device = each.words & DEVICE_MEMORY or "__shared__" in each.words or self._default_device
        is_marked = is_on_device or any(map(_DEVICE_MACRO.fullmatch, each.words))
        return each.kind is Kind.VARIABLE and not (is_marked or is_constant(self._unit, each))

    def _needs(self, each: Declaration) -> set[str] | None:
        """The names that must all be reached. None for what is never kept, or is kept by each of its names."""
        if each.kind is Kind.USING_NAMESPACE:
            path = [text for text in self._unit.texts[each.start + 2 : each.end] if is_name(text)]
            is_missing = path and path[0] in HOST_NAMESPACES and path[-1] not in self.names.by_name
            return None if is_missing else set()
        if self._unit.tokens[each.start].place.file == FROM_LIBCUDACXX:  # costly, so not for a mere namesake
            return {f"std::{each.name}"} if each.kind is Kind.ALIAS else None
        if each.owner in self.names.classes and each.kind is not Kind.ALIAS:  # a member, defined outside its class
            return None if self._is_host_function(each) or self._is_host_variable(each) else {each.owner}
        if each.arguments is not None and each.kind is not Kind.ALIAS:
            is_known = each.name in self.names.by_name or "std" in (each.owner, each.namespace[:3])
            is_optional = each.kind is Kind.CLASS or self.names.is_librarys(each)
            return (self.names.classes_in(each, each.arguments) if is_optional else set()) | (
                {each.name} if is_known else set()
            )
        if each.name == "operator" and self._unit.texts[each.name_at + 1].startswith('""'):
            return {"".join(self._unit.texts[each.name_at + 1 : each.parameters.start - 1])}
        if each.kind is Kind.FUNCTION and (each.name == "operator" or self.names.is_librarys(each)):
            return self.names.classes_in(each, each.parameters) | each.names - {"operator"}
        return None

    def _is_plain_device_code(self, each: Declaration) -> bool:
        """An explicit instance of a kernel, or a constant of the user's that names nothing of the host's."""
        whole = range(each.start, each.end)
        if each.kind is Kind.INSTANTIATION:
            return "__global__" in self._unit.texts[whole.start : whole.stop]
        is_constant = each.kind is Kind.VARIABLE and "constexpr" in each.words and not self.names.is_librarys(each)
        return is_constant and not any(map(self.names.is_left_out, whole))

    def reach(self, roots: Iterable[str], *, widely: bool) -> None:
        """`widely` is for a launcher in C++, whose entry points we do not know."""
        for each in self._all:
            if widely and self._is_plain_device_code(each):
                self._keep(each)
            elif (needs := self._needs(each)) is not None:
                self._keep_once(each, needs)
            elif each.kind not in (Kind.NAMESPACE, Kind.DIRECTIVE) and each.owner not in self.names.classes:
                for name in each.names:
                    self._keep_once(each, {name})
        self._new_names += [*roots, "jit_kernel_host"]
        self._new_names += (name for name in _CALLED_UNSEEN if name not in self.names.of_libraries | self.names.of_std)
        self._spread()
        if self.reached & _LIBRARY_NAMESPACES:  # whose templates may call the user's functions
            for each in self._all:
                if each.kind is Kind.FUNCTION and not (each.is_kernel or each.owner or self.names.is_librarys(each)):
                    takes_class = any(self._unit.texts[index] in self.names.classes for index in each.parameters)
                    if takes_class or each.namespace.partition("::")[0] in _LIBRARY_NAMESPACES:
                        self._keep_once(each, self.names.classes_in(each, each.parameters))
        assertions = [each for each in self._all if each.kind is Kind.ASSERTION and not self.names.is_librarys(each)]
        for _ in range(3):  # each may bring a few more constants and aliases
            self._spread()
            for each in assertions:
                if self._is_available(range(each.start, each.end), frozenset()):
                    self._keep(each)
            for each, members in list(self._hosts):
                if each not in self._declared and self._is_available(self._head(each), members | each.names):
                    self._declared.add(each)
                    self._note(self._head(each))
        self._spread()
        self._refuse_questions_about_the_host()

    def _refuse_questions_about_the_host(self) -> None:
        """A trait or an unevaluated operand would answer differently for a function that we had to leave out."""
        asks_for_constructor = any(map(_ASKS_FOR_CONSTRUCTOR.fullmatch, self.reached))
        for each, _ in self._hosts:
            name = self._spelling(each)[-1] if each.name == "operator" else each.name
            is_asked = name in self._unevaluated or (asks_for_constructor and name in self.names.classes)
            if is_asked and each not in self._declared and not self.names.is_librarys(each):
                reason = f"device code may need the type of the host function {each.name}, which NVRTC cannot declare"
                raise Doubt(self._unit.tokens[each.name_at].place, reason)

    def _keep_once(self, declaration: Declaration, needs: set[str]) -> None:
        if not (needs := needs - self.reached):
            return self._keep(declaration)
        for name in needs:
            self._waiting[name].append([declaration, needs])

    def _spread(self) -> None:
        while self._new_names:
            if (name := self._new_names.pop()) not in self.reached:
                self.reached.add(name)
                for declaration, needs in self._waiting.pop(name, ()):
                    needs.discard(name)
                    if not needs:
                        self._keep(declaration)

    def _head(self, function: Declaration) -> range:
        return range(function.start, function.end - 1 if function.body is None else function.body)

    def _keep(self, each: Declaration, members: frozenset[str] = frozenset()) -> None:
        if each in self.kept:
            return
        self.kept.add(each)
        if self._is_host_function(each):
            self._hosts.append((each, members))
        elif each.kind is Kind.CLASS and each.members:
            outside = [*range(each.start, each.members[0].start), *range(each.members[-1].end, each.end)]
            own = {self._unit.texts[index] for index in each.template or ()}
            members = members.union(own, *(member.names for member in each.members))
            self._note(outside)
            for member in each.members:
                self._keep(member, members)
        elif members or not self._is_host_variable(each):
            self._note(range(each.start, each.end))

    def _note(self, part: Iterable[int]) -> None:
        texts, unevaluated_until = self._unit.texts, 0
        for index in part:
            if (text := texts[index]) in _UNEVALUATED:
                end = self._unit.after(index + 1) if texts[index + 1] in ("(", "{") else index + 8
                if text == "requires" and texts[end : end + 1] == ["{"]:
                    end = self._unit.after(end)
                unevaluated_until = max(unevaluated_until, end)
            elif index < unevaluated_until or (texts[index - 3], texts[index - 1]) == ("&", "::"):
                self._unevaluated.add(text)
            is_member = texts[index - 1] == "." or (texts[index - 1] == "->" and texts[index - 2] not in _BEFORE_RESULT)
            if text not in self.reached and not is_member:
                self._new_names.append(text)
            if text[0] in _STARTS_LITERAL and (suffix := _SUFFIX.search(text)):
                self._new_names.append(f'""{suffix[0]}')
            if texts[index - 2 : index] == ["std", "::"] or (self._opens_std and texts[index + 1] == "<"):
                self._new_names.append(f"std::{text}")

    def _is_available(self, part: range, known: frozenset[str], depth: int = 0) -> bool:
        """Whether device code could spell it, with no class that is not in use."""
        texts = self._unit.texts
        own = {texts[index] for index in part if self.names.is_declared_here(index)}
        for index in part:
            name = texts[index]
            if not is_name(name) or name in KEYWORDS or name in own or _BUILT_IN.fullmatch(name):
                continue
            if self.names.is_left_out(index):
                return False
            if name in known or name in self.reached & _LIBRARY_NAMESPACES or _FROM_HEADERS.fullmatch(name):
                continue
            if not (found := self.names.by_name.get(name)):
                if texts[index - 1] not in ("::", ".") and texts[index - 2 : index] != ["(", "("]:
                    return False
            elif name not in self.reached and (first := found[0]).kind is not Kind.NAMESPACE:
                is_simple = first.kind in (Kind.ALIAS, Kind.VARIABLE) and not self._is_host_variable(first)
                whole = range(first.start, min(first.end, first.start + 200))
                if not (is_simple and depth < 3 and self._is_available(whole, known | first.names, depth + 1)):
                    return False
        return True

    def tokens(
        self, declarations: list[Declaration] | None = None, owner: str = "", *, kernel_bodies: bool = True
    ) -> Iterator[Token]:
        """The device code. `owner` is the class that the declarations are members of."""
        tokens = self._unit.tokens
        for each in self._unit.declarations if declarations is None else declarations:
            if each.kind is Kind.NAMESPACE:
                yield from tokens[each.start : each.body]
                yield from self.tokens(each.members, kernel_bodies=kernel_bodies)
                yield tokens[each.end - 1]
            elif each.kind is Kind.DIRECTIVE:
                yield from tokens[each.start : each.end]
            elif self._is_host_function(each):
                self.dropped_bodies.append(range(each.body or each.end, each.end))
                if each in self.kept:
                    yield from self._host_function(each, owner)
            elif each not in self.kept or (not owner and self._uses_nothing(each)):
                self.dropped_bodies.append(range(each.body or each.end, each.end))
            elif each.is_kernel and each.body is not None and not kernel_bodies:
                yield from (*tokens[each.start : each.body + 1], tokens[each.end - 1])
            elif each.kind is Kind.CLASS and each.members:
                yield from self._class(each)
            elif not owner and self._is_host_variable(each):  # so that a use fails, rather than find another
                stubs = "".join(f"void {name}() = delete;" for name in sorted(each.names) if name and not each.owner)
                yield from tokens_of(stubs, tokens[each.start].place)
            else:
                yield from tokens[each.start : each.end]

    def _spelling(self, each: Declaration) -> tuple[str, ...]:
        return tuple(self._unit.texts[each.name_at : each.name_at + 1 + (each.name == "operator")])

    @functools.cached_property
    def _functions_left(self) -> dict[tuple[str, ...], dict[str, float]]:
        """By each function's name and namespace, where the device code first has one."""
        left: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for each in self._all:
            if each.kind is Kind.ALIAS or (each.kind is Kind.FUNCTION and not each.owner):
                is_left = each in (self._declared if self._is_host_function(each) else self.kept)
                starts, namespace = left[self._spelling(each)], f"::{each.namespace}"
                starts[namespace] = min(starts.get(namespace, math.inf), each.start if is_left else math.inf)
        return left

    def _uses_nothing(self, each: Declaration) -> bool:
        """Whether it is a using-declaration of functions that are all gone."""
        if each.kind is not Kind.ALIAS or each.owner not in self.names.namespaces or "using" not in each.words:
            return False
        by_namespace = self._functions_left[self._spelling(each)].items()
        starts = [start for namespace, start in by_namespace if namespace.endswith(f"::{each.owner}::")]
        return bool(starts) and min(starts) > each.start

    def _class(self, declaration: Declaration) -> Iterator[Token]:
        tokens, done = self._unit.tokens, declaration.start
        for member in declaration.members:
            yield from tokens[done : member.start]
            yield from self.tokens([member], declaration.name or "unnamed")
            done = member.end
        yield from tokens[done : declaration.end]

    def _host_function(self, function: Declaration, owner: str) -> list[Token]:
        """Its declaration, so that a call finds no definition. A class keeps its constructors and virtual functions."""
        tokens, place = self._unit.tokens, self._unit.tokens[function.start].place
        if function in self._declared:
            unwanted = ("__host__", "__device__", "inline", "__forceinline__", *([] if owner else ["static"]))
            head = (tokens[index] for index in self._head(function))
            kept = [token for token in head if token.text not in unwanted and not isinstance(token, Directive)]
            return [*kept, Token(";", "", kept[-1].place if kept else place)]
        if function.name == owner:
            return tokens_of(f" {owner}(jit_kernel_host<{function.start}>);", place)
        if owner and "virtual" in function.words:
            return tokens_of(f" virtual void jit_kernel_host_{function.start}();", place)
        return []
