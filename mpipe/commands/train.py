"""`mpipe train` measures the devices, plans and trains, or resumes."""

from mpipe.commands.invocation import Invocation
from mpipe.jobs.text_job import check_recipe
from mpipe.training.trainer import train


def run(call: Invocation) -> int:
    check_recipe(call.recipe)
    return call.on_workers(train)
