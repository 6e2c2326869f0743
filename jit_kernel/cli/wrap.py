"""`jit-kernel wrap`."""

import argparse
import signal
import subprocess
import sys

from .. import settings
from ..packages.toolkit import stand_in_toolkit
from . import options

# A wheel that needs jit-kernel must not serve a later plain install.
_WITHOUT_WHEEL_CACHE = {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}


def register(commands: options.Commands) -> None:
    parser = commands.add_parser("wrap", help="run a command, such as pip, with a stand-in for nvcc")
    parser.description = (
        "Runs a command so that the CUDA files which it builds compile each kernel at its first launch."
    )
    parser.epilog = "Example: jit-kernel wrap pip install flash-attn --no-build-isolation"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(run=run)


def _wait_for(command: list[str]) -> int:
    """The toolkit must outlast the command, and be removed however that ends. A terminal sends Ctrl-C to both."""
    with subprocess.Popen(command) as child:
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
        }
        status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("wrap needs a command, as in `jit-kernel wrap pip install .`")
    with stand_in_toolkit() as toolkit:
        # Many packages build their CUDA files only if they see a GPU or FORCE_CUDA.
        forced = {"FORCE_CUDA": settings.variable("FORCE_CUDA") or "1"}
        with settings.overridden(**toolkit.variables(), **_WITHOUT_WHEEL_CACHE, **forced):
            status = _wait_for(command)
        print(toolkit.summary(), file=sys.stderr)
    return status
