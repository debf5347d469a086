"""Where an update's time goes on one CPU worker, by torch's profiler."""

import time

from torch.profiler import ProfilerActivity, profile

from benchmarks.peers.setting import Update

_KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "mkldnn::"),
    "attention": ("aten::_scaled_dot_product",),
    "optimizer": ("aten::_fused", "aten::_foreach"),
    "other kernels": ("aten::",),
}


def break_down(update: Update) -> tuple[float, dict[str, float]]:
    """The update's loss, and its seconds by kind."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        loss = update()
        total = time.perf_counter() - start
    seconds = dict.fromkeys(_KINDS, 0.0)
    for event in profiler.key_averages():
        if kind := next((kind for kind, names in _KINDS.items() if event.key.startswith(names)), None):
            seconds[kind] += event.self_cpu_time_total / 1e6
    return loss, {**seconds, "Python and the rest": total - sum(seconds.values())}
