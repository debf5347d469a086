"""A toy optimizer, added as the manual says: this file, and its last line."""

from mpipe.config.settings import OPTIMIZERS
from mpipe.optim.rule import ElementwiseRule

DECAY = 0.75


class SoftSign(ElementwiseRule):
    """Steps by a running mean of the gradients, squashed into -1 to 1."""

    state_names = ("mean",)
    temporaries = 1

    def apply_in_fp32(self, slots, step):
        for slot in slots:
            mean = slot.state["mean"].mul_(DECAY).add_(slot.grad, alpha=(1 - DECAY) * step.gradient_factor)
            slot.master.addcdiv_(mean, mean.abs().add_(0.01), value=-step.lr)


OPTIMIZERS["softsign"] = "tests.support.toy_optimizer:SoftSign"
