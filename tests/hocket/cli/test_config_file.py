"""`--config FILE`."""

import pytest

from hocket import EngineConfig
from tests.support.commands import parsed, refusal, served

TEXT = """\
# As for vLLM.
model: org/m
port: 8123
api-key: [sk-1, 007]
served-model-name:
  - 1.10
  - b

tensor_parallel_size: 2
max-model-len: 32k
enable-prefix-caching: false
trust-remote-code: yes
quantization: null
swap-space: 4
hf-overrides: {a: {b: 1e6}}
speculative-config: '{"method": "ngram"}'
"""
SETTINGS = {
    "served_model_name": "1.10",
    "served_model_aliases": ("b",),
    "tensor_parallel_size": 2,
    "max_model_len": 32_000,
    "enable_prefix_caching": False,
    "trust_remote_code": True,
    "hf_overrides": {"a": {"b": 1e6}},
    "speculative_model": "ngram",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "serve.yaml"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_its_keys_are_flags_however_it_was_saved(file, encoding, newline):
    file.write_text(TEXT, encoding, newline=newline)
    assert served(f"--config {file}") == EngineConfig("org/m", **SETTINGS)
    arguments = parsed(f"serve --config={file}")
    assert (arguments.port, arguments.api_key) == (8123, ["sk-1", "007"])
    assert [note.split()[0] for note in arguments.notes] == ["--swap-space"]


def test_the_command_line_wins_wherever_it_stands(file):
    file.write_text(TEXT)
    line = f"other -tp 4 --config {file} --no-trust-remote-code --hf-overrides.a.c 2"
    changed = {
        "tensor_parallel_size": 4,
        "trust_remote_code": False,
        "hf_overrides": {"a": {"b": 1e6, "c": 2}},
    }
    assert served(line) == EngineConfig("other", **SETTINGS | changed)
    assert parsed(f"serve --config {file} --api-key sk-2").api_key == ["sk-2"]


ALIASES = "".join(f"  k{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("port: 1\nmax-model-lne: 9", "line 2: unknown flag --max-model-lne: did you mean"),
        ("port: 1\napi-key: 'sk-secret", "is not YAML: line 2"),
        ("api-key:sk-secret", "a line `flag: value`"),
        ("api-key: *sk-secret", "is not YAML: line 1"),
        ("api-key:", "--api-key must not be empty"),
        ("port:\xa01\nhost: a", "no-break spaces"),
        ("- port", "a line `flag: value`"),
        ("port: [1, 2]", "--port cannot take 2 values"),
        ("dtype: {a: 1}", "--dtype takes no keys"),
        ("enforce-eager: maybe", "true or false"),
        ("config: other.yaml", "cannot name another"),
        ("ssl-keyfile: key.pem", "--ssl-keyfile is not supported"),
        ("model: \0", "not text in UTF-8"),
        ("api-key: !ENV secret", "line 1: a tag such as !ENV is not read"),
        pytest.param(f"hf-overrides:\n  k: &a0 {'x' * 999}\n{ALIASES}", "1 MiB", id="aliases"),
        pytest.param("#" * 2**21, "1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(file, text, says, capsys):
    file.write_text(text)
    message = refusal(f"serve m --config {file}", capsys)
    assert says in message and "secret" not in message


def test_a_missing_file_is_named(file, capsys):
    assert f"cannot read --config {file}: No such" in refusal(f"serve m --config {file}", capsys)
