"""Makes Triton's interpreter several times as fast, for the tests that run in it."""

import os
from contextlib import contextmanager
from unittest import mock


@contextmanager
def sped_up():
    """It patches `triton.language` again for every call of a helper. Once for each launch and module will do."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield
        return
    from triton.runtime import interpreter

    patched, launch = set(), interpreter.GridExecutor.__call__

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
    ):
        yield
