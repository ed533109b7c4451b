"""The forms that FP8 scales take."""

from dataclasses import dataclass
from typing import Literal, get_args

ScaleKind = Literal["float32", "pow2", "ue8m0"]


@dataclass(frozen=True, kw_only=True)
class FP8Options:
    """How tokens are cast to e4m3, with one scale for each 128 channels.

    Attributes:
        scale: `"float32"` is the group's largest magnitude over 448. `"pow2"` rounds that up to
            a power of two. `"ue8m0"` stores that power's biased exponent as a byte, four to an
            int32, lowest byte first.
        column_major: Whether scales are stored column by column, each column padded to a
            multiple of 16 bytes, as DeepGEMM reads them. Their shape is the same either way.
    """

    scale: ScaleKind = "float32"
    column_major: bool = False

    def __post_init__(self) -> None:
        if self.scale not in get_args(ScaleKind):
            raise ValueError(f"scale={self.scale!r} is unknown. Use one of {get_args(ScaleKind)}.")
        if not isinstance(self.column_major, bool):
            raise TypeError(f"column_major={self.column_major!r} must be True or False.")
