"""How a command comes to run on every worker, and how a worker ends whatever befalls it."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from mpipe.config.recipe import Recipe
from mpipe.errors import PeerLostError, SharedError, UserError, describe_os_error
from mpipe.hardware.devices import local_devices, process_settings_restored, take_cores
from mpipe.hardware.specs import DeviceSpec
from mpipe.report.display import say
from mpipe.runtime import launch, nccl
from mpipe.runtime.link_check import LinkError, fallback
from mpipe.runtime.pulse import Pulse
from mpipe.runtime.signals import Interrupted, StopRequest, exit_unless_done_within, exit_with
from mpipe.runtime.watchdog import PEER_LOST_STATUS, Watchdog
from mpipe.runtime.world import World
from mpipe.worker import Worker

Command = Callable[[Worker, Recipe], int]
Report = Callable[[UserError], None]
_CLOSING_SECONDS = 60


def run_on_workers(command: Command, recipe: Recipe, program: Sequence[str], stop: StopRequest, report: Report) -> int:
    """Run `command` here if this process is a worker, or else start workers that run `python <program>`."""
    specs = local_devices(recipe.settings.parallel.devices, launch.torchrun_workers())
    if not specs[0].is_real:
        raise UserError(f"{specs[0].label} is a card from the catalogue, for mpipe plan only. Try devices=auto.")
    meeting = launch.Meeting(len(specs))
    if meeting.needs_workers:
        return meeting.run_workers(program, [spec.label for spec in specs])
    with meeting.join() as place, process_settings_restored(spec := specs[place.seat.local_rank]):
        return _work(command, recipe, spec, place, stop, report)


def _work(
    command: Command, recipe: Recipe, spec: DeviceSpec, place: launch.Place, stop: StopRequest, report: Report
) -> int:
    seat, pulse = place.seat, Pulse()
    take_cores(spec, seat.local_rank, seat.local_size)
    watchdog = Watchdog(place.board, pulse, seat, spec.label, recipe.settings.parallel.stall_seconds)
    try:
        world = World(seat, place.store, pulse)
        try:
            worker = Worker.start(world, spec, recipe, stop)
            with worker.device.enforcing():
                status = command(worker, recipe)
        except LinkError as error:
            _leave_the_link(error, world, place, watchdog)
        except SharedError as error:
            if seat.local_rank == 0:
                report(error)
            status = 2
        with stop.deferred():
            pulse.begin("shutting down")
            world.gather(None)  # A launcher ends the other workers when one exits, so none may be first.
            watchdog.close()
            with exit_unless_done_within(_CLOSING_SECONDS, "The links did not close.", status):
                world.close()
        return status
    except torch.OutOfMemoryError as error:
        smaller = " Free the card of other programs, or give it a cap, as in cuda:0@10GiB." * (spec.kind == "cuda")
        reason = " ".join(str(error).split(". ")[:2]).rstrip(".")
        failure = UserError(f"Rank {seat.rank} ({spec.label}) ran out of memory in {pulse}: {reason}.{smaller}")
        report(failure)
        watchdog.close(str(failure))
        return _leave(2)
    except PeerLostError:
        with stop.deferred():
            watchdog.await_verdict()
        watchdog.close()
        return _leave(PEER_LOST_STATUS)
    except (UserError, OSError) as error:  # This rank's alone, as from a user's layer or data.
        if isinstance(error, OSError) and seat.size == 1:  # The command reports it, and a script may want to catch it.
            watchdog.close()
            raise
        if isinstance(error, OSError) and not error.filename:  # Only its traceback can say where it comes from.
            traceback.print_exception(error)
        failure = error if isinstance(error, UserError) else UserError(describe_os_error(error))
        report(failure)
        watchdog.close(str(failure))
        return _leave(2)
    except Interrupted as interruption:
        if watchdog.sees_a_death():  # Then the signal is only the launcher's answer to it.
            watchdog.await_verdict()
        watchdog.close(f"Rank {seat.rank} ({spec.label}) was stopped by a signal.")
        _leave(interruption.exit_status)
        raise
    except Exception as error:
        watchdog.close(f"Rank {seat.rank} ({spec.label}) failed in {pulse}: {error!r}")
        error.add_note(f"mpipe: this was rank {seat.rank} ({spec.label}), in {pulse}.")
        _leave(1, error)
        raise
    finally:
        if seat.size == 1 and dist.is_initialized():  # A notebook lives on, and may try again.
            dist.destroy_process_group()


def _leave(status: int, unreported: Exception | None = None) -> int:
    """Returns the status, or exits at once if a kernel of NCCL's may be waiting for a rank that will never answer.

    Freeing a pinned buffer or a communicator would then wait for that kernel, with the watchdog already closed.
    """
    if not nccl.has_been_used():
        return status
    if unreported:
        traceback.print_exception(unreported)
    exit_with(status, then=sys.stdout.flush)


def _leave_the_link(error: LinkError, world: World, place: launch.Place, watchdog: Watchdog) -> NoReturn:
    """The worker becomes a new process with its old id, which frees a card from a transfer that never ends."""
    environment, remedy = fallback(world) if error.over_nccl else ({}, "")
    if place.seat.local_rank == 0:
        say(f"Warning: {error.finding} {remedy}" if environment else f"mpipe: {error}", "stderr")
    watchdog.close()
    with suppress(PeerLostError):
        world.gather(None)
    if not environment:
        exit_with(2)
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | place.environment | environment)
