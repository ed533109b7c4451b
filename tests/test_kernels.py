"""Each Triton kernel against its twin: on the GPU if there is one, else in the interpreter."""

import pytest
import torch
from oracle import Case, assert_same, make_ids, spread

from moe_comm import routing, torch_kernels, triton_kernels
from moe_comm.fp8_format import empty_scales, fp8_format
from moe_comm.parcels import Parcels, Seating, Slots
from moe_comm.plan import Arrangement, Incoming, Outgoing, Plan, Summary, Unwrapped, Wrapped
from moe_comm.routing import Block, Mail
from moe_comm.rows import LINE, Rows, Span, Terms
from moe_comm.shape import Shape, Target
from moe_comm.torch_kernels.addressing import moved
from moe_comm.transports import build
from moe_comm.transports.mover import Adder, Mover

UNWRITTEN = 77
MANY_EXPERTS = 4096 if torch.cuda.is_available() else 300  # The interpreter is slow.

ROUTINGS = {
    "small": Case((9, 0, 17), experts=10, top_k=3),
    "segments": Case((300, 70), experts=64, top_k=8, max_tokens=300, id_dtype=torch.int32),
    "rounds": Case((50, 3, 21), experts=10, top_k=3, max_tokens=20, strided=True),
    "waves": Case((30, 7), experts=10, top_k=3, max_tokens=22),
    "few-experts": Case((5, 4, 3, 2, 1), experts=3, top_k=2, weighted=False),
    "widest": Case((4, 2, 1), experts=MANY_EXPERTS, top_k=64, max_tokens=3),
    "one-of-each": Case((3,), experts=1, top_k=1),
}


@pytest.fixture(params=["whole", "bounded"])
def target(request, device):
    return Target.of(device)._replace(sms=3, bounded=request.param == "bounded")


def require_speed(target, large):
    """A whole GPU's tiles are small, and the interpreter takes them one at a time."""
    if large and not target.bounded and not target.arch:
        pytest.skip("the interpreter runs this size with large tiles only")


def on(device, value):
    if isinstance(value, torch.Tensor):
        memory = (
            torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
        )
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, tuple):
        parts = [on(device, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return value


def tensors(value):
    """The whole memory under each tensor, so that a stray write shows."""
    if isinstance(value, torch.Tensor):
        return [torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu())]
    return [t for part in value for t in tensors(part)] if isinstance(value, tuple) else []


def compare(device, name, *args, kernel=None, same=assert_same):
    """Runs both on copies of the arguments. The twin's writes stay in `args`."""
    theirs = on(device, args)
    actual = (kernel or getattr(triton_kernels, name))(*theirs)
    expected = getattr(torch_kernels, name)(*args)
    for got, wanted in zip(tensors((theirs, actual)), tensors((args, expected)), strict=True):
        same(got, wanted)
    return expected


def unwritten(value):
    for tensor in tensors(value):
        tensor.fill_(UNWRITTEN)
    return value


def shape_of(case, rank):
    sizes = case.experts, case.hidden, case.top_k, case.max_tokens
    return Shape(rank, len(case.tokens), *sizes, case.dtype, 3 if case is ROUTINGS["waves"] else 1)


def routing_inputs(case, rank):
    generator = torch.Generator().manual_seed(rank)
    ids = make_ids(case, case.tokens[rank], generator).to(case.id_dtype)
    weights = torch.rand(ids.shape, generator=generator)
    if case.strided:
        ids, weights = spread(ids), spread(weights.half())
    return ids, weights if case.weighted else None


def forgetting_unused_places(kernel):
    """The place of a slot that goes elsewhere is never read, so it may be anything."""

    def route(ids, weights, survey, round_, block, outgoing, status, shape, target):
        kernel(ids, weights, survey, round_, block, outgoing, status, shape, target)
        words = moved(block.words, block.table[0])[routing.records_start(shape) :]
        size = routing.record_words(shape)
        records = words[: shape.max_tokens * shape.fanout * size].view(-1, size)
        local, place, _ = records[:, routing.SLOTS :].split(shape.top_k, dim=1)
        place.masked_fill_(local < 0, 0)

    return route


@pytest.mark.parametrize("name", ROUTINGS)
def test_survey_and_route(name, device, target, monkeypatch):
    case = ROUTINGS[name]
    require_speed(target, name in ("segments", "widest"))
    ours = forgetting_unused_places(triton_kernels.route)
    twin = forgetting_unused_places(torch_kernels.route)
    monkeypatch.setattr(torch_kernels, "route", twin)
    for rank in range(min(len(case.tokens), 2)):
        shape, (ids, weights) = shape_of(case, rank), routing_inputs(case, rank)
        if len(ids):
            ids[-1, -1] = case.experts + 5
        if (survey := routing.survey_table(shape, len(ids), "cpu")) is not None:
            compare(device, "survey", ids, unwritten(survey), shape, target)
        outgoing = unwritten(Outgoing.empty(shape, len(ids), case.weighted, "cpu"))
        for round_ in range(shape.rounds(max(case.tokens))):
            spare = 2 * routing.LINE_WORDS
            size = routing.block_words(shape, case.max_tokens) + spare
            block = Block(unwritten(torch.empty(size).int())[:-spare], torch.tensor([2]))
            args = ids, weights, survey, round_, block, outgoing, torch.zeros(4, dtype=torch.int64)
            compare(device, "route", *args, shape, target, kernel=ours)


@pytest.mark.parametrize("name", ["rounds", "few-experts", "widest"])
def test_census(name, device, target):
    case = ROUTINGS[name]
    ids, ranks = routing_inputs(case, 0)[0], 70 if name == "widest" else len(case.tokens)
    ids[0, 0] = case.experts
    marks = unwritten(torch.empty(len(ids), ranks, dtype=torch.uint8))
    compare(
        device,
        "census",
        ids,
        marks,
        torch.ones(ranks).int(),
        torch.ones(case.experts).int(),
        target,
    )


def surveyed(ids, shape):
    if (table := routing.survey_table(shape, len(ids), "cpu")) is not None:
        torch_kernels.survey(ids, table, shape, None)
    return table


def mail_for(case, rank, round_):
    shape = shape_of(case, rank)
    size = routing.block_words(shape, case.max_tokens)
    words = torch.zeros(shape.ranks * size, dtype=torch.int32)
    table = torch.arange(shape.ranks).flip(0) * size // routing.LINE_WORDS
    for owner in range(shape.ranks):
        ids, weights = routing_inputs(case, owner)
        outgoing = Outgoing.empty(shape, len(ids), case.weighted, "cpu")
        args = surveyed(ids, shape), round_, Block(words[:size], table[owner:]), outgoing
        torch_kernels.route(ids, weights, *args, None, shape, None)
    header_at = rank * routing.header_words(shape)
    return Mail(words, table, header_at, routing.records_start(shape), shape.fanout)


def empty_plan(case, shape, layout, align, rows):
    def new(*size, dtype=torch.int32):
        return torch.empty(size, dtype=dtype)

    fan, rounds = 1 if layout == "rank" else case.top_k, shape.rounds(max(case.tokens))
    weighted, local = case.weighted and layout != "rank", shape.local_experts
    summary = Summary(new(local), new(local) if layout == "expert" else None, None, None)
    if layout == "rank":
        weights = new(rows, case.top_k, dtype=torch.float32) if case.weighted else None
        ids = new(rows, case.top_k, dtype=case.id_dtype)
        summary = Summary(new(local), new(shape.ranks), ids, weights)
    incoming = Incoming.empty(sum(case.tokens), fan, rounds, weighted, "cpu")
    return unwritten(Plan(0, Arrangement(layout, align, rows, True), None, incoming, summary, None))


@pytest.mark.parametrize("layout", ["expert", "rank", "batched"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_tally_place_and_announce(name, layout, device, target):
    case, align = ROUTINGS[name], 4 if layout == "expert" else 1
    require_speed(target, name in ("segments", "widest", "rounds", "waves"))
    room = sum(case.tokens) * (1 if layout == "rank" else case.top_k) + align * case.experts
    for rank, rows in (0, room), (len(case.tokens) - 1, 2):  # Room to spare, and an overflow.
        shape = shape_of(case, rank)
        plan = empty_plan(case, shape, layout, align, rows)
        seen, status = torch.ones(shape.local_experts).long(), torch.zeros(4).long()
        for round_ in range(plan.rounds):
            mail = mail_for(case, rank, round_)
            compare(device, "tally", mail, align, torch.zeros(3 + len(seen)).long(), shape, target)
            compare(device, "place", mail, plan, round_, seen, status, shape, target)
            width, lines = shape.fanout if layout == "rank" else case.top_k, 200
            inboxes = unwritten(torch.empty(shape.ranks * lines * LINE // 4, dtype=torch.int32))
            inbox = inboxes[: case.max_tokens * width].view(-1, width)
            table, span = torch.arange(shape.ranks) * lines, plan.span(round_, shape)
            compare(device, "announce", plan.incoming, 11, inbox, table, span, target)
            if layout == "expert":
                slots = inboxes[: 2 * inbox.numel()].view(-1, 2)
                side = Rows(slots, None, plan.incoming.tokens, table, plan.incoming.owners)
                y = spread(torch.randint(99, (rows, 2)).int())
                compare(device, "spread", y, side, plan.incoming, span, target)
        if layout == "expert":
            # Small integers, so that a dot product is exact in any order.
            grads, y = torch.randint(-4, 4, (2, rows, 40)).half()
            dots = unwritten(torch.empty(plan.incoming.rows.shape))
            compare(device, "weigh", grads, spread(y), dots, plan.incoming, 0.25, target)


PARCELS = {
    "interleaved": (
        Case((150,) * 6, experts=20, top_k=3, max_tokens=160),
        ((0, 3), (1, 4), (2, 5)),
    ),
    "3-seats": (Case((9,) * 6, experts=4096, top_k=64, max_tokens=9), ((0, 1, 2), (3, 4, 5))),
    "direct": (Case((11,) * 3, experts=2, top_k=2), ((0,), (1,), (2,))),
    "no-tokens": (Case((0,) * 4), ((0, 1), (2, 3))),
}


@pytest.mark.parametrize("name", PARCELS)
def test_wrap_and_unwrap(name, device, target):
    case, nodes = PARCELS[name]
    shape, rank = shape_of(case, 1), 1
    parcels, (ids, weights) = Parcels(shape, len(nodes[0])), routing_inputs(case, rank)
    block = torch.zeros(routing.block_words(shape, case.max_tokens), dtype=torch.int32)
    outgoing = Outgoing.empty(shape, len(ids), True, "cpu")
    args = surveyed(ids, shape), 0, Block(block), outgoing, None, shape, None
    torch_kernels.route(ids, weights, *args)

    def new(*size):
        return unwritten(torch.empty(size, dtype=torch.int32))

    count, lines = len(nodes), parcels.front_room // LINE
    slots = Slots(new((count * lines + 1) * routing.LINE_WORDS)[:1], torch.tensor([lines]), lines)
    wrapped = Wrapped(new(1 + count), new(count), *(new(*outgoing.ranks.shape) for _ in range(2)))
    seating = Seating.of(nodes, rank, "cpu")
    compare(device, "wrap", outgoing.ranks, block, slots, wrapped, seating, parcels, target)

    # The same parcels stand in for those that arrive.
    mail = Mail(slots.words, (torch.arange(count) + 1) * lines, 0, -parcels.head_words, 0)
    most = count * case.max_tokens
    sums = (new(most), new(most, parcels.visits), new(most)) if parcels.seats > 1 else [None] * 3
    owners = torch.arange(count).flip(0).int()
    compare(device, "unwrap", mail, owners, Unwrapped(new(2 + count), *sums), parcels, target)


def scattered(count, width, dtype, peers=3):
    """`count` places at random among several peers' copies of a matrix, some of them missing."""
    lines = -(-count * width * dtype.itemsize // LINE)
    memory = torch.randint(-100, 100, (peers * lines * LINE // dtype.itemsize,)).to(dtype)
    row_map = torch.randperm(count).int()
    row_map[1::5] = -1
    return Rows(
        memory[: count * width].view(count, width),
        row_map=row_map,
        table=torch.arange(peers).flip(0) * lines,
        peers=torch.randint(peers, (count,)).int(),
    )


def cuda_mover(bulk):
    def move(src, dst, span, fan, target):
        zeros = torch.zeros(2**16, dtype=torch.uint8, device=src.data.device)
        Mover(build.load(target.arch), target, zeros, bulk)(src, dst, span, fan)

    return move


MOVERS = [
    pytest.param(None, id="triton"),
    pytest.param(cuda_mover(True), id="bulk", marks=pytest.mark.gpu),
    pytest.param(cuda_mover(False), id="vector", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("kernel", MOVERS)
@pytest.mark.parametrize(
    ("width", "dtype", "fan"),
    [
        (7168, torch.bfloat16, 8),
        (8200, torch.bfloat16, 1),
        (64, torch.float16, 40),
        (33, torch.uint8, 2),
        (1001, torch.float16, 3),
        (7, torch.float32, 1),
        (6, torch.float32, 2),
    ],
)
def test_permute(width, dtype, fan, kernel, device, target):
    require_speed(target, width > 1000)
    torch.manual_seed(0)
    items = 700 if device.type == "cuda" else 23
    src, dst = scattered(items, width, dtype), scattered(items * fan, width, dtype)
    span = Span(items, torch.tensor([0, 2, items - 1]).int(), 1)
    compare(device, "permute", src, dst, span, fan, target, kernel=kernel)


@pytest.mark.parametrize("kernel", MOVERS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
def test_permute_scales_into_column_major_groups(dtype, kernel, device, target):
    require_speed(target, True)
    torch.manual_seed(0)
    src = Rows(torch.randint(99, (21, 9008)).byte(), spread(torch.randint(99, (21, 71)).to(dtype)))
    scales = unwritten(empty_scales((6, 7, 71), dtype, True, "cpu"))
    dst = Rows(torch.zeros(6, 9, 9008).byte()[:, :7], scales, torch.randperm(42).int())
    span = Span(21, torch.tensor([0, 21]).int())
    compare(device, "permute", src, dst, span, 2, target, kernel=kernel)


def test_zero_gaps(device, target):
    counts, ends = torch.tensor([3, 0, 8, 9, 2]).int(), torch.tensor([8, 8, 16, 32, 35]).int()
    compare(device, "zero_gaps", spread(torch.randn(35, 130)), counts, ends, 8, target)


def same_but_for_rounding(actual, expected):
    """The interpreter truncates to bfloat16, and the GPU fuses each multiply with its add."""
    torch.testing.assert_close(
        actual, expected, rtol=2**-7 if actual.itemsize == 2 else 1e-6, atol=1e-4
    )


@pytest.mark.parametrize("bounds", [None, [3, 19]])
@pytest.mark.parametrize(
    ("width", "dtype", "fan"),
    [(2880, torch.bfloat16, 8), (33, torch.float16, 19), (256, torch.float32, 1)],
)
def test_reduce(width, dtype, fan, bounds, device, target):
    require_speed(target, width > 1000)
    torch.manual_seed(0)
    src, dst = scattered(21 * fan, width, dtype), scattered(21, width, dtype)
    src.peers[2::9] = -1
    span = Span(21, bounds and torch.tensor(bounds).int())
    depths, weights = torch.randint(fan + 1, (21,)).int(), torch.rand(21, fan)
    weights.view(-1)[src.row_map < 0] = torch.inf
    args = src, dst, span, fan, Terms(depths, weights), target
    compare(device, "reduce", *args, same=same_but_for_rounding)
    shifted = torch.cat([torch.zeros(32).int(), src.row_map])[: 21 * fan]
    shifted[32::7] = 2**30
    src = src._replace(row_map=shifted, map_table=torch.tensor([1]))
    ranks, silent = torch.randint(-1, 4, (21, fan)).int(), torch.tensor([0, 2, 0, 0])
    biases = torch.randn(21, width).to(dtype), spread(torch.randn(21, width).to(dtype))
    terms = Terms(None, None, ranks, *((silent, biases, 0.3) if bounds else ()))
    compare(device, "reduce", src, dst, span, fan, terms, target, same=same_but_for_rounding)


@pytest.mark.gpu
@pytest.mark.parametrize("items", [5, 300])
@pytest.mark.parametrize(
    ("width", "dtype", "fan"),
    [(7168, torch.bfloat16, 8), (2888, torch.float16, 32), (260, torch.float32, 1)],
)
def test_the_bulk_sum_gives_tritons_bits(width, dtype, fan, items, device, target):
    if target.arch < 90:
        pytest.skip("needs bulk copies")
    torch.manual_seed(0)
    src, dst = scattered(items * fan, width, dtype), scattered(items, width, dtype)
    src.peers[2::9] = -1
    tensors(src.data)[0].normal_()
    depths, weights = torch.randint(fan + 1, (items,)).int(), torch.rand(items, fan)
    weights.view(-1)[src.row_map < 0] = torch.inf
    shifted = torch.cat([torch.zeros(32).int(), src.row_map])[: items * fan]
    shifted[32::7] = 2**30
    ranks, silent = torch.randint(-1, 4, (items, fan)).int(), torch.tensor([0, 2, 0, 0])
    for rows, bounds, terms in (
        (src, torch.tensor([0, 2, items - 1]).int(), Terms(depths, weights)),
        (
            src._replace(row_map=shifted, map_table=torch.tensor([1])),
            None,
            Terms(None, None, ranks, silent, scale=0.3),
        ),
    ):
        ours, theirs = (
            on(device, (rows, dst, Span(items, bounds, 1), fan, terms)) for _ in range(2)
        )
        assert Adder.takes(*ours[:2], *ours[3:])
        Adder(build.load(target.arch), target)(*ours)
        triton_kernels.reduce(*theirs, target)
        for actual, expected in zip(tensors(ours), tensors(theirs), strict=True):
            assert_same(actual, expected)


@pytest.fixture(params=["integers", pytest.param("native", marks=pytest.mark.gpu)])
def fp8_target(request, target):
    return target if request.param == "native" else target._replace(arch=80)


def fp8_rows(rows, width, kind="float32", column_major=False):
    form = fp8_format(width, kind)
    scales = empty_scales((rows, form.scale_width), form.scale_dtype, column_major, "cpu")
    return Rows(torch.zeros(rows, width, dtype=torch.uint8), unwritten(scales))


@pytest.mark.parametrize(
    ("width", "dtype", "kind"),
    [
        (2880, torch.bfloat16, "float32"),
        (2880, torch.bfloat16, "ue8m0"),
        (130, torch.float16, "pow2"),
        (1, torch.float32, "ue8m0"),
    ],
)
def test_quantize_and_back(width, dtype, kind, device, fp8_target):
    torch.manual_seed(0)
    x = (torch.randn(9, width) * torch.logspace(-7, 3, 9)[:, None]).to(dtype)
    x[1], x[2, 0], x[3, -1] = 0, torch.nan, -torch.inf
    rows, out = fp8_rows(9, width, kind, column_major=width > 200), torch.zeros(9, width)
    compare(device, "quantize", x, rows, kind, fp8_target)

    def same(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    compare(device, "reduce", rows, Rows(out), Span(9), 1, Terms(), fp8_target, same=same)


def test_quantize_rounds_every_bfloat16(device, fp8_target):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    values = torch.where(values.abs() <= 448, values, 0).view(-1, 64)
    x = torch.cat([values, torch.full_like(values, 448)], dim=1)  # So that every scale is 1.
    rows = fp8_rows(*x.shape)
    compare(device, "quantize", x, rows, "float32", fp8_target)
    assert_same(rows.data, x.to(torch.float8_e4m3fn).view(torch.uint8))


def test_reduce_into_fp8(device, fp8_target):
    torch.manual_seed(0)
    src, depths = scattered(30, 300, torch.bfloat16), torch.randint(4, (10,)).int()
    compare(device, "reduce", src, fp8_rows(10, 300), Span(10), 3, Terms(depths), fp8_target)


def test_a_kernel_is_reused_only_for_rows_that_are_as_well_aligned(device, target):
    memory = torch.randn(4096).half()
    for start, row_stride, col_stride in (0, 64, 1), (1, 64, 1), (0, 65, 1), (0, 64, 2), (0, 64, 1):
        src = Rows(memory.as_strided((9, 32), (row_stride, col_stride), start))
        compare(device, "permute", src, Rows(torch.zeros(9, 32).half()), Span(9), 1, target)
