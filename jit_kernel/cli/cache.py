"""`jit-kernel cache`."""

import argparse
import re
from collections.abc import Callable

from ..cache import upkeep
from ..cache.entry import FORMAT
from ..cache.store import search_order, writable_store
from . import options

_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _quantity(units: dict[str, int], suffix: str, example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(rf"(\d+(?:\.\d+)?) ?([a-z]??){suffix}", text.lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"expected something like {example}, got {text!r}")
        return float(match[1]) * units[match[2]]

    return parse


def register(commands: options.Commands) -> None:
    parser = commands.add_parser("cache", help="inspect or clean the cache", description="Inspect or clean the cache.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    options.add_command(actions, "info", "show each cache folder's entry count and size", _info)
    options.add_command(actions, "verify", "check every entry's checksums; fail if one is damaged", _verify)
    prune = options.add_command(
        actions, "prune", "remove damaged entries, dead builds, and what exceeds the limits", _prune
    )
    prune.add_argument(
        "--max-size",
        type=_quantity(_BYTES, "(?:i?b)?", "500M or 2G"),
        metavar="SIZE",
        help="keep the most recently used entries up to this size, such as 500M",
    )
    prune.add_argument(
        "--max-age",
        type=_quantity(_SECONDS, "", "12h or 30d"),
        metavar="AGE",
        help="remove entries unused for longer than this, such as 30d",
    )
    clear = options.add_command(actions, "clear", "remove every entry and log; other files in the folder stay", _prune)
    clear.set_defaults(max_size=0, max_age=None)


def _info(args: argparse.Namespace) -> int:
    *read_only, _ = stores = search_order()
    report = []
    for store in stores:
        usage = upkeep.usage(store)
        size = sum(item.size for item in usage)
        report.append({"path": str(store.root), "read_only": store in read_only, "entries": len(usage), "bytes": size})
        if not args.json:
            print(f"{store.root}{' (read-only)' * (store in read_only)}: {len(usage)} entries, {size / 2**20:.1f} MiB")
    if args.json:
        options.print_json({"format": FORMAT, "caches": report})
    return 0


def _verify(args: argparse.Namespace) -> int:
    entries = [entry for store in search_order() for entry in store.entries()]
    damaged = {str(entry): fault for entry in entries if (fault := upkeep.damage(entry))}
    if args.json:
        options.print_json({"entries": len(entries), "damaged": damaged})
    else:
        for entry, fault in damaged.items():
            print(f"{entry}: {fault}")
        print(
            f"{len(entries)} entries, {len(damaged)} damaged" + "; `jit-kernel prewarm` rebuilds them" * bool(damaged)
        )
    return 1 if damaged else 0


def _prune(args: argparse.Namespace) -> int:
    removed = upkeep.prune(writable_store(), max_bytes=args.max_size, max_age_s=args.max_age)
    size = sum(item.size for item in removed)
    if args.json:
        options.print_json({"removed": [item.path.name for item in removed], "bytes": size})
    else:
        print(f"removed {len(removed)} entries, {size / 2**20:.1f} MiB")
    return 0
