"""A patched model's linear layers run our kernel for one token, unless something would notice."""

import pkgutil
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

pytest.importorskip("transformers", reason="needs transformers")

from .test_uses import each, hooks, lora, merged_lora, new_parameters, new_weights, quantised, replaced_forward
from .tiny import assert_close, error, language_model, pair, tokens


def decode(model, batch=1):
    """The logits of one token after others."""
    ids = tokens(batch, 6).to(model.device)
    cache = {key: value for key, value in model(ids[:, :-1]).items() if key != "logits"}  # its name has changed
    return model(ids[:, -1:], **cache).logits


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_a_layer_takes_four_launches_and_no_activation(name, kernel_device, calls):
    stock, patched = (model.to(kernel_device) for model in pair(language_model(name)))
    for _ in range(2):  # the second pass is native
        calls.clear()
        assert_close(decode(patched), decode(stock))
    assert calls["matvec"] == 2 * 4 and calls["silu_and_mul"] + calls["gelu_tanh_and_mul"] == 2  # those of the prompt


def test_a_batch_and_float32_are_left_to_torch(kernel_device, calls):
    stock, patched = (model.to(kernel_device) for model in pair(language_model()))
    assert_close(decode(patched, 2), decode(stock, 2))
    assert_close(decode(patched.float()), decode(stock.float()))
    assert not calls["matvec"]


def linears(model):
    return each(model, "_proj")


def pre_hooks(model):
    for layer in linears(model):
        layer.register_forward_pre_hook(lambda module, args: args[0].flip(-1))


def replaced_linear_forward(model):
    replaced_forward(model, "_proj")


def biases_as_attributes(model):
    for layer in linears(model):
        del layer.bias
        layer.bias = torch.randn(layer.out_features).to(layer.weight)


def shadowed_weights(model):
    for layer in linears(model):
        vars(layer)["weight"] = layer.weight.flip(0)


def biases_that_broadcast(model):
    for layer in linears(model):
        layer.bias = nn.Parameter(layer.weight.new_ones(1))


def weights_in_columns(model):
    for layer in linears(model):
        layer.weight = nn.Parameter(-layer.weight.T.contiguous().T)


def parametrized(model):
    for layer in linears(model):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softshrink(0.05))


class _Rolled(nn.Linear):
    def forward(self, x):
        return super().forward(x).roll(1, -1)


def subclassed(model):
    for layer in linears(model):
        layer.__class__ = _Rolled


def another_activation(model):
    for mlp in each(model, "mlp"):
        mlp.act_fn = nn.Tanh()


HOOKED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "act_fn")
CHANGES = {
    **{f"hooks on {suffix}": hooks(suffix) for suffix in HOOKED},
    **{
        change.__name__: change
        for change in (
            lora, merged_lora, new_weights, new_parameters, quantised, pre_hooks, replaced_linear_forward,
            biases_as_attributes, biases_that_broadcast, weights_in_columns, parametrized, subclassed,
            shadowed_weights, another_activation,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect(change, kernel_device, calls):
    def changed(model):
        torch.manual_seed(1)
        return (change(model) or model).to(kernel_device)

    models = [model.to(kernel_device) for model in pair(language_model())]
    before = decode(models[1])
    assert calls["matvec"]
    wanted, got = (decode(changed(model)) for model in models)
    assert_close(got, wanted)
    assert error(wanted, before) > 0.03, "the change must be one that shows"


class _RollsProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.roll(1, -1) if function is nn.functional.linear else result


@pytest.mark.parametrize(
    "target", ["torch.nn.Linear.forward", "torch.nn.functional.linear", "torch.nn.Linear.__call__"]
)
def test_torch_is_changed_afterwards(target, kernel_device, monkeypatch):
    stock, patched = (model.to(kernel_device) for model in pair(language_model()))
    decode(patched)
    original = pkgutil.resolve_name(target)
    monkeypatch.setattr(target, lambda *args: original(*args).roll(1, -1))
    assert_close(decode(patched), decode(stock))


def test_a_layer_that_was_compiled_runs_compiled():
    patched = pair(language_model())[1]
    with mock.patch("torch.compile", lambda function, **_: mock.Mock(wraps=function)):
        (layer := linears(patched)[0]).compile()
    decode(patched)
    assert layer._compiled_call_impl.call_count == 2


def test_a_function_mode_sees_every_product(kernel_device):
    stock, patched = (model.to(kernel_device) for model in pair(language_model()))
    with _RollsProducts():
        assert_close(decode(patched), decode(stock))
