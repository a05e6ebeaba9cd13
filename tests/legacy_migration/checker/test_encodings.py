"""Files as editors save them."""

import pytest

from tests.legacy_migration.checker.marks import INERT

LINE = f"{INERT}=1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_written_back_in_its_byte_order(repo, encoding):
    repo.write({"a.env": f"\ufeff{LINE}A=模型🙂\n".encode(encoding)})
    assert [(finding["line"], finding["column"]) for finding in repo.findings()] == [(1, 1)]
    assert repo.fix().status == 0
    assert (repo.folder / "a.env").read_bytes() == "\ufeffA=模型🙂\n".encode(encoding)


@pytest.mark.parametrize(
    ("value", "encoding"),
    [("训练脚本", "gbk"), ("使用GPU训练", "gbk"), ("“größer” à", "cp1252"), ("a，b。x", "utf-8")],  # noqa: RUF001
)
def test_columns_count_the_characters_of_any_encoding(repo, value, encoding):
    line = f"A='{value}' {LINE}"
    (finding,) = repo.write({"a.sh": line.encode(encoding)}).findings()
    assert finding["column"] == line.index(INERT) + 1


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
@pytest.mark.parametrize(
    "banner", ["█▓▒░╔═╗" * 20, "🚀✅" * 40, "\x1b[1m龘Жかな한\x1b[0m" * 10], ids=range(3)
)
def test_odd_characters_do_not_make_a_file_unreadable(repo, banner, encoding):
    line = f"A='{banner}' {LINE}"
    (finding,) = repo.write({"a.sh": line.encode(encoding)}).findings()
    assert finding["column"] == line.index(INERT) + 1


def test_a_file_that_mixes_two_encodings_keeps_its_bytes(repo):
    rest = "# 脚本\n".encode() + "# 训练\n".encode("gbk")
    assert repo.write({"a.env": LINE.encode() + rest}).fix().status == 0
    assert (repo.folder / "a.env").read_bytes() == rest


@pytest.mark.parametrize("content", [LINE.encode() + b"A=\x81 \xff\x8d\n", LINE.encode("utf-16-le")])
def test_a_file_of_no_known_encoding_is_reported_and_left_alone(repo, content):
    (finding,) = repo.write({"a.env": content}).findings()
    assert "save it as UTF-8" in finding["message"]
    repo.fix()
    assert (repo.folder / "a.env").read_bytes() == content
