"""The linear layers in a rewritten method. In eager decode the host is the limit, so calls count, not arithmetic."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...ops.decode import matvec
from ...ops.machinery.expect import HALVES
from ...torch_bridge import gpu, torch_internals
from ...torch_bridge.torch_internals import linear_operands
from .. import explain
from . import gates
from .launch import Unfused, recording, run

# Of a weight. A larger one keeps the GPU busy for longer than torch's call takes, which leaves little to gain.
MAX_VALUES = 1 << 26
_NO_LAYER = None, None, None
_NO_OPTIONS = matvec.OP.arguments_from()[matvec.OP.parameters.index("gain") :]


def _is_one_token(x: Any) -> bool:
    if (
        type(x) is not Tensor
        or x.is_nested
        or not 2 <= x.dim() <= 3
        or x.numel() != x.shape[-1]
        or x.dtype not in HALVES
    ):
        return False
    if torch_internals.is_any_autocast_enabled() and torch_internals.autocast_dtype(x) not in (None, x.dtype):
        return False
    # A recorded step fuses its products itself.
    return (x.is_cuda or gpu.index_of(x) is not None) and not (torch_internals.overrides_linear() or recording())


def operands(module: Any) -> tuple[Tensor, Tensor | None]:
    """Its weight and bias, if our kernel takes it."""
    if not (found := linear_operands(module)):
        raise Unfused("a linear layer is no plain nn.Linear, or has a hook")
    weight = found[0]
    if (
        type(weight) is not nn.Parameter
        or weight.numel() > MAX_VALUES
        or not weight.is_contiguous()
        or weight.shape[-1] % 8
    ):
        raise Unfused("a linear layer's weight is wrapped, strided, of an odd width or too large for the batch-1 GEMV")
    return found


def _by_torch(module: Any, x: Any) -> Any:
    found = linear_operands(module)
    # With a `device_map`, the module's own call moves its input.
    return functional.linear(x, *found) if found and "forward" not in vars(module) else module(x)


def _layer(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """A new output, the weight and the bias."""
    weight, bias = operands(module)
    return x.new_empty(1, 1, weight.shape[0]) if x.dim() == 3 else x.new_empty(1, weight.shape[0]), weight, bias


def linear(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if _is_one_token(x):
        try:
            run(matvec.OP, x, *(layer := _layer(module, x)), *_NO_LAYER, *_NO_LAYER, None, *_NO_OPTIONS)
            return layer[0]
        except Unfused as why:
            explain.fell_back(why)
    return _by_torch(module, x)


def qkv(q_layer: Any, k_layer: Any, v_layer: Any, x: Any) -> Any:
    """`q_layer(x), k_layer(x), v_layer(x)`."""
    if not _is_one_token(x):
        return _by_torch(q_layer, x), _by_torch(k_layer, x), _by_torch(v_layer, x)
    try:
        q, k, v = _layer(q_layer, x), _layer(k_layer, x), _layer(v_layer, x)
        run(matvec.OP, x, *q, *k, *v, None, *_NO_OPTIONS)
        return q[0], k[0], v[0]
    except Unfused:
        return linear(q_layer, x), linear(k_layer, x), linear(v_layer, x)


def gated(act: Any, gate: Any, up: Any, x: Any) -> Any:
    """`act(gate(x)) * up(x)`."""
    if not _is_one_token(x):
        return gates.gated(act, _by_torch(gate, x), _by_torch(up, x))
    try:
        layer, function = _layer(gate, x), matvec.GATED_OPS.index(gates.op_for(act).name)
        run(matvec.OP, x, *layer, None, *operands(up), *_NO_LAYER, function, *_NO_OPTIONS)
        return layer[0]
    except Unfused:
        return gates.gated(act, linear(gate, x), linear(up, x))
