"""Tells which cards a build of torch has kernels for."""

import re
from collections.abc import Sequence

# The compute capabilities that PyTorch's own x86-64 wheels are built for, from 2.11 to 2.13.
_WHEELS = {
    "CUDA 13.0 build (cu130)": ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    "CUDA 12.6 build (cu126)": ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"),
}

_REMEDY = "Install that, as pytorch.org/get-started shows, or leave the card out of devices=."

Capability = tuple[int, int]


def supports(targets: Sequence[str], capability: Capability) -> bool:
    """Returns whether a target suits the card. Machine code serves later minor versions, and PTX all later cards."""
    for target in targets:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", target):
            built = (int(match[2]), int(match[3]))
            if built <= capability and (match[1] == "compute" or built[0] == capability[0]):
                return True
    return False


def advice(capabilities: Sequence[Capability]) -> str:
    """Returns which build to install for these cards, the first of which is not supported."""
    for needed, scope in ((capabilities, "all of this machine's cards"), (capabilities[:1], "it, but not the others")):
        for wheel, targets in _WHEELS.items():
            if all(supports(targets, capability) for capability in needed):
                return f"torch's {wheel} supports {scope}. {_REMEDY}"
    return "None of torch's published builds supports it. Leave it out of devices=."
