"""C++ preprocessing tokens: reading them from text, and writing them back with their lines."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_SOURCE_BYTES = 16 << 20  # of a file and its headers together
MAX_NESTING = 100  # of includes, namespaces and classes, macro arguments, and a condition's brackets

# Every literal and comment may lack its end. Failing to match there instead would take quadratic time.
_TOKEN = re.compile(
    r"""([ \t\f\v]*)(
      (?:u8|[uUL])?(?: R"([^\s()\\"]{0,16})\((?s:.*?)(?:\)\3"|\Z)
                     | "[^"\\\n]*(?:\\.[^"\\\n]*)*"? | '[^'\\\n]*(?:\\.[^'\\\n]*)*'? )\w*
    | \.?\d(?:[eEpP][+-]|'?[\w.])* | [\w$]+
    | //.* | /\*(?s:.*?)(?:\*/|\Z)
    | <<<|>>>|<<=|>>=|<=>|->\*|\.\.\.|::|->|\.\*|\+\+|--|<<|>>|&&|\|\||\#\#|[-+*/%&|^=!<>]=
    | [^ \t\f\v] | \Z)""",
    re.VERBOSE,
)
_SPLICE = re.compile(r"\\[ \t]*\n")
_NEVER_GLUED = frozenset({"", *",;()[]{}"})
_GLUED = re.compile(r"\+\+|--|<<|>>|&&|\|\||##|::|->|\.[.*]|/[/*]|[-+*/%&|^=!<>]=|<[:%]|%[>:]|:>|>\*|=>")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}({self.line})"


class NeedsNvcc(Exception):
    """NVRTC might not give nvcc's device code. The cause may also be a plain mistake in the source."""

    def __init__(self, place: Place | str, reason: str) -> None:
        super().__init__(f"{place}: error: {reason}")


class UnknownHostMacro(NeedsNvcc):
    """The C++ compiler could say whether the macro is defined, and as what."""


class ErrorDirective(NeedsNvcc):
    """The source itself refuses to be read as nvcc reads it."""


class Token:
    __slots__ = ("place", "space", "text")

    def __init__(self, text: str, space: str, place: Place) -> None:
        self.text, self.space, self.place = text, space, place

    def __repr__(self) -> str:
        return repr(self.text)


class Directive(Token):
    """Whole lines for the compiler's own preprocessor, such as a #pragma."""

    __slots__ = ()


def is_name(text: str) -> bool:
    return text.isidentifier()


def _without_splices(text: str) -> str:
    """A line that was continued is followed by empty ones, so that later lines keep their numbers."""
    if "\\" not in text:
        return text
    first, *rest = _SPLICE.split(text)
    parts, owed = [first], 0
    for part in rest:
        owed += 1
        if "\n" in part:
            part, owed = part.replace("\n", "\n" * (owed + 1), 1), 0
        parts.append(part)
    return "".join(parts)


def lines_of(text: str, file: str) -> list[list[Token]]:
    """Returns the lines that have tokens. Comments become spaces."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    nul = text.find("\0")
    if nul >= 0:
        raise NeedsNvcc(
            Place(file, text.count("\n", 0, nul) + 1), "the file has NUL bytes; save it as UTF-8, not UTF-16"
        )
    lines: list[list[Token]] = []
    line: list[Token] = []
    place, pending = Place(file, 1), ""
    for space, word, _ in _TOKEN.findall(_without_splices(text)):
        if word == "\n" or not word:
            if line:
                lines.append(line)
            line, pending, place = [], "", Place(file, place.line + 1)
            continue
        if word[0] == "/" and word[1:2] in ("/", "*"):
            if word[1] == "*" and not word.endswith("*/", 2):
                raise NeedsNvcc(place, "this comment has no end")
            pending = " "
        else:
            line.append(Token(word, pending or space, place))
            pending = ""
            if word[-1] == '"' and 'R"' in word[:4] and word not in text:
                raise NeedsNvcc(place, "this raw string has a backslash at the end of a line")
        if "\n" in word:
            place = Place(file, place.line + word.count("\n"))
    return lines


def tokens_of(text: str, place: Place) -> list[Token]:
    """Splits a piece of code that stands at one place."""
    return [Token(token.text, token.space, place) for line in lines_of(text, place.file) for token in line]


@functools.lru_cache(1 << 14)
def _would_join(left: str, right: str) -> bool:
    a, b = left[-1], right[0]
    is_number = left[0].isdigit() or (left[0] == "." and left[1:2].isdigit())
    if a.isalnum() or a in "_$\"'":
        return b.isalnum() or b in "_$\"'" or (is_number and (b == "." or (b in "+-" and a in "eEpP")))
    return bool(_GLUED.match(a + b)) or (a == "." and (b.isdigit() or is_number))


def spelled(tokens: Iterable[Token]) -> str:
    """Writes the tokens on one line."""
    parts, last = [], ""
    for token in tokens:
        parts.append(" " + token.text if last and (token.space or _would_join(last, token.text)) else token.text)
        last = token.text
    return "".join(parts)


def render(tokens: Iterable[Token]) -> str:
    """Writes each token on its own line of its own file, so that errors and line tables point there."""
    parts: list[str] = []
    here, last = None, ""
    for token in tokens:
        text, place = token.text, token.place
        if place != here or isinstance(token, Directive):
            if here and place.file == here.file and 0 < place.line - here.line < 9:
                parts.append("\n" * (place.line - here.line))
            else:
                file = place.file.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
                parts.append(f'\n#line {place.line} "{file}"\n')
            here, last = place, ""
        is_apart = token.space or last in _NEVER_GLUED or text in _NEVER_GLUED or not _would_join(last, text)
        parts.append(token.space if is_apart else " ")
        last = text
        parts.append(last)
        if "\n" in text or isinstance(token, Directive):
            here = None
    return "".join(parts) + "\n"
