"""Finds which C++ class a source means by a dtype that CUDA, torch and CUTLASS each have a class for."""

from collections.abc import Iterable, Iterator

from ..specs.dtypes import DTYPES, Dtype
from .declarations import Unit


def _classes_by_word(dtype: Dtype) -> dict[str, str]:
    classes = filter(None, (dtype.cuda, dtype.torch, dtype.cutlass))
    words = {spelling.rpartition("::")[2].partition("<")[0]: spelling for spelling in classes}
    return words | {dtype.cuda.lstrip("_"): dtype.cuda}


class HalfTypes:
    def __init__(self, unit: Unit, own_indices: list[int], uses_torch: bool) -> None:
        """`own_indices` are those of the user's tokens."""
        self._unit, self._indices = unit, own_indices
        self._words = {unit.texts[index] for index in own_indices}
        self._dispatches = uses_torch and any(word.startswith("AT_DISPATCH") for word in self._words)

    def class_for(self, dtype_name: str, kernel: str) -> str | None:
        """Returns the class with which the source launches that kernel, or None if that is not plain."""
        dtype = DTYPES[dtype_name]
        if not dtype.torch:
            return dtype.cuda
        classes = _classes_by_word(dtype)
        if self._dispatches:
            classes["scalar_t"] = dtype.torch
        # A source cannot launch with a class that it never names.
        named = {spelling for word, spelling in classes.items() if word in self._words}
        named |= {dtype.torch} if self._dispatches else set()
        if len(named) > 1:
            named = {spelling for part in self._launches(kernel) for spelling in self._classes_in(part, classes)}
            return named.pop() if len(named) == 1 else None
        return named.pop() if named else dtype.cuda

    def _launches(self, kernel: str) -> Iterator[range]:
        """Gives the template arguments of each launch that has some, and else its arguments."""
        unit, texts = self._unit, self._unit.texts
        for index in (index for index in self._indices if texts[index] == kernel):
            end = unit.after_angles(index + 1) if texts[index + 1] == "<" else index + 1
            if texts[end] != "<<<":
                continue
            if end > index + 1:
                yield from unit.split(range(index + 2, end - 1))
            elif ">>>" in texts[end:]:
                opening = texts.index(">>>", end) + 1
                yield from unit.split(range(opening + 1, unit.after(opening) - 1))

    def _classes_in(self, part: Iterable[int], classes: dict[str, str]) -> set[str]:
        """The first name that tells decides, since a cast stands before what it converts."""
        texts = self._unit.texts
        for word in (texts[index] for index in part):
            definitions = (index for index in self._indices if texts[index - 1 : index + 2] == ["using", word, "="])
            meanings = {each for index in definitions for each in texts[index : texts.index(";", index)][2:]}
            if found := {classes[each] for each in meanings or {word} if each in classes}:
                return found
        return set()
