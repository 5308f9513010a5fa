"""Telling PyTorch's objects from ours, which have the same names, without importing it."""

from collections.abc import Iterable


def is_from_pytorch(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of one of PyTorch's classes of these names, or with none given, of any."""
    return any(
        str(base.__module__).partition(".")[0] == "torch" and (not class_names or base.__name__ in class_names)
        for base in type(value).__mro__
    )


def type_name(value: object) -> str:
    """What an error calls the type of `value`."""
    name = type(value).__name__
    return f"PyTorch's {name}, not Anfold's" if is_from_pytorch(value) else name


def name_libraries(message: str, arguments: Iterable[object]) -> str:
    """`message`, which for a call with one of PyTorch's tensors or generators says whose that is."""
    for argument in arguments:
        for value in argument if isinstance(argument, list | tuple) else [argument]:
            if is_from_pytorch(value, "Tensor", "Generator") and "PyTorch's" not in message:
                return f"{message} (an argument is {type_name(value)})"
    return message
