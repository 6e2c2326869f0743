from pathlib import Path

import pytest
import torch

import jit_kernel as jk
from jit_kernel import settings

from .support import python


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JIT_KERNEL_NO_COMPILE", "maybe"),
        ("JIT_KERNEL_DEBUG", "2"),
        ("JIT_KERNEL_COMPILER", "gcc"),
        *(
            (f"JIT_KERNEL_{which}_TIMEOUT", value)
            for which in ("COMPILE", "LOCK")
            for value in ("soon", "0", "nan", "inf")
        ),
        ("CXX", "'unclosed"),
    ],
)
def test_a_bad_value_names_its_variable(project, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*, got"):
        project.load()


@pytest.mark.parametrize(("xdg", "folder"), [("/x", "/x"), ("", "/home/me/.cache"), ("relative", "/home/me/.cache")])
def test_the_default_cache_folder(monkeypatch, xdg, folder):
    monkeypatch.delenv("JIT_KERNEL_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert settings.cache_dir() == Path(folder, "jit-kernel")


def test_no_compile_names_the_missing_variant(cache, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    with pytest.raises(
        jk.JitKernelError, match=r"activation function=silu dtype=float16 sm_86 is not in the cache.*NO_COMPILE"
    ):
        jk.prewarm("activation", arch=86, where={"function": "silu", "dtype": torch.float16})
    assert not cache.exists()


@pytest.mark.parametrize("debug", ["0", "1"])
def test_debug_logs_every_call(real_device, debug):
    code = f"""if True:
        import sys, torch, jit_kernel as jk
        sys.stderr = sys.stdout
        for _ in range(2):
            jk.silu_and_mul(torch.ones(3, 32, device="{real_device}")[:, :16])"""
    lines = python(code, JIT_KERNEL_DEBUG=debug).splitlines()
    start = f"silu_and_mul(input=Tensor([3, 16], strides=[32, 1], torch.float32, {real_device}"
    assert [line.startswith(start) for line in lines] == [True] * 2 * int(debug)
