"""What differs between two graphs. They are compared by their outlines, which can travel in their place."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from rollstore.collection.state import arrays, generators
from rollstore.collection.state.arrays import Node
from rollstore.collection.state.graph import KEEP, Graph, Label, counterparts, edges, is_node, leading_to, pickled

_VALUES = ("parts", "items", "keys", "class")


def outline(graph: Graph, *, weights: bool = True, pickles: bool = True) -> list[Node]:
    """The nodes, each with a hash of its data. Without `weights`, modules' parameters get none."""
    nodes = []
    for node, thing in zip(graph.nodes, graph.objects, strict=True):
        data = None
        if node["kind"] == "array" and (weights or not arrays.is_parameter(thing)):
            data = f"{thing.dtype} {tuple(thing.shape)}".encode() + arrays.on_host(thing).tobytes()
        elif node["kind"] == "generator":
            data = repr(generators.state_of(thing)).encode()
        elif node["kind"] in ("bytes", "bytearray"):
            data = thing
        elif node["kind"] in ("pickle", "mujoco") and pickles:
            data = pickled(thing)
        nodes.append(node if data is None else node | {"hash": hashlib.sha256(data).digest()})
    return nodes


def changed_nodes(nodes: Sequence[Node], before: Sequence[Node]) -> set[int]:
    """The nodes of an outline that differ from those in their place in another, and all that lead to them."""
    places = counterparts(nodes, before)
    same = {number for number, place in places.items() if _is_same(nodes[number], before[place])}
    return leading_to(set(range(len(nodes))) - same, nodes)


def _is_same(node: Node, other: Node) -> bool:
    mine, theirs = ({label: value for label, value in edges(each).items() if value != KEEP} for each in (node, other))
    if _settings(node) != _settings(other) or mine.keys() != theirs.keys():
        return False
    return all(_is_same_value(value, theirs[label]) for label, value in mine.items())


def _settings(node: Node) -> Node:
    return {key: value for key, value in node.items() if key not in _VALUES}


def _is_same_value(value: Any, other: Any) -> bool:
    return (is_node(value) and is_node(other)) or (type(value) is type(other) and value == other)


def keep_only_changes(graph: Graph, before: Sequence[Node]) -> bool:
    """Leave to the live objects the weights, and all that is as in an outline. Returns whether there is more."""
    changed = changed_nodes(outline(graph, weights=False), before)
    places = counterparts(graph.nodes, before)
    needed, queue = {0}, [0]
    for number in queue:
        node = graph.nodes[number]
        earlier = edges(before[places[number]]) if number in places else {}
        for label, value in edges(node).items():
            if is_node(value):
                is_unchanged = value[0] not in changed and earlier.get(label) == [places[value[0]]]
            else:
                is_unchanged = label in earlier and _is_same_value(value, earlier[label])
            if is_unchanged:
                _keep(node, label, is_scalar=not is_node(value))
        new = {value[0] for value in edges(node).values() if is_node(value)} - needed
        needed |= new
        queue.extend(new)
    for number in set(range(len(graph.nodes))) - needed:
        graph.nodes[number] = {"kind": "unchanged"}
    return bool(changed)


def _keep(node: Node, label: Label, *, is_scalar: bool) -> None:
    place, key = label
    if place == "part":
        node["parts"][key] = KEEP
    elif place == "key":
        node["items"][node["keys"].index(key)] = KEEP
    elif place == "item" and (node["kind"] == "cell" or (node["kind"] in ("list", "tuple") and not is_scalar)):
        node["items"][key] = KEEP
