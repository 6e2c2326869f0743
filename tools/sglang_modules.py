"""Checks our loader against an installed SGLang, with no GPU: `python -m tools.sglang_modules`.

It asks SGLang's functions that load a JIT module for usual variants. For each module and architecture, the compilers
must be told the same by both loaders. With `--build N`, it also builds and loads N modules, spread over all of them.
With `--compare`, it builds all of them with and without nvcc, and compares each kernel's machine code. `--write` then
lists those that agree in jit_kernel/sglang/same_as_nvcc.json, and the plugin builds only these without nvcc.
With `--time N`, it times N of those under both loaders, with our precompiled headers present.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import itertools
import json
import multiprocessing
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from elftools.elf.elffile import ELFFile

from jit_kernel import settings
from jit_kernel.cache.key import fingerprint
from jit_kernel.cache.store import writable_cache
from jit_kernel.compiler.toolchain import find_cuda
from jit_kernel.cuda_source.instances import demangle, split_signature
from jit_kernel.errors import JitKernelError
from jit_kernel.ffi import tvm_ffi
from jit_kernel.loader import record, resolve
from jit_kernel.loader.jobs import default_jobs, side_by_side
from jit_kernel.sglang import loader
from jit_kernel.specs import flags as our_flags
from jit_kernel.specs.spec import CXX_FLAGS, INCLUDE_DIR, NVCC_FLAGS, LibrarySpec

from .bench.extensions import keep_only_headers

CAPABILITIES = [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]
_OUR_FAULT = "FAIL UNDER OURS ALONE"
_SAME, _NOT_BUILT = "have the same machine code", "do not build with nvcc"
_BY_NAME = {"hidden": 4096, "dim": 128, "size": 128}


class _Requested(BaseException):
    pass


def _usual(parameter: inspect.Parameter, guess: int) -> Any:
    kind = str(parameter.annotation)
    if "dtype" in kind:
        return torch.bfloat16
    return False if "bool" in kind else next((size for part, size in _BY_NAME.items() if part in parameter.name), guess)


def _requests(guess: int) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of `load_jit`, from each function that calls it and takes our guess at its own."""
    root = Path(importlib.import_module("sglang").__path__[0])
    for file in sorted(file for file in (root / "kernels" / "ops").rglob("*.py") if "load_jit(" in file.read_text()):
        with contextlib.suppress(Exception):  # it needs a package that is not there
            module = importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
            for function in [inspect.unwrap(each) for each in list(vars(module).values()) if inspect.isfunction(each)]:
                if "load_jit" not in function.__code__.co_names:
                    continue
                required = [
                    each for each in inspect.signature(function).parameters.values() if each.default is each.empty
                ]
                with (
                    mock.patch.object(module, "load_jit", side_effect=_Requested) as load,
                    contextlib.suppress(Exception, _Requested),
                ):
                    function(**{each.name: _usual(each, guess) for each in required})
                yield from ((call.args, call.kwargs) for call in load.call_args_list)


def _described(request: Any, capability: tuple[int, int], **changes: Any) -> Any:
    from sglang.kernels.jit.utils import arch
    from sglang.kernels.jit.utils.compile import loader as theirs
    from sglang.kernels.jit.utils.compile import ninja

    with (
        mock.patch.object(arch, "get_compile_arch", lambda name="": arch.CompileArch.for_capability(*capability)),
        mock.patch.object(ninja, "generate", lambda build: loader.intercept(print, build)),
    ):
        return loader.describe(theirs.load_jit, *request[0], **request[1] | changes)


def _effective(words: list[str]) -> tuple[list[Any], set[str]]:
    """The macros and folders in order, and the other flags."""
    options = our_flags.parse(tuple(words))
    flags = [re.sub(r"^-Xcompiler=?", "", value) for option, value in options if not option]
    flags = [part for flag in flags for part in (flag.split(",") if flag.startswith("-f") else [flag]) if part]
    last = {flag[:2] if flag.startswith("-O") else flag: flag for flag in flags}
    return [each for each in options if each[0]], set(last.values())


def _differences(build: Any, spec: LibrarySpec) -> Iterator[str]:
    """Ours may add only hidden visibility, a macro and folders after SGLang's. It has tvm-ffi's as system folders."""
    from sglang.kernels.jit.utils.compile import ninja, toolchain

    theirs = dict(re.findall(r"^(\w+flags) = (.*)", ninja.generate(build), re.MULTILINE))
    target = f"-gencode=arch=compute_{spec.arch},code=sm_{spec.arch}"
    for name, fixed, is_cuda in (("cxxflags", CXX_FLAGS, False), ("cudaflags", (*NVCC_FLAGS, target), True)):
        if is_cuda and not spec.cuda:
            continue
        ours = _effective(
            [*fixed, *(option + value for option, value in (spec.cuda_options if is_cuda else spec.cxx_options))]
        )
        wanted = _effective(shlex.split(theirs[name]))
        added = {
            *map(str, spec.include_paths[len(build.include_paths) :]),
            str(INCLUDE_DIR),
            *toolchain.base_include_paths(),
        }
        for option in ("-D", "-U", "-I", "-isystem", "-include"):
            got, expected = (
                [
                    value
                    for each, value in side[0]
                    if each == option and value not in added and "JIT_KERNEL_ARCH" not in value
                ]
                for side in (ours, wanted)
            )
            if got != expected:
                yield f"{name} has {got} for {expected}"
        if different := (ours[1] - {"-fvisibility=hidden"}) ^ wanted[1]:
            yield f"{name} differ in {different}"
    line = record._encode(spec)
    if '"/' in line or fingerprint(record._decode(json.loads(line))).key != fingerprint(spec).key:
        yield f"its record is not portable: {line}"


def _build(spec: LibrarySpec, build: Any) -> str:
    """Our guess at a module's arguments may well be one that does not compile, or it may be for AMD."""
    from sglang.kernels.jit.utils.compile import ninja

    try:
        resolve.load(spec)
    except JitKernelError as error:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(RuntimeError):
            ninja.build(spec=build, build_dir=Path(folder), build_file=ninja.generate(build))
            print(f"{spec.title}: {str(error).splitlines()[0][:300]}", flush=True)
            return _OUR_FAULT
        return "build under neither loader"
    return "build and load"


def _machine_code(library: bytes) -> dict[str, bytes]:
    """Reads each kernel's code from the cubins in a library."""
    code = {}
    for found in re.finditer(rb"\x7fELF.{14}\xbe\0", library, re.DOTALL):
        for section in ELFFile(io.BytesIO(library[found.start() :])).iter_sections():
            if section.name.startswith(".text."):
                code[split_signature(demangle(section.name.removeprefix(".text.")))[0]] = section.data()
    return code


def _by_nvcc(spec: LibrarySpec) -> dict[str, bytes] | None:
    nvcc, code = find_cuda(str(spec.arch), "nvcc"), {}
    folders = [tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()]
    flags = [*our_flags.words_of(spec.cuda_options), *(f"-I{folder}" for folder in folders), f"-arch=sm_{spec.arch}"]
    with tempfile.TemporaryDirectory() as folder:
        for text in (*(f'#include "{file}"' for file in spec.cuda.files), *spec.cuda.texts):
            Path(folder, "unit.cu").write_text(text)
            if subprocess.run([nvcc.path, "-cubin", *flags, "unit.cu"], cwd=folder, capture_output=True).returncode:
                return None
            code |= _machine_code(Path(folder, "unit.cubin").read_bytes())
    return code


def _compare(spec: LibrarySpec) -> str:
    """NVRTC and nvcc must be of one CUDA version."""
    if (theirs := _by_nvcc(spec)) is None:
        return _NOT_BUILT
    try:
        ours = _machine_code(resolve.resolve(replace(spec, compiler="nvrtc"), load=True).binary)
    except JitKernelError as error:
        print(f"{spec.title}: {str(error).splitlines()[0][:300]}", flush=True)
        return "go to nvcc"
    if different := [name for name, code in ours.items() if theirs.get(name) != code]:
        sizes = len(ours[different[0]]), len(theirs.get(different[0], b""))
        print(f"{spec.title}: {len(different)} of {len(ours)} differ, first {different[0][:80]} {sizes}", flush=True)
    return "differ" if different else _SAME if ours else "have no kernel"


def _compare_all(builds: dict[LibrarySpec, Any], write: bool) -> Counter[str]:
    totals, by_label = Counter(), defaultdict(set)
    with ProcessPoolExecutor(default_jobs(), multiprocessing.get_context("fork")) as pool:
        for build, outcome in zip(builds.values(), pool.map(_compare, builds), strict=True):
            totals[outcome] += 1
            by_label[loader.sources_label(build)].add(outcome)
            print(f"{totals.total()}/{len(builds)} {loader.sources_label(build)}: {outcome}", flush=True)
    if write:
        same = sorted(label for label, outcomes in by_label.items() if label and outcomes - {_NOT_BUILT} == {_SAME})
        loader.SAME_AS_NVCC.write_text(json.dumps({"90": same}, indent=0) + "\n")
    return totals


def _time(spec: LibrarySpec, build: Any) -> float:
    """Returns how many times as fast ours is."""
    from sglang.kernels.jit.utils.compile import ninja

    resolve.load(spec)
    keep_only_headers(str(writable_cache().root))
    start = time.perf_counter()
    resolve.load(spec)
    middle = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        ninja.build(spec=build, build_dir=Path(folder), build_file=ninja.generate(build))
    ours, theirs = middle - start, time.perf_counter() - middle
    print(f"{loader.sources_label(build)}: {ours:.2f} s, and {theirs:.2f} s under SGLang's loader", flush=True)
    return theirs / ours


def _time_sample(builds: dict[LibrarySpec, Any], count: int) -> None:
    switched = {loader.sources_label(build): spec for spec, build in builds.items() if not spec.prefers_nvcc}
    sample = [switched[label] for label in sorted(switched)][:: max(1, len(switched) // count)][:count]
    with settings.empty_cache():
        ratios = [_time(spec, builds[spec]) for spec in sample]
    print(f"{min(ratios):.2f} to {max(ratios):.2f} times as fast, with a median of {statistics.median(ratios):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sglang_modules", description=__doc__)
    parser.add_argument("--build", type=int, default=0, metavar="N")
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--guess", type=int, nargs="+", default=[8], metavar="N", help="for arguments that are numbers")
    parser.add_argument("--time", type=int, default=0, metavar="N")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    count = args.build
    requests, specs, faults, compared = [each for guess in args.guess for each in _requests(guess)], {}, 0, 0
    for request, capability, policy in itertools.product(requests, CAPABILITIES, ("specific", "family")):
        try:
            build = _described(request, capability, cuda_arch_policy=request[1].get("cuda_arch_policy") or policy)
        except RuntimeError:  # the headers of a dependency are not installed
            continue
        spec, compared = loader.spec_of(build), compared + 1
        for difference in _differences(build, spec):
            print(f"{spec.title}: {difference}")
            faults += 1
        if (capability, policy) == ((9, 0), "specific"):
            specs[spec] = build
    print(f"{len(specs)} of {len(requests)} modules, in {compared} builds: {faults} differences", flush=True)
    sample = [spec for spec in specs if spec.files][:count]
    sample += list(specs)[:: max(1, len(specs) // count)][: count - len(sample)] if count else []
    if args.time:
        _time_sample(specs, args.time)
    if args.compare:
        outcomes = _compare_all({spec: build for spec, build in specs.items() if spec.cuda}, args.write)
    else:
        outcomes = Counter(side_by_side(lambda spec: _build(spec, specs[spec]), sample))
    print("; ".join(f"{number} {outcome}" for outcome, number in outcomes.items()))
    return int(bool(faults) or _OUR_FAULT in outcomes or not specs)


if __name__ == "__main__":
    sys.exit(main())
