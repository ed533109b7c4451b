"""The constants of `routing`, `node_message` and `status`, in the form that kernels can read."""

import triton.language as tl

from moe_comm.formats import node_message, routing, status

START = tl.constexpr(routing.START)
RECORDS = tl.constexpr(routing.RECORDS)
EARLIER = tl.constexpr(routing.EARLIER)
TOTAL = tl.constexpr(routing.TOTAL)
TOKENS = tl.constexpr(routing.TOKENS)
COUNTS = tl.constexpr(routing.COUNTS)
TOKEN = tl.constexpr(routing.TOKEN)
DST_INDEX = tl.constexpr(routing.DST_INDEX)
ORIGIN = tl.constexpr(routing.ORIGIN)
SLOTS = tl.constexpr(routing.SLOTS)
MESSAGE_ROWS = tl.constexpr(node_message.ROWS)
MESSAGE_RECORDS = tl.constexpr(node_message.RECORDS)
HEADERS = tl.constexpr(node_message.HEADERS)
BAD_ID = tl.constexpr(status.BAD_ID)
OVERFLOW = tl.constexpr(status.OVERFLOW)
BAD_SCALE = tl.constexpr(status.BAD_SCALE)
