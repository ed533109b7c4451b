"""Takes out of Triton's interpreter the work that changes no result, which is half of its time."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock


@contextmanager
def quickened():
    """It would patch `triton.language` again at each call within a kernel. It would also test
    every 32-bit sum and product for overflow, and then drop the answer.
    """
    from triton.runtime import interpreter

    builder, patch, scopes = interpreter.interpreter_builder, interpreter._patch_lang, {}
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def new_launch(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", new_launch),
        mock.patch.object(builder, "options", options),
    ):
        yield
