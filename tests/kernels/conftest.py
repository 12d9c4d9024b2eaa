import os

import pytest


class TritonModule(pytest.Module):
    """Skips each file apart: a skip in this file itself would crash a pytest that is given one of them by name."""

    def collect(self):
        pytest.importorskip("triton", reason="needs Triton, which comes with torch's CUDA builds for Linux")
        if os.environ["TRITON_INTERPRET"] == "1":
            import tests.support.interpreter  # noqa: F401
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return TritonModule.from_parent(parent, path=module_path)
