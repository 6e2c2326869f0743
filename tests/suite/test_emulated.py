"""What only the emulated device can show, such as which entry points run."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jit_kernel as jk
from jit_kernel.kernels.template import spec_on_device
from jit_kernel.loader import host_runtime
from jit_kernel.loader.resolve import resolve
from jit_kernel.ops.machinery.op import OPS
from jit_kernel.testing.emulation import emulating
from jit_kernel.torch_bridge import gpu, native, torch_internals

from ..watching import Watched
from .harness import NAMES, Call, assert_ends_match, names_op
from .maker import LAYOUTS

every_op = pytest.mark.parametrize("name", NAMES)
KERNELS = {op.kernel.name: op.kernel for op in OPS.values()}
LONG_BATCH_ENTRIES = {"prefill", "two_heads", "by_16"}


def first_variant(kernel):
    return resolve(spec_on_device(kernel._spec("90", kernel.variants()[0]), gpu.EMULATED[0]), load=False)


def suffix(entry, kernel):
    """Of an entry point's name, what follows the op's."""
    ops = {kernel._macros(variant)["op"] for variant in kernel.variants()}
    return min((entry.removeprefix(f"jk_{op}_") for op in ops), key=len)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_every_entry_point_runs_and_is_right(kernel):
    """Long batches too, as on an H100 and as on an H200, whose launchers choose differently."""
    names = [name for name in NAMES if OPS[name].kernel is kernel]
    entries = re.findall(r"\.entry (\w+)", first_variant(kernel).ptx)
    # One random case may be too simple, such as a single head for an entry point that takes two at a time.
    missing = Counter(3 * list({suffix(entry, kernel) for entry in entries} - {"cluster"}))

    def run(step):
        nonlocal missing
        step()
        missing -= Counter([suffix(emulated.symbol, kernel)])

    for seed in range(100):
        name = names[seed % len(names)]
        with emulating(emulated := Watched(index=gpu.EMULATED[seed // len(names) % 2])):
            for layout in LAYOUTS:
                run(Call(name, seed, "cpu", layout).check)
            if kernel.name == "quantize" and "decode" in missing:  # the usual cases are all tiny
                run(Call(name, seed, "cpu", tokens=100).check)
            call = Call(name, seed, "cpu")
            if name != "copy_to_gpu_no_ce" and (seed < len(names) or missing.keys() & LONG_BATCH_ENTRIES):
                times = (2**23 if kernel.name == "fused_qk_norm_rope" else 2**21) // call.size() + 2
                run(lambda call=call, times=times: call.function(**call.repeated(times)))
                assert_ends_match(Call(name, seed, "cpu"), times)
        if not missing and seed >= len(names):
            return
    pytest.fail(f"never launched: {missing}")


def test_each_emulated_device_remembers_the_same_call(monkeypatch):
    def call_on_each():
        for index in gpu.EMULATED:
            with emulating(Watched(index=index)):
                Call("rmsnorm", 0, "cpu").check()

    call_on_each()
    monkeypatch.delattr(native, "refuse_gradients")  # which only a check in Python needs
    call_on_each()


@every_op
def test_the_entry_point_says_which_op_it_is_and_pdl_is_as_asked(name, emulated):
    for enable_pdl in (None, False, True):
        Call(name, 0, "cpu").run(enable_pdl=enable_pdl)
        assert names_op(emulated.symbol, name) and emulated.shape.pdl == (enable_pdl is not False)


def test_a_remembered_call_does_not_outlive_its_emulation():
    call = Call("rmsnorm", 0, "cpu")
    with emulating(emulated := Watched()):
        call.check().check()
    del emulated.symbol
    assert call.check() and not hasattr(emulated, "symbol")


def test_threads_share_an_op(emulated):
    barrier = threading.Barrier(4)

    def work(seed):
        barrier.wait()
        return [Call("rmsnorm", seed + step, "cpu").check() for step in range(6)]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_torch_of_unknown_layout_is_slower_but_right(emulated, caplog):
    functions = resolve(host_runtime.spec(), load=True).module.functions()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_internals, "_THREAD_KEYS_SYMBOL", b"gone")
        native.bind(functions)
    try:
        x, weight = torch.randn(2, 64), torch.ones(64)
        for calls in (1, 2):
            jk.rmsnorm(x, weight, out=x)
            assert x._version == calls
        assert Call("qk_norm_rope", 0, "cpu").check() and not native.is_plain(x) and "take longer" in caplog.text
    finally:
        native.bind(functions)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_the_next_kernel_is_released_early_only_on_a_condition(kernel):
    """That condition is `enable_pdl`. The upload never does it, since attention reads lengths before its own wait."""
    condition = r"bra [^;]*;[^;]*(?:griddepcontrol.wait;[^;]*)?"
    releases = re.findall(rf"({condition})?griddepcontrol.launch_dependents", first_variant(kernel).ptx)
    assert all(releases) and bool(releases) == (kernel.name != "upload")
