"""Runs torchrun, but after a signal its workers get TORCH_ELASTIC_SHUTDOWN_TIMEOUT seconds to save, 1,800 if unset.

torch 2.11 does not read that variable, and kills them after 30.
"""

import os
import signal

from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.run import main

_close = PContext.close


def close_patiently(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
    _close(self, death_sig, int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 1800)))


if __name__ == "__main__":
    PContext.close = close_patiently  # type: ignore[method-assign]
    main()
