from torch import Tensor

from moe_comm.formats.status import MISMATCH, mismatch_word
from moe_comm.utils.device import DeviceLimits


def compare_tags(words: Tensor, own: int, status: Tensor, limits: DeviceLimits) -> None:
    said = words.tolist()
    for rank, theirs in enumerate(said):
        if theirs != said[own]:
            status[MISMATCH] = mismatch_word(rank, theirs, said[own])
