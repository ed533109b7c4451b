"""Each Triton kernel against its reference: on the GPU if there is one, else in the interpreter."""

import re

import pytest
import torch
from support.kernels import compare, on, require_speed, tensors, unwritten
from support.oracle import Case, assert_same, make_ids, spread

from moe_comm import reference_kernels, triton_kernels
from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import (
    NOWHERE,
    BatchLayout,
    Destinations,
    KeptMeta,
    NodeRecvMaps,
    NodeSendMaps,
    RecvMaps,
    SendMaps,
)
from moe_comm.formats.node_message import DirectPuts, MessageBanks, NodeMessageLayout, RankMap
from moe_comm.formats.placement import CHOICES
from moe_comm.formats.quant import row_format
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import LINE, RowFormat, Rows, Span, Terms, empty_rows
from moe_comm.plan import BatchMeta
from moe_comm.reference_kernels.addressing import moved, words_at
from moe_comm.transports.nvshmem import build
from moe_comm.transports.nvshmem.copy import RowCopy, RowReduce

MANY_EXPERTS = 4096 if torch.cuda.is_available() else 300  # The interpreter is slow.
DIRECT_TOKENS = (256, 256) if torch.cuda.is_available() else (67, 17)  # By rank.

ROUTINGS = {
    "small": Case((9, 0, 17), experts=10, top_k=3),
    "segments": Case((300, 70), experts=64, top_k=8, max_tokens=300, id_dtype=torch.int32),
    "rounds": Case((50, 3, 21), experts=10, top_k=3, max_tokens=20, strided=True),
    "pipelined": Case((30, 7), experts=10, top_k=3, max_tokens=22),
    "few-experts": Case((5, 4, 3, 2, 1), experts=3, top_k=2, weighted=False),
    "widest": Case((4, 2, 1), experts=MANY_EXPERTS, top_k=64, max_tokens=3),
    "one-of-each": Case((3,), experts=1, top_k=1),
}


def config_of(case, rank, **conventions):
    sizes = case.experts, case.hidden, case.top_k, case.max_tokens
    depth = 3 if case is ROUTINGS["pipelined"] else 1
    return EPConfig(rank, len(case.tokens), *sizes, case.dtype, depth, **conventions)


def conventions_of(name):
    return dict.fromkeys(("shares_rows", "by_last_slot"), name.endswith("-deepep"))


def routing_inputs(case, rank):
    generator = torch.Generator().manual_seed(rank)
    ids = make_ids(case, case.tokens[rank], generator).to(case.id_dtype)
    weights = torch.rand(ids.shape, generator=generator)
    if case.strided:
        ids, weights = spread(ids), spread(weights.half())
    return ids, weights if case.weighted else None


def new(*size, dtype=torch.int32):
    return unwritten(torch.empty(size, dtype=dtype))


def new_histogram(config, tokens):
    large = tokens > config.most_direct_tokens
    return new(*routing.histogram_shape(config, tokens)) if large else None


def send_maps(config, tokens, weighted):
    weights = new(tokens, config.top_k, dtype=torch.float32) if weighted else None
    return SendMaps(new(tokens, config.fanout), new(tokens), new(tokens, config.top_k), weights)


def new_block(config, pushed):
    """Pushed routing goes to the ranks' places in reverse order, with a line between them."""
    if not pushed:
        return SendRouting(new(routing.block_words(config, config.max_tokens)))
    lines = routing.pushed_words(config) // routing.LINE_WORDS + 1
    words = new(config.ranks * lines * routing.LINE_WORDS)[: routing.pushed_words(config)]
    return SendRouting(words, torch.arange(config.ranks).flip(0) * lines)


def forget_unused(block, maps, config, direct=False):
    """Nothing reads the place of a slot that goes elsewhere, or a weight if there are none."""
    size, pushed = routing.record_words(config), block.table is not None
    most = config.round_size * (1 if pushed else config.fanout)
    for lines in block.table if pushed else [0]:
        start = block.records_at(config)
        if direct:
            start = -NodeMessageLayout(config, 1).head_words - most * size
        records = words_at(block.words, lines, start, most * size).view(-1, size)
        local, place, weights = records[:, routing.SLOTS :].split(config.top_k, dim=1)
        place.masked_fill_(local < 0, 0)
        weights *= maps.slot_weights is not None


def forgetting_unused_places(kernel):
    def route(ids, weights, histogram, round_, block, maps, status, config, *rest):
        kernel(ids, weights, histogram, round_, block, maps, status, config, *rest)
        forget_unused(block, maps, config)

    return route


@pytest.mark.parametrize("name", [*ROUTINGS, "small-deepep", "rounds-deepep", "pipelined-deepep"])
def test_histogram_and_route(name, device, limits):
    case, conventions = ROUTINGS[name.removesuffix("-deepep")], conventions_of(name)
    require_speed(limits, name in ("segments", "widest"))
    ours = forgetting_unused_places(triton_kernels.route)
    reference = forgetting_unused_places(reference_kernels.route)
    for rank in range(min(len(case.tokens), 2)):
        config, (ids, weights) = config_of(case, rank, **conventions), routing_inputs(case, rank)
        if len(ids):
            ids[-1, -1] = case.experts + 5
        if (histogram := new_histogram(config, len(ids))) is not None:
            compare(device, "histogram", ids, unwritten(histogram), config, limits)
        maps = unwritten(send_maps(config, len(ids), case.weighted))
        for round_ in range(config.rounds(max(case.tokens))):
            block, to = new_block(config, pushed := rank == 0), NOWHERE
            if pushed and config.rounds(len(ids)) == 1:
                to = Destinations(40, new(len(ids), config.fanout))
            args = ids, weights, histogram, round_, block, maps, torch.zeros(4, dtype=torch.int64)
            compare(device, "route", *args, config, limits, to, kernel=ours, reference=reference)


# The dtype and width of rows, their cast or the dtype of their scales, and whether owners push.
PACKED = {
    "small": (torch.bfloat16, 33, None, False),
    "rounds-deepep": (torch.bfloat16, 8, None, False),
    "few-experts": (torch.bfloat16, 4224, "float32", False),
    "rounds": (torch.float32, 130, "ue8m0", True),
    "one-of-each": (torch.float16, 64, "pow2", True),
    "few-experts-mxfp8": (torch.bfloat16, 4200, "mxfp8", False),
    "small-nvfp4": (torch.bfloat16, 4200, "nvfp4", True),
    "rounds-nvfp4": (torch.float32, 34, "nvfp4", False),
    "widest": (torch.uint8, 48, torch.float16, True),
    "segments": (torch.bfloat16, 16, None, True),
}


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("direct", [False, True], ids=["", "direct"])
def test_route_and_pack(name, direct, device, limits):
    case, (dtype, width, scales, pushes) = (
        ROUTINGS[re.sub("-(deepep|mxfp8|nvfp4)", "", name)],
        PACKED[name],
    )
    require_speed(limits, name in ("segments", "widest"))

    def forgetting(kernel):
        def run(*args):
            kernel(*args)
            forget_unused(*args[3:5], args[-2], direct)

        return run

    for rank in range(min(len(case.tokens), 2)):
        config, inputs = config_of(case, rank, **conventions_of(name)), routing_inputs(case, rank)
        most = min(config.most_direct_tokens, DIRECT_TOKENS[rank])
        ids, weights = (part if part is None else part[:most] for part in inputs)
        if placed := name in ("small", "segments"):  # Two slots are spare.
            ids[ids >= case.experts - 2] = -1
        ids[-1:, -1] = case.experts + 5
        generator = torch.Generator().manual_seed(rank)
        x = (torch.randn(len(ids), width, generator=generator) * 9).to(dtype)
        src, cast = (
            Rows(spread(x) if case.strided else x),
            scales if isinstance(scales, str) else None,
        )
        form = (
            row_format(width, cast) if cast else RowFormat(dtype, width, scales, 3 * bool(scales))
        )
        if scales and not cast:
            src = src._replace(scales=torch.randn(len(ids), 3, generator=generator).to(scales))
        size = (2 + config.round_size) * form.stride
        planes = (form.view(new(config.ranks * size, dtype=torch.uint8)[:size])[i] for i in (0, 1))
        dst = Rows(*planes, table=torch.arange(config.ranks).flip(0) * size // LINE)
        block, maps = new_block(config, True), send_maps(config, len(ids), case.weighted)
        puts, first_row = DirectPuts(), 2 if pushes else None
        if direct:
            lines = NodeMessageLayout(config, 1).front_room // LINE
            words = new((config.ranks * lines + 1) * routing.LINE_WORDS)[:1]
            block = SendRouting(words, (torch.arange(config.ranks).flip(0) + 1) * lines)
            sizes = (1 + config.ranks,), (config.ranks,), maps.ranks.shape, maps.ranks.shape
            distances = torch.arange(config.ranks).roll(rank).int()
            puts, first_row = DirectPuts(distances, *(new(*size) for size in sizes)), 0
        choices = None
        if placed:
            size = CHOICES * (case.experts - 2)
            choices = torch.randint(case.experts, (size,), generator=generator).int()
        routed = ids, choices, weights, block, maps, puts, torch.zeros(4).long()
        global_scale = torch.tensor([37.3]) if name == "small-nvfp4" else None
        args = *routed, src, dst, cast, global_scale, first_row
        if rank and not limits.sm_limited:  # A GPU with many SMs has a shape of its own.
            limits = limits._replace(sms=132)
        compare(
            device,
            "route_and_pack",
            *args,
            config,
            limits,
            kernel=forgetting(triton_kernels.route_and_pack),
            reference=forgetting(reference_kernels.route_and_pack),
        )


@pytest.mark.parametrize("name", ["rounds", "few-experts", "widest"])
def test_dispatch_layout(name, device, limits):
    case = ROUTINGS[name]
    ids, ranks = routing_inputs(case, 0)[0], 70 if name == "widest" else len(case.tokens)
    ids[0, 0] = case.experts
    marks = unwritten(torch.empty(len(ids), ranks, dtype=torch.uint8))
    compare(
        device,
        "dispatch_layout",
        ids,
        marks,
        torch.ones(ranks).int(),
        torch.ones(case.experts).int(),
        limits,
    )


@pytest.mark.parametrize("odd", [None, 0, 2, 299])
def test_compare_tags(odd, device, limits):
    words, record = torch.full((300, 3), 2**21 + 5, dtype=torch.int32), torch.zeros(16).long()
    words[:, :2] = -1
    if odd is not None:
        words[odd, 2] = 9
    compare(device, "compare_tags", words[:, 2], 1, False, record, limits)
    assert record.count_nonzero() == (odd is not None)


def histogram(ids, config):
    if (table := new_histogram(config, len(ids))) is not None:
        reference_kernels.histogram(ids, table, config, None)
    return table


def routing_for(case, rank, round_):
    config = config_of(case, rank)
    size = routing.block_words(config, case.max_tokens)
    words = torch.zeros(config.ranks * size, dtype=torch.int32)
    table = torch.arange(config.ranks).flip(0) * size // routing.LINE_WORDS
    for owner in range(config.ranks):
        ids, weights = routing_inputs(case, owner)
        maps = send_maps(config, len(ids), case.weighted)
        args = histogram(ids, config), round_, SendRouting(moved(words[:size], table[owner])), maps
        reference_kernels.route(ids, weights, *args, None, config, None)
    header_at = rank * routing.header_words(config)
    return RecvRouting(words, table, header_at, routing.records_start(config), config.fanout)


def recv_maps(case, config, layout, rows):
    fan, rounds = 1 if layout == "rank" else case.top_k, config.rounds(max(case.tokens))
    weighted, local = case.weighted and layout != "rank", config.local_experts
    meta = BatchMeta(new(local), new(local) if layout == "expert" else None, None, None)
    if layout == "rank":
        weights = new(rows, case.top_k, dtype=torch.float32) if case.weighted else None
        ids = new(rows, case.top_k, dtype=case.id_dtype)
        meta = BatchMeta(new(local), new(config.ranks), ids, weights)
    room = sum(case.tokens)
    weights = new(room, fan, dtype=torch.float32) if weighted else None
    per_token = *(new(room) for _ in range(5)), new(room, fan), new(room, fan)
    return RecvMaps(new(rounds + 1), *per_token, weights), meta


@pytest.mark.parametrize("layout", ["expert", "rank", "batched"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_receiving_maps(name, layout, device, limits):
    case, align = ROUTINGS[name], 4 if layout == "expert" else 1
    require_speed(limits, name in ("segments", "widest", "rounds", "pipelined"))
    room = sum(case.tokens) * (1 if layout == "rank" else case.top_k) + align * case.experts
    # Room to spare, an overflow, and a fixed place for each owner's rows.
    batches = [(0, room, 0), (len(case.tokens) - 1, 2, 0)]
    batches += [(0, len(case.tokens) * max(case.tokens), max(case.tokens))] * (layout == "rank")
    for rank, rows, pitch in batches:
        config = config_of(case, rank)
        maps, meta = recv_maps(case, config, layout, rows)
        copies = [part if part is None else new(*part.shape, dtype=part.dtype) for part in meta]
        kept = KeptMeta(*copies, new(1))._replace(
            topk_idx=new(rows, case.top_k) if layout == "rank" else None
        )
        seen, status = torch.ones(config.local_experts).long(), torch.zeros(4).long()
        for round_ in range(len(maps.bounds) - 1):
            span = Span(sum(case.tokens), maps.bounds, round_)
            received = routing_for(case, rank, round_)
            compare(
                device,
                "recv_counts",
                received,
                align,
                torch.zeros(3 + len(seen)).long(),
                config,
                limits,
            )
            written = (
                maps,
                meta,
                kept,
                BatchLayout(layout, align, rows, pitch),
                span._replace(bounds=None),
            )
            compare(device, "build_recv_maps", received, *written, seen, status, config, limits)
            width, lines = config.fanout if layout == "rank" else case.top_k, 200
            inboxes = unwritten(torch.empty(config.ranks * lines * LINE // 4, dtype=torch.int32))
            inbox = inboxes[: case.max_tokens * width].view(-1, width)
            table = torch.arange(config.ranks) * lines
            compare(device, "send_row_indices", maps, 11, inbox, table, span, limits)
            if layout == "expert":
                slots = inboxes[: 2 * inbox.numel()].view(-1, 2)
                side = Rows(slots, None, maps.tokens, table, maps.owners)
                y = spread(torch.randint(99, (rows, 2)).int())
                compare(device, "scatter_by_topk", y, side, maps, span, limits)
        if layout == "expert":
            # Small integers, so that a dot product is exact in any order.
            grads, y = torch.randint(-4, 4, (2, rows, 40)).half()
            dots = unwritten(torch.empty(maps.rows.shape))
            compare(device, "combine_backward", grads, spread(y), dots, maps, 0.25, limits)


NODE_MESSAGES = {
    "interleaved": (
        Case((150,) * 6, experts=20, top_k=3, max_tokens=160),
        ((0, 3), (1, 4), (2, 5)),
    ),
    "3-ranks-a-node": (
        Case((9,) * 6, experts=4096, top_k=64, max_tokens=9),
        ((0, 1, 2), (3, 4, 5)),
    ),
    "direct": (Case((11,) * 3, experts=2, top_k=2), ((0,), (1,), (2,))),
    "no-tokens": (Case((0,) * 4), ((0, 1), (2, 3))),
}


@pytest.mark.parametrize("name", NODE_MESSAGES)
def test_node_messages(name, device, limits):
    case, nodes = NODE_MESSAGES[name]
    config, rank = config_of(case, 1), 1
    messages, (ids, weights) = NodeMessageLayout(config, len(nodes[0])), routing_inputs(case, rank)
    block = torch.zeros(routing.block_words(config, case.max_tokens), dtype=torch.int32)
    maps = send_maps(config, len(ids), True)
    args = histogram(ids, config), 0, SendRouting(block), maps, None, config, None
    reference_kernels.route(ids, weights, *args)

    count, lines = len(nodes), messages.front_room // LINE
    slots = MessageBanks(
        new((count * lines + 1) * routing.LINE_WORDS)[:1], torch.tensor([lines]), lines
    )
    node_maps = NodeSendMaps(
        new(1 + count), new(count), *(new(*maps.ranks.shape) for _ in range(2))
    )
    rank_map = RankMap.of(nodes, rank, "cpu")
    compare(
        device,
        "pack_node_messages",
        maps.ranks,
        block,
        slots,
        node_maps,
        rank_map,
        messages,
        limits,
    )

    # The same messages stand in for those that arrive.
    received = RecvRouting(
        slots.words, (torch.arange(count) + 1) * lines, 0, -messages.head_words, 0
    )
    most = count * case.max_tokens
    sums = (
        (new(most), new(most, messages.fanout), new(most)) if messages.node_size > 1 else [None] * 3
    )
    owners = torch.arange(count).flip(0).int()
    compare(
        device,
        "unpack_node_messages",
        received,
        owners,
        NodeRecvMaps(new(2 + count), *sums),
        messages,
        limits,
    )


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


def cuda_copy(tma):
    def move(src, dst, span, fan, limits):
        zeros = torch.zeros(2**16, dtype=torch.uint8, device=src.data.device)
        draws = zeros.new_zeros(1, dtype=torch.int32)
        RowCopy(build.load(limits.arch), limits, zeros, draws, tma)(src, dst, span, fan)
        assert not draws.item()

    return move


COPIES = [
    pytest.param(None, id="triton"),
    pytest.param(cuda_copy(True), id="tma", marks=pytest.mark.gpu),
    pytest.param(cuda_copy(False), id="vector", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("kernel", COPIES)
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
def test_permute(width, dtype, fan, kernel, device, limits):
    require_speed(limits, width > 1000)
    torch.manual_seed(0)
    items = 700 if device.type == "cuda" else 23
    src, dst = scattered(items, width, dtype), scattered(items * fan, width, dtype)
    span = Span(items, torch.tensor([0, 2, items - 1]).int(), 1)
    compare(device, "permute", src, dst, span, fan, limits, kernel=kernel)


@pytest.mark.parametrize("kernel", COPIES[1:])
@pytest.mark.parametrize("by_peer", [False, True])
@pytest.mark.parametrize("width", [1024, 9008])
def test_warps_draw_every_run_of_a_large_copy(width, by_peer, kernel, device, limits):
    """From sizes that need no draw, through those that leave some runs empty."""
    torch.manual_seed(0)
    for items in 140, 145, 193, 1001, 2500, 4001:
        src = Rows(torch.randint(99, (items, width)).byte(), torch.rand(items, 9))
        dst = Rows(*(torch.zeros_like(part) for part in src[:2]), torch.randperm(items).int())
        span = Span(items, torch.tensor([2, items]).int() if by_peer else None)
        compare(device, "permute", src, dst, span, 1, limits, kernel=kernel)


def test_permute_copies_the_first_of_an_items_rows(device, limits):
    rows, out = torch.arange(12.0, device=device).view(6, 2), torch.zeros(2, 2, device=device)
    row_map = torch.tensor([4, 0, 1, 2, 5, 3], dtype=torch.int32, device=device)
    triton_kernels.permute(Rows(rows, row_map=row_map), Rows(out), Span(2), 1, limits, src_fan=3)
    assert out.tolist() == [[8, 9], [4, 5]]


@pytest.mark.parametrize("kernel", COPIES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
def test_permute_scales_into_column_major_groups(dtype, kernel, device, limits):
    require_speed(limits, True)
    torch.manual_seed(0)
    src = Rows(torch.randint(99, (21, 9008)).byte(), spread(torch.randint(99, (21, 71)).to(dtype)))
    scales = unwritten(empty_rows((6, 7, 71), dtype, True, "cpu"))
    dst = Rows(torch.zeros(6, 9, 9008).byte()[:, :7], scales, torch.randperm(42).int())
    span = Span(21, torch.tensor([0, 21]).int())
    compare(device, "permute", src, dst, span, 2, limits, kernel=kernel)


def test_zero_gaps(device, limits):
    counts, ends = torch.tensor([3, 0, 8, 9, 2]).int(), torch.tensor([8, 8, 16, 32, 35]).int()
    compare(device, "zero_gaps", spread(torch.randn(35, 130)), counts, ends, 8, limits)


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
def test_reduce(width, dtype, fan, bounds, device, limits):
    require_speed(limits, width > 1000)
    torch.manual_seed(0)
    src, dst = scattered(21 * fan, width, dtype), scattered(21, width, dtype)
    src.peers[2::9] = -1
    span = Span(21, bounds and torch.tensor(bounds).int())
    num_valid, weights = torch.randint(fan + 1, (21,)).int(), torch.rand(21, fan)
    weights.view(-1)[src.row_map < 0] = torch.inf
    args = src, dst, span, fan, Terms(num_valid, weights), limits
    compare(device, "reduce", *args, same=same_but_for_rounding)
    shifted = torch.cat([torch.zeros(32).int(), src.row_map])[: 21 * fan]
    shifted[32::7] = 2**30
    src = src._replace(row_map=shifted, map_table=torch.tensor([1]))
    ranks, silent = torch.randint(-1, 4, (21, fan)).int(), torch.tensor([0, 2, 0, 0])
    biases = torch.randn(21, width).to(dtype), spread(torch.randn(21, width).to(dtype))
    terms = Terms(None, None, ranks, *((silent, biases, 0.3) if bounds else ()))
    compare(device, "reduce", src, dst, span, fan, terms, limits, same=same_but_for_rounding)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "fan", "items"),
    [
        *((7168, torch.bfloat16, 8, items) for items in (5, 300)),
        *((2888, torch.float16, 32, items) for items in (5, 300)),
        *((260, torch.float32, 1, items) for items in (5, 300, 5000)),
    ],
)
def test_the_tma_sum_gives_tritons_bits(width, dtype, fan, items, device, limits):
    if limits.arch < 90:
        pytest.skip("needs TMA")
    torch.manual_seed(0)
    src, dst = scattered(items * fan, width, dtype), scattered(items, width, dtype)
    src.peers[2::9] = -1
    tensors(src.data)[0].normal_()
    num_valid, weights = torch.randint(fan + 1, (items,)).int(), torch.rand(items, fan)
    weights.view(-1)[src.row_map < 0] = torch.inf
    shifted = torch.cat([torch.zeros(32).int(), src.row_map])[: items * fan]
    shifted[32::7] = 2**30
    ranks, silent = torch.randint(-1, 4, (items, fan)).int(), torch.tensor([0, 2, 0, 0])
    for rows, bounds, terms in (
        (src, torch.tensor([0, 2, items - 1]).int(), Terms(num_valid, weights)),
        (
            src._replace(row_map=shifted, map_table=torch.tensor([1])),
            None,
            Terms(None, None, ranks, silent, scale=0.3),
        ),
    ):
        ours, theirs = (
            on(device, (rows, dst, Span(items, bounds, 1), fan, terms)) for _ in range(2)
        )
        assert RowReduce.takes(*ours[:2], *ours[3:])
        draws = torch.zeros(1, dtype=torch.int32, device=device)
        RowReduce(build.load(limits.arch), limits, draws)(*ours)
        assert not draws.item()
        triton_kernels.reduce(*theirs, limits)
        for actual, expected in zip(tensors(ours), tensors(theirs), strict=True):
            assert_same(actual, expected)


def fp8_rows(rows, width, kind="float32", column_major=False):
    form = row_format(width, kind)
    scales = empty_rows((rows, form.scale_width), form.scale_dtype, column_major, "cpu")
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
def test_quantize_and_back(width, dtype, kind, device, fp8_limits):
    torch.manual_seed(0)
    x = (torch.randn(9, width) * torch.logspace(-7, 3, 9)[:, None]).to(dtype)
    x[1], x[2, 0], x[3, -1] = 0, torch.nan, -torch.inf
    rows, out = fp8_rows(9, width, kind, column_major=width > 200), torch.zeros(9, width)
    compare(device, "quantize", x, rows, kind, fp8_limits)

    def same(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    compare(device, "reduce", rows, Rows(out), Span(9), 1, Terms(), fp8_limits, same=same)


def test_quantize_rounds_every_bfloat16(device, fp8_limits):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    values = torch.where(values.abs() <= 448, values, 0).view(-1, 64)
    x = torch.cat([values, torch.full_like(values, 448)], dim=1)  # So that every scale is 1.
    rows = fp8_rows(*x.shape)
    compare(device, "quantize", x, rows, "float32", fp8_limits)
    assert_same(rows.data, x.to(torch.float8_e4m3fn).view(torch.uint8))


def test_reduce_into_fp8(device, fp8_limits):
    torch.manual_seed(0)
    src, num_valid = scattered(30, 300, torch.bfloat16), torch.randint(4, (10,)).int()
    compare(device, "reduce", src, fp8_rows(10, 300), Span(10), 3, Terms(num_valid), fp8_limits)


def test_a_kernel_is_reused_only_for_rows_that_are_as_well_aligned(device, limits):
    memory = torch.randn(4096).half()
    for start, row_stride, col_stride in (0, 64, 1), (1, 64, 1), (0, 65, 1), (0, 64, 2), (0, 64, 1):
        src = Rows(memory.as_strided((9, 32), (row_stride, col_stride), start))
        compare(device, "permute", src, Rows(torch.zeros(9, 32).half()), Span(9), 1, limits)
