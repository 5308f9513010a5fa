"""PyTorch is optional, and finds the backend by itself."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]


def test_the_backend_of_torch_compile_is_an_entry_point():
    import torch

    backend = pkgutil.resolve_name(PROJECT["entry-points"]["torch_dynamo_backends"]["anfold"])
    x = torch.tensor([1.0, 2.0])
    assert backend(torch.fx.symbolic_trace(lambda x: x * x + 1), [x])(x).tolist() == [2, 5]


def test_anfold_does_not_import_pytorch():
    program = "import sys, anfold; anfold.jit(lambda x: x + 1)(anfold.ones(2)); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
