from mpipe.ops.gradients import is_finite

__all__ = ["is_finite"]
