"""What the names of a translation unit may stand for, as far as that can be told without knowing C++."""

import functools
import re
from collections import defaultdict

from .declarations import KEYWORDS, TYPE_WORDS, Declaration, Kind, Unit
from .tokens import is_name

HOST_NAMESPACES = frozenset({"std", "at", "c10", "torch", "pybind11", "py", "caffe2", "tvm"})

_IN_NVRTCS_STD = frozenset({"move", "forward", "initializer_list", "remove_reference"})
# Names in those namespaces that may stand for a number, which device code can have under another name.
_MAY_BE_NUMBER = re.compile(r"\w+_(t|type)|stream(size|off)|DeviceIndex|StreamId")


class Names:
    """An `index` is that of a token. A library here is torch, or our stand-in for the standard library."""

    def __init__(self, unit: Unit, library_files: set[str]) -> None:
        self._unit, self._library_files = unit, library_files
        declarations = list(unit.walk())
        self.by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in declarations:
            for name in declaration.names if not declaration.owner and declaration.arguments is None else ():
                self.by_name[name].append(declaration)
        self.classes = {name for name, found in self.by_name.items() if any(d.kind is Kind.CLASS for d in found)}
        self.namespaces = {name for each in declarations if each.kind is Kind.NAMESPACE for name in each.names}
        self.of_libraries, self.of_std = set(self.namespaces), set(_IN_NVRTCS_STD)
        self._library_classes: set[str] = set()
        for each in declarations:
            is_primary = each.kind is Kind.ALIAS or not (each.owner or each.arguments is not None)
            if is_primary and (self.is_from_library(each) or each.namespace.partition("::")[0] in HOST_NAMESPACES):
                (self.of_std if each.namespace == "std::" else self.of_libraries).update(each.names)
            if is_primary and each.kind is Kind.CLASS and self.is_from_library(each):
                self._library_classes.add(each.name)

    @functools.cached_property
    def of_user(self) -> set[str]:
        """Every word outside the libraries."""
        return {token.text for token in self._unit.tokens if token.place.file not in self._library_files}

    def is_from_library(self, declaration: Declaration) -> bool:
        return self._unit.tokens[declaration.start].place.file in self._library_files

    def is_declared_here(self, index: int) -> bool:
        """Whether it is the name of a parameter or of a local variable."""
        before, name, after = self._unit.texts[index - 1 : index + 2] if index else ("", "", "")
        follows_type = before in ("*", "&", "&&", ">", ">>", "...", "__restrict__", "__restrict", "class", "typename")
        is_typed = follows_type or before in TYPE_WORDS or (is_name(before) and before not in KEYWORDS)
        is_typed = is_typed or (before == "const" and self._unit.texts[index - 2] not in ("(", ",", "<"))
        return is_typed and is_name(name) and name not in KEYWORDS and after in (",", ")", "=", "[", ">")

    def is_left_out(self, index: int) -> bool:
        """Whether it is a name of torch's or the standard library's that device code cannot have."""
        texts = self._unit.texts
        is_qualified = texts[index - 1] == "::" and texts[index - 2] in HOST_NAMESPACES
        known = self.of_std if texts[index - 2] == "std" else self.of_libraries
        return is_qualified and is_name(texts[index]) and texts[index] not in known and texts[index] not in KEYWORDS

    def left_out_class(self, part: range) -> str | None:
        """Returns the class's name if this parameter or template argument is plainly of a class that is left out."""
        texts = self._unit.texts
        index = next((each for each in part if texts[each] not in ("const", "volatile", "::")), part.start) + 2
        if index not in part or not self.is_left_out(index) or _MAY_BE_NUMBER.fullmatch(texts[index]):
            return None
        following = self._unit.after_angles(index + 1) if texts[index + 1] == "<" else index + 1
        is_expression = following in part and texts[following] in ("::", "(", "{")
        return None if is_expression or texts[index].endswith("_v") else texts[index]

    def classes_in(self, declaration: Declaration, part: range) -> set[str]:
        """Returns the classes that must be in use for this overload or specialisation of a library's to be chosen.

        That is not so for a class in an expression, or one from which another type is derived by a trait.
        """
        texts, index = self._unit.texts, part.start
        own = {texts[each] for each in declaration.template or () if self.is_declared_here(each)}
        found: list[str] = []
        # For each template whose arguments we are in: where it starts in `found`, and whether it is a class.
        templates: list[tuple[int, bool]] = []
        while index < part.stop:
            text, following = texts[index], texts[index + 1] if index + 1 in part else ""
            is_class = (text in self._library_classes and text not in own) or self.is_left_out(index)
            if following == "<" and is_name(text):
                templates.append((len(found), is_class))
            if is_class and following not in ("::", "(", "{") and not self.is_declared_here(index):
                found.append(text)
            for _ in range(min(len(text), len(templates)) if text in (">", ">>", ">>>") else 0):
                start, is_class = templates.pop()
                if not is_class or following in ("::", "(", "{"):
                    del found[start:]
            index = self._unit.after(index)
        return set(found)
