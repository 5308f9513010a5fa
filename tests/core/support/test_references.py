"""An interpreter whose reference counts cannot be trusted is refused at import."""

import pytest
from robustness.processes import run_python


@pytest.mark.parametrize(
    ("change", "advice"),
    [("sys._is_gil_enabled = lambda: False", "PYTHON_GIL=1"), ("sys.getrefcount = lambda x: 2", "reference counts")],
    ids=["free-threaded", "counts that never move"],
)
def test_the_import_fails_and_says_why(change, advice):
    code = f"""
        import sys
        {change}
        try:
            import anfold
        except ImportError as refusal:
            print(refusal)
    """
    assert advice in run_python(code)
