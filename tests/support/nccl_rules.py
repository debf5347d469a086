"""Records the calls that a rank makes to torch.distributed, and replays all ranks' calls under NCCL's rules.

gloo forgives much that NCCL does not. Here every call blocks until it is matched, calls match in order and
without tags, and sizes and types must agree exactly.
"""

import inspect
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

_RECORDED = ("isend", "irecv", "all_reduce", "broadcast", "reduce", "all_gather", "all_gather_object")
_UNMODELLED = ("send", "recv", "barrier", "scatter", "gather", "all_to_all", "reduce_scatter")


class Call(NamedTuple):
    name: str
    ranks: tuple
    """(sender, receiver) for a transfer, the group for a collective."""
    message: tuple


class RuleViolation(AssertionError):
    pass


@contextmanager
def recording():
    calls = []

    def recorder(name):
        real = getattr(dist, name)
        signature = inspect.signature(real)

        def record(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            assert not given.get("tag"), "NCCL has no tags"
            tensor = given.get("tensor")
            assert tensor is None or tensor.is_contiguous(), "NCCL needs dense tensors"
            message = () if tensor is None else (tensor.numel(), str(tensor.dtype))
            if name == "isend":
                calls.append(Call("transfer", (dist.get_rank(), given["dst"]), message))
            elif name == "irecv":
                calls.append(Call("transfer", (given["src"], dist.get_rank()), message))
            else:
                group = tuple(dist.get_process_group_ranks(given.get("group") or dist.group.WORLD))
                options = (given.get("src"), given.get("dst"), str(given.get("op")))
                calls.append(Call(name, group, message + options))
            return real(*args, **kwargs)

        return record

    def record_batch(operations, real=dist.batch_isend_irecv):
        (only,) = operations
        assert only.tensor.is_contiguous() and not only.tag
        assert only.group.size() == 2, "every rank of a group must take part in its first batch"
        ends = (dist.get_rank(), only.peer) if only.op.__name__ == "isend" else (only.peer, dist.get_rank())
        # A batched call and a plain one use different communicators, and so never match.
        calls.append(Call("transfer", ends, (only.tensor.numel(), str(only.tensor.dtype), "batched")))
        return real(operations)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "batch_isend_irecv", record_batch))
        for name in _RECORDED:
            stack.enter_context(mock.patch.object(dist, name, recorder(name)))
        for name in _UNMODELLED:
            stack.enter_context(mock.patch.object(dist, name, side_effect=AssertionError(f"{name} is not modelled")))
        yield calls


def check(calls_by_rank):
    """Returns the number of transfers matched."""
    position = [0] * len(calls_by_rank)

    def waiting(rank):
        return calls_by_rank[rank][position[rank]] if position[rank] < len(calls_by_rank[rank]) else None

    transfers = 0
    while pending := [call for call in map(waiting, range(len(position))) if call]:
        ready = (call for call in pending if all(waiting(r) and waiting(r)[:2] == call[:2] for r in call.ranks))
        call = next(ready, None)
        if call is None:
            raise RuleViolation(f"deadlock: the ranks wait in {[waiting(rank) for rank in range(len(position))]}")
        if len({waiting(rank).message for rank in call.ranks}) > 1:
            raise RuleViolation(f"mismatch: {[waiting(rank) for rank in call.ranks]}")
        for rank in call.ranks:
            position[rank] += 1
        transfers += call.name == "transfer"
    return transfers
