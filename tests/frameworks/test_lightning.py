"""Lightning's `strategy="ddp"` on sharded experts, against one process."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, inputs, make_layer
from support.harness import GPU

import moe_comm


@mock.patch.dict(os.environ)
def fitted(folder, resume=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.layer = make_layer(shared_experts=8)

        def training_step(self, x):
            return self.layer(x).sin().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3, eps=1e-4)

    if GPU:  # The ranks share it, so each acts as a node.
        os.environ.update(LOCAL_RANK="0", NODE_RANK=str(dist.get_rank()))
    ranks, module = dist.get_world_size(), Module()
    batches = [x.cpu().chunk(ranks)[dist.get_rank()] for x in inputs([12] * 2)]
    trainer = lightning.Trainer(
        accelerator="gpu" if GPU else "cpu",
        devices=1 if GPU else ranks,
        num_nodes=ranks if GPU else 1,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=2,
        gradient_clip_val=1e-3,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    )
    trainer.fit(module, torch.utils.data.DataLoader(Batches(batches), None), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")  # By now the module is on the CPU.
    final = {key: value.tolist() for key, value in moe_comm.named_full_tensors(module)}
    saved = torch.load(folder / "last.ckpt", weights_only=False)["state_dict"]
    assert {key: value.tolist() for key, value in saved.items()} == final
    return final


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("resumed_on", [1, 2])
def test_ddp_trains_saves_and_resumes(resumed_on, in_a_job, tmp_path):
    (expected,) = in_a_job(1, fitted, tmp_path / "one")
    runs = in_a_job(2, fitted, tmp_path / "all")
    runs += in_a_job(resumed_on, fitted, tmp_path / "again", tmp_path / "all/epoch=0.ckpt")
    for run in runs:
        for key, value in expected.items():
            close(torch.tensor(run[key]), torch.tensor(value).double(), 1e-5, key)
