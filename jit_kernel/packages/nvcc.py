"""The stand-in for nvcc. It compiles a CUDA file lazily, answers for the version, and hands the rest to a real nvcc."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .. import settings
from ..compiler import nvrtc
from ..compiler.toolchain import device_compiler_kinds, find_cuda, find_toolchain
from ..cuda_source.tokens import NeedsNvcc
from ..errors import JitKernelError, ToolchainError
from ..specs import flags
from .objects import HOST_ARCH, compile_object, spec_of

SETTINGS, OUTCOMES = "jit_kernel.json", "outcomes"  # in the toolkit's folder
_HAS_LINKED = "linked"

_WITH_VALUE = {
    **dict.fromkeys(("-o", "--output-file"), "output"),
    **dict.fromkeys(("-MF", "--dependency-output"), "depfile"),
    **dict.fromkeys(("-MT", "--dependency-target-name"), "target"),
    **dict.fromkeys(("-ccbin", "--compiler-bindir"), "host"),
}
_LISTS = {"--list-gpu-arch": "compute", "-arch-ls": "compute", "--list-gpu-code": "sm", "-code-ls": "sm"}
_DEPENDENCIES = re.compile(r"-MM?D|--generate-(nonsystem-)?dependencies-with-compile")
_IGNORED = re.compile(r"-c|--compile|-MP|--generate-dependency-targets")
_OTHER_PHASE = re.compile(r"--?(dc|device-c|dlink|device-link|ptx|cubin|fatbin|optix-ir|lib|E|preprocess|MM?|dryrun)")


@dataclass
class _CommandLine:
    values: dict[str, str] = field(default_factory=dict)
    rest: list[str] = field(default_factory=list)
    wants_depfile: bool = False


def _split(words: Sequence[str]) -> _CommandLine:
    line, remaining = _CommandLine(), iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name in _WITH_VALUE:
            line.values[_WITH_VALUE[name]] = value if equals else next(remaining, "")
        elif _DEPENDENCIES.fullmatch(word):
            line.wants_depfile = True
        elif not _IGNORED.fullmatch(word):
            line.rest.append(word)
    return line


def _write_depfile(line: _CommandLine, output: Path, sources: set[str]) -> None:
    names = (re.sub(r"([ #])", r"\\\1", each).replace("$", "$$") for each in (str(output), *sorted(sources)))
    target = next(names)
    depfile = Path(line.values.get("depfile") or output.with_suffix(".d"))
    depfile.write_bytes(os.fsencode(f"{line.values.get('target', target)}: {' '.join(names)}\n"))


def _compile(words: Sequence[str], home: Path) -> None:
    """Raises `NeedsNvcc` for a command that it cannot serve."""
    line = _split(words)
    if flag := next(filter(_OTHER_PHASE.fullmatch, words), None):
        raise NeedsNvcc("nvcc", f"only nvcc takes the flag {flag}")
    if not {"-c", "--compile"} & set(words):
        (home / _HAS_LINKED).touch()
        raise NeedsNvcc("nvcc", "only nvcc links, so compile with -c and link with the C++ compiler")
    if (home / _HAS_LINKED).exists():  # as CMake does, which learns the real toolkit's libraries from that
        raise NeedsNvcc("nvcc", "this build has had nvcc link, and so may not link CUDA's runtime from CUDA_HOME")
    options = flags.parse_for_nvcc(line.rest)
    sources = [each for each in options if not each.name and re.fullmatch(r"[^-].*\.cuh?", each.value, re.DOTALL)]
    if len(sources) != 1:
        raise NeedsNvcc("nvcc", "its input is not one .cu file")
    source = Path(sources[0].value)
    spec = spec_of(source, tuple(each for each in options if each not in sources))
    host = line.values.get("host", "")
    with settings.overridden(**({"CXX": f"{host}/g++" if os.path.isdir(host) else host} if host else {})):
        tools = find_toolchain(spec)
    if not tools.nvrtc:
        raise NeedsNvcc(str(source), "JIT_KERNEL_COMPILER asks for nvcc, or NVRTC or its headers are missing")
    data, depends_on, warnings = compile_object(spec, tools)
    sys.stderr.write(warnings)
    output = Path(line.values.get("output") or source.with_suffix(".o").name)
    if line.wants_depfile:
        _write_depfile(line, output, depends_on)
    (partial := output.with_name(f"{output.name}.{os.getpid()}")).write_bytes(data)
    partial.replace(output)


def _answer(words: Sequence[str]) -> str | None:
    """Answers what a build script asks before it builds."""
    if {"-V", "--version"} & set(words):
        version = "{}.{}".format(*find_cuda(HOST_ARCH, "NVRTC").version)
        return f"jit-kernel's stand-in for nvcc\nCuda compilation tools, release {version}, V{version}.0"
    if len(words) == 1 and words[0] in _LISTS:
        numbers = nvrtc.architectures(find_cuda(HOST_ARCH, "NVRTC").path)
        return "\n".join(f"{_LISTS[words[0]]}_{each}" for each in numbers)
    return None


def _serve(words: Sequence[str], home: Path) -> int:
    if answer := _answer(words):
        print(answer)
        return 0
    name = next((word for word in words if word.endswith((".cu", ".cuh"))), None)
    reason, status = "", 0
    try:
        _compile(words, home)
    except (NeedsNvcc, JitKernelError, ValueError) as error:
        reason = str(error).removeprefix("nvcc: ")
        if isinstance(error, JitKernelError) and error.transient:
            raise
        try:
            if "nvcc" not in device_compiler_kinds():
                raise ToolchainError("JIT_KERNEL_COMPILER rules it out")
            real, major = find_cuda(HOST_ARCH, "nvcc"), find_cuda(HOST_ARCH, "NVRTC").version[0]
            if real.version[0] != major and not (home / _HAS_LINKED).exists():
                raise ToolchainError(
                    f"this build links the runtime of CUDA {major}, which {real.identity} does not fit"
                )
        except ToolchainError as lack:
            raise ToolchainError(f"{reason}\nIf that is right, it needs a real nvcc, but: {lack}") from None
        reason = reason.partition("\n")[0]
        if name:
            print(f"jit-kernel: {name} is built by nvcc: {reason}", file=sys.stderr, flush=True)
        status = subprocess.call([real.path, *words])
    if name and not status:
        with open(home / OUTCOMES, "a", encoding="utf-8") as file:
            file.write(json.dumps([name, reason]) + "\n")
    return status


def main(arguments: Sequence[str]) -> int:
    home, *words = arguments
    logging.basicConfig(format="%(message)s")
    try:
        with settings.overridden(**json.loads(Path(home, SETTINGS).read_text(encoding="utf-8"))):
            return _serve(words, Path(home))
    except (JitKernelError, OSError, ValueError) as error:
        print(f"jit-kernel: {error}", file=sys.stderr)
        return 1
