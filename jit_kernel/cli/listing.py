"""`jit-kernel list`."""

import argparse
from typing import Any

from .. import gpu
from ..cache.entry import Damaged, read_manifest
from ..cache.store import search_order
from ..kernel import spell
from ..ops.dispatch import OPS
from ..resolve import is_cached
from ..selection import architectures, select
from . import options


def register(commands: options.Commands) -> None:
    parser = options.add_command(commands, "list", "show the kernels, their variants, and which are cached", run)
    options.add_selection(parser)
    parser.add_argument("--variants", "-v", action="store_true", help="a line for each variant")


def _cached_architectures() -> list[str]:
    found = set()
    for entry in (entry for store in search_order() for entry in store.entries()):
        try:
            arch = read_manifest(entry).arch
        except Damaged:
            continue
        if arch and gpu.arch_number(arch) >= gpu.OLDEST_ARCH:
            found.add(arch)
    return sorted(found, key=gpu.arch_number)


def run(args: argparse.Namespace) -> int:
    options.import_kernels(args)
    archs = architectures(args.arch) if args.arch or gpu.available() else _cached_architectures()
    kernels: dict[str, dict[str, Any]] = {}
    for kernel, variant in select(args.kernels, options.filters(args), args.model):
        ops = [op.name for op in OPS.values() if op.kernel is kernel]
        axes = {axis: list(map(spell, values)) for axis, values in kernel.axes.items()}
        cached = [arch for arch in archs if is_cached(kernel._spec(arch, variant))]
        listed = kernels.setdefault(kernel.name, {"ops": ops, "axes": axes, "variants": []})
        listed["variants"].append({"axes": {axis: spell(value) for axis, value in variant.items()}, "cached": cached})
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
