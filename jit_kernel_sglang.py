"""The entry point of jit-kernel's plugin for SGLang.

SGLang loads every installed plugin, so this stands outside the package, whose import would load torch.
"""

import os


def register() -> None:
    if "jit_kernel" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        from jit_kernel.sglang import plugin

        plugin.register()
