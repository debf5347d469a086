"""Holds what every worker sets up first."""

from dataclasses import dataclass

from mpipe.config.keys import short_name
from mpipe.config.recipe import Recipe
from mpipe.distributed.transport import Transport
from mpipe.distributed.world import World
from mpipe.errors import SharedError
from mpipe.hardware.device import Device
from mpipe.hardware.devices import open_device
from mpipe.hardware.specs import DeviceSpec
from mpipe.measure.live import LiveDevices
from mpipe.report.display import say
from mpipe.workers.signals import StopRequest

# Each machine may have its own devices and its own copy of the files.
_LOCAL_SETTINGS = {"devices", "host_memory", "data", "tokenizer", "finetune_from_model", "plan", "save_dir"}
_LOCAL_SETTINGS |= {"offload_dir", "offload_space"}


@dataclass(frozen=True)
class Worker:
    world: World
    device: Device
    transport: Transport
    devices: LiveDevices
    stop: StopRequest

    @staticmethod
    def start(world: World, spec: DeviceSpec, recipe: Recipe, stop: StopRequest) -> "Worker":
        _check_same_settings(world, recipe)
        workers, options = world.rank_info.local_size, recipe.settings.parallel
        device = world.on_every_rank(lambda: open_device(spec, workers, options.host_memory, bool(options.disk_folder)))
        transport = Transport(world, device)
        return Worker(world, device, transport, LiveDevices(transport, recipe.settings), stop)

    def say(self, text: str, stream: str = "stdout", end: str = "\n") -> None:
        if self.world.rank == 0:
            say(text, stream, end)

    def log(self, text: str) -> None:
        """Prints to standard error, for a command whose standard output is its result."""
        self.say(text, "stderr")

    def stopped_status(self) -> int:
        """Returns the exit status for the signal that any rank has had, or 0."""
        number = int(max(self.world.gather_numbers([self.stop.signal_number])[0]))
        return number and 128 + number


def _check_same_settings(world: World, recipe: Recipe) -> None:
    groups = recipe.settings.model_dump(by_alias=True)
    own = {short_name((group, name)): value for group, values in groups.items() for name, value in values.items()}
    (_, first), *others = world.gather((world.rank_info.machine, own))
    for machine, theirs in others:
        for key in sorted(own.keys() - _LOCAL_SETTINGS):
            if theirs.get(key) != first.get(key):
                raise SharedError(
                    f"Machine 0 has {key}={first.get(key)} and machine {machine} has {key}={theirs.get(key)}. "
                    "Give every machine the same settings."
                )
