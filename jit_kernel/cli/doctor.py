"""`jit-kernel doctor`."""

import argparse
import os
import time
from collections.abc import Callable
from importlib import metadata

import torch

from .. import __version__, settings
from ..arch import driver_version
from ..cache import upkeep
from ..cache.store import search_order
from ..compiler import toolchain
from ..errors import CacheError, ToolchainError
from ..loader import host_runtime
from ..loader.resolve import find_without_building, resolve
from ..ops import activation
from ..prewarming.selection import architectures
from ..specs.folders import python_folder
from ..torch_bridge import gpu
from . import options

_ARCH_WITHOUT_GPU = "90"


def register(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "doctor", "check the GPU, compilers and cache, and say how to mend them", run
    )
    parser.add_argument("--arch", nargs="+", help="architectures to check (default: the visible GPUs', or else 90)")


def _packages() -> str:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    others = ", ".join(f"{name} {metadata.version(name)}" for name in ("apache-tvm-ffi", "filelock"))
    return f"jit-kernel {__version__}, torch {torch.__version__} ({build}), {others}"


def _settings() -> str:
    settings.validate()
    return f"compiler {settings.compiler()}" + ", compiling is off (JIT_KERNEL_NO_COMPILE)" * settings.no_compile()


def _driver() -> str:
    if not (version := driver_version()):
        raise ToolchainError("none; to run kernels install NVIDIA's driver, or start the container with --gpus")
    return f"runs CUDA up to {version[0]}.{version[1]}"


def _gpus() -> str:
    if not gpu.available():
        remedy = "check CUDA_VISIBLE_DEVICES and the driver" if torch.version.cuda else "install a CUDA build of torch"
        raise ToolchainError(f"none, so ops run their reference implementations; to run kernels, {remedy}")
    indices = range(torch.cuda.device_count())
    return ", ".join(f"{torch.cuda.get_device_name(index)} (sm_{gpu.device_arch(index)})" for index in indices)


def _cuda(archs: list[str], *kinds: str) -> str:
    found = {arch: toolchain.find_cuda(arch, *kinds) for arch in archs}
    return "; ".join(f"{compiler.identity} at {compiler.path} for sm_{arch}" for arch, compiler in found.items())


def _host_headers(archs: list[str]) -> str:
    """These are for the host code of CUDA files, and of extensions."""
    compiler = toolchain.find_cuda(archs[0], *toolchain.device_compiler_kinds())
    if compiler.kind == "NVRTC" and not toolchain.has_host_headers(compiler):
        raise ToolchainError(f"CUDA's were not found; {toolchain.INSTALL_HEADERS}")
    if not os.path.isfile(f"{python_folder()}/Python.h"):
        raise ToolchainError("Python's were not found; install them, as with `apt install python3-dev`")
    return "CUDA's and Python's"


def _caches() -> str:
    caches = search_order()
    for cache in caches:
        for store in cache.stores():
            store.refuse_if_public()
        if damaged := sum(bool(upkeep.damage(entry)) for entry in cache.entries()):
            raise CacheError(f"{cache.root} has {damaged} damaged entries; run `jit-kernel cache prune` and prewarm")
    return ", ".join(f"{cache.root} ({len(cache.entries())} entries)" for cache in caches)


def _cache_writable() -> str:
    root = settings.cache_dir()
    existing = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise CacheError(f"{existing} is not a writable folder; set JIT_KERNEL_CACHE_DIR to one")
    return "yes"


def _runtime() -> str:
    if not find_without_building(host_runtime.spec())[0]:
        toolchain.find_cxx()  # says what to install
        return "not prebuilt or cached, so the first call will build it"
    host_runtime.load()
    return "prebuilt or cached"


def _trial(archs: list[str]) -> str:
    host_runtime.load()
    with settings.empty_cache():
        start = time.perf_counter()
        for arch in archs:
            resolve(activation.KERNEL._spec(arch, {"function": "silu", "dtype": torch.float32}), load=False)
        built = f"built silu_and_mul in {time.perf_counter() - start:.2f} s"
        if not gpu.available():
            return f"{built}; not run, for want of a GPU"
        x = torch.randn(8, 256)
        if not torch.allclose(activation.silu_and_mul(x.cuda()).cpu(), activation.silu_and_mul(x), atol=1e-5):
            raise ToolchainError(f"{built}, but its result is wrong; please report this output")
    return f"{built}; it runs and is right"


def run(args: argparse.Namespace) -> int:
    archs = architectures(args.arch) if args.arch or gpu.available() else [_ARCH_WITHOUT_GPU]
    findings = []

    def check(name: str, test: Callable[[], str], *, needed: bool = True) -> bool:
        try:
            status, detail = "ok", test()
        except (RuntimeError, OSError, ValueError) as error:
            status, detail = "problem" if needed else "note", str(error)
        findings.append({"check": name, "status": status, "detail": detail})
        if not args.json:
            print(f"{status:<8}{name:<17}{detail}", flush=True)
        return status == "ok"

    check("packages", _packages)
    compiles = check("settings", _settings) and not settings.no_compile()
    check("driver", _driver, needed=False)
    check("GPU", _gpus, needed=False)
    check("cache", _caches)
    check("cache writable", _cache_writable, needed=compiles)
    tools = [
        check("host runtime", _runtime),
        check("device compiler", lambda: _cuda(archs, *toolchain.device_compiler_kinds()), needed=compiles),
    ]
    # Only `load_jit`, extensions, a kernel with its own launcher and a source install need these.
    check("C++ compiler", lambda: toolchain.find_cxx().identity, needed=False)
    check("host headers", lambda: _host_headers(archs), needed=False)
    check("ninja", toolchain.find_ninja, needed=False)
    check("nvcc (optional)", lambda: _cuda(archs, "nvcc"), needed=False)
    if compiles and all(tools):
        check("trial", lambda: _trial(archs))
    if args.json:
        options.print_json(findings)
    return 1 if any(finding["status"] == "problem" for finding in findings) else 0
