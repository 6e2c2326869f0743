"""Whatever is done to a model before or after `patch`, it gives the stock result."""

import copy
import gc
import io
import logging
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import jit_kernel as jk
from jit_kernel.ops.machinery.builtin_kernel import BuiltinKernel
from jit_kernel.patching.steps import norms, products

transformers = pytest.importorskip("transformers", reason="needs transformers")

from .tiny import assert_close, error, language_model, pair, shaken, tokens  # noqa: E402


def each(model, suffix):
    return [module for name, module in model.named_modules() if name.endswith(suffix)]


def lora(model):
    peft = pytest.importorskip("peft", reason="needs peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["k_norm"])
    model = peft.get_peft_model(model, config).eval()
    for norm in each(model, "k_norm.modules_to_save.default"):
        norm.weight.mul_(2)
    return model


def merged_lora(model):
    return lora(model).merge_and_unload()


def hooks(suffix):
    def change(model):
        for module in each(model, suffix):
            module.register_forward_hook(lambda module, args, output: output.flip(-1))

    return change


def pre_hooks(model):
    for module in each(model, "norm"):
        module.register_forward_pre_hook(lambda module, args: args[0] + args[0].shape[1] / 8)


def one_half_of_the_angles(model):
    def edit(module, args, output):
        output[0][..., :32] = 1

    model.model.rotary_emb.register_forward_hook(edit)


def angles_edited_in_place(model):
    def edit(module, args, kwargs):
        kwargs["position_embeddings"][1][..., 32:].neg_()

    model.model.layers[1].register_forward_pre_hook(edit, with_kwargs=True)


def angles_edited_through_data(model):
    def edit(module, args, output):
        output[0].data.mul_(0.5), output[1].data[..., :9].neg_()

    model.model.rotary_emb.register_forward_hook(edit)


def new_weights(model):
    model.load_state_dict(language_model().state_dict())


def new_parameters(model):
    model.load_state_dict(language_model().state_dict(), assign=True)


def other_modules(model):
    layer = model.model.layers[0]
    layer.mlp.act_fn, layer.self_attn.q_norm = nn.ReLU(), nn.Identity()
    layer.post_attention_layernorm = shaken(nn.LayerNorm(128)).half()


class _NegatedSiLU(nn.SiLU):
    def __call__(self, x):
        return -super().__call__(x)


def another_call_method(model):
    model.model.layers[0].mlp.act_fn = _NegatedSiLU()


def other_eps(model):
    for norm in each(model, "k_norm") + each(model, "layernorm"):
        norm.variance_epsilon = 5.0


def replaced_forward(model, suffix="norm"):
    for module in each(model, suffix):
        module.forward = lambda x, inner=module.forward: inner(x).roll(1, -1)


def parametrized(model):
    for norm in each(model, "norm"):
        parametrize.register_parametrization(norm, "weight", nn.Sigmoid())


def float32_final_norm(model):
    model.model.norm.float()
    model.lm_head.float()


class _Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 7
        self.weight = nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight * self.scale).to(x.dtype).T


def quantised(model):
    for parent in each(model, "mlp") + each(model, "self_attn"):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Int8Linear(child))


def shallow_copy_of_a_layer(model):
    twin = copy.copy(model.model.layers[0].self_attn)
    twin.layer_idx, twin.scaling = 1, 1.0
    model.model.layers[1].self_attn = twin


def to_float32(model):
    model.float()


def to_bfloat16(model):
    model.bfloat16()


CHANGES = {
    **{f"hooks on {suffix}": hooks(suffix) for suffix in ("q_norm", "layernorm", "act_fn", "k_proj", "mlp")},
    **{
        change.__name__: change
        for change in (
            lora, merged_lora, pre_hooks, one_half_of_the_angles, angles_edited_in_place, new_weights, new_parameters,
            other_modules, other_eps, replaced_forward, parametrized, float32_final_norm, quantised,
            angles_edited_through_data, another_call_method, shallow_copy_of_a_layer, to_float32, to_bfloat16,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_takes_effect(change, when, calls):
    def changed(model):
        torch.manual_seed(1)
        return change(model) or model

    stock = language_model()
    patched, untouched = copy.deepcopy(stock), stock(tokens()).logits
    if when == "after":
        jk.patch(patched)
        patched(tokens())
    patched = changed(patched)
    if when == "before":
        jk.patch(patched)
    calls.clear()
    stock = changed(stock)
    with torch.inference_mode():  # in which tensors do not count their writes
        wanted, got = stock(tokens()).logits, patched(tokens()).logits
    assert got.dtype == wanted.dtype and calls
    assert_close(*(logits.half() if change is float32_final_norm else logits for logits in (got, wanted)))
    assert wanted.dtype != untouched.dtype or error(wanted, untouched) > 0.03, "the change must be one that shows"


@pytest.mark.parametrize("when", ["before", "after"])
def test_offloaded_layers(when, calls):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    model = language_model()
    wanted = model(tokens()).logits
    steps = [lambda: accelerate.cpu_offload(model, "cpu"), lambda: jk.patch(model)]
    for step in steps if when == "before" else steps[::-1]:
        step()
    assert model.model.norm.weight.is_meta
    assert_close(model(tokens()).logits, wanted)
    assert calls["rmsnorm"] == 9
    accelerate.hooks.remove_hook_from_submodules(model)
    jk.unpatch(model)
    assert torch.equal(model(tokens()).logits, wanted)


def test_a_device_map_keeps_the_fusions_and_its_hooks_still_move_inputs(emulated):
    hooks = pytest.importorskip("accelerate.hooks", reason="needs accelerate")
    stock, model = pair(language_model("qwen3").bfloat16())
    given, counts = tokens(1, 1), []
    for is_mapped in (False, True):
        if is_mapped:
            places = {"model.layers.0": "cpu", "model.layers.1": "cpu", "lm_head": "cpu", "": "cpu"}
            hooks.attach_align_device_hook_on_blocks(model, places, offload=dict.fromkeys(places, False))
            assert "forward" in vars(model.model.layers[1].mlp.up_proj)
        with jk.explain() as seen, torch.no_grad():
            assert_close(model(given).logits, stock(given).logits)
        counts.append((seen.ran, seen.stock))
    assert counts[0] == counts[1] and counts[0][0]["matvec"]
    with jk.explain() as seen:
        model.generate(given, max_new_tokens=2, do_sample=False)
    assert not seen.graph_steps and "device_map" in str(seen)
    elsewhere = hooks.add_hook_to_module(nn.Linear(8, 8, dtype=torch.bfloat16), hooks.AlignDevicesHook("meta"))
    with torch.no_grad():
        assert products.linear(elsewhere, torch.ones(1, 8, dtype=torch.bfloat16)).is_meta


def test_what_a_hook_keeps_is_not_overwritten():
    model, kept = language_model("gemma3_text"), []
    jk.patch(model)
    for module in each(model, "_proj") + each(model, "mlp") + each(model, "embed_tokens"):
        module.register_forward_hook(lambda module, args, out: kept.extend((x, x.clone()) for x in (args[0], out)))
    model(tokens())
    assert len(kept) > 30 and all(torch.equal(*both) for both in kept)


def test_a_global_hook_sees_every_module():
    def called(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
            model(tokens())
        return sorted(seen)

    assert called((both := pair(language_model()))[0]) == called(both[1])


@pytest.mark.parametrize("target", ["Qwen3RMSNorm.forward", "Qwen3MLP.forward", "apply_rotary_pos_emb"])
def test_the_library_is_changed_afterwards(target, monkeypatch):
    stock, patched = pair(language_model())
    patched(tokens())
    other = (lambda q, k, *_: (q, k)) if "rotary" in target else (lambda self, x: x.tanh())
    monkeypatch.setattr(f"transformers.models.qwen3.modeling_qwen3.{target}", other)
    assert_close(patched(tokens()).logits, stock(tokens()).logits)


def past_position_8(inner, seen):
    """Wrappers of RoPE that no short trial tells from the stock one."""

    def by_slices(q, k, cos, sin):
        q, k = inner(q, k, cos, sin)
        q[:, :, 8:] *= 3
        return q, k

    def by_length(q, k, cos, sin):
        return inner(3 * q if q.shape[2] > 8 else q, k, cos, sin)

    def by_a_flat_view(q, k, cos, sin):
        (q := q.contiguous()).flatten(2)[..., 8 * 64 :] *= 3
        return inner(q, k, cos, sin)

    def by_a_ramp(q, k, cos, sin):
        return inner(q * (1 + 2 * (torch.arange(q.shape[2]) >= 8))[:, None], k, cos, sin)

    def counting(q, k, cos, sin):
        seen.append(1)
        return inner(q, k, cos, sin)

    return [by_slices, by_length, by_a_flat_view, by_a_ramp, counting]


@pytest.mark.parametrize("which", range(5))
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wrapper_around_rope_is_called(which, when, monkeypatch):
    from transformers.models.llama import modeling_llama as library

    stock, seen = language_model("llama"), []
    patched = copy.deepcopy(stock)
    if when == "after":
        jk.patch(patched), patched(tokens())
    monkeypatch.setattr(library, "apply_rotary_pos_emb", past_position_8(plain_rope, seen)[which])
    jk.patch(patched)
    assert_close(patched(tokens()).logits, stock(tokens()).logits)
    assert len(seen) == 4 * (which == 4)


def plain_rope(q, k, cos, sin):
    def turn(x):
        return x * cos[:, None] + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin[:, None]

    return turn(q), turn(k)


@pytest.mark.parametrize(
    "target",
    ["transformers.models.qwen3.modeling_qwen3.rotate_half", "torch.rsqrt", "torch.nn.functional.silu"],
)
def test_a_function_that_the_library_calls_is_replaced_afterwards(target, monkeypatch):
    stock, patched = pair(language_model())
    before = patched(tokens()).logits
    monkeypatch.setattr(target, lambda x, inplace=False: x.cos())
    assert_close(after := patched(tokens()).logits, stock(tokens()).logits)
    assert error(after, before) > 0.03


@pytest.mark.parametrize("part", ["model.norm", "model.layers.0.mlp.act_fn", "model.layers.0.mlp"])
def test_what_is_set_on_a_patched_modules_class_is_set_on_the_stock_one(part, calls):
    stock, patched = pair(language_model())
    kind, before = type(patched.get_submodule(part)), stock(tokens()).logits
    inner = kind.forward
    with mock.patch.object(kind, "forward", lambda self, x: inner(self, x).roll(1, -1)):
        assert_close(patched(tokens()).logits, changed := stock(tokens()).logits)
    calls.clear()
    assert error(changed, before) > 0.03 and torch.equal(stock(tokens()).logits, before)
    assert_close(patched(tokens()).logits, before)
    assert calls["rmsnorm"] == 3 and calls["silu_and_mul"] == 2


def test_a_patched_class_equals_the_stock_one():
    stock, patched = (type(model.model.norm) for model in pair(language_model()))
    assert patched == stock == patched and patched in {stock} and patched != nn.LayerNorm


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_a_patched_norm_can_be_scripted():
    stock, patched = pair(shaken(nn.Sequential(nn.LayerNorm(8))))
    assert torch.equal(torch.jit.script(patched)(torch.eye(8)), stock(torch.eye(8)))


def test_a_function_mode_sees_the_stock_steps_but_a_default_device_changes_nothing(calls):
    class OtherSilu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0].tanh() if function is nn.functional.silu else function(*args, **kwargs or {})

    stock, patched = pair(language_model())
    with OtherSilu():
        assert torch.equal(patched(tokens()).logits, stock(tokens()).logits) and not calls
    with torch.device("cpu"):
        patched(tokens())
    assert calls["silu_and_mul"] == 2


def test_a_copy_is_patched_and_has_weights_of_its_own(calls):
    stock, patched = pair(language_model())
    twin = copy.deepcopy(patched)
    shaken(patched)
    assert_close(twin(tokens()).logits, stock(tokens()).logits)
    assert calls["model_rope"] == 2


def test_saved_files_are_those_of_the_stock_model(tmp_path):
    stock, patched = pair(language_model())
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    assert all(
        file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes() for file in (tmp_path / "stock").iterdir()
    )
    torch.save(patched, file := io.BytesIO())
    assert b"jit_kernel" not in file.getvalue()
    for loaded in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), pickle.loads(pickle.dumps(patched))):
        assert torch.equal(loaded(tokens()).logits, stock(tokens()).logits)


def test_unpatch_and_patching_twice(calls):
    stock, patched = pair(language_model())
    classes = [type(module) for module in patched.modules()]
    assert jk.patch(patched).replaced and [type(module) for module in patched.modules()] == classes
    for _ in range(2):
        jk.unpatch(patched)
    assert [type(module) for module in patched.modules()] == [type(module) for module in stock.modules()]
    assert torch.equal(patched(tokens()).logits, stock(tokens()).logits) and not calls


def test_patch_draws_no_random_numbers_and_keeps_nothing_alive():
    model, state = language_model(hidden_size=72), torch.get_rng_state()
    jk.patch(model)
    model(tokens())
    assert torch.equal(torch.get_rng_state(), state)
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].input_layernorm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_come_from_the_stock_code(checkpointing, calls):
    models, passes = pair(language_model(dtype=torch.float32)), []
    for model in models:
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        if checkpointing:
            model.train().gradient_checkpointing_enable()
        with torch.enable_grad():
            model(tokens(), labels=tokens()).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(*(model.parameters() for model in models), strict=True))
    assert len(passes) == 2 + 2 * checkpointing and not calls


def test_autocast_and_a_function_transform_get_the_stock_code(calls):
    stock, patched = pair(language_model(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(patched(tokens()).logits, stock(tokens()).logits)
    x = torch.randn(3, 4, 128)
    assert torch.equal(*(torch.vmap(model.model.norm)(x) for model in (patched, stock)))
    assert not calls


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_compile_and_export(name, real_device):
    stock, patched = (model.to(real_device) for model in pair(language_model(name)))
    ids = tokens().to(real_device)
    torch._dynamo.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="inductor" if real_device == "cuda" else "eager")
    assert_close(compiled(ids, use_cache=False).logits, stock(ids).logits)
    assert "jit_kernel." not in torch.export.export(patched, (ids,), {"use_cache": False}).graph_module.code


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_padding(attention, cache, calls):
    models, mask = pair(language_model()), torch.ones(3, 9, dtype=torch.long)
    mask[0, :4] = mask[2, :1] = 0
    options = dict(
        max_new_tokens=4, min_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    results = []
    for model in models:
        model.set_attn_implementation(attention)
        with torch.inference_mode():
            results.append(model.generate(tokens(3, 9), attention_mask=mask, cache_implementation=cache, **options))
    assert_close(*(torch.stack(result.logits).half() for result in results[::-1]))
    assert calls["model_rope"] == 8


def test_hidden_states_and_attentions_are_still_recorded():
    stock, patched = pair(language_model(attn_implementation="eager"))
    wanted, got = (model(tokens(), output_hidden_states=True, output_attentions=True) for model in (stock, patched))
    assert len(got.attentions) == 2
    for both in zip(got.hidden_states + got.attentions, wanted.hidden_states + wanted.attentions, strict=True):
        assert_close(*both)


@pytest.mark.parametrize("head_dim", [16, 72])
def test_a_head_size_that_we_lack(head_dim, calls):
    stock, patched = pair(language_model(head_dim=head_dim))
    assert_close(patched(tokens()).logits, stock(tokens()).logits)
    assert calls["apply_rotary_emb"] == 4 and not calls["model_rope"]


def test_float64_gets_the_stock_code(calls):
    stock, patched = pair(language_model(dtype=torch.float64))
    assert torch.equal(patched(tokens()).logits, stock(tokens()).logits) and not calls


def test_kernels_that_cannot_be_had(kernel_device, calls, monkeypatch, caplog):
    attempts = []

    def fail(*args):
        attempts.append(args)
        raise jk.CompileError("no luck")

    stock, patched = (
        model.to(kernel_device) for model in pair(language_model(hidden_size=88, intermediate_size=40, head_dim=96))
    )
    monkeypatch.setattr(BuiltinKernel, "launcher", fail)
    with caplog.at_level(logging.WARNING, "jit_kernel"):
        for _ in range(2):
            assert torch.equal(*(model(tokens().to(kernel_device)).logits for model in (patched, stock)))
    assert calls.keys() <= {"attention without cuDNN"}
    assert len(attempts) == caplog.text.count("the stock code runs instead of") > 0


def test_a_version_that_we_do_not_know(monkeypatch, calls, caplog):
    monkeypatch.setattr("transformers.__version__", "6.0.0.dev0")
    report = jk.patch(model := language_model())
    model(tokens())
    assert not report.replaced and not calls and "transformers 6.0.0.dev0 is not a version" in str(report)
    assert "left alone" in caplog.text


def test_the_report():
    model = language_model(hidden_act="relu")
    model.model.norm.forward = lambda x: x
    report = jk.patch(model)
    assert report.replaced["model.layers.1.self_attn"] == "QK norm + RoPE"
    assert isinstance(report, jk.PatchReport) and "6 x Qwen3RMSNorm: rmsnorm, in its parent's fusion" in str(report)
    assert "2 x Qwen3MLP: no gated activation, since ReLU is an unsupported activation" in str(report)
    assert report.left["model.norm"] == "another library has replaced its forward"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_that_cannot_be_read_are_passed_over():
    model = language_model()
    model.empty = type("Empty", (nn.Module,), {})()
    if hasattr(torch.jit, "script"):
        model.lm_head = torch.jit.script(model.lm_head)
    assert not jk.patch(model).left and model(tokens()).logits.isfinite().all()


def test_something_that_is_no_model():
    for function in (jk.patch, jk.unpatch):
        with pytest.raises(TypeError, match=r"expected a torch module.* got str"):
            function("Qwen/Qwen3-0.6B")


@pytest.mark.gpu
def test_torchs_own_norms_are_left_to_it_unless_ours_gain(calls, monkeypatch):
    monkeypatch.setattr(norms, "TORCHS_NORMS", (torch.nn.LayerNorm,))
    monkeypatch.setattr(norms, "LEAST_FOR_TORCHS_NORM", 1024)
    norm = torch.nn.LayerNorm(256, device="cuda")
    assert jk.patch(norm).left == {"": norms.SOONER_BY_TORCH}
    jk.patch(norm.cpu())
    for rows, launches in ((3, 0), (4, 1)):
        x = torch.randn(rows, 256, device="cuda")
        torch.testing.assert_close(norm.cuda()(x), torch.nn.functional.layer_norm(x, (256,)))
        assert calls["layernorm"] == launches
