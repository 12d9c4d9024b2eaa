"""Importing this spares Triton's interpreter two kinds of work that change no result, and take much of its time."""

from dataclasses import replace

from triton.runtime import interpreter

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = {}  # by the module of a kernel or a device function, within one launch


def _patch_once(function):
    """The interpreter would go through all of triton.language again at every call of a device function."""
    if function.__module__ not in _patched:
        _patched[function.__module__] = _patch_language(function)
    return _patched[function.__module__]


def _launch_anew(executor, *args, **kwargs):
    _patched.clear()
    return _launch(executor, *args, **kwargs)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_anew
# It would redo each integer operation in 64 bits, for an assert that it drops outside debug mode.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
