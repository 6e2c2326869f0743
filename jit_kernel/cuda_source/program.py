"""A user's sources as one translation unit: its kernels and variables, and the device code of some entry points."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import entries, includes, standard
from .declarations import KEYWORDS, Declaration, Kind, Unit
from .entries import BAD_ENTRY, DEDUCED, ENTRY_FILE, Described, Tail
from .preprocess import Lessons, Preprocessor
from .shake import DEVICE_MEMORY, FROM_LIBCUDACXX, Shaker, is_constant
from .tokens import Doubt, Place, Token, is_name, render, tokens_of

# torch's headers for these are read only if the sources have the word.
_MENTIONS = {"Float8": "[Ff]loat8", "Accessor": "Accessor", "opmath": "opmath|OpMath", "complex": "c10::complex"}
_NEEDS_RUNTIME = re.compile(r"cuda[A-Z]\w+|(tex|surf)\w+|cu[A-Z]\w+")  # which NVRTC's --minimal leaves out


@dataclass(frozen=True)
class Sources:
    texts: tuple[tuple[str, str], ...]  # each with its path, or the name that diagnostics give it
    early_macros: str  # the #define and #undef lines of those flags that are meant for headers of ours and CUDA's
    late_macros: str
    folders: tuple[str, ...]
    own_folder: str
    arch: str
    cuda_version: tuple[int, int]
    flags: tuple[str, ...]
    mentions: frozenset[str]  # see `mentions`
    admits_nvrtc: bool  # whether the source sees __CUDACC_RTC__


class DeviceCode(NamedTuple):
    text: str
    is_minimal: bool  # whether NVRTC can do without its declarations of textures and the runtime


def mentions(texts: Sequence[str]) -> frozenset[str]:
    return frozenset(name for name, pattern in _MENTIONS.items() if any(re.search(pattern, text) for text in texts))


@functools.lru_cache(8)
def _own_header(folder: str, name: str) -> tuple[str, str]:
    with open(path := f"{folder}/jit_kernel/{name}", encoding="utf-8") as file:
        return file.read(), path


def _objects(variable: Declaration) -> list[str]:
    """Its names, without that of a class which it also defines."""
    names = variable.names - {variable.name} if variable.kind is Kind.CLASS else variable.names
    return [variable.namespace + name for name in sorted(names) if name]


def _marked(size: int, parts: Iterable[range]) -> bytearray:
    marks = bytearray(size)
    for part in parts:
        marks[part.start : part.stop] = b"\1" * len(part)
    return marks


class Program:
    """Raises `Doubt` if the sources cannot be read at all."""

    def __init__(self, sources: Sources, entry_words: str = "", lessons: Lessons | None = None) -> None:
        """`entry_words` are the entries that may be asked for, which can name what the sources do not."""
        self._sources = sources
        self._shakers: dict[str | None, Shaker] = {}
        try:
            self._read(lessons or {}, entry_words)
        except RecursionError:
            raise Doubt(Place(sources.texts[-1][1], 1), "the source is nested too deeply for Python's stack") from None

    def _preprocessor(self, lessons: Lessons) -> Preprocessor:
        sources = self._sources
        major, minor = sources.cuda_version
        preprocessor = Preprocessor(sources.folders, sources.own_folder, major * 1000 + minor * 10, lessons)
        wanted = "".join(f"#define JIT_KERNEL_MENTIONS_{name} 1\n" for name in sources.mentions)
        wanted += "#define __CUDACC_RTC__ 1\n" if sources.admits_nvrtc else ""
        wanted += standard.compiler_macros(sources.arch, sources.cuda_version, sources.flags)
        preprocessor.run(wanted, "nvcc", is_users=False)
        preprocessor.run(*_own_header(sources.own_folder, "standard/macros.h"), is_users=False)
        return preprocessor

    def _read(self, lessons: Lessons, entry_words: str) -> None:
        sources = self._sources
        user = self.preprocessor = self._preprocessor(lessons)
        user.run(sources.early_macros, "the flags")
        for name in ("standard/assert.h", "device/half_types.cuh"):
            user.run(*_own_header(sources.own_folder, name), is_users=False)
        user.run(sources.late_macros, "the flags")
        for text, path in sources.texts:
            user.run(text, path)
        texts = [token.text for token in (*user.output, *self._expanded(entry_words))]
        words = set(texts)
        ours = self._preprocessor({})
        ours.run(*_own_header(sources.own_folder, "standard/c.h"), is_users=False)
        ours.run(standard.overloads(words), "<cmath>", is_users=False)
        if "std" in words:
            ours.run(*_own_header(sources.own_folder, "standard/std.h"), is_users=False)
            ours.run(standard.from_libcudacxx(texts), FROM_LIBCUDACXX, is_users=False)
        self._offset = len(ours.output)
        self._library_files = ours.library_files | user.library_files
        self._unit = Unit(ours.output + user.output)
        tokens = self._unit.tokens
        own = [each for each in self._unit.walk() if tokens[each.start].place.file not in self._library_files]
        defined = (each for each in own if each.is_kernel and each.body is not None)
        self._kernels = [each for each in defined if each.arguments is None and each.template != range(0)]
        self._variables = [each for each in own if self._is_variable(each)]

    def _is_variable(self, each: Declaration) -> bool:
        """Whether it is one in device memory that can change."""
        is_object = (
            each.kind in (Kind.VARIABLE, Kind.CLASS) and each.template is None and "__shared__" not in each.words
        )
        return is_object and bool(each.words & DEVICE_MEMORY) and not is_constant(self._unit, each)

    def _expanded(self, code: str) -> list[Token]:
        return self.preprocessor.macros.expand(tokens_of(code, Place(ENTRY_FILE, 1)))

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(each.namespace + each.name for each in self._kernels))

    @property
    def plain_kernels(self) -> list[str]:
        """Those that are neither templates nor overloaded."""
        names = [each.namespace + each.name for each in self._kernels]
        plain = (name for name, each in zip(names, self._kernels, strict=True) if each.template is None)
        counts = Counter(names)
        return [name for name in plain if counts[name] == 1]

    @property
    def variable_names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self._variables for name in _objects(each)))

    @property
    def uses_torch(self) -> bool:
        return bool(self.preprocessor.torch_headers)

    @functools.cached_property
    def _uses_torchs_types(self) -> bool:
        """Whether its own code would take a float16 tensor for at::Half, rather than for CUDA's half."""
        words = {token.text for token in self.preprocessor.output if token.place.file not in self._library_files}
        return self.uses_torch and any(re.match(r"AT_DISPATCH|(Half|BFloat16)$", word) for word in words)

    def entry(self, expression: str) -> entries.Entry:
        if not (tokens := self._expanded(expression)):
            raise Doubt(Place(ENTRY_FILE, 1), f"{expression} expands to nothing")
        return entries.Entry(self._unit, self._kernels, tokens)

    def tail(self, labels: Sequence[str], *, whole: bool = False) -> Tail:
        """With `whole`, also every plain kernel and every variable, and none of the entries that are still open."""
        code, plain = [], self.plain_kernels
        found: dict[str, Described] = {}
        for label in dict.fromkeys([*labels, *plain] if whole else labels):
            expression, is_deduced, types = label.partition(DEDUCED)
            entry, pointer = self.entry(expression), f"&{expression}"
            if is_deduced and entry.kernels:
                deduction, pointer = entry.deduction(
                    len(found), types.split(",") if types else [], self._uses_torchs_types
                )
                code.append(deduction)
            elif whole and entry.is_open:
                continue
            elif entry.lacks_arguments:
                raise entry.doubt()
            code.append(entries.entry_code(len(found), pointer))
            found[label] = Described(entry.parameter_names(), label in plain)
        variables = self.variable_names if whole else []
        state = self._state_of("".join(code), list(found))
        code += (entries.variable_code(index, name) for index, name in enumerate(variables))
        return Tail("".join(code), found, variables, state)

    def objection(self, label: str, error: str) -> tuple[str, bool]:
        """Words the compiler's error about an entry, and says whether every compiler would have one."""
        expression, is_deduced, types = label.partition(DEDUCED)
        entry, is_sure = self.entry(expression), not (self.preprocessor.doubts or self.preprocessor.uncertain)
        if entry.kernels and (is_deduced or entry.is_open) and "is undefined" not in error:
            return str(entry.mismatch(types) if is_deduced else entry.doubt()), is_sure
        names = f"The source has {', '.join(self.kernel_names) or 'none'}."
        if "::" not in expression and not entry.kernels and entry.name not in self._unit.texts:
            return f"{self._sources.texts[-1][1]}: error: there is no {entry.name}. {BAD_ENTRY} {names}", is_sure
        if "jit_kernel_of<" in error and "incomplete type" in error:
            return f"{self._sources.texts[-1][1]}: error: {expression} is no kernel. {BAD_ENTRY} {names}", is_sure
        shown = (line for line in error.splitlines() if "jit_kernel_entry_" not in line and line.strip() != "^")
        return "\n".join([*shown, f"{BAD_ENTRY} {names}"]), False

    def _shaken(self, code: str | None) -> Shaker:
        """What this code reaches, or else every kernel."""
        if code not in self._shakers:
            shaker = Shaker(self._unit, self._library_files, default_device="-default-device" in self._sources.flags)
            roots = [each.name for each in self._kernels] if code is None else [t.text for t in self._expanded(code)]
            shaker.reach(roots, widely=code is None)
            self._shakers[code] = shaker
        return self._shakers[code]

    def _state_of(self, code: str, labels: list[str]) -> dict[str, bool]:
        """The variables that these entries may use, each with whether a kernel can write it."""
        kept = set(self._unit.walk())
        if not (self.preprocessor.uncertain or self.preprocessor.doubts):
            with contextlib.suppress(Doubt):
                kept = self._shaken(code).kept
        used = (each for each in self._variables if each in kept)
        state = {name: "__constant__" not in each.words for each in used for name in _objects(each)}
        texts = self._unit.texts
        for each in kept:
            runs_on_device = each.kind is Kind.FUNCTION and bool(each.words & {"__device__", "__global__"})
            body = range(each.body or each.end, each.end) if runs_on_device else ()
            around = (set(texts[index - 2 : index + 5]) for index in body if texts[index] == "static")
            if any(words.isdisjoint(("const", "constexpr", "__shared__")) for words in around):
                state[f"a static variable of {', '.join(labels) if each.is_kernel else each.name}"] = True
        return state

    def device_code(self, tail: Tail | None, *, kernel_bodies: bool = True) -> DeviceCode:
        """With no tail, that of every kernel."""
        user = self.preprocessor
        if user.doubts:
            raise user.doubts[0]
        ending = self._expanded(tail.code) if tail else []
        shaker = self._shaken(tail.code if tail else None)
        tokens = list(shaker.tokens(kernel_bodies=kernel_bodies))
        self._refuse_guesses(shaker)
        self._refuse_types_of_enums(shaker)
        mapped = {each.name for each in shaker.kept if self._unit.tokens[each.start].place.file == FROM_LIBCUDACXX}
        if "pair" in mapped:  # which can be copied trivially in libcu++, but not in libstdc++
            for token in (token for token in user.output if "trivial" in token.text and token.text in shaker.reached):
                raise Doubt(token.place, "device code may depend on whether std::pair is trivial")
        head, tokens, is_light = includes.resolve(tokens, shaker.reached, filter(None, map(standard.header_of, mapped)))
        text = head + render(standard.adapted([*tokens, *ending]))
        return DeviceCode(text, is_light and not any(map(_NEEDS_RUNTIME.fullmatch, shaker.reached)))

    def _refuse_types_of_enums(self, shaker: Shaker) -> None:
        """An enum that states no type is signed under NVRTC and mostly unsigned under nvcc. Only that trait tells."""
        if self._sources.admits_nvrtc or not any("underlying" in name for name in shaker.reached):
            return
        texts = self._unit.texts
        for each in (each for each in shaker.kept if not shaker.names.is_librarys(each)):
            for at in (
                at for at in range(each.start, each.end) if texts[at] == "enum" and "{" in texts[at + 1 : at + 3]
            ):
                raise Doubt(self._unit.tokens[at].place, "device code may depend on the underlying type of this enum")

    def _refuse_guesses(self, shaker: Shaker) -> None:
        """Raises for the first condition that we had to guess, if the device code may depend on it."""
        user = self.preprocessor
        for name in user.suspects.keys() & shaker.reached:
            raise user.suspects[name]
        if not user.uncertain:
            return
        is_kept = _marked(len(self._unit.texts), (range(each.start, each.end) for each in shaker.kept))
        is_dropped = _marked(len(self._unit.texts), shaker.dropped_bodies)
        names = set(filter(is_name, shaker.reached)) - KEYWORDS | {"operator"}
        for each in user.uncertain:
            start, end = self._offset + each.start, self._offset + each.end
            if all(is_dropped[start - 1 : end + 1]):
                continue
            is_inside = any(is_kept[start:end]) or (is_kept[start] and (is_kept[start - 1] or not each.words))
            if is_inside or each.words & names:
                raise each.doubt
