"""`jit-kernel prewarm`."""

import argparse
import shutil
import sys
import time
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

from .. import settings
from ..prewarming.prewarm import Outcome, warm_all
from ..prewarming.replay import recorded_specs
from ..prewarming.selection import architectures, specs_for
from ..specs.spec import BuiltinSpec, Spec
from . import options

_BAR_WIDTH = 24


def register(commands: options.Commands) -> None:
    parser = options.add_command(commands, "prewarm", "build kernel variants into the cache ahead of use", run)
    parser.epilog = (
        "With --arch no GPU is needed. Example: jit-kernel prewarm --arch 90 --head-dim 128 --dtype bfloat16"
    )
    options.add_selection(parser)
    parser.add_argument(
        "--jobs", "-j", type=int, metavar="N", help="builds at a time (default: by CPU and memory limits)"
    )
    parser.add_argument(
        "--from", dest="records", action="append", default=[], type=Path, metavar="FILE",
        help="build what runs with JIT_KERNEL_RECORD=FILE loaded; the file is trusted like a build script",
    )  # fmt: skip
    parser.add_argument(
        "--no-builtin", dest="builtin", action="store_false",
        help="leave out the built-in kernels and the host runtime, as a package's own prebuilt folder should",
    )  # fmt: skip
    parser.add_argument("--check", action="store_true", help="build nothing; fail if anything is missing")


def _show_progress(outcome: Outcome, done: int, total: int) -> None:
    if sys.stdout.isatty():
        line = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {done}/{total} {outcome.variant}"
        print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="\n" * (done == total), flush=True)
    else:
        print(f"[{done}/{total}] {outcome.status} {outcome.variant} ({outcome.seconds:.2f} s)", flush=True)


def _report_failures(outcomes: list[Outcome]) -> None:
    by_cause = defaultdict(list)
    for outcome in outcomes:
        if not outcome.ok:
            by_cause[(outcome.error or "it is not in the cache").replace(outcome.variant, "it")].append(outcome)
    for cause, failed in by_cause.items():
        print(*(f"{outcome.status}: {outcome.variant}" for outcome in failed), f"  {cause}", sep="\n", file=sys.stderr)


def _specs(args: argparse.Namespace) -> list[Spec]:
    archs, where = architectures(args.arch) if args.arch else [], options.filters(args)
    recorded = [spec for path in args.records for spec in recorded_specs(path, archs)]
    recorded = [spec for spec in recorded if args.builtin or not isinstance(spec, BuiltinSpec)]
    if args.records and not (args.kernels or args.model):
        if where:
            raise ValueError("filters apply to named kernels and --model, not to --from")
        return list(dict.fromkeys(recorded))
    return list(dict.fromkeys(recorded + specs_for(args.kernels, args.arch, where, args.model, builtin=args.builtin)))


def run(args: argparse.Namespace) -> int:
    options.import_kernels(args)
    specs = _specs(args)
    start = time.monotonic()
    outcomes = []
    for outcome in warm_all(specs, args.jobs, args.check, builtin=args.builtin):
        outcomes.append(outcome)
        if not args.json:
            _show_progress(outcome, len(outcomes), max(len(outcomes), len(specs)))
    seconds = time.monotonic() - start
    counts = Counter(outcome.status for outcome in outcomes)
    if args.json:
        options.print_json({"seconds": seconds, "counts": counts, "variants": list(map(asdict, outcomes))})
    else:
        _report_failures(outcomes)
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        print(f"{summary or 'nothing'} in {seconds:.1f} s; cache: {settings.cache_dir()}")
    return 0 if all(outcome.ok for outcome in outcomes) else 1
