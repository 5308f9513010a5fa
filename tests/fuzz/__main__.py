"""The long run. In the tests' folder: `python -m fuzz --count 20000`."""

import argparse
import faulthandler
import random
import re
import sys
import traceback

from fuzz.generator import generate
from fuzz.judge import check

from anfold._core.support.settings import settings


def failure(program, device):
    try:
        check(program, device)
    except Exception as error:
        return error
    return None


def reduced(program, error, device):
    """The program without the lines and results that its failure does not need."""

    def attempt(**changes):
        nonlocal program, error
        smaller = program._replace(**changes)
        used = " ".join([*smaller.outputs, *[line.text for line in smaller.lines]])
        smaller = smaller._replace(inputs=tuple(spec for spec in smaller.inputs if spec.name in used))
        defined = {spec.name for spec in smaller.inputs} | {line.name for line in smaller.lines}
        if (
            smaller.outputs
            and defined.issuperset(smaller.outputs)
            and type(found := failure(smaller, device)) is type(error)
        ):
            program, error = smaller, found

    for name in program.outputs:
        attempt(outputs=tuple(other for other in program.outputs if other != name))
    for line in reversed(program.lines):
        rest = tuple(other for other in program.lines if other is not line)
        if not line.text.startswith(f"{line.name} =") or not any(line.name in other.text for other in rest):
            operands = [other.name for other in rest if other.name in line.text]
            outputs = [name for name in program.outputs if name != line.name] + operands * (
                line.name in program.outputs
            )
            attempt(lines=rest, outputs=tuple(dict.fromkeys(outputs)))
    attempt(small_tuning=False, threads=1)
    return program, error


def in_float64(program):
    """A failure that comes from rounding goes away in this form, and one that comes from the compiler seldom does."""

    def widened(text):
        return re.sub("b?float(16|32)", "float64", text)

    inputs = tuple(spec._replace(dtype=widened(spec.dtype)) for spec in program.inputs)
    return program._replace(inputs=inputs, lines=tuple(x._replace(text=widened(x.text)) for x in program.lines))


def main():
    parser = argparse.ArgumentParser(description="Compare random programs on Anfold and on PyTorch.")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--device", default="cpu", help="where Anfold runs them, eagerly and compiled")
    options = parser.parse_args()
    faulthandler.enable()
    settings.verify = True
    compared = failed = 0
    for seed in range(options.start, options.start + options.count):
        print(f"\rseed {seed}: {compared} agreed, {failed} failed", end="", file=sys.stderr, flush=True)
        program = generate(random.Random(seed))
        try:
            compared += check(program, options.device)
        except Exception as error:
            failed += 1
            verdict = "fails in float64 too" if failure(in_float64(program), options.device) else "agrees in float64"
            program, error = reduced(program, error, options.device)
            report = "".join(traceback.format_exception(error, limit=-3, chain=False))
            print(f"\n## seed {seed}, which {verdict}\n{program}\n{report}", flush=True)
    print(f"\n{compared} agreed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
