"""Reading YAML and JSON, and its limits."""

import pytest

from gpubus.base.errors import UserError
from gpubus.base.yaml_files import MAX_DEPTH, MAX_FILE_BYTES, read_documents


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "f").write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(read_documents(tmp_path / "f"))

    return read


def test_scalars_keep_their_spelling(read):
    assert read("{a: 1.10, b: no, c: 010, d: '', e: ~}") == [
        {"a": "1.10", "b": "no", "c": "010", "d": ""}
    ]


def test_json_escapes(read):
    assert read(r'["\ud83d\ude80", "\\ud83d\\ude80", "a\/b"]') == [["🚀", r"\ud83d\ude80", "a/b"]]


def test_what_powershell_writes(read):
    assert read("a: é\r\n".encode("utf-16")) == [{"a": "é"}]


def test_own_keys_win_over_merged_ones(read):
    assert read("- &a {x: 1, y: 1}\n- {x: 2, <<: *a}")[0][1] == {"x": "2", "y": "1"}


@pytest.mark.parametrize(
    ("data", "error"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: the key a appears twice"),
        ("a: {b: 1, count:4}", "line 1: the key 'count:4' needs a plain space"),
        ("a: {count:\xa04}", "replace the no-break spaces"),
        ("a:\xa01\nb: 2", "line 2: .*replace the no-break spaces"),
        ("a:\n\xa0\xa0b: 2", "line 2: .*replace the no-break spaces"),
        ("```yaml\na: 1\n```", "line 1: .*remove the Markdown fence"),
        ("a: {{ .Values.a }}", "render the template first"),
        ("a: *b", "line 1: no anchor is named b"),
        ("a: &a [*a]", "no anchor is named a"),
        ("a: [1\nb: 2", "line 2"),
        ("a: é".encode("latin-1"), "not UTF-8 text"),
    ],
)
def test_faults_are_placed(read, data, error):
    with pytest.raises(UserError, match=error):
        read(data)


def test_the_limit_of_nesting(read):
    assert read("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    for text in ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "[" * 10**6, "- " * 10**6):
        # libyaml looks ahead, and may reach a limit of its own first.
        with pytest.raises(UserError, match=r"deeper than the limit of 100|maximum nesting depth"):
            read(text)


def test_aliases_cannot_nest_past_the_limit(read):
    chain = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
    with pytest.raises(UserError, match="nested deeper than the limit of 100"):
        read(chain)


def test_the_limit_of_aliases(read):
    levels = (f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 30))
    with pytest.raises(UserError, match="aliases expand past the limit"):
        read("a0: &a0 x\n" + "".join(levels))


def test_the_limit_of_size(tmp_path):
    with (tmp_path / "f").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match=f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"):
        list(read_documents(tmp_path / "f"))
    with pytest.raises(UserError, match="larger than the limit of 1 MiB"):
        list(read_documents(tmp_path / "/dev/zero", 2**20))
