"""Runs code in a fresh interpreter, for what could crash, hang or change the whole process."""

import os
import subprocess
import sys
import textwrap

PATIENCE = 300  # seconds; only a hang takes this long


def start_python(code, **variables):
    command, environment = [sys.executable, "-c", textwrap.dedent(code)], os.environ | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What the process printed. It must end well, and with nothing on its error stream."""
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output


def run_python(code, **variables):
    return finish(start_python(code, **variables))
