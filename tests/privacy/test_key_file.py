import hashlib

import pytest

from ringserve.cli.key_file import read_keys
from ringserve.errors import StartupError
from ringserve.server.http.access import Access

FILE = f"""\
branch: 0123
risk desk:
  key: [old, new]
  sha256: {hashlib.sha256(b"hashed").hexdigest().upper()}
  max_streams: 0
  max-concurrent-requests: "8"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_keys_and_limits(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    access = Access(read_keys(tmp_path / "keys"))
    owners = [access.owner(key) for key in ("0123", "old", "new", "hashed", "83", "branch", "")]
    assert owners == ["branch", *["risk desk"] * 3, None, None, None]
    desk, branch = access.key_named("risk desk"), access.key_named("branch")
    assert (desk.max_streams, desk.max_concurrent_requests, branch.max_streams) == (0, 8, None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("b:", "blank"),
        ("b: xyzzy\u00e9", "ASCII"),
        ("a: xyzzy", "came before"),
        ("b: one", "came before"),
        ("key-1: xyzzy", "a name has"),
        ("xyzzy=: two", "a name has"),
        ("b: {xyzzy: 1}", "the settings are"),
        ("b: {max-streams: 1}", "has no key"),
        ("b: []", "has no key"),
        ("b: {sha256: xyzzy}", "64 hexadecimal"),
        (f"b: {{sha256: {hashlib.sha256().hexdigest()}}}", "64 hexadecimal"),
        ("b: {key: xyzzy, max-streams: -1}", "whole number"),
        ("xyzzy", "not valid YAML"),
    ],
)
def test_a_mistake_names_its_line_and_no_key(tmp_path, text, words):
    (tmp_path / "keys").write_text(f"a: one\n{text}\n", encoding="utf-8")
    with pytest.raises(StartupError, match=f"line 2: .*{words}") as error:
        read_keys(tmp_path / "keys")
    assert "xyzzy" not in str(error.value)


@pytest.mark.parametrize("text", ["", "# none yet\n", "{}", "only-a-key\n"])
def test_a_file_without_keys_never_opens_the_server(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError):
        read_keys(tmp_path / "keys")
