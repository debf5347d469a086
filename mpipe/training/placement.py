"""Holds a run's engine, so that there is one place from which to free it and one in which to put the next."""

import gc

from mpipe.hardware.device import Device
from mpipe.hardware.host import release_freed_memory
from mpipe.runtime.engine import Engine


class Placement:
    """Nothing else may keep the engine from one update to the next."""

    def __init__(self, engine: Engine, device: Device) -> None:
        self._device = device
        self._engine: Engine | None = None
        self.take(engine)

    @property
    def engine(self) -> Engine:
        assert self._engine is not None
        return self._engine

    def take(self, engine: Engine) -> None:
        self._engine, self.failures = engine, engine.collect_failures()

    def release_disk(self) -> None:
        if self._engine:
            self._engine.parameters.release_disk()

    def free(self) -> None:
        """Gives back all that an engine has taken of the device, the host's RAM and the disk."""
        if self._engine:
            self._engine.synchronize()
        self.release_disk()
        self._engine = None
        gc.collect()  # An engine's parts refer to each other.
        self._device.release_cache()
        release_freed_memory()
