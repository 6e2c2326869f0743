"""Builds every kernel under NVRTC, and compares it with nvcc's build of the untouched file."""

import io
import statistics
import time
from collections import Counter
from concurrent.futures import Executor

from elftools.elf.elffile import ELFFile

import jit_kernel as jk
from jit_kernel import settings
from jit_kernel.loader import resolve
from jit_kernel.specs.interface import EntryPoint, Parameter
from jit_kernel.specs.spec import EntryName
from jit_kernel.testing.emulator.decoder import InstructionDecoder
from jit_kernel.testing.emulator.faults import Unsupported
from jit_kernel.testing.emulator.library import Library

from .files import File

ARCH = "90"


def _not_emulated(ptx: str, symbol: str) -> set[str]:
    missing = set()
    library = Library(ptx, {})
    for code in library.reached_from(symbol)[0]:
        for pc, instruction in enumerate(code.instructions):
            try:
                InstructionDecoder(library, code, pc, instruction).step()
            except Unsupported:
                missing.add(instruction.opcode)
    return missing


def time_builds(files: list[File]) -> bool:
    """One kernel at a time, into an empty cache."""
    seconds, built, emulated = [], 0, 0
    with settings.empty_cache():
        for file in files:
            module, missing, times = file.module("nvrtc"), set(), []
            try:
                for expression in file.kernels:
                    start = time.perf_counter()
                    kernel = module.kernel(expression).load(arch=ARCH)
                    times.append(time.perf_counter() - start)
                    missing |= _not_emulated(kernel.ptx, kernel._entry.symbol)
            except jk.CompileError as error:
                print(f"{file}: FAILED: {str(error).splitlines()[0]}", flush=True)
                continue
            lacking = f"; the emulator lacks {', '.join(sorted(missing))}" if missing else ""
            print(f"{file}: {' '.join(f'{each:.2f}' for each in times)} s{lacking}", flush=True)
            seconds, built, emulated = seconds + times, built + 1, emulated + (not missing)
    print(f"{built} of {len(files)} files build under NVRTC, and the emulator has every instruction of {emulated}.")
    print(f"Their {len(seconds)} kernels take a median {statistics.median(seconds or [0]):.2f} s.")
    return built == len(files)


def _machine_code(cubin: bytes, entry: EntryPoint) -> bytes:
    return ELFFile(io.BytesIO(cubin)).get_section_by_name(f".text.{entry.symbol}").data()


def _layout(parameters: tuple[Parameter, ...]) -> list[object]:
    """The compilers spell types differently, and disagree on the sign of a plain enum."""
    return [(each.kind, each.size, each.name, each.offset, _layout(each.fields)) for each in parameters]


def _compare(file: File) -> list[str]:
    """A verdict on each kernel. nvcc takes so long that it builds a file's kernels all at once."""
    try:
        spec = file.module("nvcc")._all._spec(ARCH, {}).with_variables(map(EntryName, file.kernels))
        theirs, module = resolve.resolve(spec, load=False), file.module("nvrtc")
        ours = [module.kernel(expression).load(arch=ARCH) for expression in file.kernels]
    except jk.CompileError as error:
        print(f"{file}: FAILED: {str(error).splitlines()[0]}", flush=True)
        return ["FAILED"] * len(file.kernels)
    verdicts = []
    for expression, kernel in zip(file.kernels, ours, strict=True):
        entry = theirs.interface.entries[expression]
        used = theirs.manifest.resources[entry.symbol]
        code, their_code = _machine_code(kernel.cubin, kernel._entry), _machine_code(theirs.binary, entry)
        if (_layout(kernel._entry.parameters), kernel.shared_bytes) != (
            _layout(entry.parameters),
            used["shared_bytes"],
        ):
            verdicts.append("OTHER PARAMETERS OR SHARED MEMORY")
        else:
            verdicts.append("the same machine code" if code == their_code else "other machine code")
        if verdicts[-1] != "the same machine code":
            sizes = f"{len(code)} bytes for {len(their_code)}, {kernel.registers} registers for {used['registers']}"
            print(f"{file}: {expression}: {verdicts[-1]}; {sizes}", flush=True)
    return verdicts


def compare_with_nvcc(files: list[File], pool: Executor) -> bool:
    """Machine code can be the same only if both compilers are of one CUDA release."""
    verdicts = Counter(verdict for some in pool.map(_compare, files) for verdict in some)
    print("Beside nvcc's build:", "; ".join(f"{count} kernels: {verdict}" for verdict, count in verdicts.items()))
    return not any(verdict.isupper() for verdict in verdicts)
