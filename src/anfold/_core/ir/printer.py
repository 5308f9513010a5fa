"""Graphs as text that reads like Python."""

import dataclasses
from collections.abc import Iterable

from anfold._core.ir.dtypes import DType, decode
from anfold._core.ir.graph import Graph, Node, Value


def format_graph(graph: Graph, name: str = "graph", indent: str = "") -> str:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(value, f'v{len(names)}')}: {value.type}" for value in values)

    lines = [f"{indent}def {name}({define(graph.inputs)}):"]
    for node in graph.nodes:
        attributes = {field.name: getattr(node.op, field.name) for field in dataclasses.fields(node.op)}
        lines += [format_graph(sub, key, indent + "    ") for key, sub in attributes.items() if isinstance(sub, Graph)]
        arguments = [names[value] for value in node.inputs]
        arguments += [_format_attribute(node, key, value) for key, value in attributes.items()]
        arguments += [f"sizes={list(node.sizes)}"] if node.sizes else []
        lines.append(f"{indent}    {define(node.outputs)} = {node.op.name}({', '.join(arguments)})")
    lines.append(f"{indent}    return {', '.join(names[value] for value in graph.outputs)}")
    return "\n".join(lines)


def _format_attribute(node: Node, key: str, value: object) -> str:
    if isinstance(value, Graph):
        return key
    if isinstance(value, bytes):
        return repr(decode(value, node.output.dtype))
    return value.name if isinstance(value, DType) else f"{key}={value!r}"
