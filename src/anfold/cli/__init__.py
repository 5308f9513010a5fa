"""The `anfold` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

import anfold
from anfold.cli._compare import run_comparison
from anfold.cli._demo import run_demo
from anfold.cli._status import show_cache, show_info

__all__ = ["main"]

_INTERRUPTED = 130  # the shell's status for a command ended by Ctrl-C


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv`, or else the process's arguments, names."""
    parser = argparse.ArgumentParser(prog="anfold", description=anfold.__doc__)
    parser.add_argument("--version", action="version", version=f"anfold {anfold.__version__}")
    parser.set_defaults(run=lambda _: parser.print_help())
    commands = parser.add_subparsers(title="commands")

    demo = commands.add_parser("demo", help="train a small residual network on bundled handwritten digits")
    demo.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    demo.add_argument("--seed", type=int, default=0, help="decides the split, the first weights and the batches")
    demo.set_defaults(run=lambda args: run_demo(_usable_device(demo, args.device), args.seed))

    compare = commands.add_parser("compare", help="run a script without jit and with it, and compare times and results")
    compare.add_argument("--calls", type=_at_least(1), default=30, help="stop each run after this many jitted calls")
    compare.add_argument("--seed", type=_at_least(0), default=0, help="for Python, NumPy, PyTorch and Anfold")
    compare.add_argument("script", help="a Python file")
    compare.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    compare.set_defaults(run=lambda args: run_comparison(args.script, args.arguments, args.calls, args.seed))

    commands.add_parser("info", help="show versions and devices").set_defaults(run=lambda _: show_info())

    cache = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.set_defaults(run=lambda args: show_cache(clear=args.action == "clear"))

    args = parser.parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"expected a number from {least} to {2**32 - 1}, got {text}")
        return int(text)

    return number


def _usable_device(parser: argparse.ArgumentParser, name: str) -> str:
    try:
        anfold.zeros(1, device=name)
    except (RuntimeError, AssertionError) as cause:
        parser.error(f"cannot use --device {name}: {str(cause).splitlines()[0]}")
    return name
