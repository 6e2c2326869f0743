"""`jit-kernel cache`."""

import argparse
import re
from collections.abc import Callable

from ..cache import upkeep
from ..cache.entry import FORMATS
from ..cache.store import search_order, writable_cache
from . import options

_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SIZE_WORDS = dict(zip(("bytes", "KiB", "MiB", "GiB", "TiB"), _BYTES.values(), strict=True))
_AGE_WORDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}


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
    prune.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    clear = options.add_command(actions, "clear", "remove every entry and log; other files in the folder stay", _prune)
    clear.set_defaults(max_size=0, max_age=None, dry_run=False)


def _info(args: argparse.Namespace) -> int:
    *read_only, _ = caches = search_order()
    report = []
    for cache in caches:
        usage = upkeep.usage(cache)
        size = sum(item.size for item in usage)
        report.append({"path": str(cache.root), "read_only": cache in read_only, "entries": len(usage), "bytes": size})
        if not args.json:
            print(f"{cache.root}{' (read-only)' * (cache in read_only)}: {len(usage)} entries, {size / 2**20:.1f} MiB")
    if args.json:
        options.print_json({"format": FORMATS[-1], "caches": report})
    return 0


def _verify(args: argparse.Namespace) -> int:
    entries = [entry for cache in search_order() for entry in cache.entries()]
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


def _in_words(amount: float, units: dict[str, int]) -> str:
    """In the largest unit that it fills."""
    name = max((name for name, size in units.items() if size <= max(amount, 1)), key=units.__getitem__)
    return f"{amount / units[name]:g} {name}"


def _prune(args: argparse.Namespace) -> int:
    action = upkeep.unwanted if args.dry_run else upkeep.prune
    removed = action(writable_cache(), max_bytes=args.max_size, max_age_s=args.max_age)
    size = sum(item.size for item in removed)
    if args.json:
        limits = {"max_bytes": args.max_size, "max_age_seconds": args.max_age, "dry_run": args.dry_run}
        options.print_json({"removed": [item.path.name for item in removed], "bytes": size, **limits})
        return 0
    # "6M" is six minutes and "500" is 500 bytes, which may not be what was meant.
    if args.max_age is not None:
        print("keeping what was used in the last", _in_words(args.max_age, _AGE_WORDS))
    if args.max_size:
        print("keeping at most", _in_words(args.max_size, _SIZE_WORDS))
    print(f"{'would remove' if args.dry_run else 'removed'} {len(removed)} entries, {size / 2**20:.1f} MiB")
    return 0
