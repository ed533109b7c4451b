"""How a pass's batch holds its tokens: once for each row, or once each."""

from moe_comm.formats.config import EPConfig
from moe_comm.formats.experts import SOME_ROWS
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.gemm import prefers_torch
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights


def most_padded_tokens(config: EPConfig) -> int:
    """Up to so many tokens, a capacity of T K spares a host sync. That needs a lone rank."""
    return config.max_tokens if config.ranks == 1 else -1


def rows_to_keep(tokens: int, rows: int) -> int:
    """Where it costs a copy, each of a batch's tokens is kept once if that halves the memory."""
    return tokens if 2 * tokens <= rows else rows


def _gathers(engine: Engine, weights: Weights, spec: ExpertsSpec) -> bool:
    """Whether the GEMMs can gather their rows. PyTorch's cannot."""
    quantised = weights.down_scales is not None or spec.fp8_gemms
    return quantised or not prefers_torch(engine.context.limits.arch, engine.config.dtype.itemsize)


def gathers_tokens(engine: Engine, weights: Weights, spec: ExpertsSpec) -> bool:
    """Whether a batch may hold each token once. Rows that have to be dequantised may not."""
    return (spec.cast is None or spec.in_fp8(weights)) and _gathers(engine, weights, spec)


def gathers_gradient(engine: Engine, weights: Weights, spec: ExpertsSpec) -> bool:
    """The same for the output's gradient. That of a bias needs it dequantised."""
    return (not spec.fp8_gemms or weights.down_bias is None) and _gathers(engine, weights, spec)


def pays_once(dispatch: DispatchArgs) -> bool:
    """Whether to take each token once. A fixed plan needs room for all that could come."""
    if not dispatch.fixed:
        return True
    large = dispatch.num_tokens > dispatch.context.config.most_direct_tokens
    return large and rows_to_keep(dispatch.room, dispatch.rows) < dispatch.rows


def tokens_come_once(
    engine: Engine, dispatch: DispatchArgs, weights: Weights, spec: ExpertsSpec
) -> bool:
    return pays_once(dispatch) and gathers_tokens(engine, weights, spec)


def has_small_tiles(config: EPConfig, tokens: int) -> bool:
    """Whether a lone rank decodes. Every kind of GEMM then gathers."""
    return (
        tokens <= config.most_direct_tokens and tokens * config.top_k <= SOME_ROWS * config.experts
    )
