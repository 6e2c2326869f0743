"""Builds real packages unedited, by our loader and by torch's: `python -m tools.corpus.extensions FOLDER`.

Each build has a process of its own. With a GPU, both must give the same bits. With none, ours is only built, with one
instance of each CUDA file.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .extension_calls import CALLS
from .files import download

PACKAGES = json.loads(Path(__file__).with_name("extensions.json").read_text())
_HALF_OPERATORS = [f"-U__CUDA_NO_{each}__" for each in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")]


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

    with mock.patch.object(cpp_extension, "open_extension") as opened:
        cpp_extension.load(**arguments)
    spec, found, archs = opened.call_args.args
    kernels = LazyKernels(spec, found.manifest.key, archs, found.payload[len(found.binary) :])
    for unit in kernels.units(spec):
        if unit.rows:
            unit.build(len(unit.rows) // 2)


def _measure(root: Path, name: str, way: str, most_files: int | None) -> dict[str, Any]:
    from jit_kernel import cpp_extension as ours
    from jit_kernel.torch_bridge.timer import gpu_microseconds

    logging.getLogger("jit_kernel").addHandler(fallbacks := _Fallbacks())
    arguments = _arguments(root, name, most_files)
    figures: dict[str, Any] = {"files": len(arguments["sources"]), "to nvcc": fallbacks.reasons}
    if not torch.cuda.is_available():
        _build_samples(arguments)
        return figures
    from torch.utils import cpp_extension as theirs

    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    torch.ones(1, device="cuda")
    torch.manual_seed(0)
    start = time.perf_counter()
    module = (ours if way == "ours" else theirs).load(**arguments)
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.corpus.extensions", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the sources are kept; they have their own licences")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PACKAGES)}; by default all")
    parser.add_argument("--ours-only", action="store_true", help="torch's build of flash-attn takes hours")
    parser.add_argument("--most-files", type=int, metavar="N", help="for each pattern of sources")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    ways, failed = ["ours"] if args.ours_only or not torch.cuda.is_available() else ["ours", "torch"], False
    for name in args.names or PACKAGES:
        if not (args.folder / name).is_dir():
            download(name, PACKAGES[name]["sha256"], args.folder / name)
        outputs = []
        for way in ways:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    figures = pool.submit(_measure, args.folder.resolve(), name, way, args.most_files).result()
                except Exception as error:
                    figures, failed = {"failed": str(error)[:1500]}, True
            outputs.append(figures.pop("outputs", None))
            shown = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
            print(f"{name}, {way}: {shown}", flush=True)
        if len(outputs) == 2 and all(outputs):
            print(f"{name}: {len(outputs[0])} outputs {'are the same' if outputs[0] == outputs[1] else 'DIFFER'}")
            failed |= outputs[0] != outputs[1]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
