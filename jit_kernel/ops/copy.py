"""Bit-exact copies of any dtype."""

from dataclasses import dataclass

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from .machinery import expect, outputs
from .machinery.builtin_kernel import BuiltinKernel
from .machinery.op import Arguments, declare

MAX_UPLOAD_BYTES = 65536

CONCAT = BuiltinKernel("concat", macros=lambda: {"op": "concat_mla"})
UPLOAD = BuiltinKernel("upload", macros=lambda: {"op": "copy_to_gpu_no_ce"})


def _join(out: Tensor, left: Tensor, right: Tensor) -> None:
    out[..., : left.shape[-1]].copy_(left)
    out[..., left.shape[-1] :].copy_(right)


@dataclass
class ConcatK(Arguments):
    k: Tensor
    k_nope: Tensor
    k_rope: Tensor
    enable_pdl: bool | None

    kernel, launcher = CONCAT, "Concat"

    def check(self) -> None:
        k, k_nope, k_rope = self.k, self.k_nope, self.k_rope
        expect.dtype("k_nope", k_nope, k.dtype)
        expect.dtype("k_rope", k_rope, k.dtype)
        expect.rank("k_nope", k_nope, (3,), "[tokens, heads, nope_dim]")
        expect.rank("k_rope", k_rope, (3,), "[tokens, 1, rope_dim]")
        tokens, heads, width = k_nope.shape
        expect.shape("k_rope", k_rope, [tokens, 1, k_rope.shape[2]], "k_nope", k_nope)
        expect.shape("k", k, [tokens, heads, width + k_rope.shape[2]], "k_rope and k_nope", k_nope)

    def compute(self) -> None:
        _join(self.k, self.k_nope, self.k_rope)


@dataclass
class ConcatQ(Arguments):
    out: Tensor
    a: Tensor
    b: Tensor
    enable_pdl: bool | None

    kernel, launcher = CONCAT, "Concat"

    def check(self) -> None:
        a, b = self.a, self.b
        expect.rows("a", a)
        expect.rows("b", b)
        expect.dtype("b", b, a.dtype)
        expect.shape("b", b, [*a.shape[:-1], b.shape[-1]], "a", a)
        expect.dtype("out", self.out, a.dtype)
        expect.shape("out", self.out, [*a.shape[:-1], a.shape[-1] + b.shape[-1]], "b and a", a)

    def compute(self) -> None:
        _join(self.out, self.a, self.b)


@dataclass
class Upload(Arguments):
    input: Tensor
    output: Tensor
    enable_pdl: bool | None

    kernel, launcher, on_cpu = UPLOAD, "Upload", ("input",)

    def check(self) -> None:
        input, output = self.input, self.output
        if input.device.type != "cpu":
            raise ValueError(f"input must be on the CPU, got {input.device}")
        expect.like("output", output, "input", input)
        for name, value in (("input", input), ("output", output)):
            if not value.is_contiguous():
                raise ValueError(f"{name} must be contiguous, got strides {list(value.stride())}")
        if (size := input.numel() * input.element_size()) > MAX_UPLOAD_BYTES:
            raise ValueError(f"input must be at most {MAX_UPLOAD_BYTES} bytes, got {size}; use Tensor.copy_ for more")
        if output.device == input.device:
            expect.memory({"output": output}, {"input": input}, [("output", "input")])
        else:
            expect.memory({"input": input}, {}, [])

    def compute(self) -> None:
        self.output.copy_(self.input)


_concat_k = declare("concat_mla_k(Tensor(a0!) k, Tensor k_nope, Tensor k_rope, bool? enable_pdl)", ConcatK)
_concat_q = declare(
    "concat_mla_absorb_q(Tensor a, Tensor b, Tensor(a2!) out, bool? enable_pdl)", ConcatQ, copies_inputs=True
)
_upload = declare("copy_to_gpu_no_ce(Tensor input, Tensor(a1!) output, bool? enable_pdl)", Upload)


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor, *, enable_pdl: bool | None = None) -> None:
    """Fill `k` `[T, H, n + r]` from `k_nope` `[T, H, n]` and `k_rope` `[T, 1, r]`, repeated over the heads.

    Args:
        k: The result.
        k_nope: Each head's own part.
        k_rope: The part that all heads share.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> k = torch.empty(8, 2, 192, device=device)
        >>> jk.concat_mla_k(k, torch.ones(8, 2, 128, device=device), torch.ones(8, 1, 64, device=device))
    """
    _concat_k[is_dynamo_compiling()](k, k_nope, k_rope, enable_pdl)


def concat_mla_absorb_q(a: Tensor, b: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """Join `a` and `b` on the last dimension.

    Args:
        a: The first part.
        b: The second part, with the same leading dimensions.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> q = jk.concat_mla_absorb_q(torch.ones(8, 2, 512, device=device), torch.ones(8, 2, 64, device=device))
    """
    out = outputs.joined(a, b) if out is None else out
    _concat_q[is_dynamo_compiling()](a, b, out, enable_pdl)
    return out


def copy_to_gpu_no_ce(input: Tensor, output: Tensor, *, enable_pdl: bool | None = None) -> None:
    """Copy a contiguous CPU tensor of up to 64 KiB inside kernel arguments, bypassing the copy engine.

    `input` may be changed or freed on return. A CUDA graph replays the values it had at capture.

    Args:
        input: A contiguous CPU tensor.
        output: On the GPU, with the shape and dtype of `input`.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> jk.copy_to_gpu_no_ce(torch.arange(8), torch.empty(8, dtype=torch.int64, device=device))
    """
    _upload[is_dynamo_compiling()](input, output, enable_pdl)


@probe
def can_use_concat_mla_k() -> None:
    """Says whether `concat_mla_k` and `concat_mla_absorb_q` run on the current GPU.

    Example:
        >>> jk.can_use_concat_mla_k()
    """
    CONCAT.load()


@probe
def can_use_copy_to_gpu_no_ce() -> None:
    """Says whether `copy_to_gpu_no_ce` runs on the current GPU.

    Example:
        >>> jk.can_use_copy_to_gpu_no_ce()
    """
    UPLOAD.load()


can_use_concat_mla_absorb_q = can_use_concat_mla_k
