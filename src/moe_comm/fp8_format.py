"""The formats of quantised rows. Pickles name this module, so it keeps its name."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, get_args

ScaleKind = Literal["float32", "pow2", "ue8m0"]
BlockKind = Literal["mxfp8", "nvfp4"]
Fp8Cast = Literal[ScaleKind, "gradient"]  # That is "pow2" for values that may all be tiny.
Cast = Literal[Fp8Cast, BlockKind]  # What a kernel needs to know of a format.


@dataclass(frozen=True)
class QuantFormat:
    """How tokens are quantised, and how their scales are stored.

    Scales of one byte are stored four to an int32, lowest byte first.

    Attributes:
        kind: `"fp8"` is e4m3 with a scale for each 128 channels. `"mxfp8"` is e4m3 with a ue8m0
            scale for each 32. `"nvfp4"` is e2m1, two to a uint8 and the first in the low bits, with
            an e4m3 scale for each 16.
        scale: Only for `"fp8"`. `"float32"` is the group's largest magnitude over 448. `"pow2"`
            rounds that up to a power of two. `"ue8m0"` stores that power's biased exponent.
        column_major: Whether scales are stored column by column, each column padded to a
            multiple of 16 bytes, as DeepGEMM reads them. Their shape is the same either way.
    """

    kind: Literal["fp8", BlockKind] = "fp8"
    _: KW_ONLY
    scale: ScaleKind = "float32"
    column_major: bool = False

    def __post_init__(self) -> None:
        if self.kind not in (kinds := ("fp8", *get_args(BlockKind))):
            raise ValueError(f"kind={self.kind!r} is unknown. Use one of {kinds}.")
        if self.scale not in get_args(ScaleKind):
            raise ValueError(f"scale={self.scale!r} is unknown. Use one of {get_args(ScaleKind)}.")
        if self.kind != "fp8" and self.scale != "float32":
            raise ValueError(
                f"scale={self.scale!r} was passed with kind={self.kind!r}, which has scales of its "
                "own. Leave it out."
            )
        if not isinstance(self.column_major, bool):
            raise TypeError(f"column_major={self.column_major!r} must be True or False.")


@dataclass(frozen=True, kw_only=True)
class FP8Options(QuantFormat):
    """`QuantFormat("fp8", ...)`, for the arguments that take FP8 alone."""

    kind: ClassVar[Literal["fp8"]] = "fp8"  # type: ignore[misc]


def cast_of(quant: QuantFormat) -> Cast:
    return quant.scale if quant.kind == "fp8" else quant.kind
