"""Our Triton kernels in Triton's interpreter. It must be switched on before Triton is imported."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import kernels
from tests.helpers import ROOT


def error(function, *arguments):
    ours, exact = (x.double() for x in function(kernels.CPU, *arguments))
    return float((ours - exact).norm() / exact.norm())


def interpreted_errors():
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_loop_bounds(tensor, scope):  # NumPy 2.4 no longer turns an array of one number into an int.
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())

    interpreter._patch_lang_tensor = patch_loop_bounds
    shapes = (2, 4, 2, 5, 600, 16), (2, 2, 2, 40, 64, 16)
    return {
        "attention": max(error(kernels.attention, torch.float16, *shape) for shape in shapes),
        "block": error(kernels.block, torch.float16, 96, 6, 2, 5),
        "draws": max(error(kernels.draws, filters, 200, min(len(filters), 3)) for filters in kernels.BATCHES),
    }


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton exists for Linux only")
def test_the_kernels_equal_float64_pytorch():
    command, environment = [sys.executable, "-m", "tests.models.test_kernels"], {"TRITON_INTERPRET": "1"}
    errors = json.loads(subprocess.check_output(command, env=os.environ | environment, cwd=ROOT))
    assert errors["attention"] < 1e-3 and errors["block"] < 2e-3 and errors["draws"] == 0


if __name__ == "__main__":
    print(json.dumps(interpreted_errors()))
