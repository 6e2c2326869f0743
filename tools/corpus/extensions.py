"""Builds real packages unedited, by our loader and by torch's: `python -m tools.corpus.extensions FOLDER`.

Each build has a process of its own. Ours runs with an empty cache, and again with only the precompiled headers. With a
GPU, both builders must give the same bits. With none, nothing is called, and ours builds one instance of each
CUDA file.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..bench.extensions import arch_for_torch, keep_only_headers
from .extension_calls import CALLS
from .files import download

PACKAGES = json.loads(Path(__file__).with_name("extensions.json").read_text())
_HALF_OPERATORS = [f"-U__CUDA_NO_{each}__" for each in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")]
_TORCH = "torch"


class _Fallbacks(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.reasons: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "built by nvcc" in (message := record.getMessage()):
            self.reasons.append(message.partition("take it: ")[2][:300])


def _arguments(root: Path, name: str, most_files: int | None) -> dict[str, Any]:
    package, folder = PACKAGES[name], root / name
    return {
        "name": name.replace("-", "_"),
        "sources": [str(file) for each in package["sources"] for file in sorted(folder.glob(each))[:most_files]],
        "extra_include_paths": [str(folder / each) for each in package.get("includes", ())],
        "extra_cflags": package.get("cxx", []),
        "extra_cuda_cflags": _HALF_OPERATORS * package.get("half_operators", 0) + package.get("cuda", []),
        "is_python_module": package.get("is_python_module", True),
    }


def _build_samples(arguments: dict[str, Any]) -> None:
    from unittest import mock

    from jit_kernel import cpp_extension
    from jit_kernel.loader.lazy_kernels import LazyKernels

    card = mock.Mock(is_emulating=bool, available=lambda: True, device_arch=lambda _: "90", visible_archs=tuple)
    with mock.patch.object(cpp_extension, "open_extension") as opened, mock.patch.object(cpp_extension, "gpu", card):
        cpp_extension.load(**arguments)
    spec, found, archs = opened.call_args.args
    kernels = LazyKernels(spec, found.manifest.key, archs, found.payload[len(found.binary) :])
    for unit in kernels.units(spec):
        if unit.rows:
            unit.build(len(unit.rows) // 2)


def _measure(root: Path, name: str, way: str, most_files: int | None, cache: str) -> dict[str, Any]:
    from torch.utils import cpp_extension as theirs

    from jit_kernel import cpp_extension as ours
    from jit_kernel.torch_bridge.timer import gpu_microseconds

    logging.getLogger("jit_kernel").addHandler(fallbacks := _Fallbacks())
    arguments = _arguments(root, name, most_files)
    figures: dict[str, Any] = {"files": len(arguments["sources"]), "to nvcc": fallbacks.reasons}
    os.environ.update(JIT_KERNEL_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache, TORCH_CUDA_ARCH_LIST=arch_for_torch())
    if not torch.cuda.is_available():
        start = time.perf_counter()
        theirs.load(**arguments) if way == _TORCH else _build_samples(arguments)
        return figures | {"build s": time.perf_counter() - start}
    torch.ones(1, device="cuda")
    torch.manual_seed(0)
    start = time.perf_counter()
    module = (theirs if way == _TORCH else ours).load(**arguments)
    figures["load s"] = time.perf_counter() - start
    forward, *others = CALLS[name](module)
    outputs = list(forward())
    torch.cuda.synchronize()
    figures["first result s"] = time.perf_counter() - start
    outputs += (each for call in others for each in call())
    figures["outputs"] = [each.cpu().flatten().view(torch.uint8).numpy().tobytes() for each in outputs]
    figures["is finite"] = all(each.float().isfinite().all() for each in outputs)
    figures["GPU µs"] = min(gpu_microseconds(forward) for _ in range(20))
    rounds = []
    for _ in range(20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            forward()
        rounds.append((time.perf_counter() - start) / 50 * 1e6)
    return figures | {"host µs": min(rounds)}


def _compare(root: Path, name: str, ways: list[str], most_files: int | None) -> bool:
    """Returns whether every way built it, and all gave the same bits."""
    outputs, is_built = set(), True
    with tempfile.TemporaryDirectory() as cache:
        for way in ways:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    figures = pool.submit(_measure, root, name, way, most_files, cache).result()
                except Exception as error:
                    figures, is_built = {"failed": str(error)[:1500]}, False
            keep_only_headers(cache)
            outputs |= {tuple(figures.pop("outputs"))} if "outputs" in figures else set()
            shown = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
            print(f"{name}, {way}: {shown}", flush=True)
    if outputs and is_built and _TORCH in ways:
        print(f"{name}: the outputs {'are the same' if len(outputs) == 1 else 'DIFFER'}")
    return is_built and len(outputs) <= 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.corpus.extensions", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the sources are kept; they have their own licences")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PACKAGES)}; by default all")
    parser.add_argument("--ours-only", action="store_true", help="torch's build of flash-attn takes hours")
    parser.add_argument("--most-files", type=int, metavar="N", help="for each pattern of sources")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    ways = ["ours", "ours with headers", *([] if args.ours_only or not torch.version.cuda else [_TORCH])]
    failed = False
    for name in args.names or PACKAGES:
        if not (args.folder / name).is_dir():
            download(name, PACKAGES[name]["sha256"], args.folder / name)
        failed |= not _compare(args.folder.resolve(), name, ways, args.most_files)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
