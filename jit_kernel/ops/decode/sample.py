"""Chooses each row's next token from its logits, and keeps the books of a generation loop."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

# As in params.h: the marks of a token, and the status of a row.
SEEN, BANNED, STOPS = 1, 2, 4
FINISHED, UNFINISHED, NO_DISTRIBUTION = range(3)
TOKENS, STATUSES, POSITIONS, LENGTHS = range(4)  # the rows of `state`
# Beyond these, a temperature or a penalty could make a finite logit overflow float32.
LEAST_FACTOR, MOST_FACTOR = 1e-15, 1e15

KERNEL = BuiltinKernel("sample", dtype=expect.FLOATS)


def marks_width(vocabulary: int) -> int:
    return -(-vocabulary // 8) * 8


@dataclass
class Sample(Arguments):
    logits: Tensor
    state: Tensor  # [4, batch]: tokens and statuses, which it writes; positions and lengths, which it raises by one
    marks: Tensor
    candidates: Tensor | None  # room for a draw to work in
    seeds: Tensor | None  # None takes the best token
    pad: int  # the token of a finished row
    penalty: float
    bans: bool  # whether the mark BANNED counts
    temperature: float
    top_k: int  # 0 for all
    top_p: float
    min_p: float
    report: Tensor | None  # for the tokens and statuses, in pinned memory; a copy after it would delay the next step

    kernel, launcher, on_cpu = KERNEL, "Sample", ("report",)

    def check(self) -> None:
        logits = self.logits
        expect.dtype("logits", logits, *expect.FLOATS)
        expect.rank("logits", logits, (2,), "[batch, vocabulary]")
        batch, vocabulary = logits.shape
        expect.integer("the vocabulary", vocabulary, 1, 2**23)  # so that its masses sum in 64 bits
        wanted = {"state": (torch.int64, [4, batch]), "marks": (torch.uint8, [batch, marks_width(vocabulary)])}
        if self.seeds is not None:
            wanted |= {"seeds": (torch.int64, [batch]), "candidates": (torch.int64, [batch, vocabulary])}
        if self.report is not None:
            wanted["report"] = torch.int64, [2, batch]
        for name, (dtype, shape) in wanted.items():
            expect.of_type(name, getattr(self, name), "Tensor")
            expect.dtype(name, getattr(self, name), dtype)
            expect.shape(name, getattr(self, name), shape, "logits", logits)
        expect.contiguous(state=self.state, candidates=self.candidates, report=self.report)
        expect.integer("top_k", self.top_k, 0, 2**63 - 1)
        for name in ("penalty", "temperature"):
            if not LEAST_FACTOR <= getattr(self, name) <= MOST_FACTOR:
                raise ValueError(f"{name} must be from {LEAST_FACTOR} to {MOST_FACTOR}, got {getattr(self, name)}")
        if not (0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ValueError(f"top_p and min_p must be from 0 to 1, got {self.top_p} and {self.min_p}")

    def variant(self) -> Variant:
        return {"dtype": self.logits.dtype}


OP = Op(
    "_sample(Tensor logits, Tensor(a1!) state, Tensor(a2!) marks, Tensor(a3!)? candidates=None, Tensor? seeds=None, "
    "int pad=0, float penalty=1.0, bool bans=False, float temperature=1.0, int top_k=0, float top_p=1.0, "
    "float min_p=0.0, Tensor(a12!)? report=None)",
    Sample,
)
