"""`mpipe prepare` tokenises a text into a folder that later runs read."""

from mpipe.commands.invocation import Invocation
from mpipe.jobs.text_job import prepare
from mpipe.report.display import say


def run(call: Invocation) -> int:
    prepare(call.recipe, call.arguments.get("out"), say)
    return 0
