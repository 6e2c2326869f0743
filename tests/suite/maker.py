"""Random arguments in several memory layouts, with guard bytes around them."""

import math
import random

import torch

LAYOUTS = ("dense", "sliced", "odd", "permuted")
GUARD = 0x7F  # a huge value or NaN in every dtype, so reading one shows too


class Tokens(int):
    """Marks the dimension along which rows are independent."""


def bits(tensor):
    """The same view as integers, which every device can copy and compare."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def identical(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a).cpu(), bits(b).cpu())


class Maker:
    """Shapes and values depend on the seed alone; `layout` only decides where they lie."""

    def __init__(self, seed, device, layout="dense", *, tokens=None, dtype=None, arena=None):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.device, self.layout = device, layout
        drawn = self.pick(1, 2, 3, 7, 19)
        self.tokens = Tokens(drawn if tokens is None else tokens)
        self.token_dims = {}
        self._dtype, self._arena, self._placed = dtype, arena, []

    def pick(self, *choices):
        return self.random.choice(choices)

    def dtype(self, *choices):
        drawn = self.pick(*choices)
        return self._dtype or drawn

    def normal(self, shape, dtype, *, mean=0.0, std=1.0):
        return self.place((torch.randn(shape, generator=self.generator) * std + mean).to(dtype), shape)

    def indices(self, shape, low, high):
        return self.index(torch.randint(low, high, shape, generator=self.generator), shape)

    def index(self, values, shape):
        return self.place(values.reshape(shape).to(self.pick(torch.int32, torch.int64)), shape, any_stride=True)

    def raw(self, shape, dtype, **options):
        data = torch.randint(256, (math.prod(shape) * dtype.itemsize,), generator=self.generator, dtype=torch.uint8)
        return self.place(data.view(dtype).reshape(shape), shape, **options)

    def place(self, values, shape, *, any_stride=False, contiguous=False, device=None):
        pad, offset = {"dense": (0, 0), "sliced": (16, 16), "odd": (1, 1), "permuted": (0, 16)}[self.layout]
        order = list(range(len(shape)))
        if self.layout == "permuted" and not contiguous:
            order[:-1] = order[-2::-1]
        strides, extent = [0] * len(shape), 2 if any_stride and pad else 1
        for dim in reversed(order):
            strides[dim] = extent
            extent *= max(shape[dim], 1) + (0 if contiguous else pad if dim == len(shape) - 1 else min(pad, 1))
        host = torch.full(((extent + 2 * offset) * values.element_size(),), GUARD, dtype=torch.uint8)
        bits(host.view(values.dtype)).as_strided(shape, strides, offset).copy_(bits(values))
        if self._arena is None or device:
            buffer = host.to(device or self.device)
        else:
            buffer = self._arena[: len(host)].copy_(host)
            self._arena = self._arena[math.ceil(len(host) / 256) * 256 :]
        typed = buffer.view(values.dtype)
        tensor = typed.as_strided(shape, strides, typed.storage_offset() + offset)
        self._placed.append((buffer, host.clone(), tensor, offset))
        self.token_dims.update({id(tensor): dim for dim, size in enumerate(shape) if isinstance(size, Tokens)})
        return tensor

    def shape_of(self, tensor):
        """With its token dimension marked."""
        return [
            Tokens(size) if dim == self.token_dims.get(id(tensor)) else size for dim, size in enumerate(tensor.shape)
        ]

    def unchanged_except(self, written=()):
        """Whether every guard byte, and every tensor not in `written`, is as it was made."""
        for buffer, before, tensor, offset in self._placed:
            now, expected = buffer.cpu().clone(), before.clone()
            if any(tensor is other for other in written):
                for data in (now, expected):
                    bits(data.view(tensor.dtype)).as_strided(tensor.shape, tensor.stride(), offset).zero_()
            if not torch.equal(now, expected):
                return False
        return True
