"""Units and optimizer slots in one process, set up as the engine does."""

import torch

from mpipe.data.batching.samples import Samples, TokenBatch
from mpipe.model.storage import Format, Formats
from mpipe.optim.rule import rule_for
from mpipe.runtime.stage import MicroBatchState


def formats(weight=torch.float32, master=torch.float32):
    return Formats(Format(weight), Format(master), Format(master))


def micro_batch_state(tokens, length, samples, seed=0):
    return MicroBatchState(TokenBatch(Samples(tokens, length), range(samples)).micro_batch(seed))


def slot_around(spec, weight, grad, options, master_dtype):
    slot = rule_for(options).slot(spec, weight, grad, formats(weight.dtype, master_dtype).storage(spec))
    slot.master.copy_(weight)
    return slot
