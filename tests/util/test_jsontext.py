import enum
import json

import numpy as np
import pytest

from paddle_ucx._util import jsontext
from paddle_ucx.errors import CheckpointError


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_only_a_file_may_be_in_an_editors_encoding(encoding):
    content = '{"名": 1}'.encode(encoding)
    assert jsontext.parse_file(content) == {"名": 1}
    with pytest.raises(ValueError, match="is not valid JSON"):
        jsontext.parse_object(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b'{"a":' + b"[" * 1_000_000, "is nested", id="deep"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a": NaN}', "NaN is not a number"),
        (b'{"\xff": 1}', "is not valid JSON"),
        (b"[]", "is not a JSON object"),
    ],
)
def test_damaged_text_is_refused(content, cause):
    with pytest.raises(ValueError, match=cause):
        jsontext.parse_file(content)


def test_to_json_gives_what_a_file_would_give_back():
    level = enum.IntEnum("Level", "LOW").LOW
    converted = jsontext.to_json({"a": (1, [level, np.float64(0.5)]), "b": np.eye(2, dtype="u4")}, "extra")
    assert repr(converted) == repr(json.loads('{"a": [1, [1, 0.5]], "b": [[1, 0], [0, 1]]}'))


def containing_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": [{1: 2}]}, r"extra\['a'\]\[0\]: JSON cannot keep the key 1"),
        ([1, {2}], r"extra\[1\]: JSON cannot keep a set"),
        (containing_itself(), "nested more than 60"),
    ],
)
def test_to_json_names_what_would_come_back_as_something_else(value, cause):
    with pytest.raises(CheckpointError, match=cause):
        jsontext.to_json(value, "extra")
