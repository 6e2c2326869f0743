"""Works out the condition of an #if, whose macros are expanded already."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from .tokens import MAX_NESTING, NeedsNvcc, Place, is_name

_WORDS = {"and": "&&", "or": "||", "not": "!", "not_eq": "!=", "bitand": "&", "bitor": "|", "xor": "^", "compl": "~"}
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 1) for sign in signs.split()}
_ARITHMETIC = {"|": operator.or_, "^": operator.xor, "&": operator.and_, "+": operator.add, "-": operator.sub}
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_INTEGER = re.compile(r"(0x[\da-f]{1,16}|0b[01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})(u?l{0,2}|l{1,2}u)")

DEFINED = "defined "  # starts the word that stands for `defined(NAME)`

# Gives the value of a name that is no macro of ours, or of `DEFINED + name`. A name that is called ends in "(".
Lookup = Callable[[str], int]


class _Value(NamedTuple):
    number: int
    is_unsigned: bool = False


def _wrapped(number: int, is_unsigned: bool) -> _Value:
    return _Value(number % 2**64 if is_unsigned else (number + 2**63) % 2**64 - 2**63, is_unsigned)


class _Condition:
    """Each step takes `live`, which is false in an operand that `&&`, `||` or `?:` skips."""

    def __init__(self, words: list[str], place: Place, lookup: Lookup) -> None:
        self._words = [_WORDS.get(word, word) for word in reversed(words)]
        self._place, self._lookup, self._depth = place, lookup, 0

    def _fail(self, reason: str = "this condition cannot be read") -> NeedsNvcc:
        return NeedsNvcc(self._place, reason)

    def _takes(self, word: str) -> bool:
        return self._words[-1:] == [word] and bool(self._words.pop())

    def whole(self) -> int:
        value = self._choice(True)
        if self._words:
            raise self._fail()
        return value.number

    def _deeper(self, step: Callable[[bool], _Value], live: bool) -> _Value:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self._fail(f"this condition is nested over {MAX_NESTING} deep")
        value = step(live)
        self._depth -= 1
        return value

    def _choice(self, live: bool) -> _Value:
        condition = self._binary(live, 1)
        if not self._takes("?"):
            return condition
        first = self._deeper(self._choice, live and bool(condition.number))
        if not self._takes(":"):
            raise self._fail()
        second = self._deeper(self._choice, live and not condition.number)
        return _wrapped((first if condition.number else second).number, first.is_unsigned or second.is_unsigned)

    def _binary(self, live: bool, lowest: int) -> _Value:
        left = self._operand(live)
        while self._words and (level := _PRECEDENCE.get(self._words[-1], 0)) >= lowest:
            sign = self._words.pop()
            is_decided = sign in ("&&", "||") and bool(left.number) == (sign == "||")
            left = self._combined(left, sign, self._binary(live and not is_decided, level + 1), live)
        return left

    def _combined(self, left: _Value, sign: str, right: _Value, live: bool) -> _Value:
        if sign in ("&&", "||"):
            return _Value(int((all if sign == "&&" else any)((left.number, right.number))))
        if sign in ("<<", ">>"):
            if live and not 0 <= right.number < 64:
                raise self._fail("this condition shifts out of range")
            count = right.number % 64
            return _wrapped(left.number << count if sign == "<<" else left.number >> count, left.is_unsigned)
        is_unsigned = left.is_unsigned or right.is_unsigned
        a, b = _wrapped(left.number, is_unsigned).number, _wrapped(right.number, is_unsigned).number
        if sign in _COMPARISONS:
            return _Value(int(_COMPARISONS[sign](a, b)))
        if sign not in ("/", "%"):
            return _wrapped(_ARITHMETIC.get(sign, operator.mul)(a, b), is_unsigned)
        if not b and live:
            raise self._fail("this condition divides by zero")
        quotient = abs(a) // abs(b or 1) * (-1 if (a < 0) != (b < 0) else 1)
        return _wrapped(quotient if sign == "/" else a - quotient * b, is_unsigned)

    def _operand(self, live: bool) -> _Value:
        word = self._words.pop() if self._words else ""
        if word == "(":
            value = self._deeper(self._choice, live)
            if not self._takes(")"):
                raise self._fail()
            return value
        if word in ("!", "-", "+", "~"):
            number, is_unsigned = self._deeper(self._operand, live)
            if word == "!":
                return _Value(int(not number))
            return _wrapped({"-": -number, "~": ~number}.get(word, number), is_unsigned)
        if word in ("true", "false"):
            return _Value(int(word == "true"))
        if is_name(word) or word.startswith(DEFINED):
            if word == "defined":
                raise self._fail("a macro expands to `defined`")
            is_called = self._takes("(")
            depth = int(is_called)
            while depth and self._words:
                depth += {"(": 1, ")": -1}.get(self._words.pop(), 0)
            return _Value(self._lookup(word + "(" * is_called) if live else 0)
        if len(word) == 3 and word[0] == word[2] == "'" and word.isascii():
            return _Value(ord(word[1]))
        found = _INTEGER.fullmatch(word.replace("'", "").lower())
        if not found:
            raise self._fail()
        number = int(found[1], 8 if found[1].isdigit() and found[1][0] == "0" else 0)
        return _wrapped(number, "u" in found[2] or number >= 2**63)


def holds(words: list[str], place: Place, lookup: Lookup) -> bool:
    return bool(_Condition(words, place, lookup).whole())
