"""The room that a job's checkpoints take, and what that leaves for offloading to the same disk."""

from collections.abc import Iterable

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.checkpoint.retention import most_on_disk
from mpipe.config.settings import Precision
from mpipe.hardware.disk import nearest_existing, usable_bytes
from mpipe.jobs.adapting import referable
from mpipe.jobs.job import Job
from mpipe.model import TensorSpec


def checkpoint_bytes(job: Job, precisions: Iterable[Precision], left_out: Iterable[TensorSpec]) -> int:
    """Returns the most that a checkpoint takes without these frozen tensors."""
    workload, specs = job.workload, list(left_out)

    def size(precision: Precision) -> int:
        storage = workload.formats(precision).storage
        return workload.checkpoint_bytes(precision) - sum(storage(s).weight.format.nbytes(s.elements) for s in specs)

    return max(map(size, set(precisions)))


def room_to_offload(job: Job, precisions: Iterable[Precision]) -> int:
    """Returns what `offload_dir` has beside a checkpoint and the next, which is written before that one goes."""
    settings, saved = job.recipe.settings, CheckpointDirectory(job.recipe.save_dir)
    if not (folder := settings.parallel.disk_folder):
        return 0
    disks = {nearest_existing(each).stat().st_dev for each in (folder, saved.folder)}
    if len(disks) > 1 or settings.checkpoint.no_save or not job.architecture.learns:
        return usable_bytes(folder)
    at_once = min(most_on_disk(settings.checkpoint, settings.optimization.max_update, False), 2)
    count = max(at_once - len(saved.checkpoints()), 1)
    return max(usable_bytes(folder) - count * checkpoint_bytes(job, precisions, referable(job)), 0)
