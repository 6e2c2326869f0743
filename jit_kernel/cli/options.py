"""Options that several commands share."""

import argparse
import contextlib
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..prewarming.selection import kernels_named

Commands = Any  # argparse has no public name for what add_subparsers returns


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int], *, json: bool = True
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary[0].upper() + summary[1:] + "."
    )
    parser.set_defaults(run=run)
    if json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def add_selection(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="kernels or ops (default: all)")
    parser.add_argument("--arch", **several, help="architectures such as 80 90 (default: those of the visible GPUs)")
    parser.add_argument("--head-dim", **several, metavar="N", help="only these head sizes")
    parser.add_argument("--dtype", **several, help="only these of bfloat16, float16 and float32")
    parser.add_argument("--where", **several, metavar="AXIS=VALUE[,VALUE]", help="only these values of any axis")
    parser.add_argument("--model", metavar="PATH", help="only what this config.json or model folder needs")
    parser.add_argument(
        "--import",
        **several,
        dest="imports",
        metavar="MODULE",
        help="Python modules or .py files that declare your own kernels",
    )


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keeps what an imported file prints, from Python or from C, out of the command's own output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _import(name: str) -> None:
    # As `python FILE` and `python -m MODULE` would search.
    sys.path.insert(0, str(Path(name).absolute().parent if name.endswith(".py") else Path.cwd()))
    with _printing_to_stderr():
        if name.endswith(".py"):
            runpy.run_path(str(Path(name).absolute()), run_name=Path(name).stem)
        else:
            importlib.import_module(name)


def import_kernels(args: argparse.Namespace) -> None:
    """Run `--import`, and give back the kernels' names that an option with several values has swallowed."""
    for name in args.imports:
        try:
            _import(name)
        except (Exception, SystemExit) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name and kernels_named(name)):
                raise ValueError(f"--import {name}: {type(error).__name__}: {error}") from None
            args.kernels.append(name)
    for values in (args.arch, args.head_dim, args.dtype, args.where):
        args.kernels += filter(kernels_named, values)
        values[:] = (value for value in values if not kernels_named(value))


def filters(args: argparse.Namespace) -> dict[str, list[str]]:
    where = {axis: list(values) for axis, values in (("head_dim", args.head_dim), ("dtype", args.dtype)) if values}
    for condition in args.where:
        axis, equals, values = condition.partition("=")
        if not equals:
            raise ValueError(f"--where takes AXIS=VALUE[,VALUE], got {condition!r}")
        where.setdefault(axis, []).extend(values.split(","))
    return where
