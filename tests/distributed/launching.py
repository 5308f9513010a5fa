"""Runs a script of this folder under mpiexec."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
LIMIT_SECONDS = 600  # only ever reached by a hang


def launch(ranks, script, *arguments):
    """With no `ranks`, the script runs as a plain process."""
    assert MPIEXEC, "the tests need the mpi extra"
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["MPIEXEC_TIMEOUT"] = str(LIMIT_SECONDS)
    # Open MPI otherwise refuses more ranks than cores, and the user of most containers.
    environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    environment |= dict.fromkeys(["OMPI_MCA_rmaps_base_oversubscribe", "OMPI_ALLOW_RUN_AS_ROOT"], "1")
    environment["OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] = "1"
    command = [*launcher, sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=LIMIT_SECONDS + 30
    )
