"""Rewrites a preprocessed CUDA file as plain C++: its host half.

A kernel becomes a stub that launches it, `<<<>>>` a call of that stub, and a device function loses its body. The C++
compiler then does all deduction and overloading. What this module misreads does not compile, and goes to nvcc.
CUDA's keywords arrive as the words in include/jit_kernel/host_half/marks.h.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .declarations import TYPE_WORDS
from .tokens import NeedsNvcc, Place

STUB = "jit_kernel_stub"

_NOT_CODE = re.compile(
    r"""^\#.*|R"([^\s()\\"]{0,16})\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"|\b\d[\w.]*'\w[\w.']*|'(?:[^'\\\n]|\\.)+'""",
    re.MULTILINE,
)
_KEYWORD = r"jit_kernel_(?:global|device|host|constant|managed|shared)\b"
_INTERESTING = re.compile(r"jit_kernel_(?:global|device|constant|managed|shared)\b|<<\s*<")
_LEFT_OVER = re.compile(rf"{_KEYWORD}|__noinline__\b(?!\s*[],)])")  # the latter is also the name of an attribute
_TOKEN = re.compile(r"\w+|::|->|\.\.\.|[<>=!]=|<<|&&|\|\||\S")
_BRACKET = re.compile(r"[][(){}]")
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)"', re.MULTILINE)

_TAKE_OPERAND = frozenset({"__attribute__", "alignas", "decltype", "__typeof__", "noexcept", "throw", "sizeof"})
_QUALIFIERS = frozenset({"const", "volatile", "__restrict__", "__restrict", "struct", "class", "enum", "typename"})
_BEFORE_STATEMENT = frozenset({"else", "return", "do"})
_FOLLOW_NO_BODY = frozenset({",", "{", ">", "...", "&&", "||"})  # but braces that initialise, or a requirement
_HAVE_LINKAGE = frozenset({"static", "extern", "friend", "inline", "constexpr", "template"})
_INLINE = frozenset({"inline", "__inline__", "__inline", "constexpr", "consteval"})


class HostHalf(NamedTuple):
    text: str
    variables: frozenset[str] = frozenset()  # has the unqualified name of each device variable, among other words
    overloaded: frozenset[str] = frozenset()  # the unqualified names that several kernel templates have


class _Span(NamedTuple):
    """A token, or a whole bracketed group, whose text is then its opening bracket."""

    text: str
    start: int
    end: int


class _MarkedDeclaration(NamedTuple):
    before: list[str]  # the tokens ahead of the keyword
    head: list[_Span]  # from the keyword up to the body, the initialiser or the end
    body: _Span | None

    @property
    def words(self) -> set[str]:
        return {*self.before, *(piece.text for piece in self.head)}


def _is_name(text: str) -> bool:
    return text.isidentifier() and text not in _BEFORE_STATEMENT


def _masked(found: re.Match[str]) -> str:
    return (" " if found[0][0] == "#" else "0") * len(found[0])


class _HalfWriter:
    def __init__(self, text: str) -> None:
        self._text = text
        self._code = _NOT_CODE.sub(_masked, text)  # of the same length
        self._edits: list[tuple[int, int, str]] = []
        self._variables: set[str] = set()
        self._templates: list[tuple[str, _Span]] = []  # each declaration of a kernel template, with its keyword
        self._defined: Counter[str] = Counter()
        self._instantiated: set[str] = set()

    def run(self) -> HostHalf:
        at = 0
        while found := _INTERESTING.search(self._code, at):
            at = self._launch(found) if found[0][0] == "<" else self._marked(found)
        # As under nvcc, two files may each have their own template of one name.
        own = self._defined.keys() - self._instantiated
        self._edits += ((keyword.start, keyword.start, "static ") for name, keyword in self._templates if name in own)
        self._edits += ((*found.span(), "") for found in _LEFT_OVER.finditer(self._code))
        parts: list[str] = []
        done = 0
        for start, end, new in sorted(self._edits, key=lambda edit: edit[:2]):
            if start >= done:  # else it lies in a body that is gone
                parts += self._text[done:start], new
                done = end
        overloaded = frozenset(name for name, count in self._defined.items() if count > 1)
        return HostHalf("".join(parts) + self._text[done:], frozenset(self._variables), overloaded)

    def _refusal(self, at: int, reason: str) -> NeedsNvcc:
        marker = _LINE_MARKER.match(self._text, self._text.rfind("\n# ", 0, at) + 1)
        line = int(marker[1]) + self._text.count("\n", marker.end(), at) - 1 if marker else 1
        return NeedsNvcc(Place(marker[2] if marker else "the source", line), reason)

    def _pieces(self, at: int, end: int | None = None) -> Iterator[_Span]:
        while found := _TOKEN.search(self._code, at, len(self._code) if end is None else end):
            at = self._after_group(found.start()) if found[0] in "([{" else found.end()
            yield _Span(found[0], found.start(), at)

    def _after_group(self, start: int) -> int:
        depth = 0
        for found in _BRACKET.finditer(self._code, start):
            depth += 1 if found[0] in "([{" else -1
            if not depth:
                return found.end()
        raise self._refusal(start, "this bracket is never closed")

    def _tokens_before(self, at: int, stops: str) -> list[re.Match[str]]:
        """Returns those since the last of the characters `stops`."""
        start = max(0, at - 20000)
        for stop in stops:
            start = max(start, self._code.rfind(stop, start, at) + 1)
        return list(_TOKEN.finditer(self._code, start, at))

    def _declaration(self, at: int) -> _MarkedDeclaration:
        before = [found[0] for found in self._tokens_before(at, ";{}")]
        head: list[_Span] = []
        for piece in self._pieces(at):
            texts = [each.text for each in head[-3:]] if piece.text == "=" else []
            if piece.text in (";", ")", "]", "}") or (piece.text == "=" and "operator" not in texts):
                break
            if piece.text == "{" and any(each.text == "(" for each in head):
                following = _TOKEN.search(self._code, piece.end)
                if not following or following[0] not in _FOLLOW_NO_BODY:
                    return _MarkedDeclaration(before, head, piece if self._parameters(head) else None)
            head.append(piece)
        return _MarkedDeclaration(before, head, None)

    @staticmethod
    def _parameters(head: list[_Span]) -> int:
        """Returns the index of a function's parameters, or 0 if the declaration is no function's."""
        found = 0
        for index, piece in enumerate(head):
            if found and piece.text in ("requires", "->", ":"):
                break
            if piece.text == "(" and head[index - 1].text not in _TAKE_OPERAND:
                found = index
        return found

    def _marked(self, keyword: re.Match[str]) -> int:
        """Handles the declaration that has this keyword, and returns where to go on."""
        declaration = self._declaration(keyword.start())
        words, body = declaration.words, declaration.body
        before = [word for word in declaration.before if word != "jit_kernel_host"]
        if before[-1:] == ["]"] and before[-2:] != ["]", "]"]:  # a lambda, whose body decides what it captures
            return keyword.end()
        if "jit_kernel_managed" in words:
            raise self._refusal(keyword.start(), "host code reaches a __managed__ variable only under nvcc")
        if "jit_kernel_global" in words:
            self._kernel(declaration)
        elif not body:
            self._variable(declaration)
        elif "jit_kernel_host" in words:
            return body.start
        else:
            return self._device_function(declaration, body)
        return (body or declaration.head[-1]).end

    def _device_function(self, declaration: _MarkedDeclaration, body: _Span) -> int:
        """Takes its body away unless the compiler needs that, and returns where to go on."""
        start, words = declaration.head[0].start, declaration.words
        needs_body = words & {"constexpr", "consteval", "auto"} or "(auto)" in self._code[start : body.start]
        has_initialisers = any(piece.text == ":" for piece in declaration.head)
        if (needs_body or has_initialisers) and not words & _INLINE:  # so that what stays is never generated
            self._edits.append((start, start, "inline "))
        if needs_body:
            return body.start
        if self._code[body.start + 1 : body.end - 1].strip():  # a device variable's constructor is empty, and runs
            self._replace_body(body, "__builtin_trap();")
        return body.end

    def _replace_body(self, body: _Span, code: str) -> None:
        lines = self._text[body.start : body.end].split("\n")[1:]
        kept = "".join(f"\n{line if _LINE_MARKER.match(line) else ''}" for line in lines)  # for the lines' numbers
        self._edits.append((body.start, body.end, f"{{ {code} }}{kept}"))

    def _variable(self, declaration: _MarkedDeclaration) -> None:
        """It may also be the prototype of a function."""
        keyword = declaration.head[0]
        end = self._code.find(";", declaration.head[-1].end)
        if "jit_kernel_shared" not in declaration.words:
            self._variables.update(re.findall(r"\b[^\W\d]\w*", self._code[keyword.start : end]))
        if not (self._parameters(declaration.head) or declaration.words & _HAVE_LINKAGE):
            self._edits.append((keyword.start, keyword.start, "static "))

    def _kernel(self, declaration: _MarkedDeclaration) -> None:
        head, index = declaration.head, self._parameters(declaration.head)
        if not index:
            raise self._refusal(head[0].start, "this kernel's parameters cannot be found")
        texts = [piece.text for piece in head[:index]]
        name = texts[texts.index("<") - 1] if texts[-1] == ">" and "<" in texts else texts[-1]
        template = " ".join(declaration.before).partition("template ")[2]
        if "template" in declaration.before and not template.startswith("<"):
            self._instantiated.add(name)
        elif template and not template.startswith("< >"):
            self._defined.update([name] if declaration.body else [])
            if not declaration.words & {"static", "extern", "friend"}:
                self._templates.append((name, head[0]))
        if declaration.body:
            names = [self._name_of(part, number) for number, part in enumerate(self._split(head[index]))]
            sizes = "".join(f"::jit_kernel_size<decltype({each})>::value{dots}, " for each, dots in names)
            addresses = "".join(f"(void*)__builtin_addressof({each}){dots}, " for each, dots in names)
            self._replace_body(
                declaration.body,
                f"static volatile unsigned long {STUB}[] = {{1, {sizes}1}}; "
                f"void* jit_kernel_arguments[] = {{{addresses}0}}; "
                f"::jit_kernel_launch({STUB}, jit_kernel_arguments);",
            )

    def _split(self, parameters: _Span) -> list[list[_Span]]:
        """Returns each parameter without its default."""
        parts: list[list[_Span]] = [[]]
        depth, is_default = 0, False
        for piece in self._pieces(parameters.start + 1, parameters.end - 1):
            depth += (piece.text == "<") - (piece.text == ">")
            if piece.text == "," and not depth:
                parts.append([])
                is_default = False
            elif not (is_default := is_default or (piece.text == "=" and not depth)):
                parts[-1].append(piece)
        if depth:
            raise self._refusal(parameters.start, "a comparison among a kernel's parameters needs parentheses")
        return [part for part in parts if [piece.text for piece in part] not in ([], ["void"])]

    def _name_of(self, parameter: list[_Span], number: int) -> tuple[str, str]:
        """Returns its name, which it is given if it has none, and "..." if it is a pack."""
        pieces, depth = [], 0
        for previous, piece in zip([parameter[0], *parameter], parameter, strict=False):
            depth += (piece.text == "<") - (piece.text == ">")
            if piece.text == "(" and not depth and previous.text not in _TAKE_OPERAND:  # as in `float (*f)(int)`
                inner = list(self._pieces(piece.start + 1, piece.end - 1))
                return self._name_of([parameter[0]._replace(text="int"), *inner], number)
            if piece.text not in ("[", "__attribute__") and previous.text != "__attribute__":
                pieces.append(piece)
        texts = [piece.text for piece in pieces if piece.text not in _QUALIFIERS]
        if len(texts) > 1 and texts[-1].isidentifier() and texts[-1] not in TYPE_WORDS and texts[-2] != "::":
            return texts[-1], "..." * (texts[-2] == "...")
        self._edits.append((pieces[-1].end, pieces[-1].end, f" jit_kernel_{number}"))
        return f"jit_kernel_{number}", "..." * (texts[-1:] == ["..."])

    def _launch(self, opening: re.Match[str]) -> int:
        before = self._tokens_before(opening.start(), ";")
        if before and before[-1][0] == "operator":
            return opening.end()
        pieces: list[_Span] = []
        closing = None
        for piece in self._pieces(opening.end()):
            if piece.text in (";", ")", "]", "}") or (piece.text == "<" and pieces and pieces[-1].text == "<<"):
                break
            if piece.text == "(" and [each.text for each in pieces[-3:]] == [">"] * 3:
                closing = pieces[-3].start, piece  # the last, since the configuration may name a nested template
            pieces.append(piece)
        if not closing or not before:
            raise self._refusal(opening.start(), "this launch cannot be read")
        end, arguments = closing
        start = before[_start_of_callee([found[0] for found in before])].start()
        configuration = _LEFT_OVER.sub("", re.sub(r"(?m)^#.*|\n", " ", self._text[opening.end() : end]))
        self._edits.append((start, start, f"(::__cudaPushCallConfiguration({configuration}) ? (void)0 : "))
        self._edits.append((opening.start(), arguments.start, "\n" * self._text.count("\n", opening.start(), end)))
        self._edits.append((arguments.end, arguments.end, ")"))
        return arguments.start


def _opening_of(texts: list[str], index: int) -> int:
    """Returns the index of the bracket or `<` that the token at `index` closes."""
    brackets = angles = 0
    for at in range(index, -1, -1):
        brackets += (texts[at] in ")]}") - (texts[at] in "([{")
        if texts[index] == ">" and not brackets:
            angles += (texts[at] == ">") - (texts[at] == "<")
        if not (brackets or angles):
            return at
    return 0


def _start_of_callee(texts: list[str]) -> int:
    """Returns where the postfix expression starts that these tokens end with."""
    texts = [";", ";", ";", *texts]
    at = len(texts) - 1
    while at > 3:
        if texts[at] in (")", "]", ">"):
            is_parenthesised, at = texts[at] == ")", _opening_of(texts, at)
            if is_parenthesised and not (_is_name(texts[at - 1]) or texts[at - 1] == ">"):
                break
            at -= 1
            continue
        link = at - 1 - (texts[at - 1] == "template")
        if texts[link] not in ("::", ".", "->"):
            break
        if texts[link] == "::" and not (_is_name(texts[link - 1]) or texts[link - 1] == ">"):
            return link - 3
        at = link - 1
    return max(at - 3, 0)


def host_half(text: str) -> HostHalf:
    """Raises `NeedsNvcc`."""
    return _HalfWriter(text).run()
