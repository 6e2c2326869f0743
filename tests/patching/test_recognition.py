"""Code that only looks like what we have is left alone, or still gives its own result."""

import functools
import importlib
import traceback

import pytest
import torch
from torch import nn

import jit_kernel as jk
from jit_kernel.patching.rewrite import Unreadable, rewrite
from jit_kernel.patching.rules import Rule


class Norm(nn.Module):
    """An RMSNorm, followed by `finish`."""

    def __init__(self, finish=None):
        super().__init__()
        self.weight, self.eps, self.finish = nn.Parameter(torch.rand(16) + 0.5), 1e-5, finish

    def forward(self, x):
        y = x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (y.to(x.dtype) * self.weight) if self.finish is None else self.finish(self, x, y)


LOOKALIKES = {
    "eps outside the root": lambda m, x, y: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
    "a clamp on the input": lambda m, x, y: torch.where(x.abs() > 500, 0, y).to(x.dtype) * m.weight,
    "a weight that is never negative": lambda m, x, y: y.to(x.dtype) * m.weight.abs(),
    "a float32 result": lambda m, x, y: y * m.weight.float(),
    "in place": lambda m, x, y: x.copy_(y * m.weight),
    "channels first in a picture": lambda m, x, y: (y if x.dim() < 4 else -y).to(x.dtype) * m.weight,
    "a slightly other scale": lambda m, x, y: (y * 1.0001).to(x.dtype) * m.weight,
    "keeps a record": lambda m, x, y: setattr(m, "peak", x.abs().max().item()) or y.to(x.dtype) * m.weight,
    "another way for long inputs": lambda m, x, y: (y if x.shape[0] < 999 else -y).to(x.dtype) * m.weight,
    "another way on a GPU": lambda m, x, y: (y if x.device.type == "cpu" else -y).to(x.dtype) * m.weight,
    "another way in float16": lambda m, x, y: (-y if x.dtype == torch.float16 else y).to(x.dtype) * m.weight,
    "another way for huge values": lambda m, x, y: (y if float(x.sum()) < 1e20 else -y).to(x.dtype) * m.weight,
    "a clamp that no trial reaches": lambda m, x, y: y.clamp(max=100).to(x.dtype) * m.weight,
    "asks torch's state": lambda m, x, y: (-y if torch.is_anomaly_enabled() else y).to(x.dtype) * m.weight,
    "prints": lambda m, x, y: print() or y.to(x.dtype) * m.weight,
    "fails": lambda m, x, y: 1 / 0,
}


@pytest.mark.parametrize("finish", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_norm_is_left(finish):
    for plain in (None, lambda m, x, y: y.to(x.dtype) * m.weight):
        assert jk.patch(Norm(plain)).replaced == {"": "rmsnorm"}
    assert jk.patch(Norm(finish)).left == {"": "unsupported norm"}


def test_a_norm_that_changes_its_ways_later(calls):
    jk.patch(norm := Norm())
    before = norm(x := torch.randn(3, 16))
    norm.finish = lambda m, x, y: -y * m.weight
    torch.testing.assert_close(norm(x), -before)
    assert calls["rmsnorm"] == 1


OFFSET, OFFSETS, OFFSET_TENSOR = 0.0, {"value": 0.0}, torch.zeros(())


def offset():
    return OFFSET


class Settings:
    offset = 0.0


@pytest.mark.parametrize("source", ["closure", "global", "helper", "dict", "tensor", "class"])
def test_a_value_from_elsewhere_that_is_zero_at_first(source, monkeypatch):
    held = 0.0
    finish = {
        "closure": lambda m, x, y: y.to(x.dtype) * m.weight + held,
        "global": lambda m, x, y: y.to(x.dtype) * m.weight + OFFSET,
        "helper": lambda m, x, y: y.to(x.dtype) * m.weight + offset(),
        "dict": lambda m, x, y: y.to(x.dtype) * m.weight + OFFSETS["value"],
        "tensor": lambda m, x, y: y.to(x.dtype) * m.weight + OFFSET_TENSOR,
        "class": lambda m, x, y: y.to(x.dtype) * m.weight + Settings.offset,
    }[source]
    jk.patch(norm := Norm())
    norm.finish, x = finish, torch.randn(3, 16)
    before, held = norm(x), 1.0
    monkeypatch.setitem(globals(), "OFFSET", 1.0), monkeypatch.setitem(OFFSETS, "value", 1.0)
    monkeypatch.setattr(OFFSET_TENSOR, "data", torch.ones(())), monkeypatch.setattr(Settings, "offset", 1.0)
    torch.testing.assert_close(norm(x), before + 1)


class Scaled(nn.Module):
    """Each subclass reads `_gain` by a way that its forward does not show."""

    def __init__(self, gain):
        super().__init__()
        self.eps, self._gain = 1e-5, gain

    def forward(self, x, eps):
        return nn.functional.rms_norm(x, x.shape[-1:], None, eps) * self._gain


class NormBySuper(Scaled):
    def forward(self, x):
        return super().forward(x, self.eps)


class NormByHelper(Scaled):
    def forward(self, x):
        return Scaled.forward(self, x, self.eps)


class NormByProperty(Scaled):
    gain = property(lambda self: self._gain)

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:], None, self.eps) * self.gain


@pytest.mark.parametrize("kind", [NormBySuper, NormByHelper, NormByProperty])
def test_an_attribute_that_is_read_out_of_sight_counts(kind, calls):
    norms, x = nn.ModuleList([kind(1), kind(2)]), torch.randn(3, 16)
    wanted = [norm(x) for norm in norms]
    report = jk.patch(norms)
    torch.testing.assert_close([norm(x) for norm in norms], wanted)
    norms[0]._gain = 2
    torch.testing.assert_close(norms[0](x), wanted[1])
    assert report.replaced == {"0": "rmsnorm"} and calls["rmsnorm"] == 1


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = 1

    def swish(self, x):
        return x * torch.sigmoid(self.slope * x)

    def forward(self, gate, up):
        return self.act_fn(gate) * up


@pytest.mark.parametrize("hide", [lambda f: f, lambda f: lambda x: f(x), functools.partial])
def test_an_activation_whose_state_changes_out_of_sight(hide, calls):
    mlp, (gate, up) = GatedMLP(), torch.randn(2, 3, 16)
    mlp.act_fn = nn.functional.silu
    jk.patch(mlp)
    mlp(gate, up)
    mlp.act_fn = hide(mlp.swish)
    for mlp.slope in (1, 2):
        torch.testing.assert_close(mlp(gate, up), mlp.swish(gate) * up)
    assert calls == {"silu_and_mul": 1}


@pytest.mark.parametrize("make", [Norm, lambda: nn.LayerNorm(16), lambda: nn.RMSNorm(16, 1e-3, False)])
def test_a_norm_gives_the_stock_strides_and_errors(make, calls):
    norm, x = make(), torch.randn(2, 3, 5, 16).transpose(1, 2)
    wanted = norm(x)
    jk.patch(norm)
    torch.testing.assert_close(norm(x), wanted, check_stride=True)
    with pytest.raises(RuntimeError):
        norm(x[..., :8])
    assert calls.total() == 1


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


class Steps:
    __offset = 100

    def plain(self, a, b, scale=3):
        total = a + b
        result = total * scale
        return result + self.__offset

    def reads_a_step(self, a, b):
        total = a + b
        result = total * 3
        return result + total

    def adds_to_a_step(self, a, b):
        total = a + b
        result = total * 3
        total += 1
        return result

    def keeps_a_step(self, a, b):
        later = lambda: total  # noqa: E731
        total = a + b
        result = total * 3
        return result + later()

    def depends_on_a_step(self, a, b):
        total = a + b
        result = total * (total + 1)
        return result

    def in_a_loop(self, a, b):
        total = 0
        for _ in range(2):
            a = a + total
            total = a + b
            result = total * 3
        return result


class MoreSteps(Steps):
    @doubled
    def plain(self, a, b):
        total = a + b
        result = total * super().plain(0, 0)
        return result + len(MoreSteps.__name__)


RULES = [Rule("fused", "T = A + B\nR = T * FACTOR", "R = helper(A, B, FACTOR)")]


def test_the_rest_of_a_method_stays_its_own():
    seen = []
    helpers = {"helper": lambda *args: seen.append(args) or (args[0] + args[1]) * args[2]}
    for owner in (Steps(), MoreSteps()):
        assert rewrite(type(owner).plain, RULES, helpers).function(owner, 1, 2) == owner.plain(1, 2)
    assert seen == [(1, 2, 3), (1, 2, 100)] and not any("helper" in name for name in globals())


@pytest.mark.parametrize("name", ["reads_a_step", "adds_to_a_step", "keeps_a_step", "depends_on_a_step", "in_a_loop"])
def test_lines_whose_steps_are_needed_are_not_replaced(name):
    assert rewrite(getattr(Steps, name), RULES, {"helper": None}) is None


def apply_rope(q):
    return q


class Turns:
    def by_a_global(self, q):
        return apply_rope(q)

    def by_a_method(self, q):
        apply_rope = self.by_a_global
        return apply_rope(q)


def test_only_a_global_function_counts_as_a_rope():
    rules = [Rule("RoPE", "ROPE(Q)", "-Q")]
    assert rewrite(Turns.by_a_global, rules, {}).function(Turns(), 1) == -1
    assert rewrite(Turns.by_a_method, rules, {}) is None


def test_a_traceback_shows_the_stock_line():
    with pytest.raises(ZeroDivisionError) as caught:
        rewrite(Steps.plain, RULES, {"helper": lambda *_: 1 / 0}).function(Steps(), 1, 2)
    assert "total = a + b" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def test_source_that_is_missing_or_was_edited(tmp_path, monkeypatch):
    source = "class Steps:\n    def plain(self, a, b):\n        t = a + b\n        r = t * 3\n        return r\n"
    exec(source, scope := {})
    with pytest.raises(Unreadable, match="cannot be read"):
        rewrite(scope["Steps"].plain, RULES, {})
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_steps.py").write_text(source)
    method = importlib.import_module("edited_steps").Steps.plain
    (tmp_path / "edited_steps.py").write_text(source.replace("3", "44"))
    with pytest.raises(Unreadable, match="not the code that runs"):
        rewrite(method, RULES, {})
