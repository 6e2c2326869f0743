"""Arguments of the copies."""

from torch import Tensor

from . import expect

MAX_UPLOAD_BYTES = 65536


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor, enable_pdl: bool | None) -> None:
    expect.tensor("k", k)
    expect.tensor("k_nope", k_nope, (k.dtype,))
    expect.tensor("k_rope", k_rope, (k.dtype,))
    expect.rank("k_nope", k_nope, (3,), "[tokens, heads, nope_dim]")
    expect.rank("k_rope", k_rope, (3,), "[tokens, 1, rope_dim]")
    tokens, heads, width = k_nope.shape
    expect.shape("k_rope", k_rope, [tokens, 1, k_rope.shape[2]], "k_nope", k_nope)
    expect.shape("k", k, [tokens, heads, width + k_rope.shape[2]], "k_rope and k_nope", k_nope)
    expect.dense_rows(k=k, k_nope=k_nope, k_rope=k_rope)
    expect.pdl(enable_pdl)
    expect.memory({"k": k}, {"k_nope": k_nope, "k_rope": k_rope})


def concat_mla_absorb_q(a: Tensor, b: Tensor, out: Tensor, enable_pdl: bool | None) -> None:
    expect.rows("a", a)
    expect.rows("b", b, (a.dtype,))
    expect.shape("b", b, [*a.shape[:-1], b.shape[-1]], "a", a)
    expect.tensor("out", out, (a.dtype,))
    expect.shape("out", out, [*a.shape[:-1], a.shape[-1] + b.shape[-1]], "b and a", a)
    expect.dense_rows(out=out)
    expect.pdl(enable_pdl)
    expect.memory({"out": out}, {"a": a, "b": b})


def copy_to_gpu_no_ce(input: Tensor, output: Tensor, enable_pdl: bool | None) -> None:
    expect.tensor("input", input)
    expect.tensor("output", output, (input.dtype,))
    if input.device.type != "cpu":
        raise ValueError(f"input must be on the CPU, got {input.device}")
    expect.shape("output", output, input.shape, "input", input)
    for name, value in (("input", input), ("output", output)):
        if not value.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(value.stride())}")
    if (size := input.numel() * input.element_size()) > MAX_UPLOAD_BYTES:
        raise ValueError(f"input must be at most {MAX_UPLOAD_BYTES} bytes, got {size}; use Tensor.copy_ for more")
    expect.pdl(enable_pdl)
    if output.device == input.device:
        expect.memory({"output": output}, {"input": input}, may_be_same=("output", "input"))
