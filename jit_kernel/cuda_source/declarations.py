"""Splits preprocessed C++ into declarations. It finds their names and their parts, and never looks into a body."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from .tokens import MAX_NESTING, Directive, NeedsNvcc, Token, is_name

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_STARTS_VALUE = re.compile(r"""[-+~!{"'\d]|\.\d|(true|false|nullptr|sizeof)$""")  # as no parameter does
_CLASS_KEYS = ("struct", "class", "union", "enum")
# Brackets after one of these are no parameter list.
_TAKES_BRACKETS = frozenset(
    """__attribute__ __declspec alignas __align__ __builtin_align__ decltype typeof __typeof__ noexcept throw requires
    explicit asm __asm__ __launch_bounds__ __cluster_dims__ __maxnreg__ __block_size__ sizeof""".split()  # noqa: SIM905
)
TYPE_WORDS = frozenset("void bool char short int long float double signed unsigned auto wchar_t __int128".split())  # noqa: SIM905
KEYWORDS = (
    TYPE_WORDS
    | _TAKES_BRACKETS
    | frozenset(
        """const volatile constexpr consteval constinit static extern inline virtual friend typedef typename template
        struct class union enum operator override final mutable using namespace public private protected true false
        nullptr default delete alignof static_assert concept thread_local register return if else for while do switch
        case break continue this new static_cast reinterpret_cast const_cast __restrict__ __restrict __inline__ __host__
        __device__ __global__ __forceinline__ __noinline__ __constant__ __shared__ __managed__
        __grid_constant__""".split()  # noqa: SIM905
    )
)


class Kind(Enum):
    DIRECTIVE = auto()
    NAMESPACE = auto()  # or an `extern "C"` block
    FUNCTION = auto()
    CLASS = auto()  # or an enum
    ALIAS = auto()  # a typedef, a using-declaration, a concept or another name for a namespace
    USING_DIRECTIVE = auto()  # `using namespace` or `using enum`
    VARIABLE = auto()
    ASSERTION = auto()
    INSTANTIATION = auto()


@dataclass(eq=False)
class Declaration:
    """Its ranges are of token indices."""

    kind: Kind
    start: int
    scope: tuple[str, ...]  # what opens the namespaces around it, such as "namespace a" or "namespace"
    end: int = 0
    name: str = ""  # "operator" for every operator, and "~" before a destructor's
    name_at: int = 0
    names: set[str] = field(default_factory=set)  # all that it declares
    owner: str = ""  # X, if it defines X::name
    words: set[str] = field(default_factory=set)  # its specifiers and the like
    template: range | None = None  # inside the angle brackets
    arguments: range | None = None  # those after its name, which make it a specialisation
    parameters: range = range(0)
    body: int | None = None  # where a function's initialisers or body start
    members: list["Declaration"] = field(default_factory=list)

    @property
    def is_kernel(self) -> bool:
        is_marked = any(word == "__global__" or (word.isupper() and word.endswith("_GLOBAL")) for word in self.words)
        return self.kind is Kind.FUNCTION and is_marked

    @property
    def tokens(self) -> range:
        return range(self.start, self.end)

    @property
    def head(self) -> range:
        """A function's tokens up to its body or its semicolon."""
        return range(self.start, self.end - 1 if self.body is None else self.body)

    @property
    def namespace(self) -> str:
        """Its namespaces, such as "a::b::". Unnamed ones are left out."""
        return "".join(f"{words[-1]}::" for opening in self.scope if (words := opening.split())[-1] != "namespace")


class Unit:
    """A translation unit's tokens and declarations."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens, self.texts = tokens, [*(token.text for token in tokens), "", "", ""]
        self._partners, self._no_angles_until = self._match_brackets(), 0
        self.declarations = self._scope(0, len(tokens), (), 0)

    def _match_brackets(self) -> dict[int, int]:
        partners, open_ones = {}, []
        for index, text in enumerate(self.texts):
            if text in _CLOSING:
                open_ones.append(index)
            elif text in (")", "]", "}"):
                if not open_ones:
                    raise NeedsNvcc(self.tokens[index].place, f'this "{text}" closes nothing')
                opening = open_ones.pop()
                expected = _CLOSING[self.texts[opening]]
                if expected != text:
                    raise NeedsNvcc(self.tokens[index].place, f'expected a "{expected}"')
                partners[opening] = index
        if open_ones:
            text = self.texts[open_ones[-1]]
            raise NeedsNvcc(self.tokens[open_ones[-1]].place, f'this "{text}" has no "{_CLOSING[text]}"')
        return partners

    def after(self, index: int) -> int:
        """Returns the index of the token after this one, or after its brackets."""
        return self._partners.get(index, index) + 1

    def after_angles(self, index: int) -> int:
        """`index` is at a "<". Inside, a "<" that follows no name is a comparison."""
        start, depth, texts = index, 0, self.texts
        while (text := texts[index]) not in (";", "", ")", "]", "}"):
            if text == "<" and (not depth or is_name(texts[index - 1])):
                depth += 1
            elif text in (">", ">>", ">>>"):
                depth -= len(text)
            index = self.after(index)
            if depth <= 0:
                return index
        self._no_angles_until = index
        raise NeedsNvcc(
            self.tokens[start].place, 'this "<" has no ">" that we can find; put a comparison in parentheses'
        )

    def split(self, part: range) -> Iterator[range]:
        """Splits at the commas of a list of parameters or template arguments."""
        start = index = part.start
        while index < part.stop:
            if self.texts[index] == ",":
                yield range(start, index)
                start = index + 1
            is_template = self.texts[index] == "<" and is_name(self.texts[index - 1])
            index = self.after_angles(index) if is_template else self.after(index)
        if part:
            yield range(start, part.stop)

    def is_constant(self, variable: Declaration) -> bool:
        """Whether the variable itself is surely const, as opposed to what it points to or a template argument."""
        index, is_const = variable.start, False
        while index < variable.name_at:
            text = self.texts[index]
            is_const = text == "const" or (is_const and text not in ("*", "&"))
            index = self.after_angles(index) if text == "<" else self.after(index)
        has_pointers = len(variable.names) > 1 and "*" in self.texts[variable.name_at : variable.end]
        return "constexpr" in variable.words or (is_const and index == variable.name_at and not has_pointers)

    def walk(self, declarations: list[Declaration] | None = None) -> Iterator[Declaration]:
        """Gives the declarations at namespace scope, in order."""
        for declaration in self.declarations if declarations is None else declarations:
            yield declaration
            if declaration.kind is Kind.NAMESPACE:
                yield from self.walk(declaration.members)

    def _scope(self, index: int, end: int, scope: tuple[str, ...], depth: int) -> list[Declaration]:
        if depth > MAX_NESTING:
            raise NeedsNvcc(self.tokens[index - 1].place, f"namespaces and classes are nested over {MAX_NESTING} deep")
        found, texts = [], self.texts
        while index < end:
            if texts[index] == ";":
                index += 1
            elif texts[index] in ("public", "private", "protected") and texts[index + 1] == ":":
                index += 2
            else:
                found.append(self._declaration(index, end, scope, depth))
                index = found[-1].end
        return found

    def _until(self, index: int, end: int, *stops: str) -> int:
        while index < end and self.texts[index] not in stops:
            index = self.after(index)
        return index

    def _after_initialiser(self, index: int, end: int) -> int:
        """A "<" with no ">" is a comparison. Looking for that again in one statement would take quadratic time."""
        with contextlib.suppress(NeedsNvcc):
            while self._no_angles_until <= index < end and self.texts[index] not in (",", ";"):
                is_template = self.texts[index] == "<" and is_name(self.texts[index - 1])
                index = self.after_angles(index) if is_template else self.after(index)
        return self._until(index, end, ",", ";")

    def _declaration(self, start: int, end: int, scope: tuple[str, ...], depth: int) -> Declaration:
        texts = self.texts
        first, second = texts[start : start + 2]
        if isinstance(self.tokens[start], Directive):
            return Declaration(Kind.DIRECTIVE, start, scope, start + 1)
        is_linkage = first == "extern" and texts[start + 2] == "{"
        if is_linkage or first == "namespace" or (first, second) == ("inline", "namespace"):
            brace = self._until(start, end, "{", "=", ";")
            if texts[brace] == "{":
                head = texts[start : self._until(start, brace, "__attribute__", "[")]
                opening = " ".join(head).replace(" :: ", "::")
                inner = scope if is_linkage else (*scope, opening)
                namespace = Declaration(Kind.NAMESPACE, start, scope, self.after(brace), body=brace + 1)
                namespace.names = {text for text in head if is_name(text)} - KEYWORDS
                namespace.members = self._scope(brace + 1, namespace.end - 1, inner, depth + 1)
                return namespace
        kind = {"static_assert": Kind.ASSERTION, "namespace": Kind.ALIAS}.get(first)
        if first == "using" and second in ("namespace", "enum"):
            kind = Kind.USING_DIRECTIVE
        elif (first == "template" and second != "<") or (first, second) == ("extern", "template"):
            kind = Kind.INSTANTIATION
        if kind:
            names = {second} if kind is Kind.ALIAS else set()
            return Declaration(kind, start, scope, min(self._until(start, end, ";") + 1, end), names=names)
        declaration = Declaration(Kind.VARIABLE, start, scope)
        declaration.end = self._read(declaration, end, depth)
        declaration.names.discard("")
        if declaration.kind is Kind.VARIABLE and declaration.words & {"typedef", "using", "concept"}:
            declaration.kind = Kind.ALIAS
        elif declaration.kind is Kind.VARIABLE and texts[declaration.name_at - 1] in _CLASS_KEYS:
            declaration.kind = Kind.CLASS  # only declared
        return declaration

    def _name(self, found: Declaration, index: int, qualifier: str) -> None:
        found.name, found.name_at, found.arguments = self.texts[index], index, None
        found.owner = qualifier if self.texts[index - 1 - (self.texts[index - 1] == "~")] == "::" else ""
        if self.texts[index - 1] == "~":
            found.name = f"~{found.name}"

    def _read_inner_declarator(self, found: Declaration, part: range) -> None:
        """Reads what stands in the parentheses of `int (*table)[4]`, or of the function `int (*row(int))[4]`."""
        texts = self.texts
        for index in (index for index in part if is_name(texts[index]) and texts[index] not in KEYWORDS):
            self._name(found, index, "")
            found.names.add(found.name)
            if texts[index + 1] == "(" and texts[index + 2] not in ("*", "&") and "typedef" not in found.words:
                found.kind, found.parameters = Kind.FUNCTION, range(index + 2, self.after(index + 1) - 1)
                return

    def _read(self, found: Declaration, end: int, depth: int) -> int:
        """Fills in a function, a class, an alias or some variables, and returns where that ends."""
        texts, index = self.texts, found.start
        is_class = is_settled = False  # the latter once a function's name cannot change
        while index < end and (text := texts[index]) != ";":
            before, following = texts[index - 1] if index > found.start else "", self.after(index)
            is_function = found.kind is Kind.FUNCTION
            if is_function and not is_settled and text in ("namespace", "template", "using", "typedef", *_CLASS_KEYS):
                return index  # it was a macro of a header that we left out, with no semicolon
            if text == "<" and (is_name(before) or before == "template"):
                following = self.after_angles(index)
                inside = range(index + 1, following - (texts[following - 1] == ">"))
                if before == "template" and not found.name:
                    found.template = inside
                elif found.name_at == index - 1:
                    found.arguments = inside
            elif text == "requires" and before in ("requires", "&&", "||"):  # an expression, with braces of its own
                following = self.after(self._until(index, end, "{", ";"))
            elif text == "operator":
                self._name(found, index, found.name)
                following = self._until(self.after(index + 1), end, "(", ";")
                if "using" not in found.words and texts[following] == "(":
                    found.kind, found.parameters = Kind.FUNCTION, range(following + 1, self.after(following) - 1)
                    following, is_settled = self.after(following), True
            elif text == "(" and before not in _TAKES_BRACKETS and not is_settled:
                if texts[index + 1] in ("*", "&") or texts[index + 2 : index + 4] == ["::", "*"] or not found.name:
                    self._read_inner_declarator(found, range(index + 1, following - 1))
                    is_settled = found.kind is Kind.FUNCTION
                    following = self.after(following) if texts[following] == "(" else following
                elif "typedef" not in found.words and not _STARTS_VALUE.match(texts[index + 1]):
                    found.kind, found.parameters = Kind.FUNCTION, range(index + 1, following - 1)
            elif is_function and text in ("->", "requires", "=", ","):
                is_settled = True
                found.words.add(texts[index + 1] if text == "=" else text)
            elif is_function and text == ":" and found.body is None:
                found.body, is_settled = index, True
            elif text == "{" and is_function:
                if found.body is None or before in (")", "}", "..."):
                    found.body = index if found.body is None else found.body
                    found.names = {found.name}
                    return following
            elif text == "{" and is_class:
                found.kind, is_class = Kind.CLASS, False
                found.names.add(found.name)
                if "enum" in found.words:
                    starts = (each for each in range(index, following - 1) if texts[each] in ("{", ","))
                    found.names.update(texts[each + 1] for each in starts if not {"class", "struct"} & found.words)
                else:
                    found.members = self._scope(index + 1, following - 1, found.scope, depth + 1)
                close = self._until(following, end, ";")
                found.names.update(each for each in texts[following:close] if is_name(each) and each not in KEYWORDS)
                return min(close + 1, end)
            elif text == ":" and is_class:
                following = self._until(index, end, "{", ";")
            elif text in ("=", ",") and not is_function:
                found.names.add(found.name)
                following = self._after_initialiser(following, end) if text == "=" else following
                is_class = False
            elif text in KEYWORDS:
                is_class = is_class or (text in _CLASS_KEYS and not is_function)
                found.words.add(text)
            elif is_name(text) and not is_settled:
                if not is_function or texts[index + 1] == "(":
                    found.words.add(found.name)
                    self._name(found, index, found.name)
                else:
                    found.words.add(text)
            index = following
        found.names = {found.name} if found.kind is Kind.FUNCTION else found.names | {found.name}
        return min(index + 1, end)
