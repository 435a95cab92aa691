import random

import pytest

from hocket import InvalidRequestError, SamplingParams
from hocket.text.detokenizer import Detokenizer
from hocket.text.resolver import Resolved
from hocket.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.checkpoints import BOS, EOS
from tests.support.engines import greedy, prompt, running, whole

BACKENDS = [checkpoints.byte_level, checkpoints.sentencepiece]


def stream(backend, ids, stops=()):
    detokenizer, pieces = Detokenizer(Tokenizer(Resolved(backend.to_str())), stops), []
    for count, token in enumerate(ids, 1):
        piece, stopped = detokenizer.push(token, count == len(ids))
        pieces.append(piece)
        if stopped:
            break
    return pieces


def ids_of(backend, text):
    return backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("make", BACKENDS)
def test_no_piece_ends_inside_a_character(make):
    backend, text = make(), " a 🙂 你好 👩‍👩‍👧 é\n"
    ids = ids_of(backend, text)
    assert "".join(stream(backend, ids)) == text
    for cut in range(1, len(ids)):
        pieces = stream(backend, ids[:cut])
        assert text.startswith("".join(pieces).rstrip("\ufffd"))
        assert "\ufffd" not in "".join(pieces[:-1])


@pytest.mark.parametrize("seed", range(20))
def test_joined_pieces_equal_the_whole_text_of_any_bytes(seed):
    backend, ids = checkpoints.byte_level(), random.Random(seed).choices(range(258), k=60)
    assert "".join(stream(backend, ids)) == backend.decode(ids)


def test_a_sentencepiece_space_stays_at_the_start_and_after_a_special_token():
    backend = checkpoints.sentencepiece()
    word = ids_of(backend, "word")
    assert backend.decode(word) == "word"
    assert "".join(stream(backend, [*word, EOS, *word])) == " word word"


@pytest.mark.parametrize("make", BACKENDS)
def test_every_substring_stops_before_its_first_match(make):
    backend, text = make(), " aab a你aab🙂 wa"
    ids = ids_of(backend, text)
    for stop in {text[i:j] for j in range(len(text) + 1) for i in range(j)}:
        assert "".join(stream(backend, ids, ["never", stop])) == text[: text.index(stop)]
        assert "".join(stream(backend, ids, [stop + "!"])) == text


def test_only_text_that_could_become_a_stop_is_held_back():
    backend = checkpoints.byte_level()
    assert stream(backend, ids_of(backend, "xabxaz"), ["abc"]) == ["x", "", "", "abx", "", "az"]


async def test_a_stop_string_ends_the_request_and_its_count(llama):
    letters = dict.fromkeys(ids_of(checkpoints.byte_level(), "abcdefgh"), 100)
    settings = {"logit_bias": letters, "seed": 1, "temperature": 3, "max_tokens": 400}
    async with running(llama) as engine:
        text = (await whole(engine.generate(prompt(5), SamplingParams(**settings)))).text
        stop, before = text[8:11], (await engine.stats()).steps
        cut = await whole(engine.generate(prompt(5), SamplingParams(stop=stop, **settings)))
        assert (await engine.stats()).steps - before < 30
        late = await whole(
            engine.generate(prompt(5), SamplingParams(stop=text[0], min_tokens=3, **settings))
        )
    assert (cut.text, cut.finish_reason) == (text[: text.index(stop)], "stop")
    assert cut.usage.completion_tokens == len(cut.token_ids) == text.index(stop) + 3
    assert late.text == text[: text.index(text[0], 3)]


async def test_there_is_one_bos_by_every_route(llama):
    parts = [{"type": "text", "text": "hi"}]
    async with running(llama) as engine:
        streams = [
            engine.chat([{"role": "user", "content": "hi"}], greedy(1)),
            engine.chat([{"role": "user", "content": parts}], greedy(1)),
            engine.generate("[user]hi\n[assistant]", greedy(1)),
            engine.generate("<s>[user]hi\n[assistant]", greedy(1)),
        ]
        prompts = [(await whole(stream)).prompt_token_ids for stream in streams]
    assert prompts == [[BOS, *ids_of(checkpoints.byte_level(), "[user]hi\n[assistant]")]] * 4


async def test_a_template_file_replaces_the_models_and_messages_stay_text(llama, tmp_path):
    source = "{% if messages[1] %}{{ raise_exception('one only') }}{% endif %}\r\n"
    source += "{{ messages[0].content }}"
    (tmp_path / "t.jinja").write_bytes(source.encode("utf-8-sig"))
    message = {"role": "user", "content": "{{ 7 * 7 }}"}
    async with running(llama, chat_template=tmp_path / "t.jinja") as engine:
        result = await whole(engine.chat([message], greedy(1)))
        with pytest.raises(InvalidRequestError, match=r"messages.*one only"):
            await whole(engine.chat([message, message]))
    assert result.prompt_token_ids == ids_of(checkpoints.byte_level(), "{{ 7 * 7 }}")


@pytest.mark.parametrize("make", BACKENDS)
def test_bytes_that_are_no_character_do_not_hold_a_stream_up(make):
    backend = make()
    stray = ids_of(backend, "你")[-1]
    assert stream(backend, [stray] * 50)[3:-1] == ["\ufffd"] * 46
    assert len(stream(backend, [stray] * 50, ["\ufffd"])) == 4
