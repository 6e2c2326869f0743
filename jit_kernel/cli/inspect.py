"""`jit-kernel inspect`."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from ..jit.resolve import resolve
from ..warmup.jobs import side_by_side
from ..warmup.prewarm import specs_for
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
        "--output", type=Path, metavar="DIR", help="also write the cubins there, for cuobjdump or nvdisasm"
    )


def run(args: argparse.Namespace) -> int:
    options.import_kernels(args)
    if not args.kernels:
        raise ValueError("inspect needs the name of a kernel or an op; `jit-kernel list` shows them")
    specs = specs_for(args.kernels, args.arch, options.filters(args), args.model)
    # Of a kernel with its own launcher, only the device code matters here.
    cubins = [replace(spec, cpp_files=(), cflags=()) for spec in specs]
    report = {}
    built = dict(side_by_side(lambda spec: (spec, resolve(spec, load=False)), cubins))
    for found in map(built.__getitem__, cubins):
        title, resources = found.manifest.title, found.manifest.resources
        report[title] = resources
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
            (args.output / (re.sub(r"[^\w.=-]+", "_", title)[:240] + ".cubin")).write_bytes(found.binary)
        if not args.json:
            width = max(map(len, [*resources, "entry point"]))
            print(title)
            print(f"  {'entry point':<{width}}" + "".join(f"{label:>14}" for label in _COLUMNS.values()))
            for name, used in resources.items():
                print(f"  {name:<{width}}" + "".join(f"{used[column]:>14}" for column in _COLUMNS))
    if args.json:
        options.print_json(report)
    return 0
