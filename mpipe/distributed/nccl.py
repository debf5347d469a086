"""Makes the calls in which NCCL needs more care than gloo."""

import os

import torch.distributed as dist
from torch import Tensor
from torch.distributed import P2POp, irecv, isend

from mpipe.distributed.world import TIMEOUT
from mpipe.planner.routes import Ranks

ONE_CARD_VARIABLE = "MPIPE_NCCL_ON_ONE_CARD"
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
has_been_used = False


def identify_card(card: str | None, rank: int) -> str | None:
    """Returns the card's identity. NCCL refuses two ranks on one card, so in tests each can pass for a host."""
    if card is None or os.environ.get(ONE_CARD_VARIABLE) != "1":
        return card
    os.environ.update(NCCL_HOSTID=f"mpipe-rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return f"{card} for rank {rank}"


def new_group(ranks: Ranks) -> dist.ProcessGroup:
    """Returns an NCCL group whose errors do not abort the process, so that it can fall back, save or name the cause.

    torchrun sets torch's variable for that, so a default would not do. The watchdog ends what hangs.
    """
    global has_been_used
    has_been_used = True
    before = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = "0"
    try:
        return dist.new_group(list(ranks), TIMEOUT, "nccl")
    finally:
        del os.environ[_ERROR_HANDLING]
        if before is not None:
            os.environ[_ERROR_HANDLING] = before


def start_transfer(tensor: Tensor, peer: int, pair: dist.ProcessGroup, sends: bool) -> dist.Work:
    """Starts a batch of one, on the pair's communicator. A plain send would make another, and print a warning."""
    return dist.batch_isend_irecv([P2POp(isend if sends else irecv, tensor, peer, pair)])[0]
