"""Padding is not dispatched, counted or given capacity, and evaluation drops nothing."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import dense_layer
from support.dense_layer import HIDDEN, TOP_K, close, device, inputs, loss, make_layer, whole
from support.models import small, texts

import moe_comm
from moe_comm import expert_load, parallelize

TOKENS = 24, 16


def masked(options, compiled):
    """The oracle is the same layer on the real tokens alone."""
    layer, x = make_layer(shared_experts=16, **options), inputs(TOKENS)[dist.get_rank()]
    mask, found = torch.arange(len(x), device=x.device) % (2 + dist.get_rank()) > 0, []
    padded = x.masked_fill(~mask[:, None], torch.nan).view(2, -1, HIDDEN)
    run = dense_layer.traced(layer) if compiled else layer
    for call in partial(layer, x[mask]), partial(run, padded, mask=mask.view(2, -1).long()):
        out, *losses = call(return_balance_loss=True, return_z_loss=True)
        (loss(out) + sum(losses)).backward()
        grads = [whole(p.grad) for p in layer.parameters()]
        found.append((losses, grads, expert_load(layer, reset=True)[""]._asdict(), out))
        torch.optim.SGD(layer.parameters(), 0).step()
        layer.zero_grad()
    torch.testing.assert_close(found[1][:3], found[0][:3], atol=1e-4, rtol=1e-4)
    out = out.view(-1, HIDDEN)
    torch.testing.assert_close(out[mask], found[0][3])
    assert not out[~mask].any() and found[1][2]["per_expert"].sum() == TOP_K * (12 + 10)


@pytest.mark.parametrize(
    ("options", "compiled"),
    [({}, False), ({"capacity_factor": 0.7, "global_balance": True}, False), ({}, True)],
    ids=str,
)
def test_a_layer_leaves_out_masked_tokens(options, compiled, on_ranks):
    on_ranks(2, masked, options, compiled)


def test_a_wrong_mask():
    layer, (x,) = make_layer(), inputs([4])
    for mask in x[:, 0], x[:3, 0] > 0:
        with pytest.raises(ValueError, match=r"mask is torch.\w+ \[\d\].* of shape \[4\]"):
            layer(x, mask=mask)
    with pytest.raises(TypeError, match="mask is a list"):
        layer(x, mask=[1] * 4)


def evaluation():
    layer, x = make_layer(capacity_factor=0.3), inputs(TOKENS)[dist.get_rank()]
    state = {name: whole(value).double() for name, value in layer.state_dict().items()}
    close(layer.eval()(x), dense_layer.forward(state, x.double()), 1e-4, "evaluation")
    assert expert_load(layer)[""].dropped == 0
    layer.train()(x)
    assert expert_load(layer)[""].dropped > 0

    reference, ids = small("mixtral").to(device()), texts()[dist.get_rank()]
    model = parallelize(copy.deepcopy(reference), capacity_factor=0.3).train()
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    assert not any(load.dropped for load in expert_load(model).values())


def test_a_capacity_factor_drops_only_in_training(on_ranks):
    on_ranks(2, evaluation)


def batch(rank, seed):
    """Padded on the left and on the right. Each seed has the same shape, and another mask."""
    ids = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(seed + 9 * rank))
    mask = torch.ones_like(ids)
    mask[0, : 2 + seed], mask[1, 4 + rank + seed :] = 0, 0
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    given = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: value.to(device()) for name, value in given.items()}


def attention_masks(form):
    reference, rank = small("mixtral").to(device()).train(), dist.get_rank()
    run = model = parallelize(copy.deepcopy(reference))
    if form in ("recomputed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": form == "reentrant"})
    if form == "compiled":
        run = torch.compile(model, backend="aot_eager")
    batches = [[batch(owner, seed) for seed in range(2)] for owner in range(2)]
    expected = [[reference(**given) for given in own] for own in batches]
    (sum(out.loss for own in expected for out in own) / 2).backward()
    outs = [run(**given) for given in batches[rank]]
    for out, theirs, given in zip(outs, expected[rank], batches[rank], strict=True):
        real = given["attention_mask"] > 0
        close(out.logits[real], theirs.logits[real].double(), 1e-4, "logits")
    if form == "reentrant":
        sum(out.loss for out in outs).backward()
    for out in outs if form != "reentrant" else ():
        out.loss.backward()
    for key, value in model.named_parameters():
        if ".experts." in key:
            close(whole(value.grad), reference.get_parameter(key).grad.double(), 1e-3, key)
    real = sum(int(given["attention_mask"].sum()) for own in batches for given in own)
    assert {int(load.per_rank.sum()) for load in expert_load(model).values()} == {2 * real}


@pytest.mark.parametrize("form", ["eager", "recomputed", "reentrant", "compiled"])
def test_a_model_follows_each_passs_attention_mask(form, on_ranks):
    on_ranks(2, attention_masks, form)


def padded_prompts():
    reference, given = small("mixtral").to(device()).eval(), batch(dist.get_rank(), 1)
    model, given["attention_mask"][1] = parallelize(copy.deepcopy(reference)), 1
    del given["labels"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, **given}
    assert torch.equal(model.generate(**options), reference.generate(**options))
    loads = moe_comm.expert_load(model).values()
    assert {int(load.per_rank.sum()) for load in loads} == {2 * 2 * (6 + 9 + 2 * 2)}


def test_generate_sends_no_padding(on_ranks):
    on_ranks(2, padded_prompts)
