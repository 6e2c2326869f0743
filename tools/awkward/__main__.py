"""Compares generated programs with nvcc's builds of them. It needs nvcc, and no GPU."""

import argparse
import logging
import re
import sys
from collections import Counter

from jit_kernel import settings

from .programs import compare

_AT_ONCE = 50


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.awkward", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many programs")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    args = parser.parse_args()
    logging.getLogger("jit_kernel").setLevel(logging.ERROR)
    differences, refusals = 0, Counter[str]()
    first_seeds: dict[str, int] = {}
    for start in range(args.first, args.first + args.count, _AT_ONCE):
        with settings.empty_cache():
            for verdict in compare(range(start, min(start + _AT_ONCE, args.first + args.count))):
                if verdict.refusal:
                    reason = re.sub(r"^.*?error: |_\d+_\d\w*", "", verdict.refusal)[:110]
                    refusals[reason] += 1
                    first_seeds.setdefault(reason, verdict.program.seed)
                if verdict.differs:
                    differences += 1
                    print(f"We give {verdict.ours} and nvcc {verdict.nvccs} for:\n{verdict.program.text}", flush=True)
    print(
        *(
            f"{count:>5} refused, as seed {first_seeds[reason]} is: {reason}"
            for reason, count in refusals.most_common()
        ),
        sep="\n",
    )
    print(f"Of {args.count} programs, {refusals.total()} were left to nvcc and {differences} differed.")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
