import subprocess
import sys

import pytest

import anfold
from anfold._core.ir import dtypes

FIRST_USES = {
    "a tensor": "x = anfold.tensor([1.5]).bfloat16()",
    "an array": "import ml_dtypes; x = anfold.from_numpy(numpy.array([1.5], ml_dtypes.bfloat16))",
    "a checkpoint": "x = anfold.load(sys.argv[1])",
}


def test_each_dtype_has_its_like_in_numpy():
    for dtype in dtypes.ALL:
        assert (dtype.numpy.name, dtype.numpy.itemsize) == (dtype.name, dtype.itemsize)
        assert dtypes.BY_NUMPY[dtype.numpy] is dtype


@pytest.mark.parametrize("use", FIRST_USES)
def test_ml_dtypes_is_imported_by_the_first_use_of_bfloat16(use, tmp_path):
    anfold.save(anfold.tensor([1.5]).bfloat16(), tmp_path / "x")
    script = f"""
import sys, numpy, anfold
anfold.finfo(anfold.float16), anfold.tensor(numpy.ones(2, "f")).fill_(3)
assert "ml_dtypes" not in sys.modules
{FIRST_USES[use]}
assert x.dtype is anfold.bfloat16 and x.tolist() == [1.5] and anfold.finfo(x.dtype).eps == 2**-7
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "x"], check=True)
