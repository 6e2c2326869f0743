"""Preprocesses device code as nvcc would, without reading the host's headers."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..specs import folders
from . import conditions, headers
from .conditions import DEFINED
from .macros import STEPS_PER_TOKEN, Macro, Macros
from .tokens import (
    MAX_NESTING,
    MAX_SOURCE_BYTES,
    Directive,
    ErrorDirective,
    NeedsNvcc,
    Place,
    Token,
    UnknownHostMacro,
    is_name,
    lines_of,
    spelled,
    tokens_of,
)

OURS = re.compile(r"_|JIT_|CUDA_|NDEBUG")  # the user's macros that reach our headers, since they are meant for such
_GCC_VERSION = ("__GNUC__", "__GNUG__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")  # standard/macros.h only guesses it
_OPENING = ("if", "ifdef", "ifndef")
_HARMLESS_PRAGMAS = ("once", "nv_exec_check_disable", "hd_warning_disable", "GCC", "clang", "warning", "message", "omp")

Line = list[Token]
# The macros that the compiler has found in the libraries, by the number of the `Include` after which they hold.
LearnedMacros = Mapping[int, Mapping[str, str]]


class Include(Directive):
    """A header for NVRTC to read."""

    __slots__ = ("assumed", "is_tested", "macros", "name", "number")
    name: str
    number: int
    is_tested: bool  # whether a later condition asks for a library's macro
    macros: list[Macro]  # the user's, which it must see
    assumed: set[str]  # the macros that later conditions took for undefined


@dataclass
class Uncertain:
    """Output that depends on a macro which we cannot know. That matters only if device code needs it."""

    doubt: NeedsNvcc
    start: int
    end: int
    words: frozenset[str] = frozenset()  # of all the branches


@dataclass
class _Group:
    place: Place
    is_active: bool
    is_settled: bool  # an earlier branch was taken, or the whole group is skipped
    uncertain: Uncertain | None = None


@dataclass
class _File:
    path: str
    lines: list[Line]
    is_users: bool
    folder_index: int  # in the search path, for #include_next
    next_line: int = 0
    groups: list[_Group] = field(default_factory=list)
    hidden: dict[str, Macro] = field(default_factory=dict)


_lines_of_small, _lines_of_large = (functools.lru_cache(files)(lines_of) for files in (512, 2))


def _lines(text: str, path: str) -> list[Line]:
    """Each kernel of a file reads it again. Tokens take up to 50 times their text's memory, so few large ones stay."""
    read = _lines_of_small if len(text) < 1 << 17 else _lines_of_large if len(text) < 1 << 20 else lines_of
    return read(text, path)


def _directive(line: Line) -> str | None:
    return (line[1].text if len(line) > 1 else "") if line[0].text == "#" else None


@dataclass(frozen=True)
class PreprocessorOptions:
    """All that a unit is read with, apart from its text."""

    search_path: tuple[str, ...]  # the user's folders and ours
    own_folder: str  # has our headers
    cuda_version: tuple[int, int]
    cuda_folders: tuple[str, ...] = ()
    dlpack_header: str = "dlpack/dlpack.h"
    has_host_flags: bool = False  # which may make the C++ compiler define any reserved name
    learned_macros: LearnedMacros = field(default_factory=dict)
    # Gives the macros of the C++ compiler after some #define and #include lines, or None if it cannot.
    ask_host: Callable[[str], Mapping[str, str] | None] | None = None


class Preprocessor:
    """Call `run` for each piece of a translation unit in turn. The result grows in `output`."""

    def __init__(self, reading: PreprocessorOptions) -> None:
        self.output: list[Token] = []
        self.doubts: list[NeedsNvcc] = []  # which rule NVRTC out, but leave the kernels and variables to be found
        self.uncertain: list[Uncertain] = []
        self.suspects: dict[str, NeedsNvcc] = {}  # macros that an uncertain condition defines
        self.read: set[str] = set()
        self.library_files: set[str] = set()  # ours and torch's
        self.torch_headers: set[str] = set()
        self.library_folders: dict[str, None] = {}  # where a library lies beside the file that includes it
        self.macros = Macros(self._note_use, self._pragma_operator)
        self.has_computed_include = self.asks_for_nvrtc = False
        self._reading, self._own_folder = reading, reading.own_folder
        self._system_includes = ""  # the lines that include those headers of the system's which were left out
        self._undefined: set[str] = set()  # by the user since then
        self._learned: dict[str, str] = {}  # what the libraries have defined so far
        self._has_uncharted_header = False
        self._files: list[_File] = []
        self._real_path = functools.cache(os.path.realpath)
        self._once: set[str] = set()
        self._pushed: dict[str, list[Macro | None]] = {}
        self._last_include: Include | None = None
        self._bytes = 0
        self._doubt: NeedsNvcc | None = None  # about the condition that is being worked out

    def run(self, text: str, path: str, *, is_users: bool = True) -> None:
        if is_users and (of_host := self._host_macros("")):
            self._define_as_the_host(of_host, _GCC_VERSION)
        self._enter(text, path, is_users, -1)
        self.macros.expand([], self._next_line, self.output)

    def _note_use(self, name: str) -> None:
        doubt = self.suspects.get(name)
        if name in _GCC_VERSION and self._files and self._files[-1].is_users and not self._host_macros(""):
            file = self._files[-1]
            doubt = UnknownHostMacro(file.lines[file.next_line - 1][0].place, f"{name} depends on the host's compiler")
        if doubt:
            self._doubt = doubt
            self.uncertain.append(Uncertain(doubt, len(self.output), len(self.output)))

    def _host_macros(self, includes: str) -> Mapping[str, str] | None:
        if not self._reading.ask_host:
            return None
        switches = (macro for name, macro in self._users_macros().items() if name.startswith(("_", "NDEBUG")))
        return self._reading.ask_host("".join(f"#define {spelled(each.definition)}\n" for each in switches) + includes)

    def _define_as_the_host(self, of_host: Mapping[str, str], names: Iterable[str]) -> None:
        self.library_files.add((place := Place("the C++ compiler", 1)).file)
        for name in filter(of_host.__contains__, names):
            self.macros.defined[name] = macro = Macro(tokens_of(of_host[name], place))
            self._define_as_the_host(of_host, (t.text for t in macro.definition if t.text not in self.macros.defined))

    def _users_macros(self) -> dict[str, Macro]:
        defined = self.macros.defined.items()
        return {name: macro for name, macro in defined if macro.definition[0].place.file not in self.library_files}

    def _enter(self, text: str, path: str, is_users: bool, folder_index: int) -> None:
        place = Place(path, 1)
        if len(self._files) > MAX_NESTING:
            raise NeedsNvcc(place, f"includes are nested over {MAX_NESTING} deep")
        if path not in self.read:
            self._bytes += len(text)
            if self._bytes > MAX_SOURCE_BYTES:
                raise NeedsNvcc(place, f"the sources are larger than {MAX_SOURCE_BYTES >> 20} MiB")
            self.macros.steps_left += STEPS_PER_TOKEN * len(text) // 4
            self.read.add(path)
            self.has_computed_include |= is_users and bool(re.search(r"#[ \t]*include[ \t]+\w", text))
        file = _File(path, _lines(text, path), is_users, folder_index)
        self.macros.spend(len(text) // 8 + 20, place)
        if not is_users:
            self.library_files.add(path)
        if path.startswith(self._own_folder + "/jit_kernel/") and self._files and self._files[-1].is_users:
            file.hidden = {name: macro for name, macro in self._users_macros().items() if not OURS.match(name)}
            for name in file.hidden:
                del self.macros.defined[name]
        self._files.append(file)

    def _next_line(self) -> Line | None:
        while self._files:
            file = self._files[-1]
            if file.next_line == len(file.lines):
                if file.groups:
                    raise NeedsNvcc(file.groups[-1].place, "this #if has no #endif")
                self.macros.defined.update(self._files.pop().hidden)
                continue
            line = file.lines[file.next_line]
            file.next_line += 1
            is_active = not file.groups or file.groups[-1].is_active
            word = _directive(line)
            if word is None:
                if is_active:
                    return line
            elif word in (*_OPENING, "elif", "elifdef", "elifndef", "else", "endif"):
                self._branch(file, word, line, is_active)
            elif is_active and (passed := self._obey(file, word, line[2:], line[0].place)):
                return [passed]
        return None

    def _obey(self, file: _File, word: str, rest: Line, place: Place) -> Directive | None:
        """Returns what the compiler must see of it."""
        if word in ("define", "undef"):
            if not (rest and is_name(name := rest[0].text)):
                raise NeedsNvcc(place, f"#{word} needs a name")
            if word == "define":
                self.macros.defined[name] = Macro(rest)
                return None
            self._undefined.add(name)
            if not self.macros.defined.pop(name, None) and file.is_users and self._last_include:
                if name in self._learned:
                    raise NeedsNvcc(place, f"it undefines {name}, which a library defines")
                return Directive(f"#undef {name}", "", place)
        elif word in ("include", "include_next"):
            return self._include(file, self._header_name(rest, place), word == "include_next", place)
        elif word == "pragma" and rest:
            return self._pragma(file, rest, place)
        elif word == "error":
            raise self._error_directive(place, spelled(rest))
        elif word == "line" or word.isdigit():
            self.suspects["__LINE__"] = self.suspects["__FILE__"] = NeedsNvcc(place, "#line changes __LINE__")
        elif word not in ("", "pragma", "warning", "ident"):
            raise NeedsNvcc(place, f"#{word} is not supported")
        return None

    def _error_directive(self, place: Place, message: str) -> NeedsNvcc:
        """It counts only if we are sure of the conditions that led to it."""
        guessed = (group.uncertain.doubt for each in self._files for group in each.groups if group.uncertain)
        return next(guessed, ErrorDirective(place, f"#error {message}"))

    def _pragma_operator(self, operand: Line) -> Line:
        directive = self._pragma(self._files[-1], operand, operand[0].place) if operand and self._files else None
        return [directive] if directive else []

    def _pragma(self, file: _File, rest: Line, place: Place) -> Directive | None:
        word = rest[0].text
        if word == "once":
            self._once.add(self._real_path(file.path))
        elif word in ("push_macro", "pop_macro") and len(rest) > 2:
            saved = self._pushed.setdefault(name := rest[2].text.strip('"'), [])
            if word == "push_macro":
                saved.append(self.macros.defined.get(name))
            elif saved:
                self.macros.defined.pop(name, None)
                self.macros.defined.update({name: macro} if (macro := saved.pop()) else {})
        elif word not in _HARMLESS_PRAGMAS:
            return Directive(f"#pragma {word} {spelled(self.macros.expand(rest[1:]))}", "", place)
        return None

    def _header_name(self, tokens: Line, place: Place) -> str:
        """Returns the name with its opening quote or bracket."""
        if tokens and tokens[0].text[0] not in '"<':
            tokens = self.macros.expand(tokens)
        text = "".join(token.space + token.text for token in tokens).strip()
        found = re.match(r'"[^"]+(?=")|<[^>]+(?=>)', text)
        if not found:
            raise NeedsNvcc(place, "#include needs the name of a header")
        return found[0]

    def _find(self, file: _File, header: str, is_next: bool = False) -> tuple[str, int] | None:
        """Looks in the user's folders and ours. Also returns the folder's place in the search path."""
        candidates = list(enumerate(self._reading.search_path))[file.folder_index + 1 if is_next else 0 :]
        if header[0] == '"' and not is_next:
            candidates.insert(0, (file.folder_index, os.path.dirname(file.path)))
        for index, folder in candidates:
            if os.path.isabs(path := os.path.join(folder, header[1:])) and os.path.isfile(path):
                parent, name = os.path.split(path)
                return os.path.join(self._real_path(parent), name) if ".." in header else path, index
        return None

    def _read(self, path: str, is_users: bool, folder_index: int, place: Place) -> None:
        if self._once and self._real_path(path) in self._once:
            return
        try:
            with open(path, encoding="utf-8", errors="surrogateescape") as file:
                text = file.read(MAX_SOURCE_BYTES + 1)
        except OSError as error:
            raise NeedsNvcc(place, f"{path} cannot be read: {error.strerror}") from None
        self._enter(text, path, is_users, folder_index)

    def _include(self, file: _File, header: str, is_next: bool, place: Place) -> Directive | None:
        name = header[1:]
        is_torchs = file.path.startswith(folders.torch_folders())
        if name.startswith("tvm/ffi/") or name == "dlpack/dlpack.h":  # of the former, device code can use only that
            path, _ = self._find(file, "<dlpack/dlpack.h") or (self._reading.dlpack_header, -1)
            self._read(path, False, -1, place)
            self._read(f"{self._own_folder}/jit_kernel/standard/tvm_ffi.h", False, -1, place)
            return None
        found = None if folders.LIBRARY.fullmatch(name) or is_torchs else self._find(file, header, is_next)
        if found and not headers.is_toolkit_header(name, found[0]):
            is_ours = found[0].startswith(self._own_folder + "/jit_kernel/")
            self._read(found[0], not is_ours, found[1], place)
        elif headers.TORCH.fullmatch(name):
            self._include_torchs(name, file, place)
        elif headers.TOOLKIT.fullmatch(name) or (folders.LIBRARY.fullmatch(name) and not is_torchs):
            if name in ("cuda.h", "cudaTypedefs.h"):
                self._define_cuda_version()
            if header[0] == '"' and folders.find(name, (beside := os.path.dirname(file.path) or "/",)):
                self.library_folders[beside] = None
            return self._include_for_nvrtc(name, file, place)
        elif name in ("assert.h", "cassert"):
            self._read(f"{self._own_folder}/jit_kernel/standard/assert.h", False, -1, place)
        elif file.is_users and (half_types := headers.half_types_of(name)):
            self._enter(half_types, name, True, -1)
        elif headers.SYSTEM.fullmatch(name):
            if file.is_users:
                self._has_uncharted_header |= headers.UNCHARTED.fullmatch(name)
                self._system_includes += f"#include <{name}>\n"
                self._undefined.clear()
        elif not (headers.CUDA_HOST.fullmatch(name) or is_torchs):
            if folders.find(name, self._reading.cuda_folders):
                return self._include_for_nvrtc(name, file, place)
            self.doubts.append(NeedsNvcc(place, f'cannot open source file "{name}"'))
        return None

    def _include_for_nvrtc(self, name: str, file: _File, place: Place) -> Include:
        include = Include(f"#include <{name}>", "", place)
        include.name, include.number = name, self._last_include.number + 1 if self._last_include else 0
        include.assumed, include.is_tested = set(), include.number in self._reading.learned_macros
        include.macros = [macro for macro in self._users_macros().values() if file.is_users or OURS.match(macro.name)]
        self.macros.spend(len(include.macros), place)
        self._learned.update(self._reading.learned_macros.get(include.number, {}))
        self._last_include = include
        return include

    def _include_torchs(self, name: str, file: _File, place: Place) -> None:
        is_first = not self.torch_headers
        self.torch_headers.add(name)
        path = folders.find(name, folders.torch_folders())
        if path and headers.TORCH_DEVICE.fullmatch(name):
            if is_first:  # opened only after torch.h, which may read it too
                self._enter(f"#include <{name}>", name, False, -1)
            else:
                self._read(path, False, -1, place)
        elif name == "ATen/cuda/CUDAGeneratorImpl.h" and path:  # the usual way to the state that kernels take
            self._enter("#include <ATen/cuda/PhiloxCudaState.h>", name, False, -1)
        elif name.startswith("THC/"):  # which only CUDA builds of torch have
            self._enter("#include <ATen/cuda/Atomic.cuh>\n#include <ATen/cuda/DeviceUtils.cuh>", name, False, -1)
        elif not path and file.is_users:
            self.doubts.append(NeedsNvcc(place, f'cannot open source file "{name}"'))
        if is_first:  # entered last, so that it is read first
            self._read(f"{self._own_folder}/jit_kernel/standard/torch.h", False, -1, place)

    def _define_cuda_version(self) -> None:
        place = Place(self._own_folder, 1)
        self.library_files.add(place.file)
        major, minor = self._reading.cuda_version
        self.macros.defined["CUDA_VERSION"] = Macro(tokens_of(f"CUDA_VERSION {major * 1000 + minor * 10}", place))

    def _branch(self, file: _File, word: str, line: Line, is_active: bool) -> None:
        place = line[0].place
        if word in _OPENING:
            file.groups.append(_Group(place, False, is_settled=not is_active))
        elif not file.groups:
            raise NeedsNvcc(place, f"this #{word} has no #if")
        group = file.groups[-1]
        if word == "endif":
            if uncertain := file.groups.pop().uncertain:
                uncertain.end = len(self.output)
        elif group.is_settled:
            group.is_active = False
        else:
            self._doubt = None
            group.is_active = group.is_settled = word == "else" or self._holds(file, word, line[2:], place)
            if self._doubt and not any(each.uncertain for each in file.groups[-MAX_NESTING:]):
                group.uncertain = self._distrust(file, self._doubt)

    def _holds(self, file: _File, word: str, rest: Line, place: Place) -> bool:
        lookup = functools.partial(self._value_of, file, place)
        if word.endswith("def"):
            if not rest:
                raise NeedsNvcc(place, f"#{word} needs a name")
            following = [token.text for line in file.lines[file.next_line :][:1] for token in line]
            is_guard = following == ["#", "define", rest[0].text] and rest[0].text not in self.suspects
            is_defined = rest[0].text in self.macros.defined if is_guard else bool(lookup(DEFINED + rest[0].text))
            return is_defined != word.endswith("ndef")
        if self.torch_headers and file.is_users:
            self._supply_versions({token.text for token in rest})
        marked = list(self._with_tests_marked(file, rest, place))
        tokens = self.macros.expand(marked)
        while file.is_users and self._take_from_the_host({token.text for token in tokens}):
            tokens = self.macros.expand(marked)
        for index in reversed(range(len(tokens))):  # a library's macro, whose value is already expanded
            if self._learned.get(name := tokens[index].text, name) != name:
                tokens[index : index + 1] = tokens_of(self._learned[name], place)
        return conditions.holds([token.text for token in tokens], place, lookup)

    def _may_be_host_macro(self, name: str) -> bool:
        if name in self.macros.defined or name in self._undefined or headers.NEVER_DEFINED.fullmatch(name):
            return False
        may_follow_from_flags = name.startswith("_") and self._reading.has_host_flags
        return self._has_uncharted_header or may_follow_from_flags or headers.is_host_macro(name)

    def _take_from_the_host(self, words: set[str]) -> bool:
        """Defines those of the words that are the host's macros, if we may ask. Says whether there were any."""
        names = [word for word in words if self._reading.ask_host and is_name(word) and self._may_be_host_macro(word)]
        of_host = (self._host_macros(self._system_includes) if names else None) or {}
        self._define_as_the_host(of_host, names)
        return any(name in of_host for name in names)

    def _supply_versions(self, names: set[str]) -> None:
        """Defines the versions of torch and CUDA, if a header of torch's that we left out would have."""
        if not any(name.startswith(("TORCH_VERSION", "CUDA_VERSION")) for name in names - self.macros.defined.keys()):
            return
        brought = headers.brought_by(frozenset(self.torch_headers))
        if "cuda.h" in brought:
            self._define_cuda_version()
        if "TORCH_VERSION_MAJOR" in brought and (path := folders.torch_version_header()):
            outer, self._files = self._files, []
            self._read(path, False, -1, Place(path, 1))
            while self._next_line():
                pass
            self._files = outer

    def _with_tests_marked(self, file: _File, tokens: Line, place: Place) -> Iterator[Token]:
        """`defined(X)` becomes one word, so that X is not expanded, and `__has_include(...)` its value."""
        waiting = tokens[::-1]
        while waiting:
            token = waiting.pop()
            if token.text not in ("defined", "__has_include") or not waiting:
                yield token
                continue
            operand = [waiting.pop()]
            while operand[0].text == "(" and operand[-1].text != ")" and waiting:
                operand.append(waiting.pop())
            inner = operand[1:-1] if operand[0].text == "(" else operand
            if token.text == "defined":
                yield Token(DEFINED + spelled(inner), " ", place)
            else:
                yield Token(self._has_include(file, self._header_name(inner, place)), " ", place)

    def _has_include(self, file: _File, header: str) -> str:
        if self._find(file, header) or folders.find(header[1:], folders.torch_folders()):
            return "1"
        is_sure = re.fullmatch(r"cuda(_runtime|_fp16|_bf16|_fp8)?\.h|version|type_traits|cstdint|cmath", header[1:])
        return "1" if is_sure else "__has_include"

    def _value_of(self, file: _File, place: Place, word: str) -> int:
        """Notes a doubt if the answer is only a guess."""
        name = word.removeprefix(DEFINED).removesuffix("(")
        self._doubt = self.suspects.get(name, self._doubt)
        if file.is_users and self.torch_headers:
            self._supply_versions({name})
        if file.is_users:
            self.asks_for_nvrtc |= name == "__CUDACC_RTC__"
            self._take_from_the_host({name})
        is_test = word.startswith(DEFINED)
        if name in self.macros.defined or name in self._learned or (is_test and name.startswith("__has_")):
            if is_test or not word.endswith("("):
                return int(is_test and name not in ("__has_feature", "__has_extension", "__has_warning"))
        elif not word.endswith("(") and (not file.is_users or headers.NEVER_DEFINED.fullmatch(name)):
            return 0
        if not file.is_users:
            return 0
        is_torchs = self.torch_headers and name in headers.brought_by(frozenset(self.torch_headers))
        is_unknown = is_torchs or word.endswith("(") or headers.OF_NVCC.fullmatch(name)
        if headers.OF_LIBRARIES.fullmatch(name) and not is_unknown:
            if self._last_include:
                self._last_include.assumed.add(name)
                self._last_include.is_tested = True
        elif is_unknown:
            owner = "a header of torch's" if is_torchs else "the host's compiler or headers"
            self._doubt = NeedsNvcc(place, f"this condition depends on {name}, which {owner} may define")
        elif self._may_be_host_macro(name):
            # Under nvcc, CUDA's headers and torch's bring more of the system's than the compiler was asked about.
            is_answered = self._host_macros(self._system_includes) is not None and not headers.is_host_macro(name)
            if not is_answered:
                reason = f"this condition depends on {name}, which the host's compiler or headers may define"
                self._doubt = UnknownHostMacro(place, reason)
        return 0

    def _distrust(self, file: _File, doubt: NeedsNvcc) -> Uncertain:
        """Looks ahead through the remaining branches of a group whose condition is a guess."""
        words: set[str] = set()
        depth = 1
        for index in range(file.next_line, len(file.lines)):
            word, line = _directive(file.lines[index]), file.lines[index]
            self.macros.spend(1, line[0].place)
            depth += (word in _OPENING) - (word == "endif")
            if not depth:
                break
            if word is None:
                words.update(token.text for token in line)
            elif word in ("define", "undef") and len(line) > 2:
                self.suspects[line[2].text] = doubt
            elif word == "pragma" and line[2:] and line[2].text not in _HARMLESS_PRAGMAS:
                if line[2].text != "unroll":
                    self.doubts.append(doubt)
                words.add("#pragma")
            elif word.startswith("include"):
                header = self._header_name(line[2:], line[0].place)
                if self._find(file, header) or headers.TORCH_DEVICE.fullmatch(header[1:]):
                    self.doubts.append(doubt)
        uncertain = Uncertain(doubt, len(self.output), len(self.output), frozenset(words))
        self.uncertain += [uncertain] if words else []
        return uncertain
