"""Downloads real packages' .cu files, builds them as they are, and compares them with nvcc's builds."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jit_kernel.loader.jobs import default_jobs

from . import builds, launches, scanner
from .files import fetch

STEPS = ("build", "scanner", "nvcc", "launch")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.corpus", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are kept; they have their own licences")
    parser.add_argument("only", nargs="*", help="only files whose package or name contains one of these")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all")
    args = parser.parse_args()
    if not (files := [each for each in fetch(args.folder) if any(part in str(each) for part in args.only or [""])]):
        parser.error("no file matches")
    with ProcessPoolExecutor(default_jobs(), multiprocessing.get_context("forkserver")) as pool:
        steps = {
            "build": lambda: builds.time_builds(files),
            "scanner": lambda: scanner.run(files),
            "nvcc": lambda: builds.compare_with_nvcc(files, pool),
            "launch": lambda: launches.run(files, pool),
        }
        failed = [step for step in args.steps if not steps[step]()]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
