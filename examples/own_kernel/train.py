"""Training through a kernel: the snake activation `x + sin(a * x)^2 / a`, with a backward pass for `x` and `a`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import jit_kernel as jk
from jit_kernel import testing

SNAKE = jk.Module(
    source=r"""
template <class T>
__global__ void forward(const T* x, const T* a, T* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + sin(*a * x[i]) * sin(*a * x[i]) / *a;
}

template <class T>
__global__ void backward(const T* grad, const T* x, const T* a, T* x_grad, T* a_grad, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const T once = sin(*a * x[i]), twice = sin(2 * *a * x[i]);
  x_grad[i] = grad[i] * (1 + twice);
  a_grad[i] = grad[i] * (x[i] * twice - once * once / *a) / *a;
}
"""
)


def launch(name: str, *tensors: Tensor) -> None:
    count = tensors[0].numel()
    SNAKE.kernel(name)[-(-count // 256), 256](*(each.contiguous() for each in tensors), count)


# The backward pass is an op too, so that torch.compile can trace through the whole step.
@jk.register_custom_op(op_name="example::snake_backward", fake_impl=lambda grad, x, a: x.new_empty(2, *x.shape))
def snake_backward(grad: Tensor, x: Tensor, a: Tensor) -> Tensor:
    both = x.new_empty(2, *x.shape)
    launch("backward", grad, x, a, *both)
    return both


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x_grad, a_grads = snake_backward(grad, *ctx.saved_tensors)
    return x_grad, a_grads.sum()


@jk.register_custom_op(
    op_name="example::snake",
    fake_impl=lambda x, a: x.new_empty(x.shape),
    backward=backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
def snake(x: Tensor, a: Tensor) -> Tensor:
    launch("forward", x, a, out := x.new_empty(x.shape))
    return out


def loss(x: Tensor, a: Tensor) -> Tensor:
    return (snake(x, a) - (x + (1.5 * x).sin() ** 2 / 1.5)).square().mean()


def fit(loss: Any, device: str) -> float:
    """Finds the `a` of the target, which is 1.5."""
    x, a = torch.linspace(-2, 2, 500, device=device), torch.ones((), device=device, requires_grad=True)
    optimizer = torch.optim.SGD([a], lr=1)
    for _ in range(20):
        optimizer.zero_grad()
        loss(x, a).backward()
        optimizer.step()
    return a.item()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with contextlib.nullcontext() if device == "cuda" else testing.emulate():
        inputs = [(0.5 + torch.rand(shape, dtype=torch.float64, device=device)).requires_grad_() for shape in (5, ())]
        assert torch.autograd.gradcheck(snake, inputs)
        for step in (loss, torch.compile(loss, fullgraph=True)):
            assert abs(fit(step, device) - 1.5) < 1e-3
    print("ran the kernel" if device == "cuda" else "emulated the kernel")
