"""The files that packages.json lists, each with its package's flags and one instance of each of its kernels."""

import io
import json
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jit_kernel as jk

PACKAGES = json.loads(Path(__file__).with_name("packages.json").read_text())
_SOURCES = (".cu", ".cuh", ".h", ".hpp", ".inl", ".cpp")
# torch.utils.cpp_extension passes these, and some packages undefine them again.
_NO_HALF = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


@dataclass(frozen=True)
class File:
    root: Path
    package: str
    name: str

    def __str__(self) -> str:
        return f"{self.package}/{Path(self.name).name}"

    @property
    def path(self) -> Path:
        return self.root / self.package / self.name

    @property
    def kernels(self) -> list[str]:
        return PACKAGES[self.package]["files"][self.name]

    def module(self, compiler: str, source: str | None = None) -> jk.Module:
        """With `source`, that takes the place of the file's text."""
        package = PACKAGES[self.package]
        flags = [] if package["half_operators"] else [f"-D__CUDA_NO_{name}__" for name in _NO_HALF]
        folders = [self.root / self.package / each for each in package["includes"]]
        return jk.Module(
            self.path if source is None else None,
            source=source,
            extra_include_paths=folders if source is None else [self.path.parent, *folders],
            extra_cuda_cflags=["--expt-relaxed-constexpr", *flags, *package["flags"]],
            compiler=compiler,
        )


def _members(archive: bytes, is_wheel: bool) -> Iterator[tuple[str, bytes]]:
    if is_wheel:
        with zipfile.ZipFile(io.BytesIO(archive)) as wheel:
            yield from ((name, wheel.read(name)) for name in wheel.namelist())
    else:
        with tarfile.open(fileobj=io.BytesIO(archive)) as sdist:
            yield from (
                (each.name.partition("/")[2], sdist.extractfile(each).read()) for each in sdist if each.isfile()
            )


def download(package: str, sha256: str, folder: Path) -> None:
    """Unpacks its C++ sources. Nothing of the package is run."""
    from pypi_simple import PyPISimple

    with PyPISimple() as index, tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        offered = index.get_project_page(package).packages
        chosen = next(each for each in offered if each.digests.get("sha256", "").startswith(sha256))
        index.download_package(chosen, archive := Path(staging, "archive"))
        unpacked = Path(staging, "unpacked").resolve()
        for name, content in _members(archive.read_bytes(), chosen.package_type == "wheel"):
            if name.endswith(_SOURCES) and (path := (unpacked / name).resolve()).is_relative_to(unpacked):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        unpacked.rename(folder)


def fetch(root: Path) -> list[File]:
    root.mkdir(parents=True, exist_ok=True)
    for package in PACKAGES:
        if not (root / package).is_dir():
            download(package, PACKAGES[package]["sha256"], root / package)
    return [File(root.resolve(), package, name) for package in PACKAGES for name in PACKAGES[package]["files"]]
