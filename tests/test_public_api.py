"""The public names and signatures are a promise. After adding some, run this file to write the list again."""

import collections
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import anfold

PINNED = Path(__file__).with_name("public_api.txt")


def public_modules():
    names = [found.name for found in pkgutil.walk_packages(anfold.__path__, "anfold.")]
    return [importlib.import_module(name) for name in ("anfold", *names) if "._" not in name]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("anfold")


def exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [name for name, value in vars(module).items() if name[0] != "_" and is_ours(value)]


def describe(value):
    """A signature without annotations, or nothing for what cannot be called."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""

    def plain(parameter):
        default, text = parameter.default, repr(parameter.default)
        if default is not parameter.empty and ("<" in text or ", " in text):
            default = _Text(re.sub(r"<.*>", "...", text).replace(", ", ","))
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(parameter) for parameter in signature.parameters.values()]))


class _Text(str):
    __repr__ = str.__str__


def members(cls):
    """What a class has from this package, other than through a public class that is listed itself."""
    for base in filter(is_ours, cls.__mro__):
        for name, value in vars(base).items():
            method = (
                name.startswith("__")
                and inspect.isfunction(value)
                and is_ours(value)
                and name not in ("__init__", "__repr__")
            )
            if name[0] != "_" or method:
                yield base, name


def current():
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in public_modules() for name in exported(m)}
    classes = {
        value: name for name, value in sorted(values.items(), key=lambda item: -len(item[0])) if inspect.isclass(value)
    }
    for cls, prefix in classes.items():
        listed = {base for parent in cls.__mro__[1:] if parent in classes for base in parent.__mro__}
        values |= {f"{prefix}.{name}": getattr(cls, name, None) for base, name in members(cls) if base not in listed}
    return {name: describe(value) for name, value in sorted(values.items())}


def resolve(name):
    parent, _, last = name.rpartition(".")
    try:
        return getattr(resolve(parent), last) if parent else anfold
    except AttributeError:
        return importlib.import_module(name)


def parameters(text):
    """The positional parameters in order, and the others by name. Each is (name, may be named, default)."""
    parts = [part for part in text[1:-1].split(", ") if part]
    stars = next((place for place, part in enumerate(parts) if part[0] == "*"), len(parts))
    slash = parts.index("/") if "/" in parts else -1
    positional = [(*part.partition("=")[::2], place > slash) for place, part in enumerate(parts[:stars]) if part != "/"]
    rest = dict(part.partition("=")[::2] for part in parts[stars:] if part[0] != "*")
    return positional, rest, {part.rstrip("abcdefghijklmnopqrstuvwxyz_") for part in parts if re.match(r"\*+\w", part)}


def is_compatible(old, new):
    """Whether every call that suited `old` means the same to `new`."""
    if not old or not new:
        return not old
    (ordered, named, stars), (now_ordered, now_named, now_stars) = parameters(old), parameters(new)
    if len(now_ordered) < len(ordered) or stars - now_stars or ("*" in stars and len(now_ordered) > len(ordered)):
        return False
    for (name, default, by_name), (now_name, now_default, now_by_name) in zip(ordered, now_ordered):
        if default not in ("", now_default) or (by_name and (name, True) != (now_name, now_by_name)):
            return False
    added = now_ordered[len(ordered) :]
    others = now_named | {name if by_name else f"/{name}": default for name, default, by_name in added}
    kept = all(name in others and default in ("", others[name]) for name, default in named.items())
    return kept and all(default or name in named for name, default in others.items())


def pinned():
    return dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in PINNED.read_text().splitlines())


def broken_promises():
    broken = []
    for name, old in pinned().items():
        try:
            new = describe(resolve(name))
        except ImportError:
            broken.append(f"{name} is gone")
        else:
            broken += [] if is_compatible(old, new) else [f"{name}{old} became {new}"]
    return broken


def has_docstring(value):
    """Whether `value` has a text of its own: not its base class's, nor the signature that a dataclass makes up."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def functions_and_classes():
    """Those that modules offer, and the methods and properties of `Tensor` other than Python's own protocols."""
    for name in pinned():
        parent, _, last = name.rpartition(".")
        if inspect.ismodule(resolve(parent)) or (parent == "anfold.Tensor" and last[0] != "_"):
            value = resolve(name)
            if isinstance(value, property) or ((inspect.isclass(value) or inspect.isroutine(value)) and is_ours(value)):
                yield name, value


def test_nothing_was_removed_or_changed_incompatibly():
    assert not broken_promises()


def test_the_list_is_complete():
    assert not current().keys() - pinned().keys(), "run `python tests/test_public_api.py`"


def test_nineteen_in_twenty_names_have_a_docstring():
    values = dict(functions_and_classes())
    lacking = [name for name, value in values.items() if not has_docstring(value)]
    assert 20 * len(lacking) <= len(values), f"{len(lacking)} of {len(values)} have none: {', '.join(lacking)}"


def test_what_counts_as_a_docstring():
    class Documented:
        """Says something."""

    class Heir(Documented):
        pass

    assert has_docstring(Documented)
    for value in (Heir, dataclasses.make_dataclass("Record", ["x"]), collections.namedtuple("Pair", "x y"), lambda: 0):
        assert not has_docstring(value)


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, /, *, b)", "(x=0, b=1)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b)", "(a, /, b)", False),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *, b=1)", "(a)", False),
        ("(*sizes)", "(first=1, *sizes)", False),
        ("(**options)", "()", False),
        ("()", "", False),
    ],
)
def test_what_counts_as_compatible(old, new, compatible):
    assert is_compatible(old, new) == compatible


if __name__ == "__main__":
    if PINNED.exists() and (promises := broken_promises()):
        raise SystemExit("\n".join([*promises, f"To break these on purpose, delete their lines from {PINNED.name}."]))
    PINNED.write_text("".join(f"{name}{signature}\n" for name, signature in current().items()))
