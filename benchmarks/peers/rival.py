"""Makes a CPU worker half as fast, in every library and type: a busy process takes turns with it on each core."""

import os
import subprocess
import sys


def start_rivals() -> None:
    """They end with this process."""
    for cpu in os.sched_getaffinity(0):
        subprocess.Popen([sys.executable, __file__, str(os.getpid()), str(cpu)])


if __name__ == "__main__":
    parent, core = map(int, sys.argv[1:])
    os.sched_setaffinity(0, {core})
    while os.getppid() == parent:
        sum(range(10**4))
