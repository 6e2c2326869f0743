"""`RopeConfig`: a model's rotary embedding, as the tables and scalars that the ops take."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from ..ops.frequencies import frequencies
from ..ops.machinery import expect
from ..torch_bridge.gpu import Device
from . import families, layers
from . import rope_parameters as read
from .config import ModelConfig, head_dim

_ROWS_AT_ONCE = 16384  # bounds the float64 scratch memory


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """A model's rotary embedding. Make one with `from_hf` or `from_axes`. No config states the pairing, so it has none.

    Example:
        >>> table = jk.RopeConfig.from_hf(model.config).cos_sin_cache(device="cuda")
    """

    head_dim: int
    base: float
    frequencies: tuple[float, ...] = field(repr=False)  # radians per position, one for each pair
    max_position: int | None = None
    attention_factor: float = 1.0
    _axes: tuple[int, ...] | None = field(default=None, repr=False)
    _ramp: read.Ramp | None = field(default=None, repr=False)  # None if no ramp gives these frequencies
    _longest: int | None = field(default=None, repr=False)  # past this length the frequencies would be others

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def from_hf(cls, config: object, *, layer_type: str | None = None, max_position: int | None = None) -> "RopeConfig":
        """Read a transformers config, a dict, or the path of a config.json or its folder.

        Args:
            layer_type: Such as "sliding_attention", for a model whose layers differ, such as Gemma 3.
            max_position: The longest sequence that you will run. The types longrope and dynamic choose their
                frequencies by it, and without it cover only the length for which they need no scaling.
        """
        if max_position is not None:
            expect.integer("max_position", max_position, 1, 2**31)
        model = config if isinstance(config, ModelConfig) else ModelConfig(config)
        fields = layers.for_layer(model, layer_type)
        kind, base, whole = read.rope_type(fields), read.base(fields, model.family), head_dim(fields)
        size = read.rotary_dim(fields, whole)
        length = fields.count("max_position_embeddings") if fields.get("max_position_embeddings") is not None else None
        ramp, longest = read.Ramp(), None
        if kind in ("linear", "proportional"):
            factor = fields.number("factor", default=1 if kind == "proportional" else None)
            ramp = read.Ramp(factor, low=-2, high=-1)  # over before the first pair
        elif kind == "yarn":
            ramp = read.yarn_ramp(fields, base, size)
        elif kind == "dynamic":
            covered = max(max_position or 0, fields.count("max_position_embeddings"))
            base, longest = read.ntk_base(fields, base, size, covered), None if fields.get("alpha") else covered
        if kind == "yarn" or (kind == "linear" and length and model.family not in families.LENGTH_IS_SCALED):
            length = max(length or 0, int(min(read.original_length(fields) * ramp.factor, 2**31)))
        if fields.get("use_dynamic_ntk"):  # the first Qwen's
            length = longest = fields.count("seq_length")
            if max_position and max_position > longest:
                raise ValueError(f"use_dynamic_ntk is not supported past seq_length, which is {longest}")

        gain = ramp.attention_factor
        values = frequencies(base, whole if kind == "proportional" else size, ramp.factor, ramp.low, ramp.high).tolist()
        if kind == "proportional":  # the rest of the head is paired too, and does not turn
            values[size // 2 :] = [0.0] * (len(values) - size // 2)
        elif kind == "llama3":
            values = read.llama3_frequencies(fields, values)
        elif kind == "longrope":
            original = read.original_length(fields)
            values, gain = read.longrope(fields, values, length := max_position or original)
            longest = original if length <= original else None
        axes = read.mrope_axes(fields, model.family, len(values))
        return cls(
            head_dim=whole,
            base=base,
            frequencies=tuple(values),
            max_position=max_position or length,
            attention_factor=gain,
            _axes=axes,
            _ramp=None if kind in ("llama3", "longrope", "proportional") or axes or longest else ramp,
            _longest=longest,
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
        if self._longest is not None and rows > self._longest:
            raise ValueError(
                f"this model's frequencies depend on the length, and these hold for up to {self._longest} positions; "
                f"give max_position={rows} to from_hf"
            )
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

        None where the model needs `qk_norm_rope` and a table: for several axes, and for frequencies that
        follow no YaRN ramp or that depend on the length.
        """
        if self._ramp is None:
            return None
        return {"base": self.base, **asdict(self._ramp), "rotary_dim": self.rotary_dim}
