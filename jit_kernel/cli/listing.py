"""`jit-kernel list`."""

import argparse
import sys
from typing import Any

from ..arch import OLDEST_ARCH, arch_number
from ..cache.entry import Damaged, read_manifest
from ..cache.store import search_order
from ..kernels.axes import spell
from ..kernels.template import KERNELS, Template
from ..loader.resolve import find_without_building
from ..ops.machinery.op import OPS
from ..prewarming.selection import architectures, select, unless_unlisted
from ..specs.spec import Spec
from ..torch_bridge import gpu
from . import options


def register(commands: options.Commands) -> None:
    parser = options.add_command(commands, "list", "show the kernels, their variants, and which are cached", run)
    options.add_selection(parser)
    parser.add_argument("--variants", "-v", action="store_true", help="a line for each variant")


def _cached_architectures() -> list[str]:
    found = set()
    for entry in (entry for cache in search_order() for entry in cache.entries()):
        try:
            arch = read_manifest(entry).arch
        except Damaged:
            continue
        if arch and arch_number(arch) >= OLDEST_ARCH:
            found.add(arch)
    return sorted(found, key=arch_number)


def _labels() -> dict[Template, str]:
    """Names each kernel. Of those that share a name, all but the last get their Python module's name before it."""
    last = {name: kernel for (name, _), kernel in KERNELS.items()}
    return {kernel: name if last[name] is kernel else f"{owner}.{name}" for (name, owner), kernel in KERNELS.items()}


def _why_not_cached(specs: list[Spec]) -> str | None:
    return next((fault for found, fault in map(find_without_building, specs) if not found), None)


def run(args: argparse.Namespace) -> int:
    options.import_kernels(args)
    archs = architectures(args.arch) if args.arch or gpu.available() else _cached_architectures()
    kernels: dict[str, dict[str, Any]] = {}
    labels = _labels()
    faults: list[str] = []
    for kernel, variant in select(args.kernels, options.filters(args), args.model):
        ops = [op.name for op in OPS.values() if op.kernel is kernel]
        axes = {
            axis: list(map(spell, each)) if isinstance(each, tuple) else ["int"] for axis, each in kernel.axes.items()
        }
        reasons = {}
        with unless_unlisted(is_named=False):
            reasons = {arch: _why_not_cached(kernel._specs(arch, variant)) for arch in archs}
        cached = [arch for arch, reason in reasons.items() if reason is None]
        faults += filter(None, reasons.values())
        listed = kernels.setdefault(labels[kernel], {"ops": ops, "axes": axes, "variants": []})
        listed["variants"].append({"axes": {axis: spell(value) for axis, value in variant.items()}, "cached": cached})
    if faults:
        print(f"jit-kernel: {faults[0]}" + f" (and {len(faults) - 1} more)" * (len(faults) > 1), file=sys.stderr)
    if args.json:
        options.print_json(kernels)
        return 0
    for name, listed in kernels.items():
        variants = listed["variants"]
        counts = [f"{sum(arch in variant['cached'] for variant in variants)} for sm_{arch}" for arch in archs]
        print(f"{name}: {len(variants)} variant{'s' * (len(variants) != 1)}; cached: {', '.join(counts) or 'none'}")
        for label, values in {"ops": listed["ops"], **listed["axes"]}.items():
            if values:
                print(f"  {label}: {' '.join(values)}")
        for variant in variants if args.variants else ():
            chosen = " ".join(f"{axis}={value}" for axis, value in variant["axes"].items())
            print(f"    {chosen or name}: {' '.join(f'sm_{arch}' for arch in variant['cached']) or 'not cached'}")
    return 0
