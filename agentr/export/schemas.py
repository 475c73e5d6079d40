"""The columns of each format. They are declared, never inferred: a shard of good rows has only nulls in many."""

from typing import Any

import pyarrow as pa

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()


def _list_of(**fields: Any) -> Any:
    return pa.list_(pa.struct(fields))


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
PARQUET_FORMATS = ("messages", "trl", "turns", "preference")  # the readers of the others want one JSON Lines file


def schema_of(format_name: str, constants: dict[str, Any], *, tools: bool = False) -> Any:
    """`constants` are columns that every row shares. Tools are JSON text, since their schemas differ in shape."""
    columns = _COLUMNS[format_name] | ({"tools": _TEXT} if tools else {})
    return pa.schema(columns | {name: pa.scalar(value).type for name, value in constants.items()})


def card_features(fields: Any) -> list[dict[str, Any]]:
    """A schema as a dataset card declares it."""
    return [{"name": field.name} | _feature(field.type) for field in fields]


def _feature(column: Any) -> dict[str, Any]:
    if pa.types.is_struct(column):
        return {"struct": card_features(column)}
    if pa.types.is_list(column):
        item = _feature(column.value_type)
        return {"list": item.get("struct") or item.get("dtype") or item}
    return {"dtype": "float64" if column == _FLOAT else str(column)}
