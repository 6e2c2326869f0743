"""Puts the prebuilt host runtime into the wheel. With no C++ compiler the wheel goes without it."""

import importlib
import sys
import sysconfig
import tempfile
import types
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrebuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "jit_kernel")
        # The loader needs no torch, unlike the package's __init__, which this skips.
        sys.modules["jit_kernel"] = package = types.ModuleType("jit_kernel")
        package.__path__ = [str(source)]
        self._scratch = tempfile.TemporaryDirectory()
        folder = (source if version == "editable" else Path(self._scratch.name)) / "prebuilt"
        try:
            if sys.platform != "linux":
                return
            importlib.import_module("jit_kernel.loader.host_runtime").prebuild(folder)
        except importlib.import_module("jit_kernel.errors").JitKernelError as error:
            self.app.display_warning(
                f"The host runtime is not prebuilt, so kernels will need g++ or a prewarmed cache: {error}"
            )
            return
        if version != "editable":
            for file in folder.glob("*/entries/*/*"):
                build_data["force_include"][str(file)] = f"jit_kernel/{file.relative_to(folder.parent)}"
            # It uses only CPython's stable ABI, and links to neither Python nor torch.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
