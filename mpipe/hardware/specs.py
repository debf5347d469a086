"""Parses the `devices=` setting."""

import re
from dataclasses import dataclass

from mpipe.errors import UserError, did_you_mean
from mpipe.hardware.cards import CARDS
from mpipe.utils.sizes import parse_bytes

MAX_DEVICES = 512


@dataclass(frozen=True)
class DeviceSpec:
    label: str
    """This is the device as the user wrote it."""
    kind: str
    """This is `cpu`, `cuda` or the name of a card in the catalogue."""
    index: int = 0
    cap: int | None = None

    @property
    def is_real(self) -> bool:
        return self.kind not in CARDS


def parse_devices(text: str) -> list[DeviceSpec]:
    """Returns the devices of an explicit list. `auto` is for `devices.local_devices` to resolve."""
    specs = [spec for item in text.strip("[] ").split(",") if item.strip() for spec in _repeated(item.strip())]
    if not 0 < len(specs) <= MAX_DEVICES:
        raise UserError(f"devices must name between 1 and {MAX_DEVICES} devices.")
    if len({spec.is_real for spec in specs}) > 1:
        raise UserError("devices mixes real devices with cards from the catalogue. Use one sort or the other.")
    for spec in specs:
        uses = [other for other in specs if (other.kind, other.index) == ("cuda", spec.index)]
        if len(uses) > 1 and any(use.cap is None for use in uses):
            raise UserError(
                f"devices names cuda:{spec.index} more than once. Give each use a cap, as in cuda:{spec.index}@8GiB."
            )
    return specs


def _repeated(item: str) -> list[DeviceSpec]:
    match = re.fullmatch(r"(\d{1,9})\s*[xX]\s*(.+)", item)
    return [_parse_device(match[2])] * min(int(match[1]), MAX_DEVICES + 1) if match else [_parse_device(item)]


def _parse_device(item: str) -> DeviceSpec:
    name, at, size = (part.strip() for part in item.partition("@"))
    try:
        cap = parse_bytes(size) if at else None
    except ValueError as error:
        raise UserError(f"In devices, {item}: {error}.") from None
    if name.lower() in ("cpu", *CARDS):
        return DeviceSpec(item, name.lower(), cap=cap)
    if match := re.fullmatch(r"cuda(?::(\d+))?", name.lower()):
        return DeviceSpec(item, "cuda", int(match[1] or 0), cap)
    raise UserError(
        f"Unknown device {name}.{did_you_mean(name.lower(), ['cpu', 'cuda:0', *CARDS])} Write auto, a list such as "
        f"cuda:0,cuda:1@8GiB or cpu@600MiB,cpu, or for mpipe plan any of: {', '.join(CARDS)}."
    )
