"""The `jit-kernel` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import JitKernelError
from . import cache, demo, doctor, inspect, listing, options, prewarm, wrap


def _fail(words: Sequence[str], message: str, status: int) -> int:
    print(f"jit-kernel: {message}", file=sys.stderr)
    if "--json" in words:
        options.print_json({"error": message, "status": status})
    return status


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            self.print_usage(sys.stderr)
            sys.exit(_fail(words, message, 2))

    parser = Parser(
        prog="jit-kernel",
        description="Build, inspect and try the CUDA kernels of jit-kernel.",
        epilog="Exit status: 0 on success, 1 if something failed or is missing, 2 for bad arguments or settings.",
    )
    parser.add_argument("--version", action="version", version=f"jit-kernel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (prewarm, wrap, listing, inspect, doctor, cache, demo):
        command.register(commands)
    args = parser.parse_args(words)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _fail(words, "interrupted", 130)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (JitKernelError, OSError, ValueError) as error:
        return _fail(words, str(error), 2 if isinstance(error, (ValueError, FileNotFoundError)) else 1)
