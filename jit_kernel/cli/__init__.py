"""The `jit-kernel` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import JitKernelError
from . import cache, demo, doctor, listing, prewarm


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="jit-kernel",
        description="Build, inspect and try the CUDA kernels of jit-kernel.",
        epilog="Exit status: 0 on success, 1 if something failed or is missing, 2 for bad arguments or settings.",
    )
    parser.add_argument("--version", action="version", version=f"jit-kernel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (prewarm, listing, doctor, cache, demo):
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (JitKernelError, OSError, ValueError) as error:
        print(f"jit-kernel: {error}", file=sys.stderr)
        return 2 if isinstance(error, (ValueError, FileNotFoundError)) else 1
