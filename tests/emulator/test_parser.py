"""The PTX parser, on generated and on damaged text."""

import struct

from hypothesis import given, settings
from hypothesis import strategies as st

import jit_kernel as jk
from jit_kernel.testing.emulator import operands, ptx
from jit_kernel.testing.emulator.operands import Address, Constant, Negated, Register, Symbol, Vector

SPACES = st.sampled_from([" ", "\t", "\n", " /* ; } */ ", ' // { "; \n'])
REGISTERS = st.integers(0, 11).map(lambda number: (f"%r{number}", number))
NUMBERS = st.builds(
    lambda n, form: (form.format(n), Constant(n)),
    st.integers(0, 2**64),
    st.sampled_from(["{}", "{:#x}", "0X{:X}U", "0{:o}"]),
)
NUMBERS |= st.integers(-(2**63), -1).map(lambda n: (str(n), Constant(n)))
OPERANDS = st.one_of(
    REGISTERS,
    NUMBERS,
    st.builds(lambda r, n: (f"[{r[0]}+{n}]", Address(r[1], n)), REGISTERS, st.integers(-99, 99)),
    st.lists(REGISTERS, min_size=1, max_size=4).map(
        lambda rs: ("{" + ", ".join(r for r, _ in rs) + "}", Vector(tuple(n for _, n in rs)))
    ),
    REGISTERS.map(lambda r: (f"!{r[0]}", Negated(r[1]))),
    st.sampled_from(["%tid.x", "$L__BB0_1", "%r12"]).map(lambda name: (name, Symbol(name))),
)
INSTRUCTIONS = st.tuples(
    st.sampled_from(["add.s32", "ld.shared::cta.L2::128B.v2.b32", "ret"]), st.lists(OPERANDS, max_size=4), st.booleans()
)


def body_of(text):
    return (
        ptx.PtxModule(f".version 8.0\n.target sm_90\n.visible .entry k(.param .u64 p)\n{{\n{text}\n}}")
        .functions["k"]
        .body
    )


def numbered(operand, numbers):
    """With each register as the number in its name."""
    if isinstance(operand, Register):
        return numbers[operand.slot]
    if isinstance(operand, Vector):
        return Vector(tuple(numbered(each, numbers) for each in operand.items))
    return (
        type(operand)(numbered(operand[0], numbers), *operand[1:])
        if isinstance(operand, (Address, Negated))
        else operand
    )


@settings(max_examples=100)
@given(st.lists(INSTRUCTIONS, max_size=6), SPACES)
def test_what_is_written_is_read_back(instructions, space):
    lines = [
        f"L{at}:{space}"
        + f"@!%r0{space}" * is_guarded
        + opcode
        + space
        + f",{space}".join(text for text, _ in given)
        + ";"
        for at, (opcode, given, is_guarded) in enumerate(instructions)
    ]
    body = body_of(".reg .b32 %r<12>;" + space.join(lines))
    numbers = {
        register.slot: int(name[2:]) for name, register in body.instructions[-1].scope.names.items() if name != "p"
    }
    assert len(body.instructions) == len(instructions) + 1
    for at, (found, (opcode, pairs, is_guarded)) in enumerate(zip(body.instructions, instructions, strict=False)):
        assert (found.opcode, found.scope.label(f"L{at}"), found.guard is not None) == (opcode, at, is_guarded)
        assert [numbered(each, numbers) for each in found.operands] == [wanted for _, wanted in pairs]


@given(st.floats(width=32), st.booleans())
def test_floats_keep_their_bits(value, is_negated):
    bits = int.from_bytes(struct.pack(">f", value), "big")
    assert operands.constant(f"{'-' * is_negated}0f{bits:08X}") == Constant(bits ^ is_negated << 31, 32)


@given(st.integers(1, 30))
def test_an_inner_name_hides_an_outer_one(depth):
    body = body_of("{ .reg .b32 x; L: mov.b32 x, 1; bra L;" * depth + "mov.b32 x, 2; }" * depth)
    moves = [each.operands[0].slot for each in body.instructions if each.base == "mov"]
    assert moves == [*range(depth), *reversed(range(depth))]
    assert [each.scope.label("L") for each in body.instructions if each.base == "bra"] == list(range(0, 2 * depth, 2))


def test_damaged_text_never_crashes_it():
    source = "__device__ int v[2] = {1, 2}; __global__ void k(float* x) { x[threadIdx.x] = sinf(x[v[1]]); assert(*x); }"
    text = jk.Kernel("k", source=source).load(arch=90).ptx
    edits = st.tuples(st.integers(0, len(text)), st.integers(0, 40), st.text('{}[]();,:@!|"./*%0x<>= \n', max_size=4))

    @settings(max_examples=150)
    @given(st.lists(edits, max_size=8))
    def check(changes):
        damaged = text
        for at, dropped, inserted in changes:
            damaged = damaged[:at] + inserted + damaged[at + dropped :]
        functions = ptx.PtxModule(damaged).functions.values()
        assert all(each.body.instructions[-1].opcode == "ret" for each in functions) and (changes or functions)

    check()
