"""The one table of dtypes: how DLPack numbers each, and how each family of C++ code spells it."""

from typing import NamedTuple


class Dtype(NamedTuple):
    name: str  # as torch has it
    code: int  # DLPack's
    bits: int
    cuda: str  # the type that ordinary CUDA code computes with
    storage: str = ""  # a type that needs no header, for code that a C++ launcher shares
    torch: str = ""  # given only where torch or CUTLASS has a class of its own
    cutlass: str = ""
    header: str = ""  # device/half_types.cuh declares `cuda` if JIT_KERNEL_USES_<header> is defined

    @property
    def is_complex(self) -> bool:
        return self.name.startswith("complex")

    @property
    def classes(self) -> list[str]:
        """The C++ classes that hold one such number. A built-in type has none."""
        return [self.cuda, self.torch, *filter(None, (self.cutlass, self.storage))] if self.torch else []


_ROWS = (
    Dtype("bfloat16", 4, 16, "__nv_bfloat16", "jk::bf16", "c10::BFloat16", "cutlass::bfloat16_t", "BF16"),
    Dtype("float16", 2, 16, "__half", "jk::f16", "c10::Half", "cutlass::half_t", "FP16"),
    Dtype("float32", 2, 32, "float", "float"),
    Dtype("float64", 2, 64, "double", "double"),
    Dtype("float8_e4m3fn", 10, 8, "__nv_fp8_e4m3", "jk::e4m3", "c10::Float8_e4m3fn", "cutlass::float_e4m3_t", "FP8"),
    Dtype("float8_e5m2", 12, 8, "__nv_fp8_e5m2", "", "c10::Float8_e5m2", "cutlass::float_e5m2_t", "FP8"),
    Dtype("bool", 6, 8, "bool", "bool"),
    Dtype("int8", 0, 8, "int8_t", "signed char"),
    Dtype("int16", 0, 16, "int16_t", "short"),
    Dtype("int32", 0, 32, "int32_t", "int"),
    Dtype("int64", 0, 64, "int64_t", "long long"),
    Dtype("uint8", 1, 8, "uint8_t", "unsigned char"),
    Dtype("uint16", 1, 16, "uint16_t", "unsigned short"),
    Dtype("uint32", 1, 32, "uint32_t", "unsigned int"),
    Dtype("uint64", 1, 64, "uint64_t", "unsigned long long"),
    Dtype("complex64", 5, 64, "float2", torch="c10::complex<float>"),
    Dtype("complex128", 5, 128, "double2", torch="c10::complex<double>"),
)
DTYPES = {dtype.name: dtype for dtype in _ROWS}


def dtype_named_by(code: int, bits: int) -> str | None:
    """Returns the name of the dtype that has these DLPack numbers."""
    return next((dtype.name for dtype in _ROWS if (dtype.code, dtype.bits) == (code, bits)), None)


def header_macros(names: list[str]) -> list[str]:
    """Returns the macros that make device/half_types.cuh declare CUDA's types for these dtypes."""
    headers = {DTYPES[name].header for name in names if name in DTYPES}
    return sorted(f"JIT_KERNEL_USES_{header}" for header in headers if header)
