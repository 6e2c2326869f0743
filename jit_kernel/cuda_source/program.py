"""A user's sources as one translation unit: its kernels and variables, and the device code of some entry points."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..specs.spec import EntryName
from . import entries, includes, standard, tuples
from .declarations import KEYWORDS, Declaration, Kind, Unit
from .entries import BAD_ENTRY, ENTRY_FILE, Candidates, Described, Tail
from .functions import Functions
from .half_types import HalfTypes
from .names import Names
from .preprocess import Preprocessor, PreprocessorOptions
from .reduce import DEVICE_MEMORY, FROM_LIBCUDACXX, Reduction
from .tokens import NeedsNvcc, Place, Token, is_name, render, tokens_of

# torch's headers for these are read only if the sources have the word.
_MENTIONS = {"Float8": "[Ff]loat8", "Accessor": "Accessor", "opmath": "opmath|OpMath", "complex": "c10 ?:: ?complex"}
_NEEDS_RUNTIME = re.compile(r"cuda[A-Z]\w+|(tex|surf)\w+|cu[A-Z]\w+")  # which NVRTC's --minimal leaves out


@dataclass(frozen=True)
class Sources:
    texts: tuple[tuple[str, str], ...]  # each with its path, or the name that diagnostics give it
    early_macros: str  # the #define and #undef lines of those flags that are meant for headers of ours and CUDA's
    late_macros: str
    arch: str
    flags: tuple[str, ...]


class DeviceCode(NamedTuple):
    text: str
    is_minimal: bool  # whether NVRTC can do without its declarations of textures and the runtime


def _mentions(text: str) -> set[str]:
    return {name for name, pattern in _MENTIONS.items() if re.search(pattern, text)}


@functools.lru_cache(8)
def _own_header(folder: str, name: str) -> tuple[str, str]:
    with open(path := f"{folder}/jit_kernel/{name}", encoding="utf-8") as file:
        return file.read(), path


def _objects(variable: Declaration) -> list[str]:
    """Returns its names, without that of a class which it also defines."""
    names = variable.names - {variable.name} if variable.kind is Kind.CLASS else variable.names
    return [variable.namespace + name for name in sorted(names) if name]


def _marked(size: int, parts: Iterable[range]) -> bytearray:
    marks = bytearray(size)
    for part in parts:
        marks[part.start : part.stop] = b"\1" * len(part)
    return marks


class Program:
    """Raises `NeedsNvcc` if the sources cannot be read at all."""

    def __init__(self, sources: Sources, reading: PreprocessorOptions, entry_words: str = "") -> None:
        """`entry_words` are the entries that may be asked for, which can name what the sources do not."""
        self._sources, self._reading = sources, reading
        self._reductions: dict[str | None, Reduction] = {}
        try:
            self._read(entry_words)
        except RecursionError:
            raise NeedsNvcc(
                Place(sources.texts[-1][1], 1), "the source is nested too deeply for Python's stack"
            ) from None

    def _preprocessor(self, mentions: Iterable[str] = ()) -> Preprocessor:
        sources, reading = self._sources, self._reading
        preprocessor = Preprocessor(reading)
        wanted = "".join(f"#define JIT_KERNEL_MENTIONS_{name} 1\n" for name in mentions)
        wanted += standard.compiler_macros(sources.arch, reading.cuda_version, sources.flags)
        preprocessor.run(wanted, "nvcc", is_users=False)
        preprocessor.run(*_own_header(reading.own_folder, "standard/macros.h"), is_users=False)
        return preprocessor

    def _preprocess_sources(self, mentions: set[str]) -> Preprocessor:
        sources, user = self._sources, self._preprocessor(mentions)
        user.run(sources.early_macros, "the flags")
        for name in ("standard/assert.h", "device/half_types.cuh"):
            user.run(*_own_header(self._reading.own_folder, name), is_users=False)
        user.run(sources.late_macros, "the flags")
        for text, path in sources.texts:
            user.run(text, path)
        return user

    def _read(self, entry_words: str) -> None:
        sources, own_folder = self._sources, self._reading.own_folder
        mentions = _mentions(" ".join([*(text for text, _ in sources.texts), sources.early_macros, entry_words]))
        user = self.preprocessor = self._preprocess_sources(mentions)
        if user.torch_headers:
            own_text = " ".join(token.text for token in user.output if token.place.file not in user.library_files)
            if more := _mentions(own_text) - mentions:  # in a header
                user = self.preprocessor = self._preprocess_sources(mentions | more)
        texts = [token.text for token in (*user.output, *self._expanded(entry_words))]
        words = set(texts)
        ours = self._preprocessor()
        ours.run(*_own_header(own_folder, "standard/c.h"), is_users=False)
        ours.run(standard.overloads(words), "<cmath>", is_users=False)
        if "std" in words:
            ours.run(*_own_header(own_folder, "standard/std.h"), is_users=False)
            ours.run(standard.from_libcudacxx(texts), FROM_LIBCUDACXX, is_users=False)
        self._offset = len(ours.output)
        self._unit = Unit(ours.output + user.output)
        self._library_files = ours.library_files | user.library_files
        self._yield_to_own_types()
        self._names = Names(self._unit, self._library_files)
        self._own = [each for each in self._unit.walk() if not self._names.is_from_library(each)]
        defined = (each for each in self._own if each.is_kernel and each.body is not None)
        self._kernels = [each for each in defined if each.arguments is None and each.template != range(0)]

    def _yield_to_own_types(self) -> None:
        """A source for NVRTC declares uint64_t and the like before it uses them. Ours would clash with those."""
        unit = self._unit
        first_uses = {unit.texts[index]: index for index in range(len(unit.tokens) - 1, self._offset - 1, -1)}
        aliases = (each for each in unit.declarations if each.start >= self._offset and each.kind is Kind.ALIAS)
        own = {name for each in aliases if not each.owner for name in each.names if first_uses[name] >= each.start}

        def stays(each: Declaration) -> bool:
            return each.start >= self._offset or each.kind is not Kind.ALIAS or not each.names & own

        unit.declarations = list(filter(stays, unit.declarations))
        for namespace in (each for each in unit.declarations if each.kind is Kind.NAMESPACE):  # std names them too
            namespace.members = list(filter(stays, namespace.members))

    def _objects_in_device_memory(self) -> list[Declaration]:
        objects = (each for each in self._own if each.kind in (Kind.VARIABLE, Kind.CLASS) and each.template is None)
        return [each for each in objects if each.words & DEVICE_MEMORY and "__shared__" not in each.words]

    @functools.cached_property
    def _constants(self) -> frozenset[str]:
        """The names that surely stand for constants, of which each kernel may have its own copy."""
        if "mutable" in self._unit.texts:
            return frozenset()
        is_constant: dict[str, bool] = {}
        for each in (each for each in self._unit.walk() if each.kind in (Kind.VARIABLE, Kind.FUNCTION, Kind.CLASS)):
            for name in _objects(each):
                is_sure = each.kind is Kind.VARIABLE and self._unit.is_constant(each)
                is_constant[name] = is_constant.get(name, True) and is_sure
        return frozenset(name for name, is_sure in is_constant.items() if is_sure)

    def _expanded(self, code: str) -> list[Token]:
        return self.preprocessor.macros.expand(tokens_of(code, Place(ENTRY_FILE, 1)))

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(each.namespace + each.name for each in self._kernels))

    @property
    def plain_kernels(self) -> list[str]:
        """The kernels that are neither templates nor overloaded."""
        names = [each.namespace + each.name for each in self._kernels]
        plain = (name for name, each in zip(names, self._kernels, strict=True) if each.template is None)
        counts = Counter(names)
        return [name for name in plain if counts[name] == 1]

    @property
    def variable_names(self) -> list[str]:
        """The variables in device memory that can change, and that `symbol` can therefore give."""
        variables = (each for each in self._objects_in_device_memory() if not self._unit.is_constant(each))
        return list(dict.fromkeys(name for each in variables for name in _objects(each)))

    @property
    def uses_torch(self) -> bool:
        return bool(self.preprocessor.torch_headers)

    @property
    def is_certain(self) -> bool:
        """Whether we surely saw the declarations that nvcc would."""
        return not (self.preprocessor.doubts or self.preprocessor.uncertain)

    @functools.cached_property
    def _half_types(self) -> HalfTypes:
        own = [index for index, token in enumerate(self._unit.tokens) if token.place.file not in self._library_files]
        return HalfTypes(self._unit, own, self.uses_torch)

    def candidates(self, expression: str) -> Candidates:
        tokens = self._expanded(expression)
        if not tokens:
            raise NeedsNvcc(Place(ENTRY_FILE, 1), f"{expression} expands to nothing")
        return Candidates(self._unit, self._kernels, tokens)

    def parameter_names(self, expression: str, count: int) -> list[str]:
        return entries.names_of(count, self.candidates(expression).parameter_names())

    def tail(self, names: Sequence[EntryName], *, whole: bool = False) -> Tail:
        """With `whole`, it also has every plain kernel and every variable, and none of the entries that are open."""
        code, plain = [], self.plain_kernels
        found: dict[EntryName, Described] = {}
        for name in dict.fromkeys([*names, *map(EntryName, plain)] if whole else names):
            candidates = self.candidates(name.expression)
            is_deduced = name.types is not None and bool(candidates.kernels)
            if not is_deduced and whole and candidates.is_open:
                continue
            if not is_deduced and candidates.lacks_arguments:
                raise candidates.ambiguity()
            namesakes = self._names.by_name.get(candidates.name, ())
            is_shared_with_host = any(each.kind is Kind.FUNCTION and not each.is_kernel for each in namesakes)
            pointer = candidates.address()
            if is_deduced or (len(candidates.kernels) == 1 and is_shared_with_host):
                choice, pointer = candidates.choice(
                    len(found), name.types, lambda *args: self._half_types.class_for(*args)
                )
                code.append(choice)
            code.append(entries.entry_code(len(found), pointer))
            found[name] = Described(candidates.parameter_names(), name.expression in plain)
        variables = self.variable_names if whole else []
        code += (entries.variable_code(index, name) for index, name in enumerate(variables))
        return Tail("".join(code), found, variables, self._constants if self.is_certain else frozenset())

    def tail_of_instances(self, signatures: Sequence[str], *, has_variables: bool) -> Tail:
        def is_overloaded(name: str) -> bool:
            namesakes = self._names.by_name.get(name, ())
            return sum(each.body is not None or not each.is_kernel for each in namesakes) > 1

        tail = entries.tail_of_instances(signatures, is_overloaded, self.variable_names if has_variables else [])
        return tail._replace(constants=self._constants if self.is_certain else frozenset())

    def objection(self, name: EntryName, error: str) -> tuple[str, bool]:
        """Words the compiler's error about an entry, and says whether every compiler would have one."""
        expression, candidates, file = name.expression, self.candidates(name.expression), self._sources.texts[-1][1]
        if candidates.kernels and (name.types is not None or candidates.is_open) and "is undefined" not in error:
            return str(
                candidates.ambiguity() if name.types is None else candidates.mismatch(name.types)
            ), self.is_certain
        advice = f"{BAD_ENTRY} The source has {', '.join(self.kernel_names) or 'none'}."
        if "::" not in expression and not candidates.kernels and candidates.name not in self._unit.texts:
            is_sure = self.is_certain and not self.preprocessor.asks_for_nvrtc
            return f"{file}: error: there is no {candidates.name}. {advice}", is_sure
        if "jit_kernel_of<" in error and "incomplete type" in error:
            return f"{file}: error: {expression} is no kernel. {advice}", self.is_certain
        shown = (line for line in error.splitlines() if "jit_kernel_entry_" not in line and line.strip() != "^")
        return "\n".join([*shown, advice]), False

    def _reduction(self, code: str | None, ending: list[Token]) -> Reduction:
        """Reduces the unit for this code, or else for every kernel."""
        if code not in self._reductions:
            functions = Functions(self._unit, self._names, default_device="-default-device" in self._sources.flags)
            roots = [each.name for each in self._kernels] if code is None else [each.text for each in ending]
            roots += [f"std::{name}" for at, name in enumerate(roots[2:]) if roots[at : at + 2] == ["std", "::"]]
            self._reductions[code] = Reduction(self._unit, self._names, functions, roots, widely=code is None)
        return self._reductions[code]

    def device_code(self, tail: Tail | None, *, kernel_bodies: bool = True) -> DeviceCode:
        """With no tail, it gives the code of every kernel."""
        user = self.preprocessor
        if user.doubts:
            raise user.doubts[0]
        ending = tokens_of(tail.code, Place(ENTRY_FILE, 1)) if tail else []
        ending = ending if tail and tail.is_literal else user.macros.expand(ending)
        reduction = self._reduction(tail.code if tail else None, ending)
        tokens = list(reduction.tokens(kernel_bodies=kernel_bodies))
        self._refuse_guesses(reduction)
        self._refuse_types_of_enums(reduction)
        mapped = {each.name for each in reduction.live if self._unit.tokens[each.start].place.file == FROM_LIBCUDACXX}
        if "pair" in mapped:  # which can be copied trivially in libcu++, but not in libstdc++
            for token in (
                token for token in user.output if "trivial" in token.text and token.text in reduction.reached
            ):
                raise NeedsNvcc(token.place, "device code may depend on whether std::pair is trivial")
        if mapped & {"tuple", "make_tuple"}:
            self._refuse_stored_tuples(reduction, ending)
        head, tokens, is_light = includes.resolve(
            tokens, reduction.reached, filter(None, map(standard.header_of, mapped))
        )
        text = head + render(standard.adapted([*tokens, *ending]))
        return DeviceCode(text, is_light and not any(map(_NEEDS_RUNTIME.fullmatch, reduction.reached)))

    def _refuse_stored_tuples(self, reduction: Reduction, ending: list[Token]) -> None:
        if standard.opens_std(self._unit.texts) or "std :: tuple" in " ".join(token.text for token in ending):
            raise NeedsNvcc(self._sources.texts[-1][1], tuples.REASON)
        live = (each for each in reduction.live if self._unit.tokens[each.start].place.file != FROM_LIBCUDACXX)
        tuples.refuse_stored_tuples(self._unit, [each for each in live if not reduction.is_host(each)])

    def _refuse_types_of_enums(self, reduction: Reduction) -> None:
        """An enum that states no type is signed under NVRTC and mostly unsigned under nvcc. Only that trait tells."""
        if not any("underlying" in name for name in reduction.reached):
            return
        texts = self._unit.texts
        for each in (each for each in reduction.live if not self._names.is_from_library(each)):
            for at in (
                at for at in range(each.start, each.end) if texts[at] == "enum" and "{" in texts[at + 1 : at + 3]
            ):
                raise NeedsNvcc(
                    self._unit.tokens[at].place, "device code may depend on the underlying type of this enum"
                )

    def _refuse_guesses(self, reduction: Reduction) -> None:
        """Raises for the first condition that we had to guess, if the device code may depend on it."""
        user = self.preprocessor
        for name in user.suspects.keys() & reduction.reached:
            raise user.suspects[name]
        if not user.uncertain:
            return
        is_kept = _marked(len(self._unit.texts), (range(each.start, each.end) for each in reduction.live))
        is_dropped = _marked(len(self._unit.texts), reduction.dropped_bodies)
        names = set(filter(is_name, reduction.reached)) - KEYWORDS | {"operator", "using"}
        for each in user.uncertain:
            start, end = self._offset + each.start, self._offset + each.end
            if all(is_dropped[start - 1 : end + 1]):
                continue
            is_inside = any(is_kept[start:end]) or (is_kept[start] and (is_kept[start - 1] or not each.words))
            if is_inside or each.words & names:
                raise each.doubt
