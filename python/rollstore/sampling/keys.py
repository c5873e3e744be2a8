"""The keys that a batch has, and what each of them reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollstore.nested import subtrees
from rollstore.notices import Notice
from rollstore.sampling.options import Options, Source
from rollstore.storage.access import schema_of
from rollstore.storage.columns import AFTER, BEFORE, Reads, is_under, stored_keys, stored_reads, stored_tree
from rollstore.storage.schema import Schema

# The keys that are made of no field, with their dtypes.
COMPUTED = {
    **dict.fromkeys(("step_id", "episode_id", "timestep", "steps_left", "source_index"), "int64"),
    **dict.fromkeys(("mask", "is_first", "is_last", "has_next"), "bool"),
    **dict.fromkeys(("discount", "weight"), "float32"),
}
AGENT_FLAGS = ("agent_terminated", "agent_truncated", "agent_present")
_TO_GO = {"return_to_go": "reward", "cost_to_go": "cost", "discounted_return_to_go": "reward"}
_ASKED_FOR = ("step_id", "episode_id", "timestep", "steps_left", "source_index", "init_obs", "final_obs", *_TO_GO)
_NEEDS = {
    "discount": "a gamma",
    "agent_discount": f"a gamma, and the extras {', '.join(AGENT_FLAGS)}",
    "discounted_return_to_go": "a gamma",
    "weight": "order=rs.Prioritized()",
    "is_last": "include_final=True",
    "cost_to_go": "a stored cost",
}


class Made(NamedTuple):
    """A key that is made of fields.

    Attributes:
        tree: The numbers of the fields.
        stored: Their own key, whose dtype holds for this one too.
        value: What the core makes of each.
    """

    tree: Any
    stored: str
    value: str = "field"
    reads: Reads | None = None
    goal: int | None = None


def made_of_fields(schema: Schema, options: Options) -> dict[str, Made]:
    """All such keys that this source can give. A stored one wins over any other of its name."""
    tree, frames = schema.tree, options.frame_stack

    def stacked(reads: Reads) -> Reads:
        return Reads(reads.anchor, range(1 - frames, 1), axis=True, pad="edge") if frames > 1 else reads

    def is_number(key: str) -> bool:
        return isinstance(field := tree.get(key), int) and not schema.fields[field].variable

    made = {"init_obs": Made(tree["obs"], "obs", reads=Reads("first"))}
    made["final_obs"] = Made(tree["obs"], "obs", reads=BEFORE, goal=len(options.goals or ()))
    for key, fields in tree.items():
        made[f"next_{key}"] = Made(fields, key, reads=Reads("last", (1,)))
        made[f"prev_{key}"] = Made(fields, key, reads=Reads("step", (-1,)) if key == "obs" else BEFORE)
    made |= {key: Made(tree[summed], key, "to_go") for key, summed in _TO_GO.items() if is_number(summed)}
    made["discounted_return_to_go"] = made.pop("discounted_return_to_go")._replace(value="discounted_to_go")
    if options.gamma is None:
        del made["discounted_return_to_go"]
    elif has_agents(schema):
        made["agent_discount"] = Made(tree[AGENT_FLAGS[0]], "agent_discount", "agent_discount")
    parts = subtrees(tree["obs"], "obs")
    for number, (name, goals) in enumerate((options.goals or {}).items()):
        if goals.field not in parts:
            raise ValueError(f"goals[{name!r}]: expected a field among {list(parts)}, got {goals.field!r}")
        made[name] = Made(parts[goals.field], goals.field, reads=stacked(BEFORE), goal=number)
    for key in stored_keys(schema):
        made[key] = Made(stored_tree(schema, key), key, reads=stored_reads(key))
    made |= {key: Made(tree["obs"], "obs", reads=stacked(stored_reads(key))) for key in ("obs", "next_obs")}
    if options.n_step > 1:
        made |= {key: Made(tree[key], key, "sum") for key in ("reward", "cost") if is_number(key)}
        ends = [key for key in (*AGENT_FLAGS[:2], "agent_done") if is_number(key) and key not in schema.annotations]
        made |= {key: Made(tree[key], key, "any", AFTER) for key in ends if _is_flag(schema, key)}
    return made


def _is_flag(schema: Schema, key: str) -> bool:
    """Whether `key` is a stored flag for each agent."""
    number = schema.extras.get(key)
    field = schema.fields[number] if isinstance(number, int) and key not in schema.annotations else None
    return field is not None and field.dtype == "bool" and field.shape == schema.about["reward_shape"] != []


def has_agents(schema: Schema) -> bool:
    return all(_is_flag(schema, key) for key in AGENT_FLAGS)


def unknown_key(schema: Schema, key: str) -> ValueError:
    if reason := next((why for name, why in schema.lacking.items() if _is_made_from(key, name)), None):
        return ValueError(f"fields: {reason}")
    if key in _NEEDS:
        return ValueError(f"fields: {key!r} needs {_NEEDS[key]}")
    stored = [name for own in stored_keys(schema) for name in subtrees(stored_tree(schema, own), own)]
    known = [*stored, *_ASKED_FOR, "next_<key>", "prev_<key>", "episode_<column>"]
    return ValueError(f"fields: expected keys among {known}, got {key!r}")


def _is_made_from(key: str, name: str) -> bool:
    return any(is_under(key, prefix + name) for prefix in ("", "next_", "prev_", "episode_"))


def batch_keys(sources: Sequence[Source], options: Options) -> list[str]:
    """Those asked for, or else those that all sources store, and those that the options add."""
    schemas = [schema_of(source) for source in sources]
    stored = [stored_keys(schema) for schema in schemas]
    keys = list(options.fields or [key for key in stored[0] if all(key in others for others in stored)])
    if not options.fields:
        named = options.offsets if isinstance(options.offsets, dict) else ()
        if options.offsets is not None and not any(is_under(str(key), "next_obs") for key in named):
            keys.remove("next_obs")
        for reason in (reason for schema in schemas for reason in schema.lacking.values()):
            Notice.ANNOTATION_NOT_IN_BATCHES.warn(f"batches are without an annotation: {reason}")
    added = options.added_keys()
    taken = {*(key for own in stored for key in own), *_ASKED_FOR, "agent_discount"} - {"step_id"}
    taken |= {key for key in COMPUTED if key in (options.goals or ())}
    if clash := next((key for key in added if key in taken or added.count(key) > 1), None):
        raise ValueError(f"the sampler's options add the key {clash!r} to each batch, and another field has that name")
    if any(key.startswith("next_") and not any(is_under(key, own) for own in (*stored[0], *added)) for key in keys):
        keys.append("has_next")
    if options.gamma is not None and all(has_agents(schema) for schema in schemas):
        added.append("agent_discount")
    return list(dict.fromkeys([*keys, *added]))
