"""The header parser, held against the safetensors library."""

import json
from math import prod

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx import CheckpointError
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats.headers import read_header
from tests.samples import entry, file_bytes

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats(0, 9) | st.text('a"\\[{', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def valid_files(draw):
    header, end = {}, 0
    for key in draw(st.lists(st.text(max_size=6), max_size=5, unique=True)):
        dtype = draw(st.sampled_from(sorted(ELEMENT_TYPES)))
        bits = ELEMENT_TYPES[dtype].bits
        shape = draw(st.lists(st.integers(0, 3), max_size=3)) + ([4] if bits < 8 else [])
        begin, end = end, end + prod(shape) * bits // 8
        header[key] = entry(begin, end, dtype, shape) | draw(
            st.fixed_dictionaries({}, optional={"x": json_values})
        )
    if draw(st.booleans()):
        header["__metadata__"] = draw(st.none() | st.dictionaries(st.text(max_size=3), st.text(max_size=3)))
    return dict(draw(st.permutations(list(header.items())))), draw(st.binary(min_size=end, max_size=end))


def by_reference(content):
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return None
    return {key: (tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"])) for key, tensor in tensors}


def by_parser(content, folder):
    path = folder / "model.safetensors"
    path.write_bytes(content)
    try:
        tensors = read_header(path).tensors
    except CheckpointError:
        return None
    return {
        key: (t.stored_dtype, t.shape, content[t.only_chunk.byte_offset :][: t.nbytes])
        for key, t in tensors.items()
    }


@given(valid_files(), st.text(" \n\t\r", max_size=3), st.text(" \n", max_size=7), st.booleans())
def test_valid_files_read_as_in_the_reference(tmp_path, file, before, after, escaped):
    header, data = file
    content = file_bytes((before + json.dumps(header, ensure_ascii=escaped) + after).encode(), data)
    expected = by_reference(content)
    assert expected is not None
    assert by_parser(content, tmp_path) == expected


@given(valid_files().filter(lambda file: any(file[0].values())), st.data())
def test_a_changed_field_is_judged_as_in_the_reference(tmp_path, file, data):
    header, payload = file
    fields = data.draw(st.sampled_from([fields for fields in header.values() if fields]))
    name = data.draw(st.sampled_from(sorted(fields)))
    fields[name] = data.draw(json_values | st.lists(st.integers(-1, 12), max_size=3))
    content = file_bytes(header, payload)
    assert by_parser(content, tmp_path) == by_reference(content)


@settings(max_examples=500)
@given(
    st.integers(0, 200), st.integers(0, 2), st.binary(max_size=2) | st.sampled_from([b"0", b"9", b"-", b'"'])
)
def test_changed_bytes_are_judged_as_in_the_reference(tmp_path, position, removed, inserted):
    header = {
        "__metadata__": {"format": "np"},
        "wide": entry(0, 24, "F32", [2, 3]),
        "one": entry(24, 26, "F16", []),
    }
    content = file_bytes(header, bytes(range(26)))
    content = content[:position] + inserted + content[position + removed :]
    assert by_parser(content, tmp_path) == by_reference(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (file_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "'a' and 'b' overlapping offsets"),
        (file_bytes({"a": entry(0, 2), "b": entry(4, 6)}, bytes(6)), "gap of 2 bytes before 'b'"),
        (file_bytes({"a": entry(0, 4)}, bytes(5)), "stray bytes"),
        (file_bytes({"a": entry(0, 4, "F32", [2])}, bytes(4)), r"not the size of F32 \[2\]"),
        (file_bytes({"a": entry(0, 4, "F99")}, bytes(4)), "unknown dtype 'F99'"),
        (file_bytes({"a": entry(0, 1, shape=[True])}, bytes(1)), "the shape"),
        (file_bytes({"a": entry(0, 1, shape=[1] * 33)}, bytes(1)), "up to 32 sizes"),
        (file_bytes({"a": [1]}), "lacks the dtype"),
        (file_bytes(b'{"a": 1, "a": 2}'), "'a' appears twice"),
        (file_bytes(b'{"a": NaN}'), "NaN"),
        (file_bytes(b"[]"), "not a JSON object"),
        (file_bytes(b'{"\xff": 1}'), "not valid JSON"),
        (file_bytes(b'{"a":' + b"[" * 1_000_000), "nested more than 64"),
        ((100_000_001).to_bytes(8, "little") + b"{}", "above the limit of 100,000,000"),
        (b"\x10\0\0", "truncated inside its header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_explained(tmp_path, content, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=cause) as caught:
        read_header(path)
    assert caught.value.subject == str(path)


def test_brackets_in_strings_are_not_nesting(tmp_path):
    key = '\\"' + "[{" * 100
    assert by_parser(file_bytes({key: entry(0, 1)}, b"x"), tmp_path) == {key: ("U8", (1,), b"x")}
