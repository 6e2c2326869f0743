"""Measures every op beside the installed peers and the copy limit; writes JSON, Markdown and plots."""

import argparse
import contextlib
import datetime
import importlib
import importlib.util
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import jit_kernel as jk
from jit_kernel.arch import driver_version
from jit_kernel.cache.store import PREBUILT
from jit_kernel.compiler import toolchain
from jit_kernel.loader import host_runtime
from jit_kernel.torch_bridge import gpu

from . import (
    accuracy,
    any_file,
    baseline,
    decode_attention,
    emulator,
    extensions,
    families,
    first_call,
    generate,
    heavy_headers,
    host_time,
    in_a_layer,
    in_sglang,
    loading,
    models,
    own_kernel,
    peers,
    report,
    speed,
)
from .cases import CASES
from .processes import in_new_process

# The loader comes first, so that its compiles have an idle machine.
_WITHOUT_GPU = ("loading", "headers", "extensions", "emulator")
SECTIONS = (
    *_WITHOUT_GPU,
    "own-kernel",
    "any-file",
    "speed",
    "scales",
    "layer",
    "accuracy",
    "first-call",
    "host",
    "models",
    "generate",
    "families",
    "attention",
    "sglang",
)
# SGLang's server cannot start without sgl_kernel.
_NEEDS = dict.fromkeys(("host", "models", "generate", "families"), "transformers") | {"sglang": "sgl_kernel"}


def _machine() -> dict[str, str]:
    machine = {"Date": str(datetime.date.today()), "cores": str(len(os.sched_getaffinity(0)))}
    if gpu.available():
        machine |= {"GPU": torch.cuda.get_device_name(), "driver for CUDA": "{}.{}".format(*driver_version())}
    device_compiler = toolchain.find_cuda("90", *toolchain.device_compiler_kinds())
    machine |= {device_compiler.kind: "{}.{}".format(*device_compiler.version), "C++": toolchain.find_cxx().identity}
    machine |= {"Python": sys.version.split()[0], "jit-kernel": jk.__version__, "torch": torch.__version__}
    for package in (
        "apache-tvm-ffi",
        "triton",
        "cupy-cuda13x",
        "cuda-core",
        "sglang",
        "flashinfer-python",
        "transformers",
        "diffusers",
    ):
        with contextlib.suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    return machine


def _measure(args: argparse.Namespace, names: list[str], results: dict[str, Any]) -> bool:
    """Returns whether every section ran to its end."""
    complete = True
    host_runtime.prebuild(PREBUILT.root)  # as a wheel has it
    implementations = peers.implementations(args.peers)
    steps = {
        "loading": lambda: loading.run().items(),
        "headers": lambda: heavy_headers.run().items(),
        "extensions": extensions.run,
        "own-kernel": lambda: own_kernel.run().items(),
        "emulator": emulator.run,
        "any-file": lambda: any_file.run().items(),
        "scales": lambda: in_new_process(speed.scale_layouts).items(),
        "first-call": lambda: first_call.run(names, implementations).items(),
        "speed": lambda: speed.run(names, implementations),
        "layer": lambda: in_a_layer.run(names, implementations),
        "accuracy": lambda: accuracy.run(implementations).items(),
        "host": host_time.run,
        "models": models.run,
        "generate": generate.run,
        "families": families.run,
        "attention": decode_attention.run,
        "sglang": in_sglang.run,
    }
    multiprocessing.set_forkserver_preload(["tools.bench.speed"])
    for section in (section for section in SECTIONS if section in args.sections):
        start = time.monotonic()
        try:
            for name, record in steps[section]():  # saved as they come, so that an interrupted run keeps them
                results.setdefault(section, {})[name] = record
                (args.out / "results.json").write_text(json.dumps(results, indent=1))
        except Exception:
            traceback.print_exc()
            complete = False
        print(f"{section}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return complete


def main() -> int:
    possible = [name for name in SECTIONS if name not in _NEEDS or importlib.util.find_spec(_NEEDS[name])]
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("ops", nargs="*", help="only cases whose name contains one of these")
    parser.add_argument("--sections", nargs="+", choices=possible, help="default: all; with ops named, speed")
    parser.add_argument("--peers", nargs="*", choices=peers.installed(), default=peers.installed(), help="default: all")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, to compare with")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write (default: results)")
    parser.add_argument("--render", type=Path, metavar="JSON", help="measure nothing; write up these results")
    args = parser.parse_args()
    args.sections = args.sections or (["speed"] if args.ops else possible)
    names = [name for name in CASES if not args.ops or any(part in name for part in args.ops)]
    if not names:
        parser.error(f"no case matches; the cases are: {', '.join(CASES)}")
    if not (args.render or gpu.available() or set(args.sections) <= set(_WITHOUT_GPU)):
        parser.error(f"no NVIDIA GPU is visible; only `--sections {' '.join(_WITHOUT_GPU)}` run without one")

    args.out.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.render.read_text()) if args.render else {"machine": _machine()}
    with tempfile.TemporaryDirectory() as folder:
        if args.baseline:
            baseline.install(args.baseline, Path(folder))
            results["machine"]["baseline"] = args.baseline.name
        complete = bool(args.render) or _measure(args, names, results)
    (args.out / "results.md").write_text(text := report.markdown(results))
    print(text)
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module(".plots", __package__).draw(results, args.out)
    else:
        print("no plots: matplotlib is not installed", file=sys.stderr)
    ours_failed = (
        point.startswith(peers.OURS) for record in results.get("speed", {}).values() for point in record["not_timed"]
    )
    return int(any(ours_failed) or not complete)


if __name__ == "__main__":
    sys.exit(main())
