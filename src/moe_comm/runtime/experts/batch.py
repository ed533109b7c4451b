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


def gathers(engine: Engine, weights: Weights, spec: ExpertsSpec) -> bool:
    """Whether the GEMMs can gather their rows from a batch that holds each token once."""
    plain = weights.down_scales is None and not spec.fp8_gemms
    return plain and not prefers_torch(engine.context.limits.arch, engine.config.dtype.itemsize)


def pays_once(dispatch: DispatchArgs, own_tokens: bool) -> bool:
    """Whether to take each token once. A fixed plan needs room for all that could come."""
    if not dispatch.fixed:
        return True
    large = dispatch.num_tokens > dispatch.context.config.most_direct_tokens
    return large and rows_to_keep(dispatch.most_tokens(own_tokens), dispatch.rows) < dispatch.rows


def needs_no_messages(dispatch: DispatchArgs, spec: ExpertsSpec) -> bool:
    """Whether a lone rank decodes: a pass with no backward one, on the GEMMs' small tiles."""
    config, tokens = dispatch.context.config, dispatch.num_tokens
    if config.ranks > 1 or spec.keeps or not dispatch.fixed or dispatch.large:
        return False
    fits = tokens * config.top_k <= min(dispatch.rows, SOME_ROWS * config.experts)
    return fits and dispatch.rounds == 1
