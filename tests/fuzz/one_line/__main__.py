"""Runs random programs on PyTorch's tensors with the one line and without it.

The long run, in the tests' folder: `python -m fuzz.one_line --count 10000`.
"""

import argparse
import faulthandler
import gc
import random
import sys
import textwrap

import torch
from fuzz.one_line import world
from fuzz.one_line.generator import generate
from fuzz.one_line.judge import as_python, failure, runs_for, shrunk

IMPORTS = "from fuzz.one_line.judge import check\nfrom fuzz.one_line.world import Call, Program"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--device", default="cpu", help="of PyTorch's tensors")
    parser.add_argument("--whole", action="store_true", help="do not cut down a program that fails, which is slow")
    options, failed = parser.parse_args(), 0
    world.device = options.device
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()
    for done, seed in enumerate(range(options.start, options.start + options.count), 1):
        program = generate(random.Random(seed))
        for route, compiled in runs_for(seed) if options.device == "cpu" else [("step", True), ("part", True)]:
            if failure(program, route, compiled):
                program = program if options.whole else shrunk(program, route, compiled)
                error = failure(program, route, compiled)
                causes = [error, getattr(error, "__cause__", None)]
                report = "\n".join([f"seed {seed}", *[f"{each!r:.300}" for each in causes if each]])
                print(f"{'' if failed else IMPORTS}\n{textwrap.indent(report, '# ')}")
                print(as_python(program, route), flush=True)
                failed += 1
                break
        print(f"\r{done} programs, {failed} failed", end="", file=sys.stderr, flush=True)
    print(f"\n# {options.count} programs, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
