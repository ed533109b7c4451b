from torch import Tensor

from moe_comm.formats.status import BACKWARD_OVERFLOW, MISMATCH, PEER_OVERFLOW, mismatch_word
from moe_comm.formats.tags import OVERFLOWED
from moe_comm.utils.device import DeviceLimits


def compare_tags(
    words: Tensor, own: int, backward: bool, status: Tensor, limits: DeviceLimits
) -> None:
    mine = int(words[own]) % OVERFLOWED
    for rank, said in enumerate(words.tolist()):
        if said % OVERFLOWED != mine:
            status[MISMATCH] = mismatch_word(rank, said % OVERFLOWED, mine)
        if said >= OVERFLOWED and (backward or rank != own):
            status[BACKWARD_OVERFLOW if backward else PEER_OVERFLOW] = 1
