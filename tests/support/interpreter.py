"""Spares Triton's interpreter the half of its time that changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


@functools.cache
def skip_needless_work():
    # It computes each integer operation again in 64 bits, for an assertion that it then leaves out.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It searches all of `tl` for functions to replace at every call of a device function. Once in a launch is enough.
    patch, restore = functools.cache(interpreter._patch_lang), interpreter._LangPatchScope.restore

    def end_launch(scope):
        patch.cache_clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch, end_launch
