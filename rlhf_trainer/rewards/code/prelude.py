"""What rewritten asserts call. The sandbox gets this file as text, and runs it before them."""

import builtins as _builtins  # the response may have a `list` or a `dict` of its own


def _compared(value: object, depth: int = 0) -> object:
    try:
        equals_anything = _builtins.bool(value == _builtins.object())
    except Exception:
        equals_anything = False
    assert not equals_anything, "an object that equals anything is no answer"
    if depth < 5 and isinstance(value, (_builtins.list, _builtins.tuple, _builtins.dict)):
        for item in value.values() if isinstance(value, _builtins.dict) else value:
            if _builtins.type(item) not in (int, float, _builtins.str):  # long lists are common
                _compared(item, depth + 1)
    return value


def _run_case(case: type) -> None:
    import unittest

    result = unittest.defaultTestLoader.loadTestsFromTestCase(case).run(unittest.TestResult())
    assert result.wasSuccessful() and not result.skipped
