import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from agentr.errors import UsageError
from agentr.importers import rows
from agentr.importers.rows import json_rows, read_rows
from tests.importers.saving import SAVED_AS


@pytest.mark.parametrize("chunk", [1, 2, 7, 65, 100, 4096])
def test_rows_and_lines_do_not_depend_on_where_a_chunk_ends(chunk, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK", chunk)
    values = [value for n in range(40) for value in ({"text": 'é😀"]\u2028' * n, "on": [True, None]}, n * 1.25e20)]
    for text in ("[" + ",\n".join(map(json.dumps, values)) + "]", "\n".join(map(json.dumps, values))):
        assert list(json_rows(io.StringIO(text), "f")) == [(f"f, line {n}", v) for n, v in enumerate(values, 1)]


def test_what_pythons_json_module_writes_is_read_as_it_was():
    values = [{"reward": float("inf"), "id": 10**24, "cut": "\ud83d and \ude00"}]
    assert [row.value for row in json_rows(io.StringIO(json.dumps(values)), "f")] == values


def test_a_list_is_streamed():
    stream = io.StringIO(json.dumps([{"text": "x" * 1000}] * 5000))
    next(json_rows(stream, "f"))
    assert stream.tell() < len(stream.getvalue()) / 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n\n{"a": 1\n{}\n', "line 3: not valid JSON"),
        (b'[\n{},\n{\n"a": nope}]', "line 3: .*on line 4"),
        (b"[\n{},\n{}", "line 3: .*closing ]"),
        (b'{}\n{"a": "cut', "line 2: .*Unterminated string"),
        (b'{"a":' * 200_000, "line 1: .*nests too deeply"),
        (b"9" * 10_000, "number is too long"),
        ('{"a": "é"}'.encode("latin-1"), "not UTF-8"),
        (gzip.compress(b"{}")[:-6], "does not unpack"),
        (b"PK\x03\x04", "packed with zip"),
        (b"PAR1 and no more", "not a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_cause(content, message, tmp_path):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        list(read_rows(tmp_path / "f"))


def test_a_row_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK", 100)
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UsageError, match="line 2: a row may hold 1,000"):
        list(json_rows(io.StringIO(f'{{}}\n"{"x" * 2000}"'), "f"))


def test_parquet_rows_are_numbered_across_groups(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": range(1, 301)}), tmp_path / "f", row_group_size=70)
    assert list(read_rows(tmp_path / "f", "f")) == [(f"f, row {n}", {"n": n}) for n in range(1, 301)]


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
def test_the_cells_of_a_csv_file_stay_text(saving, delimiter, tmp_path):
    text = 'prompt,completion\n"a ""b""",007\n,\nNA,1.50\n'.replace(",", delimiter)
    (tmp_path / "f.CSV").write_bytes(SAVED_AS[saving](text))
    found = [row.value for row in read_rows(tmp_path / "f.CSV")]
    assert found == [{"prompt": 'a "b"', "completion": "007"}, {"prompt": "NA", "completion": "1.50"}]


def test_a_csv_row_with_an_unquoted_comma_is_refused(tmp_path):
    (tmp_path / "f.csv").write_text('prompt,completion\n"a\nb",c\nd,e, f\n')
    with pytest.raises(UsageError, match="line 4: more cells"):
        list(read_rows(tmp_path / "f.csv"))


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_arrows_padding_goes_and_real_nulls_stay(write, tmp_path):
    values = [
        {"note": {"type": "string", "default": None}, "limit": {"default": 3}},
        {"floor": {"enum": [1, None]}, "limit": {"type": "integer"}},
    ]
    path = tmp_path / "f[1]"
    write(pyarrow.Table.from_pylist([{"properties": value} for value in values]), path)
    assert [row.value["properties"] for row in read_rows(path)] == values


def test_a_json_column_keeps_its_nulls(tmp_path):
    values = [{"messages": [{"arguments": {"note": None}}, {"role": "user"}]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(values, features).to_parquet(tmp_path / "f")
    assert [row.value for row in read_rows(tmp_path / "f")] == values


def test_a_picture_is_never_decoded(tmp_path):
    table = pyarrow.table({"image": [{"bytes": b"no picture", "path": "hall.png"}]})
    schema = datasets.Features({"image": datasets.Image()}).arrow_schema
    pyarrow.parquet.write_table(table.cast(schema), tmp_path / "f")
    assert [row.value for row in read_rows(tmp_path / "f")] == table.to_pylist()
