import os
import re
import subprocess
import sys

import pytest

import anfold
from anfold.cli import main


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True, check=True
    )


def test_demo_learns_the_digits(capsys):
    main(["demo"])
    output = capsys.readouterr()
    names, values = zip(*(line.split(": ") for line in output.out.splitlines()[-4:]))
    assert names == ("compile time", "eager step", "compiled step", "test accuracy")
    assert float(values[-1].removesuffix("%")) >= 97
    assert "100%" in output.err


def test_demo_refuses_an_unknown_device(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--device", "abacus"])
    assert "--device abacus" in capsys.readouterr().err


def test_info(capsys):
    main(["info"])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["anfold"] == anfold.__version__ and rows["threads"] == str(anfold.get_num_threads())
    assert rows["cache"].startswith(os.environ["ANFOLD_CACHE_DIR"])


def test_clearing_the_cache_leaves_other_files(tmp_path):
    def entries(*arguments):
        shown = python("-m", "anfold", "cache", *arguments, ANFOLD_CACHE_DIR=str(tmp_path)).stdout
        return int(re.search(r"(\d+) entries", shown)[1])

    (tmp_path / "notes.txt").write_text("mine")
    python("-c", "import anfold; anfold.tensor([1.0]).exp()", ANFOLD_CACHE_DIR=str(tmp_path))
    assert entries() > 0 == entries("clear")
    assert (tmp_path / "notes.txt").read_text() == "mine"
