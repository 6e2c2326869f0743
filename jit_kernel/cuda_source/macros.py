"""Macro definitions and their expansion, by the rules of C++20 and GCC."""

import functools
import re
from collections.abc import Callable

from .tokens import MAX_NESTING, Directive, NeedsNvcc, Place, Token, is_name, spelled, tokens_of

# Expansion may do this much work, and more for each token that is read, so the source's size bounds its cost.
_FREE_STEPS, STEPS_PER_TOKEN = 1_000_000, 20
_NOTHING = Token("", "", Place("", 0))  # an empty operand of ##

Refill = Callable[[], list[Token] | None]


class Macro:
    def __init__(self, definition: list[Token]) -> None:
        """`definition` is what follows `#define`."""
        self.definition, self.name = definition, definition[0].text
        self.takes_arguments = len(definition) > 1 and definition[1].text == "(" and not definition[1].space
        self.is_expanding = False

    @functools.cached_property
    def parts(self) -> tuple[list[str], bool, list[Token]]:
        """Returns its parameters, whether the last takes the remaining arguments, and its body."""
        if not self.takes_arguments:
            return [], False, self.definition[1:]
        texts = [token.text for token in self.definition]
        if ")" not in texts:
            raise NeedsNvcc(self.definition[0].place, f"the parameters of the macro {self.name} have no end")
        words = texts[2 : texts.index(")")]
        is_variadic = words[-1:] == ["..."]
        names = [word for word in words if is_name(word)]
        if is_variadic and words[-2:-1] in ([], [","]):
            names.append("__VA_ARGS__")
        return names, is_variadic, self.definition[len(words) + 3 :]


class _Painted(Token):
    """A macro's name that was met inside its own expansion, and so never expands."""

    __slots__ = ()


class _End(Token):
    """Follows a macro's expansion."""

    __slots__ = ("macro",)
    macro: Macro


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


class Macros:
    def __init__(self, on_use: Callable[[str], None], on_pragma: Callable[[list[Token]], list[Token]]) -> None:
        """`on_use` is told the name of each macro that is expanded. `on_pragma` obeys the operand of a _Pragma."""
        self.defined: dict[str, Macro] = {}
        self.steps_left = _FREE_STEPS
        self._on_use, self._on_pragma, self._depth, self._counter = on_use, on_pragma, 0, -1

    def spend(self, steps: int, place: Place) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise NeedsNvcc(place, "macros or includes expand to over a million tokens beyond the source's own size")

    def expand(self, tokens: list[Token], refill: Refill | None = None, into: list[Token] | None = None) -> list[Token]:
        """`refill` gives further tokens, or None at the end. It may change the macros."""
        output, stack, defined = [] if into is None else into, tokens[::-1], self.defined
        while stack or self._refilled(stack, refill):
            token = stack.pop()
            macro = defined.get(token.text)
            if macro is None or type(token) is _Painted:
                if type(token) is _End:
                    token.macro.is_expanding = False
                else:
                    output.append(token)
            elif macro.is_expanding:
                output.append(_Painted(token.text, token.space, token.place))
            elif (macro.name == "_Pragma" and self._depth) or (
                arguments := self._arguments(macro, token, stack, refill)
            ) is None:  # it counts only where the argument ends up
                output.append(token)
            elif macro.name == "_Pragma":
                operand = "".join(each.text for each in self._expanded_argument(arguments[0], token.place))
                text = re.sub(r'\\(["\\])', r"\1", operand.partition('"')[2][:-1])
                output += self._on_pragma(tokens_of(text, token.place))
            else:
                self._on_use(macro.name)
                replacement = self._replacement(macro, token, arguments)
                end = _End("", "", token.place)
                stack.append(end)
                end.macro, macro.is_expanding = macro, True
                stack += reversed(replacement)
        return output

    @staticmethod
    def _refilled(stack: list[Token], refill: Refill | None) -> bool:
        stack += reversed((refill and refill()) or ())
        return bool(stack)

    def _peek(self, stack: list[Token], refill: Refill | None) -> Token | None:
        while stack or self._refilled(stack, refill):
            token = stack[-1]
            if not isinstance(token, _End):
                return token
            token.macro.is_expanding = False
            stack.pop()
        return None

    def _arguments(
        self, macro: Macro, name: Token, stack: list[Token], refill: Refill | None
    ) -> list[list[Token]] | None:
        """Returns None if the macro takes some, and its name stands here without them."""
        if not macro.takes_arguments:
            return []
        first = self._peek(stack, refill)
        if not (first and first.text == "("):
            return None
        stack.pop()
        parameters, is_variadic, _ = macro.parts
        arguments: list[list[Token]] = [[]]
        depth = 0
        while token := self._peek(stack, refill):
            text = stack.pop().text
            self.steps_left -= 1
            if text == ")" and not depth:
                break
            if text == "," and not depth and not (is_variadic and len(arguments) == len(parameters)):
                arguments.append([])
                continue
            depth += (text == "(") - (text == ")")
            is_painted = text in self.defined and self.defined[text].is_expanding
            arguments[-1].append(_Painted(text, token.space, token.place) if is_painted else token)
        else:
            raise NeedsNvcc(name.place, f"the arguments of the macro {macro.name} have no end")
        if is_variadic and len(arguments) == len(parameters) - 1:
            arguments.append([])
        if len(arguments) != len(parameters) and (parameters or arguments != [[]]):
            raise NeedsNvcc(
                name.place, f"the macro {macro.name} takes {len(parameters)} arguments, got {len(arguments)}"
            )
        return arguments if parameters else []

    def _expanded_argument(self, argument: list[Token], place: Place) -> list[Token]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise NeedsNvcc(place, f"macro arguments are nested over {MAX_NESTING} deep")
        expanded = self.expand(argument)
        self._depth -= 1
        return expanded

    def _replacement(self, macro: Macro, name: Token, arguments: list[list[Token]]) -> list[Token]:
        parameters, _, body = macro.parts
        place = name.place
        if macro.name in ("__LINE__", "__FILE__", "__COUNTER__"):
            self._counter += macro.name == "__COUNTER__"
            values = {"__LINE__": place.line, "__FILE__": f'"{_quoted(place.file)}"', "__COUNTER__": self._counter}
            return [Token(str(values[macro.name]), name.space, place)]
        given = dict(zip(parameters, arguments, strict=True))
        expanded = functools.cache(lambda parameter: self._expanded_argument(given[parameter], place))
        tokens = [each for each in self._substitute(macro, body, given, expanded, place) if each is not _NOTHING]
        self.spend(len(tokens) + 1, place)
        if tokens:
            tokens[0] = _spaced(tokens[0], name.space)
        return tokens

    def _substitute(
        self,
        macro: Macro,
        body: list[Token],
        given: dict[str, list[Token]],
        expanded: Callable[[str], list[Token]],
        place: Place,
    ) -> list[Token]:
        rest = macro.parts[0][-1] if macro.parts[1] else None
        output: list[Token] = []
        index, pastes = 0, False
        while index < len(body):
            token, index = body[index], index + 1
            following = body[index].text if index < len(body) else ""
            if token.text == "##" and output and following:
                pastes = True
                continue
            if token.text == "#" and following in given:
                text = spelled(_escaped(each) for each in given[following])
                self.spend(len(text), place)
                piece, index = [Token(f'"{text}"', token.space, place)], index + 1
            elif token.text == "__VA_OPT__" and rest and following == "(":
                end = _closing(body, index, place)
                optional = body[index + 1 : end] if expanded(rest) else []
                if any(each.text == "__VA_OPT__" for each in optional):
                    raise NeedsNvcc(place, "__VA_OPT__ cannot be nested")
                piece, index = self._substitute(macro, optional, given, expanded, place), end + 1
            elif token.text in given:
                piece = given[token.text] if pastes or following == "##" else expanded(token.text)
                piece = [_spaced(each, token.space) for each in piece[:1]] + piece[1:]
                if pastes and token.text == rest and output[-1].text == ",":  # GCC drops that comma, or keeps both
                    output[-1:], pastes = output[-1:] if piece else [], False
            else:
                piece = [Token(token.text, token.space, place)]
            self.spend(len(piece), place)
            piece = piece or [_NOTHING]
            output += [self._pasted(output.pop(), piece[0], place), *piece[1:]] if pastes else piece
            pastes = False
        return output

    def _pasted(self, left: Token, right: Token, place: Place) -> Token:
        if left is _NOTHING or right is _NOTHING:
            return right if left is _NOTHING else left
        text = left.text + right.text
        self.spend(len(text), place)
        is_one = is_name(text) or [each.text for each in tokens_of(text, place)] == [text]
        if not is_one or isinstance(left, Directive) or isinstance(right, Directive):
            raise NeedsNvcc(place, f"pasting {left.text[:40]} and {right.text[:40]} gives no token")
        return Token(text, left.space, place)


def _spaced(token: Token, space: str) -> Token:
    is_kept = token.space == space or isinstance(token, Directive)
    return token if is_kept else type(token)(token.text, space, token.place)


def _escaped(token: Token) -> Token:
    is_literal = '"' in token.text or "'" in token.text
    return Token(_quoted(token.text), token.space, token.place) if is_literal else token


def _closing(tokens: list[Token], opening: int, place: Place) -> int:
    depth = 0
    for index in range(opening, len(tokens)):
        depth += (tokens[index].text == "(") - (tokens[index].text == ")")
        if not depth:
            return index
    raise NeedsNvcc(place, "__VA_OPT__ has no end")
