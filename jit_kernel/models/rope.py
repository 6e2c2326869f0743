"""`RopeConfig`: a model's rotary embedding, as the tables and scalars that the ops take."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from ..checks import expect
from ..frequencies import frequencies
from ..kernel import Device
from . import rope_parameters as read
from .config import ModelConfig

_ROWS_AT_ONCE = 16384  # bounds the float64 scratch memory


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """Make one with `from_hf` or `from_axes`. The pairing is not part of it, as no config states it."""

    head_dim: int
    base: float
    frequencies: tuple[float, ...] = field(repr=False)  # radians per position, one for each pair
    max_position: int | None = None
    attention_factor: float = 1.0
    _axes: tuple[int, ...] | None = field(default=None, repr=False)
    _ramp: read.Ramp | None = field(default=None, repr=False)  # None if no ramp gives these frequencies

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def from_hf(cls, config: object, *, layer_type: str | None = None) -> "RopeConfig":
        """Read a transformers config, a dict, or the path of a config.json or its folder.

        A model whose layers differ, such as Gemma 3, needs `layer_type`: "full_attention" or "sliding_attention".
        """
        model = ModelConfig(config)
        fields = read.for_layer(model, layer_type)
        kind, base = read.rope_type(fields), fields.number("rope_theta", "rotary_emb_base")
        size = read.rotary_dim(fields, model.head_dim)
        length = fields.count("max_position_embeddings") if fields.get("max_position_embeddings") is not None else None
        ramp = read.Ramp()
        if kind == "linear":
            ramp = read.Ramp(fields.number("factor"), low=-2, high=-1)  # over before the first pair
        elif kind == "yarn":
            ramp = read.yarn_ramp(fields, base, size)
            length = max(length or 0, int(min(read.original_length(fields) * ramp.factor, 2**31)))
        values = frequencies(base, size, ramp.factor, ramp.low, ramp.high).tolist()
        axes = read.mrope_axes(fields, model.family, size // 2)
        return cls(
            head_dim=model.head_dim,
            base=base,
            frequencies=tuple(read.llama3_frequencies(fields, values) if kind == "llama3" else values),
            max_position=length,
            attention_factor=ramp.attention_factor,
            _axes=axes,
            _ramp=None if kind == "llama3" or axes else ramp,
        )

    @classmethod
    def from_axes(cls, axis_dims: Sequence[int], base: float = 10000.0) -> "RopeConfig":
        """For heads split into a whole RoPE per position axis, such as Flux's `(16, 56, 56)`."""
        expect.number("base", base, above=0)
        if not axis_dims or not all(type(size) is int and size > 0 and size % 2 == 0 for size in axis_dims):
            raise ValueError(f"axis_dims must be positive even ints, got {axis_dims!r}")
        return cls(
            head_dim=sum(axis_dims),
            base=base,
            frequencies=tuple(value for size in axis_dims for value in frequencies(base, size).tolist()),
            _axes=tuple(axis for axis, size in enumerate(axis_dims) for _ in range(size // 2)),
        )

    def cos_sin_cache(
        self, max_position: int | None = None, *, dtype: torch.dtype = torch.float32, device: Device = None
    ) -> Tensor:
        """`[max_position, rotary_dim]`: cosines then sines, times `attention_factor`, computed in float64."""
        rows = self.max_position if max_position is None else max_position
        if rows is None:
            raise ValueError("this RopeConfig has no length of its own, so cos_sin_cache needs max_position")
        expect.integer("max_position", rows, 0, 2**31)
        if not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point type, got {dtype}")
        table = torch.empty((rows, self.rotary_dim), dtype=dtype, device=device)
        where = table.device if table.is_cuda else torch.device("cpu")
        rates = torch.tensor(self.frequencies, dtype=torch.float64, device=where)
        for start in range(0, rows, _ROWS_AT_ONCE):
            angle = torch.arange(start, min(start + _ROWS_AT_ONCE, rows), device=where)[:, None] * rates
            waves = torch.cat([angle.cos(), angle.sin()], dim=-1) * self.attention_factor
            table[start : start + _ROWS_AT_ONCE] = waves.to(dtype)
        return table

    def axis_map(self, *, device: Device = None) -> Tensor | None:
        """The `axis_map` of `qk_norm_rope`, or None for a model whose positions have one axis."""
        return None if self._axes is None else torch.tensor(self._axes, dtype=torch.int32, device=device)

    def fused_arguments(self) -> dict[str, float] | None:
        """Keywords for `fused_qk_norm_rope`: base, factor, low, high, attention_factor and rotary_dim.

        None for llama3 scaling and for several axes, which need `qk_norm_rope` and a table.
        """
        if self._ramp is None:
            return None
        return {"base": self.base, **asdict(self._ramp), "rotary_dim": self.rotary_dim}
