"""Where keys come from, and that none reaches Ray."""

import pickle

import pytest

from hocket.api.errors import AuthenticationError
from hocket.serve import build_app
from hocket.serve.keys import KeySource, read_keys, shown_keys

SECRET = "sk-sécret"
HEADER = f"Bearer {SECRET}".encode().decode("latin-1")


def sources(**api):
    return KeySource("api_key", **api), KeySource("admin_key")


@pytest.mark.parametrize("name", ["api_key", "admin_key"])
def test_a_key_among_the_arguments_is_refused_and_not_repeated(name):
    with pytest.raises(ValueError, match=f"HOCKET_{name.upper()}.*{name}_file") as refusal:
        build_app({"model": "m", name: SECRET})
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("place", ["flag", "deployer", "node", "file"])
def test_a_key_guards_from_any_place_and_is_never_sent_to_ray(place, monkeypatch, tmp_path):
    file = tmp_path / "key"
    if place == "deployer":
        monkeypatch.setenv("HOCKET_API_KEY", SECRET)
    sent = pickle.dumps(sources(**{"flag": {"key": SECRET}, "file": {"file": file}}.get(place, {})))
    assert SECRET.encode() not in sent
    monkeypatch.setenv("HOCKET_API_KEY", SECRET if place == "node" else "other")
    file.write_text(f"{SECRET}\r\n\r\n", "utf-8-sig")
    keys = read_keys(pickle.loads(sent))
    keys.check(shown_keys({"authorization": HEADER}), admin_only=False)
    for wrong in "", "Bearer ", "Bearer other":
        with pytest.raises(AuthenticationError):
            keys.check(shown_keys({"authorization": wrong}), admin_only=False)


def test_a_key_that_is_empty_missing_or_shared_opens_no_server(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for api in (
        {"key": ""},
        {"key": " "},
        {"file": tmp_path / "empty"},
        {"file": SECRET},
        {"file": 1},
    ):
        with pytest.raises(ValueError, match="api_key") as refusal:
            read_keys(sources(**api))
        assert SECRET not in str(refusal.value)
    with pytest.raises(ValueError, match="must differ"):
        read_keys((KeySource("api_key", key="same"), KeySource("admin_key", key="same\n")))


def test_any_of_several_keys_opens_in_either_header():
    keys = read_keys(sources(key=["first", "second"]))
    keys.check(shown_keys({"authorization": "Bearer second"}), admin_only=False)
    keys.check(shown_keys({"authorization": "Bearer old", "x-api-key": "first"}), admin_only=False)
    for wrong in {"x-api-key": " "}, {"x-api-key": "first,second"}, {"authorization": "first"}:
        with pytest.raises(AuthenticationError):
            keys.check(shown_keys(wrong), admin_only=False)
