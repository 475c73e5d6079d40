"""The columns of each format. They are declared, never inferred: a shard of good rows has only nulls in many."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from agentr.chat.calls import to_json

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()


def _list_of(**fields: Any) -> Any:
    return pa.list_(pa.struct(fields))


_OBJECTS = pa.list_(pa.json_())  # `datasets` reads each item with its own keys only, where a struct would add nulls
_CALLS = _list_of(id=_TEXT, type=_TEXT, function=pa.struct({"name": _TEXT, "arguments": _TEXT}))
_OPTIONAL = {"reasoning_content": _TEXT, "tool_calls": _CALLS, "tool_call_id": _TEXT, "reflection": _BOOL}
_OPTIONAL |= {"template": _TEXT}
TEMPLATE_COLUMN = "chat_template_kwargs"
_PLAIN = _list_of(role=_TEXT, content=_TEXT)
_FLAGGED = _list_of(role=_TEXT, content=_TEXT, loss=_BOOL)
_ORIGIN = {"id": _TEXT, "kind": _TEXT, "env": _TEXT, "task": _TEXT, "iteration": _INT}
_PAIR = {"seed": _INT, "fork": _INT, "good_reward": _FLOAT, "bad_reward": _FLOAT}
_SPLICE = {"cut": _INT, "cut_found": _BOOL, "judge": _TEXT, "replay": _TEXT, "good_node": _INT, "bad_node": _INT}
_COLUMNS: dict[str, dict[str, Any]] = {
    "messages": _ORIGIN | {"messages": _FLAGGED} | _PAIR | _SPLICE,
    "trl": _ORIGIN | {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())},
    "turns": _ORIGIN | {"prompt": _PLAIN, "completion": _PLAIN},
    "preference": _ORIGIN | {"prompt": _PLAIN, "chosen": _PLAIN, "rejected": _PLAIN} | _PAIR,
    "sharegpt": _ORIGIN | {"conversations": _list_of(**{"from": _TEXT, "value": _TEXT})},
    "openai": {"messages": _list_of(role=_TEXT, content=_TEXT, weight=_INT)},
    "xtuner": _ORIGIN | {"conversation": _list_of(system=_TEXT, input=_TEXT, output=_TEXT, output_with_loss=_BOOL)},
    "agent-r": {
        "task_num": _TEXT,
        "revise": _BOOL,
        "task_description": _TEXT,
        "high_log": _PLAIN,
        "low_log": _PLAIN,
        "revise_log": _FLAGGED,
        "revise_feedback": _list_of(action=_TEXT, obs=_TEXT, revision_feedback=_TEXT, judgement=_TEXT),
    },
}
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
TRL_TEXT_FORMATS = ("turns", "preference")  # TRL hands their TEMPLATE_COLUMN to the chat template
PARQUET_FORMATS = ("messages", "trl", "turns", "preference")  # the readers of the others want one JSON Lines file
_SOURCE_COLUMNS = ("guide", "relabelled_from", "ending_from")


def column_names(layout: str) -> list[str]:
    names = [*_COLUMNS[layout], "tools"]
    if layout == "messages":
        names += [*_SOURCE_COLUMNS, "blame"]
    if layout in TRL_TEXT_FORMATS:
        names.append(TEMPLATE_COLUMN)
    return names


def schema_of(layout: str, constants: dict[str, Any], used: Collection[str]) -> Any:
    """Build a layout's schema. Every row shares `constants`; `used` names the columns and fields that occur."""
    columns = dict(_COLUMNS[layout])
    optional = [pa.field(name, kind) for name, kind in _OPTIONAL.items() if name in used]
    if "messages" in columns:
        columns["messages"] = pa.list_(pa.struct([*columns["messages"].value_type, *optional]))
    elif optional:  # some chat templates take a null `tool_calls` for a call
        columns |= {name: _OBJECTS for name in MESSAGE_COLUMNS if name in columns}
    columns |= {name: _TEXT for name in _SOURCE_COLUMNS if name in used}
    if "blame" in used:
        columns["blame"] = pa.struct(
            {"step": _INT, "before": _FLOAT, "after": _FLOAT, "rollouts": _INT, "ground": _TEXT}
        )
    if "tools" in used:
        columns["tools"] = _OBJECTS if layout == "openai" else _TEXT
    columns |= {name: pa.scalar(value).type for name, value in constants.items()}
    if TEMPLATE_COLUMN in used:  # rows differ in it, and a template may take a null for a value
        columns[TEMPLATE_COLUMN] = pa.json_()
    return pa.schema(columns)


def table_of(rows: list[dict[str, Any]], schema: Any) -> Any:
    columns = []
    for field in schema:
        if field.type == _OBJECTS:
            texts = [list(map(to_json, row[field.name])) for row in rows]
            columns.append(pa.array(texts, pa.list_(_TEXT)).cast(_OBJECTS))
        elif field.type == pa.json_():
            columns.append(pa.array([to_json(row.get(field.name, {})) for row in rows], _TEXT).cast(field.type))
        else:
            columns.append(pa.array([row.get(field.name) for row in rows], field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def card_features(fields: Any) -> list[dict[str, Any]]:
    """A schema as a dataset card declares it."""
    return [{"name": field.name} | _feature(field.type) for field in fields]


def _feature(column: Any) -> dict[str, Any]:
    if pa.types.is_struct(column):
        return {"struct": card_features(column)}
    if pa.types.is_list(column):
        item = _feature(column.value_type)
        return {"list": item.get("struct") or item.get("dtype") or item}
    if isinstance(column, pa.JsonType):
        return {"dtype": "json"}
    return {"dtype": str(column).replace("double", "float64")}
