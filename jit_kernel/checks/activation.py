"""Arguments of the activations."""

from torch import Tensor

from . import expect


def _output(input: Tensor, out: Tensor, width: int, enable_pdl: bool | None) -> None:
    expect.tensor("out", out, (input.dtype,))
    expect.shape("out", out, [*input.shape[:-1], width], "input", input)
    expect.dense_rows(out=out)
    expect.pdl(enable_pdl)
    expect.memory({"out": out}, {"input": input}, may_be_same=("out", "input"))


def gated(input: Tensor, out: Tensor, enable_pdl: bool | None) -> None:
    expect.rows("input", input, expect.FLOATS)
    if input.shape[-1] % 2:
        raise ValueError(f"input must have an even last dimension, gates then values, got {list(input.shape)}")
    _output(input, out, input.shape[-1] // 2, enable_pdl)


def plain(input: Tensor, out: Tensor, enable_pdl: bool | None) -> None:
    expect.rows("input", input, expect.FLOATS)
    _output(input, out, input.shape[-1], enable_pdl)
