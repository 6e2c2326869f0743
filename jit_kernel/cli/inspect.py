"""`jit-kernel inspect`."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from ..compiler.toolchain import find_program
from ..loader.jobs import side_by_side
from ..loader.lookup import Resolved
from ..loader.resolve import resolve
from ..prewarming.selection import specs_for
from ..specs.spec import LibrarySpec
from . import options

_COLUMNS = {
    "registers": "registers",
    "spill_store_bytes": "spill stores",
    "spill_load_bytes": "spill loads",
    "stack_bytes": "stack",
    "shared_bytes": "shared",
}


def register(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "inspect", "show each entry point's registers, spills and shared memory", run
    )
    parser.epilog = "What is not cached is compiled. All but registers are in bytes; shared memory is the static part."
    options.add_selection(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="also write the cubins and their PTX there, and SASS if nvdisasm is found",
    )


def _write(found: Resolved, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = folder.absolute() / re.sub(r"[^\w.=-]+", "_", found.manifest.title)[:240]
    (cubin := Path(f"{stem}.cubin")).write_bytes(found.binary)
    Path(f"{stem}.ptx").write_text(found.ptx, encoding="utf-8")
    if nvdisasm := find_program("nvdisasm"):
        listing = subprocess.run([nvdisasm, cubin], capture_output=True)
        if listing.returncode:
            print(
                f"jit-kernel: no SASS for {cubin.name}: {listing.stderr.decode(errors='replace').strip()}",
                file=sys.stderr,
            )
        else:
            Path(f"{stem}.sass").write_bytes(listing.stdout)


def run(args: argparse.Namespace) -> int:
    options.import_kernels(args)
    if not args.kernels:
        raise ValueError("inspect needs the name of a kernel or an op; `jit-kernel list` shows them")
    specs = specs_for(args.kernels, args.arch, options.filters(args), args.model)
    # Of a kernel with its own launcher, only the device code matters here.
    cubins = [spec.device_code_alone() if isinstance(spec, LibrarySpec) else spec for spec in specs]
    report = {}
    built = dict(side_by_side(lambda spec: (spec, resolve(spec, load=False)), cubins))
    for found in map(built.__getitem__, cubins):
        title, resources = found.manifest.title, found.manifest.resources
        report[title] = resources
        if args.output:
            _write(found, args.output)
        if not args.json:
            width = max(map(len, [*resources, "entry point"]))
            print(title)
            print(f"  {'entry point':<{width}}" + "".join(f"{label:>14}" for label in _COLUMNS.values()))
            for name, used in resources.items():
                print(f"  {name:<{width}}" + "".join(f"{used[column]:>14}" for column in _COLUMNS))
    if args.json:
        options.print_json(report)
    return 0
