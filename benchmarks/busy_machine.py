"""How much a step of the yardstick's lstm slows while other processes keep every core busy."""

import os
import subprocess
import sys

from harness import compare, in_fresh_process

SPIN = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"

if __name__ == "__main__":
    for runner in ("anfold-jit", "anfold"):
        quiet = in_fresh_process(compare.MEASURE, "lstm", runner)["ms"]
        others = [subprocess.Popen([sys.executable, "-c", SPIN]) for _ in os.sched_getaffinity(0)]
        try:
            busy = in_fresh_process(compare.MEASURE, "lstm", runner)["ms"]
        finally:
            for process in others:
                process.kill()
                process.wait()
        print(f"{runner:11} quiet {quiet:6.2f} ms   busy {busy:6.2f} ms   {busy / quiet:.1f}x")
