"""libcu++ lays out a tuple otherwise than libstdc++ does. So NVRTC gets one only where its layout cannot show."""

import re
from collections.abc import Sequence

from .declarations import Declaration, Kind, Unit
from .tokens import NeedsNvcc

REASON = 'under NVRTC, std has no member "tuple" but as a result that is taken apart at once, since its layout differs'

_CALL = r"(?:\w* ?:: )*\w+ (?:< [^;]* > )?\( [^;]*\) ;"
_RECEIVED = re.compile(rf"(?:const )?auto (?:\[ [\w, ]+\]|(?P<name>\w+)) = {_CALL}")


def _statement(texts: list[str], at: int) -> str:
    start = next(index for index in range(at, -1, -1) if texts[index] in (";", "{", "}") or not index)
    return " ".join(texts[start + 1 : texts.index(";", at) + 1])


def refuse_stored_tuples(unit: Unit, declarations: Sequence[Declaration]) -> None:
    """A function may return a tuple, and its caller may read that with `get` or a structured binding."""
    texts = unit.texts
    functions = (each for each in declarations if each.kind is Kind.FUNCTION and not each.is_kernel)
    makers = {each for each in functions if "std :: tuple <" in " ".join(texts[each.start : each.name_at])}
    names = {each.name for each in makers}
    for each in declarations:
        start, end = each.name_at + 1 if each in makers else each.start, each.end
        for at in range(start, each.members[0].start if each.members else end):
            is_stds = texts[at] in ("tuple", "make_tuple") and texts[at - 2] == "std" and texts[at - 3] != "::"
            if not (is_stds or texts[at] in names):
                continue
            statement = _statement(texts, at)
            if each in makers and re.fullmatch(f"return {_CALL}", statement):
                continue
            received = _RECEIVED.fullmatch(statement)
            uses = (use for use in range(at, end) if received and texts[use] == received["name"])
            is_only_read = all(texts[use - 5] == "get" and texts[use - 1] + texts[use + 1] == "()" for use in uses)
            if not (received and is_only_read):
                raise NeedsNvcc(unit.tokens[at].place, REASON)
