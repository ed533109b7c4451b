"""Random histories of what users do to a model, beside plain PyTorch in one process."""

import copy
import pickle
import random
from itertools import count

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.dense_layer import cheap_copies, close, device, whole
from support.models import same_state, small, with_lora
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel

import moe_comm

RANKS = 2


def rows(value):
    return value.to_local() if isinstance(value, DTensor) else value


WRITES = (
    lambda p, f: p.mul_(f),
    lambda p, f: p.data.mul_(f),
    lambda p, f: p.detach().mul_(f),
    lambda p, f: p.copy_(p * f),
    lambda p, f: torch.mul(p, f, out=p),
    lambda p, f: torch._foreach_mul_([p], f),
    lambda p, f: rows(p).data.mul_(f),
    lambda p, f: [expert.mul_(f) for expert in rows(p)],
)


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-3)


class History:
    """Each public method is a thing that a user may do. `pair` is ours, and then the plain one."""

    def __init__(self, seed, folder):
        self.random, self.folders = random.Random(seed), (folder / str(n) for n in count())
        plain = small("mixtral", initializer_range=0.1).to(device())
        self._use(self._sharded(copy.deepcopy(plain)), plain)

    def _sharded(self, model, **options):
        spares = self.random.randint(2, 4)
        return moe_comm.parallelize(model, redundant_experts=spares, max_tokens=64, **options)

    def _use(self, *pair):
        self.pair, self.optimizers = pair, [*map(new_optimizer, pair)]

    def _batches(self):
        """Of few distinct tokens, so that some experts are busy."""
        words = self.random.sample(range(50), 3)
        sizes = [self.random.randint(2, 30) for _ in range(RANKS)]
        return [torch.tensor([self.random.choices(words, k=n)], device=device()) for n in sizes]

    def _train(self, pair, optimizers):
        batches, (ours, plain) = self._batches(), pair
        ours(own := batches[dist.get_rank()], labels=own).loss.backward()
        (sum(plain(ids, labels=ids).loss for ids in batches) / RANKS).backward()
        for value in ours.parameters():
            if type(value) is nn.Parameter and value.grad is not None:
                dist.all_reduce(value.grad.div_(RANKS))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step(self):
        self._train(self.pair, self.optimizers)

    def rebalance(self):
        moe_comm.rebalance(self.pair[0], self.optimizers[0])

    @torch.no_grad()
    def write(self):
        name = self.random.choice([n for n, _ in self.pair[1].named_parameters() if "experts" in n])
        for write in self.random.sample(WRITES, 3):
            factor = self.random.choice((-1.3, 0.7, 1.2))
            for model in self.pair:
                write(model.get_parameter(name), factor)
            self._compare()

    def deep_copy(self):
        self.pair, self.optimizers = copy.deepcopy((self.pair, self.optimizers))

    def pickle(self):
        self._use(*pickle.loads(pickle.dumps(self.pair)))

    def average(self):
        averages = [*map(AveragedModel, self.pair)]
        for _ in range(2):
            self.step()
            for average, model in zip(averages, self.pair, strict=True):
                average.update_parameters(model)
        self._use(*(average.module for average in averages))

    def export(self):
        exported = {name: whole(value) for name, value in self.pair[0].named_parameters()}
        self.write()
        for model in self.pair:
            model.load_state_dict(exported)

    def roll_back(self):
        """`dcp.load` writes through the state dict, with no `load_state_dict`."""
        dcp.save(self.pair[0].state_dict(), checkpoint_id=(folder := next(self.folders)))
        saved = copy.deepcopy(self.pair[1].state_dict())
        self.step()
        self.rebalance()
        dcp.load(self.pair[0].state_dict(), checkpoint_id=folder)
        self.pair[1].load_state_dict(saved)

    def resume(self):
        self.step()
        state = dict(enumerate(get_state_dict(self.pair[0], self.optimizers[0])))
        dcp.save(state, checkpoint_id=(folder := next(self.folders)))
        optimizer = new_optimizer(model := self._sharded(small("mixtral")))
        dcp.load(state := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        self.pair, self.optimizers[0] = (model, self.pair[1]), optimizer

    def save_pretrained(self):
        self.pair[0].save_pretrained(folder := next(self.folders))
        self._use(self._sharded(small("mixtral"), checkpoint=folder), self.pair[1])

    def merge_an_adapter(self):
        tuned = [*map(with_lora, self.pair)]
        self._train(tuned, [*map(new_optimizer, tuned)])
        self.rebalance()
        self._compare()
        self._use(*(model.merge_and_unload().requires_grad_() for model in tuned))

    def generate(self):
        ids = self._batches()[dist.get_rank()]
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True}
        outs = [m.generate(ids, return_dict_in_generate=True, **options) for m in self.pair]
        close(outs[0].logits[0], outs[1].logits[0].double(), 1e-3, "generate")

    @torch.no_grad()
    def _compare(self):
        ids, (ours, plain) = self._batches()[dist.get_rank()], self.pair
        close(ours(ids).logits, expected := plain(ids).logits.double(), 1e-3, "logits")
        with moe_comm.frozen_weights(ours):
            close(ours(ids).logits, expected, 1e-3, "logits with frozen weights")


@cheap_copies()
def a_history(seed, folder):
    history, done = History(seed, folder), []
    actions = [name for name in vars(History) if name[0] != "_"] + ["step", "rebalance"] * 3
    for action in history.random.sample(actions, len(actions)):
        done.append(action)
        try:
            getattr(history, action)()
            history._compare()
            same_state(history.pair[0], history.pair[1].state_dict(), 1e-3)
        except Exception as error:
            error.add_note(f"after {done}")
            raise


@pytest.mark.parametrize("seed", range(4))
def test_any_history_follows_plain_pytorch(seed, in_a_job, tmp_path):
    in_a_job(RANKS, a_history, seed, tmp_path)
