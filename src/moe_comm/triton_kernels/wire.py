"""The constants of `routing`, `parcels` and `status`, in the form that kernels can read."""

import triton.language as tl

from moe_comm import parcels, routing, status

START = tl.constexpr(routing.START)
RECORDS = tl.constexpr(routing.RECORDS)
EARLIER = tl.constexpr(routing.EARLIER)
TOTAL = tl.constexpr(routing.TOTAL)
TOKENS = tl.constexpr(routing.TOKENS)
COUNTS = tl.constexpr(routing.COUNTS)
TOKEN = tl.constexpr(routing.TOKEN)
VISIT = tl.constexpr(routing.VISIT)
ORIGIN = tl.constexpr(routing.ORIGIN)
SLOTS = tl.constexpr(routing.SLOTS)
PARCEL_ROWS = tl.constexpr(parcels.ROWS)
PARCEL_RECORDS = tl.constexpr(parcels.RECORDS)
HEADERS = tl.constexpr(parcels.HEADERS)
BAD_ID = tl.constexpr(status.BAD_ID)
OVERFLOW = tl.constexpr(status.OVERFLOW)
