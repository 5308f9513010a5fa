"""The small names that scripts stop at, and what a script hears at a name that Anfold lacks."""

import importlib.util

import pytest

import anfold
from anfold.nn.attention import SDPBackend, sdpa_kernel

ADVICE = "Anfold lacks it.*PyTorch.*anfold.jit"


@pytest.mark.parametrize("path", ["fft", "sparse", "onnx", "nn.LazyLinear", "nn.functional.ctc_loss", "linalg.eig"])
def test_a_missing_name_points_to_jit(path):
    parent, _, name = f"anfold.{path}".rpartition(".")
    module = importlib.import_module(parent)
    with pytest.raises(AttributeError, match=f"{name}.*{ADVICE}"):
        getattr(module, name)
    for statement in (f"import anfold.{path}", f"from {parent} import {name}", f"from anfold.{path} import anything"):
        with pytest.raises(ModuleNotFoundError, match=f"{name}.*{ADVICE}"):
            exec(statement)
    assert not hasattr(module, name) and importlib.util.find_spec(f"anfold.{path}") is None


@pytest.mark.parametrize("statement", ["anfold.__wrapped__", "import anfold._nothing", "import anfold_nothing"])
def test_private_names_and_other_packages_fail_as_usual(statement):
    with pytest.raises((AttributeError, ModuleNotFoundError)) as caught:
        exec(statement)
    assert "PyTorch" not in str(caught.value)


@pytest.mark.skipif(anfold.cuda.is_available(), reason="is about a machine without a GPU")
def test_without_an_accelerator():
    accelerator = anfold.accelerator
    assert (accelerator.is_available(), accelerator.device_count(), accelerator.current_accelerator()) == (
        False,
        0,
        None,
    )
    for function in (accelerator.current_device_index, accelerator.synchronize):
        with pytest.raises(RuntimeError):
            function()


def test_sdpa_kernel(jit):
    def attend(x):
        return anfold.nn.functional.scaled_dot_product_attention(x, x, x)

    def chosen(x):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            return attend(x)

    x = anfold.randn(1, 3, 2)
    assert anfold.allclose(jit(chosen)(x), sdpa_kernel(SDPBackend.MATH)(attend)(x))
    with pytest.raises(TypeError, match="SDPBackend"), sdpa_kernel("math"):
        pass


def test_pinning_gives_a_copy():
    x = anfold.ones(2)
    assert x.pin_memory().add_(1).tolist() == [2, 2] and x.tolist() == [1, 1]
    assert not (x.is_pinned() or x.is_xpu or x.is_mps)
