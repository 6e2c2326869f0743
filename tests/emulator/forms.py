"""Every form of instruction that the emulator has, as kernels that apply it to edge values and random ones."""

import functools
import itertools
import re
from typing import NamedTuple

import numpy as np
import torch

import jit_kernel as jk

THREADS, BLOCK = 2048, 128
MODES = ("rn", "rz", "rm", "rp")
INTS = ("s16", "u16", "s32", "u32", "s64", "u64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")


class Form(NamedTuple):
    """The code reads a, b, c and e, and writes d. It may use 16 bytes of its own at [global] and at [shared]."""

    code: str
    result: str
    operands: tuple[str, ...]  # each a key of `tables()`
    ulps: int = 0  # that an approximate result may be off by
    absolute: float = 0
    any_nan: bool = False  # where PTX does not say which NaN results


def plain(opcode, result, *operands, **options):
    return Form(f"{opcode} {', '.join('dabce'[: len(operands) + 1])};", result, operands, **options)


def integer_forms():
    for t in INTS:
        yield from (plain(f"{op}.{t}", t, t, t) for op in ("add", "sub", "mul.lo", "mul.hi", "min", "max"))
        yield from (plain(f"{op}.{t}", t, t, t, t) for op in ("mad.lo", "mad.hi", "sad"))
        yield from (plain(f"{op}.{t}", t, t, f"divisor{t[1:]}") for op in ("div", "rem"))
        yield plain(f"shr.{t}", t, t, "count")
        yield from (plain(f"setp.{test}.{t}", "pred", t, t) for test in ("eq", "ne", "lt", "le", "gt", "ge"))
        yield from (plain(f"{op}.{t}", t, t) for op in ("abs", "neg") if t[0] == "s")
        if t[1:] != "64":
            wide = f"{t[0]}{2 * int(t[1:])}"
            yield from (plain(f"mul.wide.{t}", wide, t, t), plain(f"mad.wide.{t}", wide, t, t, wide))
        if t[1:] != "16":
            yield from (plain(f"bfind{how}.{t}", "u32", t) for how in ("", ".shiftamt"))
            yield plain(f"bfe.{t}", t, t, "count", "count")
            for first, second in itertools.product(("add.cc", "sub.cc"), ("addc", "subc")):
                yield Form(f"{first}.{t} d, a, b; {second}.cc.{t} d, c, e; {second}.{t} d, d, 0;", t, (t,) * 4)
            yield Form(f"mad.lo.cc.{t} d, a, b, c; madc.hi.{t} d, a, b, e;", t, (t,) * 4)
    for t in ("s32", "u32"):
        yield from (plain(f"mul24.{part}.{t}", t, t, t) for part in ("lo", "hi"))
        yield from (
            plain(f"mad24.lo.{t}", t, t, t, t),
            *(plain(f"szext.{m}.{t}", t, t, "count") for m in ("clamp", "wrap")),
        )
        for op, other in itertools.product(("dp4a", "dp2a.lo", "dp2a.hi"), ("s32", "u32")):
            yield plain(f"{op}.{t}.{other}", t, t, t, t)
    yield from (plain(f"{op}.s32", "s32", "s32", "s32") for op in ("add.sat", "sub.sat", "min.relu", "max.relu"))
    yield plain("mad.hi.sat.s32", *["s32"] * 4)
    yield from (plain(f"{op}.{t}", *["u32"] * 3) for op in ("add", "min", "max") for t in ("s16x2", "u16x2"))
    yield from (plain(f"setp.{test}.u32", "pred", "u32", "u32") for test in ("lo", "ls", "hi", "hs"))


def bit_forms():
    for bits in (16, 32, 64):
        t, b = f"u{bits}", f"b{bits}"
        yield from (plain(f"{op}.{b}", t, t, t) for op in ("and", "or", "xor"))
        yield from (plain(f"not.{b}", t, t), plain(f"cnot.{b}", t, t), plain(f"shl.{b}", t, t, "count"))
        yield from (plain(f"selp.{b}", t, t, t, "pred"), plain(f"slct.{b}.s32", t, t, t, "s32"))
        if bits > 16:
            yield from (plain(f"popc.{b}", "u32", t), plain(f"clz.{b}", "u32", t), plain(f"brev.{b}", t, t))
            yield plain(f"bfi.{b}", t, t, t, "count", "count")
            yield Form(f".reg .b{bits // 2} x, y; mov.{b} {{x, y}}, a; mov.{b} d, {{y, x}};", t, (t,))
    yield from (plain(f"slct{ftz}.b32.f32", "u32", "u32", "u32", "f32") for ftz in ("", ".ftz"))
    yield from (plain("not.pred", "pred", "pred"), *(plain(f"{op}.pred", *["pred"] * 3) for op in ("and", "or", "xor")))
    yield from (
        Form(f"lop3.b32 d, a, b, c, {table};", "u32", ("u32",) * 3) for table in (0xEA, 0x96, 1, "(0xf0 & 0xcc) | 0xaa")
    )
    for side, mode in itertools.product("lr", ("clamp", "wrap")):
        yield plain(f"shf.{side}.{mode}.b32", "u32", "u32", "u32", "count")
    yield from (plain(f"bmsk.{mode}.b32", "u32", "count", "count") for mode in ("clamp", "wrap"))
    yield from (
        plain(f"prmt.b32{mode}", *["u32"] * 4) for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")
    )
    yield Form("and.b32 b, b, 31; rem.s32 c, c, 5; fns.b32 d, a, b, c;", "u32", ("u32", "u32", "s32"))


def float_forms():
    arity = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "div": 2, "rcp": 1, "sqrt": 1}
    for (op, count), mode in itertools.product(arity.items(), MODES):
        limits = ("", ".ftz", ".sat") if op in ("add", "sub", "mul", "fma") else ("", ".ftz")
        yield from (plain(f"{op}.{mode}{how}.f32", *["f32"] * (count + 1)) for how in limits)
        yield plain(f"{op}.{mode}.f64", *["f64"] * (count + 1), any_nan=True)
    for ftz in ("", ".ftz"):
        for op, ulps in (("rcp", 1), ("sqrt", 2), ("rsqrt", 2), ("ex2", 2)):
            yield plain(f"{op}.approx{ftz}.f32", "f32", "f32", ulps=ulps)
        yield plain(f"lg2.approx{ftz}.f32", "f32", "f32", ulps=4, absolute=2**-22)
        yield from (plain(f"{op}.approx{ftz}.f32", "f32", "angle", absolute=2**-20.5) for op in ("sin", "cos"))
        yield from (plain(f"div.{how}{ftz}.f32", *["f32"] * 3, ulps=2) for how in ("approx", "full"))
    yield plain("tanh.approx.f32", "f32", "f32", ulps=2**13)
    yield from (plain(f"{op}.approx.ftz.f64", "f64", "f64", ulps=2**34, any_nan=True) for op in ("rcp", "rsqrt"))
    for t in ("f32", "f64"):
        yield plain(f"copysign.{t}", t, t, t)
        kinds = ("finite", "infinite", "number", "notanumber", "normal", "subnormal")
        yield from (plain(f"testp.{kind}.{t}", "pred", t) for kind in kinds)
    for t in HALVES:
        flushing = (".ftz", ".sat") if t[0] == "f" else ()
        for op in ("add", "sub", "mul", "fma"):
            yield from (plain(f"{op}.rn{how}.{t}", *[t] * (arity[op] + 1)) for how in ("", *flushing))
        yield plain(f"fma.rn.relu.{t}", *[t] * 4)
        yield plain(f"tanh.approx.{t}", t, t, ulps=2, absolute=2**-10 if t[0] == "f" else 2**-7)
        yield plain(f"ex2.approx{'.ftz' * (t[0] == 'b')}.{t}", t, t, ulps=2)
    for t in ("f32", "f64", *HALVES):
        flushing = ("", ".ftz") if t in ("f32", "f16", "f16x2") else ("",)
        for ftz in flushing:
            yield from (plain(f"{op}{ftz}.{t}", t, t, any_nan=True) for op in ("abs", "neg"))
        for op, how in itertools.product(
            ("min", "max"), (*flushing, *((".NaN", ".xorsign.abs") if t != "f64" else ()))
        ):
            yield plain(f"{op}{how}.{t}", t, t, t, any_nan=t == "f64")


def comparison_forms():
    tests = ("eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan")
    for test in tests:
        yield from (
            plain(f"setp.{test}.{t}", "pred", t[-3:] if "ftz" in t else t, t[-3:] if "ftz" in t else t)
            for t in ("f32", "ftz.f32", "f64", "f16", "bf16")
        )
    for t in ("f16x2", "bf16x2"):
        yield Form(f".reg .pred p, q; setp.lt.{t} p|q, a, b; selp.u32 d, 1, 0, p; @q add.u32 d, d, 2;", "u32", (t, t))
        yield from (plain(f"set.le.{t}.{t}", t, t, t), plain(f"set.gtu.u32.{t}", "u32", t, t))
    for logic in ("and", "or", "xor"):
        code = f".reg .pred p, q; setp.lt.{logic}.s32 p|q, a, b, !c; selp.u32 d, 1, 0, p; @q add.u32 d, d, 2;"
        yield Form(code, "u32", ("s32", "s32", "pred"))
    for result, t in (("u32", "f32"), ("f32", "s32"), ("s32", "f64"), ("f16", "f16"), ("bf16", "bf16"), ("f16", "f32")):
        yield plain(f"set.ge.{result}.{t}", result, t, t)


def conversion_forms():
    for to, source in itertools.permutations(("s8", "u8", *INTS), 2):
        yield plain(f"cvt.{to}.{source}", to, source)
        if int(to[1:]) - (to[0] == "s") < int(source[1:]) - (source[0] == "s") or (to[0], source[0]) == ("u", "s"):
            yield plain(f"cvt.sat.{to}.{source}", to, source)
    for mode in MODES:
        for t, whole in itertools.product(("f16", "bf16", "f32", "f64"), INTS):
            yield from (plain(f"cvt.{mode}.{t}.{whole}", t, whole), plain(f"cvt.{mode}i.{whole}.{t}", whole, t))
        yield from (plain(f"cvt.{mode}i.{t}.{t}", t, t, any_nan=t == "f64") for t in ("f16", "bf16", "f32", "f64"))
        yield from (plain(f"cvt.{mode}i.{whole}.f32", whole, "f32") for whole in ("s8", "u8"))
        yield from (plain(f"cvt.{mode}i.ftz.{t}.f32", t, "f32") for t in ("s32", "f32"))
        yield from (plain(f"cvt.{mode}.{to}.f32", to, "f32") for to in ("f16", "bf16"))
        yield from (
            plain(f"cvt.{mode}.{to}.f64", to.removeprefix("ftz."), "f64", any_nan=True)
            for to in ("f16", "bf16", "f32", "ftz.f32")
        )
    for to, source in (("f32", "f16"), ("f32", "bf16"), ("f64", "f16"), ("f64", "bf16"), ("f64", "f32")):
        yield plain(f"cvt.{to}.{source}", to, source, any_nan=True)
    yield from (plain("cvt.ftz.f64.f32", "f64", "f32", any_nan=True), plain("cvt.sat.f32.f32", "f32", "f32"))
    yield from (plain("cvt.rn.bf16.f16", "bf16", "f16"), plain("cvt.rn.f16.bf16", "f16", "bf16"))
    for t, mode, how in itertools.product(HALVES, ("rn", "rz"), ("", ".relu", ".satfinite")):
        yield plain(f"cvt.{mode}{how}.{t}.f32", t, *["f32"] * (1 + t.endswith("x2")))
    yield from (plain(f"cvt.{mode}.tf32.f32", "f32", "f32", any_nan=True) for mode in ("rna", "rn", "rz"))
    for t in ("e4m3x2", "e5m2x2"):
        yield from (plain(f"cvt.rn.satfinite{relu}.{t}.f32", "u16", "f32", "f32") for relu in ("", ".relu"))
        yield from (plain(f"cvt.rn.satfinite.{t}.f16x2", "u16", "f16x2"), plain(f"cvt.rn.f16x2.{t}", "f16x2", "u16"))


def memory_forms():
    for space in ("global", "shared"):
        at = f"[{space}_address]"
        for t in ("s8", "u8", "s16", "u16", "s32", "u32"):
            yield Form(
                (
                    f"st.{space}.b64 {at}, a; st.{space}.{t} {at}, b; "
                    f"ld.{space}.{t} d, [{space}_address+4]; ld.{space}.{t} b, {at}; add.u64 d, d, b;"
                ),
                "u64",
                ("u64", "u64"),
            )
        yield Form(
            (
                f"st.{space}.v4.b32 {at}, {{a, b, c, e}}; "
                f"ld.{space}.v2.b32 {{c, d}}, [{space}_address+8]; sub.u32 d, d, c;"
            ),
            "u32",
            ("u32",) * 4,
        )
        kinds = {
            "add": ("u32", "s32", "u64", "f32", "f64", *(f"noftz.{t}" for t in HALVES)),
            **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
            **dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")),
            **dict.fromkeys(("inc", "dec"), ("u32",)),
            "cas": ("b16", "b32", "b64"),
        }
        for op, name in ((op, name) for op, names in kinds.items() for name in names):
            t = re.sub(r"^b(?=\d)", "u", name.removeprefix("noftz."))
            raw, more = f"b{bits_of(t)}", ", c" * (op == "cas")
            start, options = f"st.{space}.{raw} {at}, a;", {"any_nan": t == "f64"}
            if t.endswith("x2"):  # ptxas 13.0 adds a wrong half in shared memory if b was cut from 64 bits
                start = f"st.volatile.{space}.b32 {at}, b; ld.volatile.{space}.b32 b, {at}; {start}"
            yield Form(f"{start} atom.{space}.{op}.{name} d, {at}, b{more};", t, (t,) * 3, **options)
            update = (
                f"red.{space}.{op}.{name} {at}, b"
                if op not in ("cas", "exch")
                else f"atom.{space}.{op}.{name} d, {at}, b{more}"
            )
            yield Form(f"{start} {update}; ld.{space}.{raw} d, {at};", t, (t,) * 3, **options)
    for size, kept in ((4, 4), (8, 3), (16, 16), (16, 0)):
        copy = f"cp.async.ca.shared.global [shared_address], [global_address], {size}, {kept}; cp.async.wait_all;"
        stores = "st.global.v2.b64 [global_address], {a, b}; st.shared.v2.b64 [shared_address], {b, a}; membar.gl;"
        yield Form(f"{stores} {copy} ld.shared.b64 d, [shared_address];", "u64", ("u64", "u64"))


def warp_forms():
    for mode, limits in itertools.product(("up", "down", "bfly", "idx"), (0x1F, 0, 0x181F, 0x1000, 0x1C05)):
        yield Form(
            f".reg .pred p; shfl.sync.{mode}.b32 d|p, a, b, {limits}, -1; @p not.b32 d, d;", "u32", ("u32", "count")
        )
    halves = ".reg .b32 m; mov.b32 m, %%laneid; and.b32 m, m, 16; shl.b32 m, 0xffff, m;"
    for mask, start in (("-1", ""), ("m", halves)):
        yield from (
            Form(f"{start} vote.sync.{mode}.pred d, a, {mask};", "pred", ("rare",)) for mode in ("all", "any", "uni")
        )
        yield Form(f"{start} vote.sync.ballot.b32 d, !a, {mask};", "u32", ("pred",))
        for op in ("add.s32", "min.s32", "max.s32", "min.u32", "max.u32", "and.b32", "or.b32", "xor.b32"):
            yield Form(f"{start} redux.sync.{op} d, a, {mask};", "u32", ("u32",))
        for mode, bits in itertools.product(("any", "all"), (32, 64)):
            yield Form(
                f"{start} shr.u{bits} a, a, {bits - 1}; match.{mode}.sync.b{bits} d, a, {mask};", "u32", (f"u{bits}",)
            )
    for name in (
        "laneid",
        "lanemask_eq",
        "lanemask_lt",
        "lanemask_le",
        "lanemask_gt",
        "lanemask_ge",
        "ntid.x",
        "nctaid.x",
    ):
        yield Form(f"mov.b32 d, %%{name};", "u32", ())
    yield from (Form(f"bar.red.{op}.pred d, 0, a;", "pred", ("rare",)) for op in ("and", "or"))
    yield Form(".reg .pred p; elect.sync d|p, -1; @p add.u32 d, d, 100;", "u32", ())
    yield Form("bar.red.popc.u32 d, 0, a;", "u32", ("pred",))


def _registers(count, names="abce"):
    return "{" + ", ".join(itertools.islice(itertools.cycle(names), count)) + "}"


def _folded(count):
    """Declares the results r0 and so on, and mixes them into d afterwards."""
    mix = "".join(f"mad.lo.u32 d, d, 31, r{index};" for index in range(count))
    return ".reg .b32 r<8>;", "{" + ", ".join(f"r{index}" for index in range(count)) + "}", f"mov.b32 d, 0; {mix}"


def matrix_forms():
    """With small whole numbers, whose sums are exact in any order."""
    shapes = [
        ("m16n8k8", "f16", 2, 1),
        ("m16n8k16", "f16", 4, 2),
        ("m16n8k8", "bf16", 2, 1),
        ("m16n8k16", "bf16", 4, 2),
    ]
    shapes += [
        ("m16n8k4", "tf32", 2, 1),
        ("m16n8k8", "tf32", 4, 2),
        ("m16n8k32", "e4m3", 4, 2),
        ("m16n8k32", "e5m2", 4, 2),
    ]
    shapes += [(shape, t, a, a // 2) for t in ("s8", "u8") for shape, a in (("m16n8k16", 2), ("m16n8k32", 4))]
    shapes += [("m16n8k64", "s4", 4, 2), ("m16n8k32", "u4", 2, 1)]
    for shape, t, a, b in shapes:
        total, table = ("s32", "u32") if t[0] in "su" else ("f32", f"small_{t}")
        start, results, end = _folded(4)
        given = f"{_registers(a, 'abc')}, {_registers(b, 'cb')}, {_registers(4, 'e')}"
        code = f"{start} mma.sync.aligned.{shape}.row.col.{total}.{t}.{t}.{total} {results}, {given}; {end}"
        yield Form(code, "u32", (table, table, table, "count" if total == "s32" else "small_tf32"))
    start, results, end = _folded(2)
    code = (
        f"{start} mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
        f"{results}, {{a, b, c, a}}, {{c, b}}, {{e, a}}; {end}"
    )
    yield Form(code, "u32", ("small_f16",) * 4)
    code = (
        ".reg .b32 r<4>; mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{r0, d, r2, r3}, {a, b, c, a}, {c, b}, {e, e, e, e};"
    )
    yield Form(code, "f32", ("normal_f16x2",) * 3 + ("angle",), ulps=4, absolute=1e-5)
    code = ".reg .b64 r; mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {r, d}, {a}, {b}, {c, e};"
    yield Form(code, "f64", ("small_f64",) * 4)
    fill, wait = "st.shared.v4.b32 [shared_address], {a, b, c, e};", "bar.warp.sync -1;"
    for count, how in itertools.product((1, 2, 4), ("", ".trans")):
        start, results, end = _folded(count)
        tile = f"sync.aligned.m8n8.x{count}{how}.shared.b16"
        yield Form(f"{start} {fill} {wait} ldmatrix.{tile} {results}, [shared_address]; {end}", "u32", ("u32",) * 4)
        start, results, end = _folded(4)
        stored = f"{fill} {wait} stmatrix.{tile} [shared_address], {_registers(count, 'ecba')}; {wait}"
        yield Form(f"{start} {stored} ld.shared.v4.b32 {results}, [shared_address]; {end}", "u32", ("u32",) * 4)
    yield plain("movmatrix.sync.aligned.m8n8.trans.b16", "u32", "u32")


FAMILIES = (
    integer_forms,
    bit_forms,
    float_forms,
    comparison_forms,
    conversion_forms,
    memory_forms,
    warp_forms,
    matrix_forms,
)
_FLOAT_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def bits_of(kind):
    if kind in ("pred", "rare"):
        return 1
    if kind.startswith(("small", "normal")) or kind in ("count", "angle") or kind.endswith("x2"):
        return 64 if kind == "small_f64" else 32
    return max(int(re.search(r"\d+$", kind)[0]), 16)


def _as_bits(values, dtype):
    return torch.as_tensor(values, dtype=torch.float64).to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}")


def _mixed(edges, random):
    """Four rows: all pairs of the edges first, then random values."""
    rows, count = random.astype(np.uint64), min(len(edges) ** 2, THREADS - 512)
    edges, at = np.array(edges, np.uint64), np.arange(count)
    for row, places in zip(rows, (at, at // len(edges), at * 7 + at // len(edges), at * 3), strict=True):
        row[:count] = edges[places % len(edges)]
    return rows


def _floats(name, rng):
    dtype = _FLOAT_TYPES[name]
    info, sign = torch.finfo(dtype), 1 << 8 * dtype.itemsize - 1
    values = [
        0,
        1,
        0.5,
        1.5,
        2.5,
        1 + info.eps,
        1 - info.eps / 2,
        info.eps / 2,
        info.tiny,
        info.tiny * info.eps,
        info.max,
    ]
    values += [info.tiny * (1 - info.eps), float("inf"), 255.5, 464, 65520, 2.0**31, 2.0**63]
    edges = [int(each) for each in _as_bits(values, dtype)]
    edges = [*edges, *(each | sign for each in edges), sign - 1, edges[12] + 1, 2 * sign - 2]
    random = _as_bits(rng.normal(size=(4, THREADS)) * 4.0 ** rng.integers(-3, 6, (4, THREADS)), dtype).astype(np.uint64)
    random[:, -192:] = rng.integers(0, 2**64, (4, 192), np.uint64) % np.uint64(2 * sign - 1)
    random[1, -256:-192] = random[0, -256:-192] ^ np.uint64(sign + 1)  # which nearly cancel
    return _mixed(edges, random)


@functools.cache
def tables():
    """For each kind of operand, its bits: a row for each place among an instruction's operands."""
    rng, found = np.random.default_rng(0), {}
    for bits in (8, 16, 32, 64):
        edges = [0, 1, 2, 3, 7, 255, 256, 2**23, 2**24 + 1, 2**53 + 1, *(2 ** (bits - 1) + step for step in (-1, 0, 1))]
        random = rng.integers(0, 2**64, (4, THREADS), np.uint64) >> rng.integers(0, 64, (4, THREADS), np.uint64)
        mask = np.uint64(2**bits - 1)
        found[f"s{bits}"] = found[f"u{bits}"] = rows = (
            _mixed([each * sign % 2**64 for each in edges for sign in (1, -1)], random) & mask
        )
        found[f"divisor{bits}"] = np.where((rows == 0) | (rows == mask), np.uint64(5), rows)
    found |= {name: _floats(name, rng) for name in _FLOAT_TYPES}
    found |= {f"{name}x2": found[name] | found[name][:, ::-1] << np.uint64(16) for name in ("f16", "bf16")}
    found["count"] = _mixed([0, 1, 5, 15, 16, 31, 32, 33, 63, 64, 65, 200, 255], rng.integers(0, 70, (4, THREADS)))
    found["pred"] = rng.integers(0, 2, (4, THREADS))
    found["rare"] = (rng.random((4, THREADS)) < 0.01) ^ (np.arange(THREADS) >= THREADS // 2)
    found["angle"] = _as_bits(rng.uniform(-np.pi, np.pi, (4, THREADS)), torch.float32)
    found["normal_f16x2"] = _as_bits(rng.normal(size=(4, 2 * THREADS)), torch.float16).view(np.uint32)
    small = _FLOAT_TYPES | {"tf32": torch.float32, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
    for name, dtype in small.items():
        values = rng.integers(-3, 4, (4, THREADS * max(4 // dtype.itemsize, 1)))
        found[f"small_{name}"] = _as_bits(values, dtype).view(f"u{max(dtype.itemsize, 4)}")
    return {kind: rows.astype(np.uint64) for kind, rows in found.items()}


def _statement(index, form):
    declared, inputs = (
        [".reg .b64 global_address; .reg .b32 shared_address; mov.b64 global_address, %1; mov.b32 shared_address, %2;"],
        [],
    )
    for place, (name, kind) in enumerate(zip("abce", form.operands, strict=False)):
        bits, source = bits_of(kind), f"%{place + 3}"
        inputs.append(f', "l"(in[({list(tables()).index(kind)} * 4 + {place}) * {THREADS} + i])')
        load = f"setp.ne.b64 {name}, {source}, 0" if bits == 1 else f"cvt.u{bits}.u64 {name}, {source}"
        declared.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} {name}; {load};")
    bits = bits_of(form.result)
    result = ".reg .pred d;" if bits == 1 else f".reg .b{bits} d;"
    end = "selp.u64 %0, 1, 0, d;" if bits == 1 else f"cvt.u64.u{bits} %0, d;"
    code = " ".join(["{", *declared, result, form.code, end, "}"])
    operands = f'"=l"(out[{index * THREADS} + i]) : "l"(global), "r"(shared){"".join(inputs)}'
    return f'  asm volatile("{code}" : {operands} : "memory");\n' + "  __syncwarp();\n" * ("matrix" in form.code)


@functools.cache
def kernel(family):
    statements = "".join(itertools.starmap(_statement, enumerate(family())))
    source = f"""__global__ void forms(const uint64_t* in, uint64_t* out, uint4* scratch) {{
  __shared__ uint4 space[{BLOCK}];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const uint64_t global = __cvta_generic_to_global(scratch + i);
  const unsigned shared = __cvta_generic_to_shared(space + threadIdx.x);
{statements}}}"""
    return jk.Module(source=source, compiler="nvrtc").kernel("forms")


def results(family, device):
    """A row of bits for each form."""
    inputs = torch.from_numpy(np.stack(list(tables().values()))).to(device)
    out = torch.zeros(len(list(family())), THREADS, dtype=torch.int64, device=device).view(torch.uint64)
    scratch = torch.zeros(THREADS, 4, dtype=torch.int32, device=device).view(torch.uint32)
    kernel(family)[THREADS // BLOCK, BLOCK](inputs, out, scratch)
    return out.cpu().numpy()


def _agree(form, ours, theirs):
    if not (dtype := _FLOAT_TYPES.get(form.result.removesuffix("x2"))) or not (
        form.ulps or form.absolute or form.any_nan
    ):
        return ours == theirs
    size, count = dtype.itemsize, 1 + form.result.endswith("x2")
    bits = [each.view(f"i{size}").reshape(THREADS, -1)[:, :count].copy() for each in (ours, theirs)]
    a, b = (torch.from_numpy(each).view(dtype).double().numpy() for each in bits)
    with np.errstate(all="ignore"):
        is_near = (np.abs(bits[0].astype(object) - bits[1]) <= form.ulps).astype(bool) & ~(np.isnan(a) | np.isnan(b))
        is_near |= (np.abs(a - b) <= form.absolute) & bool(form.absolute)
    return ((bits[0] == bits[1]) | is_near | np.isnan(a) & np.isnan(b) & form.any_nan).all(axis=1)


def disagreements(family, ours, theirs):
    for form, our_row, their_row in zip(family(), ours, theirs, strict=True):
        if (wrong := np.flatnonzero(~_agree(form, our_row, their_row))).size:
            given = ", ".join(hex(tables()[kind][place, wrong[0]]) for place, kind in enumerate(form.operands))
            yield (
                f"{form.code} of {given} gives {our_row[wrong[0]]:#x} for {their_row[wrong[0]]:#x} "
                f"({wrong.size} in all)"
            )
