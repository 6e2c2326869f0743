"""Compiler flags. They are parsed once, where the caller gives them, and travel as `Option`s from there."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .. import settings

SEARCH_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
PATH_OPTIONS = (*SEARCH_OPTIONS, "-include", "-L")
MACRO_OPTIONS = ("-D", "-U")

_LONG_OPTIONS = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--library-path": "-L",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--options-file": "-optf",
}
# The word after one of these is for another tool, whatever it looks like.
_FORWARDING = ("-Xpreprocessor", "-Xcompiler", "--compiler-options", "-Xclang", "-Xassembler", "-Xptxas", "-Xcudafe")
# A macro or a path may have spaces of its own.
_KEEPS_SPACES = re.compile(r"-[DUIL]|-i|--(include|system|pre|library|define|options)-|-optf|[^-]")
_MOST_OPTION_FILES = 100


class Option(NamedTuple):
    name: str  # one of the macro or path options, "file" for an object to link, or "" for any other word
    value: str


Options = tuple[Option, ...]


def values_of(options: Iterable[Option], *names: str) -> list[str]:
    return [option.value for option in options if option.name in names]


def _split(words: Iterable[str]) -> Iterator[Option]:
    remaining = iter(words)
    for word in remaining:
        long, equals, value = word.partition("=")
        if long in _LONG_OPTIONS:
            word = _LONG_OPTIONS[long] + (value if equals else "")
        name = next((each for each in (*MACRO_OPTIONS, *PATH_OPTIONS, "-optf") if word.startswith(each)), "")
        if word in _FORWARDING:
            yield Option("", word)
            value = next(remaining, "")
        else:
            value = word[len(name) :].removeprefix("=") or next(remaining, "")
        if not value:
            raise ValueError(f"the flag {word!r} needs a value")
        yield Option(name, value)


def _with_absolute_paths(options: Iterable[Option]) -> Options:
    return tuple(
        Option(name, str(Path(value).absolute()) if name in PATH_OPTIONS else value) for name, value in options
    )


def parse(words: Iterable[str]) -> Options:
    """Reads the flags of a C++ compiler. Relative paths start at the working directory as it is now."""
    return _with_absolute_paths(_split(words))


def parse_for_linker(words: Iterable[str]) -> Options:
    return tuple(
        Option("file", os.path.abspath(value)) if not name and os.path.isfile(value) else Option(name, value)
        for name, value in parse(words)
    )


def _is_macro(text: str) -> bool:
    is_balanced = all(text.count(opening) == text.count(closing) for opening, closing in ("()", "[]", "{}"))
    has_whole_strings = text.replace('\\"', '"').count('"') % 2 == 0
    return is_balanced and has_whole_strings and bool(re.fullmatch(r"[A-Za-z_]\w*(\([^)]*\))?(=.*)?", text))


def _items(option: Option) -> list[str]:
    """nvcc splits a value at its commas. A value whose parts it would then refuse stays whole."""
    items = [item.replace("\\,", ",") for item in re.split(r"(?<!\\),", option.value)]
    if option.name in MACRO_OPTIONS:
        is_list = len(items) == 1 or all(map(_is_macro, items))
    else:
        is_list = bool(option.name) and not os.path.exists(option.value)
    return items if is_list else [option.value]


def _nvcc_options(flags: Iterable[str], files_read: list[str]) -> Iterator[Option]:
    # Build scripts often hold an option and its value in one string.
    words = (word for flag in flags for word in ([flag] if _KEEPS_SPACES.match(flag) else flag.split()))
    for option in _split(words):
        for item in _items(option):
            if option.name != "-optf":
                yield Option(option.name, item)
                continue
            files_read.append(item)
            if len(files_read) > _MOST_OPTION_FILES:
                raise ValueError(f"the options file {item} names itself")
            yield from _nvcc_options(shlex.split(Path(item).read_text(encoding="utf-8-sig")), files_read)


def parse_for_nvcc(flags: Iterable[str]) -> Options:
    """Reads flags as nvcc does, with its options files and the flags in its environment variables."""
    before, after = settings.nvcc_flags()
    return _with_absolute_paths(_nvcc_options([*before, *flags, *after], []))


def words_of(options: Iterable[Option]) -> list[str]:
    """Returns words from which `parse` gives the same options."""
    return [word for name, value in options for word in ([value] if name in ("", "file") else [name, value])]


def macro_lines(options: Iterable[Option]) -> str:
    """Returns the -D and -U among the options as source text."""
    lines = []
    for option, value in options:
        if option in MACRO_OPTIONS:
            name, equals, body = value.partition("=")
            lines.append(f"#undef {name.partition('(')[0]}\n")
            if option == "-D":
                lines.append(f"#define {name} {body if equals else 1}\n\n")
    return "".join(lines)
