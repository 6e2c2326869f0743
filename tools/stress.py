"""Processes load modules and cubins while they are killed and their cache is damaged and pruned, all at random.

Fails on a hang, a signal that it did not send, an error or a wrong result.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.store import Cache

_VARIANTS, _LOADS_PER_WORKER, _HANG_S = 6, 8, 120
_SOURCE = """
#include <tvm/ffi/c_api.h>
static const volatile char spread[1 << 16] = {1};  // so that a library cut short has pages to miss
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = ANSWER + spread[sizeof spread - 1];
  return 0;
}
"""
_KERNEL = "__global__ void stress(int* out) { *out = 7000 + JIT_SIZE; }"


def _work(source: Path, seed: int, loads: object) -> None:
    rng, modules = random.Random(seed), {}
    for _ in range(_LOADS_PER_WORKER):
        answer = rng.randrange(_VARIANTS)
        if rng.random() < 0.5:
            modules[answer] = jk.load_jit("stress", cpp_files=[source], extra_cflags=[f"-DANSWER={answer}"])
        else:  # a cubin, whose code says which variant it is
            kernel = jk.Kernel("stress", source=_KERNEL, axes={"size": range(_VARIANTS)})
            if f", {7000 + answer};" not in kernel.load(arch=90, size=answer).ptx:
                sys.exit("wrong cubin")
        time.sleep(rng.random() / 50)
        if any(module.answer() != wanted for wanted, module in modules.items()):
            sys.exit("wrong result")
        loads.value += 1


def _damage(store: Cache, rng: random.Random, how: str) -> bool:
    with contextlib.suppress(OSError, IndexError, ValueError):  # nothing there, or pruned meanwhile
        file = rng.choice(sorted(rng.choice(store.entries()).iterdir()))
        at = rng.randrange(file.stat().st_size)
        if how == "delete":
            file.unlink()
        elif how == "truncate":
            os.truncate(file, rng.choice([0, at]))
        else:
            with file.open("r+b") as opened:
                byte = os.pread(opened.fileno(), 1, at)[0]
                os.pwrite(opened.fileno(), bytes([byte ^ 1 << rng.randrange(8)]), at)
        return True
    return False


def stress(folder: Path, faults: int, workers: int, seed: int) -> list[str]:
    """Returns what went wrong."""
    rng, context = random.Random(seed), multiprocessing.get_context("fork")
    store, source = Cache(folder / "cache"), folder / "answer.cc"
    os.environ["JIT_KERNEL_CACHE_DIR"] = str(store.root)
    source.write_text(_SOURCE)
    running: dict[multiprocessing.Process, float] = {}
    loads, done, problems = context.RawValue("q"), Counter[str](), []
    while running or (done.total() < faults and not problems):
        for worker, deadline in list(running.items()):
            if worker.exitcode is not None or time.monotonic() > deadline:
                if worker.exitcode != 0:
                    problems.append("a worker hung" if worker.is_alive() else f"a worker ended with {worker.exitcode}")
                worker.kill()
                del running[worker]
        time.sleep(rng.random() / 10)
        if done.total() >= faults or problems:
            continue
        while len(running) < workers:
            (worker := context.Process(target=_work, args=(source, rng.getrandbits(32), loads))).start()
            running[worker] = time.monotonic() + _HANG_S
        [fault] = rng.choices(["kill", "truncate", "flip", "delete", "prune", "wipe"], [20, 20, 20, 20, 18, 2])
        if fault == "kill":
            (victim := rng.choice(list(running))).kill()
            victim.join()
            del running[victim]
        elif fault == "prune":
            upkeep.prune(store, max_bytes=rng.choice([None, 0, 200_000]))
        elif fault == "wipe":
            shutil.rmtree(store.root, ignore_errors=True)
        elif not _damage(store, rng, fault):
            continue
        done[fault] += 1
    print(f"{done.total()} faults {dict(done)}; about {loads.value} loads; {len(problems)} problems")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.stress", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("jit_kernel").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        problems = stress(Path(folder), args.faults, args.workers, args.seed)
    print(*problems, sep="\n", end="")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
