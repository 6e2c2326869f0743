"""Builds real packages unedited, by our loader and by torch's: `python -m tools.corpus.extensions FOLDER`.

Each build has a process of its own. Ours runs with an empty cache, and again with only the precompiled headers. With a
GPU, both builders must give the same bits. With none, nothing is called, and ours builds one instance of each
CUDA file.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..bench.extensions import arch_for_torch, keep_only_headers
from .extension_calls import CALLS, Call
from .files import download

PACKAGES = json.loads(Path(__file__).with_name("extensions.json").read_text())
_HALF_OPERATORS = [f"-U__CUDA_NO_{each}__" for each in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")]
_TORCH = "torch"

_forward: Call  # of this worker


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

    global _forward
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
    _forward = forward
    return figures


def _time() -> tuple[float, float]:
    """Returns the GPU's and the host's microseconds for a forward call. All workers use the same core."""
    from jit_kernel.torch_bridge.timer import gpu_microseconds

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    on_gpu = gpu_microseconds(_forward)
    start = time.perf_counter()
    for _ in range(50):
        _forward()
    on_host = (time.perf_counter() - start) / 50 * 1e6
    torch.cuda.synchronize()
    return on_gpu, on_host


def _time_in_turns(name: str, workers: dict[str, Executor]) -> None:
    rounds = [[each.submit(_time).result() for each in workers.values()] for _ in range(40)]
    for way, times in zip(workers, zip(*rounds, strict=True), strict=True):
        on_gpu, on_host = map(min, zip(*times, strict=True))
        print(f"{name}, {way}: {on_gpu:.2f} µs on the GPU, and {on_host:.2f} µs on the host", flush=True)


def _compare(root: Path, name: str, ways: list[str], most_files: int | None) -> bool:
    """Returns whether every way built it, and all gave the same bits."""
    outputs, is_built, workers = set(), True, {}
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        for way in ways:
            worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            try:
                figures = worker.submit(_measure, root, name, way, most_files, cache).result()
            except Exception as error:
                figures, is_built = {"failed": str(error)[:1500]}, False
            keep_only_headers(cache)
            if "outputs" in figures:
                outputs.add(tuple(figures.pop("outputs")))
                workers[way] = worker
            shown = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
            print(f"{name}, {way}: {shown}", flush=True)
        _time_in_turns(name, workers)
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
