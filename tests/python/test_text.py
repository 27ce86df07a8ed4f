"""From tokens to text: unfinished characters, stop strings and EOS ids."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import taut
from checkpoints import edit_json
from scripted import EOS, MERGED, SPARE, TURN, byte_tokenizer, write_reciter
from taut.detokenizer import Detokenizer
from taut.stop import StopMatcher

BYTES = byte_tokenizer()
START = ord("#")


def recite(folder, script, device="cpu", **options):
    """Returns the result and the streamed pieces, which must agree."""
    model = taut.Model(write_reciter(folder, [START, *script]), device, context=64)
    options = {"max_tokens": len(script)} | options
    result = model.generate([START], **options)
    stream = model.stream([START], **options)
    pieces = list(stream)
    assert "".join(pieces) == result.text == stream.result.text
    assert (stream.result.tokens, stream.result.finish_reason) == (result.tokens, result.finish_reason)
    assert result.timings.new_tokens == len(result.tokens)
    return result, pieces


def test_characters_split_over_tokens(tmp_path):
    assert recite(tmp_path, "a😀漢b".encode())[1] == ["a", "😀", "漢", "b"]


def test_invalid_and_unfinished_bytes(tmp_path):
    assert recite(tmp_path, b"a\xffb\xe6\xbc")[0].text == "a\ufffdb\ufffd"


def test_spare_rows_and_special_tokens_have_no_text(tmp_path):
    result, _ = recite(tmp_path, [97, SPARE, TURN, 98])
    assert (result.text, result.tokens) == ("ab", [97, SPARE, TURN, 98])
    assert taut.Model(tmp_path, "cpu").generate([SPARE], max_tokens=2).text == "b"


@pytest.mark.parametrize(
    ("script", "stop", "text", "reason", "count"),
    [
        (b"abcdef", "cde", "ab", "stop", 5),
        (b"abcdef", ["def", "bc"], "a", "stop", 3),
        (b"abcdef", ["cd", "bcd"], "a", "stop", 4),
        ([97, MERGED, 98], "\n", "a?", "stop", 2),
        ([97, MERGED, 98], "\nb", "a?", "stop", 3),
        (b"abc", "bcd", "abc", "length", 3),
        ([97, 98, EOS, 99], "bc", "ab", "stop", 3),
        (b"a\xe6", "\ufffd", "a", "stop", 2),
        (b"abc", [], "abc", "length", 3),
    ],
)
def test_stop_strings(tmp_path, device, script, stop, text, reason, count):
    result, _ = recite(tmp_path, script, device, stop=stop)
    assert (result.text, result.finish_reason, result.tokens) == (text, reason, list(script[:count]))


def test_only_a_tail_that_could_match_is_held(tmp_path):
    assert recite(tmp_path, b"abcde", stop="bcx")[1] == ["a", "bcd", "e"]


@pytest.mark.parametrize("stop", ["", [""], [3], 3])
def test_bad_stop(text_folder, stop):
    with pytest.raises(taut.Error, match="stop must be"):
        taut.Model(text_folder, "cpu").generate("a", stop=stop)


def test_eos_ids_of_every_file(tmp_path, device):
    write_reciter(tmp_path, [*b"aXbYcZd", EOS, 101])
    edit_json(tmp_path / "generation_config.json", eos_token_id=[ord("X"), ord("Y")])
    edit_json(tmp_path / "config.json", eos_token_id=ord("Z"))
    model = taut.Model(tmp_path, device)
    for start, end in zip(b"abcd", [*b"XYZ", EOS], strict=True):
        result = model.generate([start])
        assert (result.tokens, result.text, result.finish_reason) == ([end], "", "stop")
    result = model.generate([97], max_tokens=8, ignore_eos=True)
    assert (result.text, result.finish_reason) == ("XbYcZde", "length")


def decode_in_steps(decode, tokens, preceding=()):
    detokenizer = Detokenizer(decode, preceding)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@given(st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode) | st.just(b"\xff" * 63)))
def test_streamed_bytes_equal_decoded_bytes(chunks):
    data = b"".join(chunks)
    assert decode_in_steps(BYTES.decode, data) == data.decode(errors="replace")


def create_byte_fallback_tokenizer():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": 256, "▁": 257, "ing": 258}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@given(st.lists(st.sampled_from(["▁word", "▁", "ing", "é", "😀", "漢"]), max_size=80))
def test_sentencepiece_spaces_and_byte_fallback(words):
    tokenizer = create_byte_fallback_tokenizer()
    vocab = tokenizer.get_vocab()
    tokens = [token for word in words for token in ([vocab[word]] if word in vocab else word.encode())]
    text = "".join(words).replace("▁", " ")
    assert decode_in_steps(tokenizer.decode, tokens) == text.removeprefix(" ")
    assert decode_in_steps(tokenizer.decode, tokens, preceding=[258]) == text


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_stop_matcher_equals_a_search_of_the_text_so_far(pieces, stops):
    matcher, sent, text = StopMatcher(stops), "", ""
    for piece in pieces:
        sent += matcher.add(piece)
        text += piece
        hits = [text.index(stop) for stop in stops if stop in text]
        assert matcher.stopped == bool(hits)
        if hits:
            text = text[: min(hits)]
            break
    assert sent + matcher.flush() == text


@pytest.mark.parametrize("tokenizer", [BYTES, create_byte_fallback_tokenizer()], ids=["byte level", "byte fallback"])
@given(
    groups=st.lists(st.sampled_from([[97], [32], [256], [257], [258], [0xC3], [*"é".encode()], [*"😀".encode()]])),
    preceding=st.sampled_from([[], [97], [256]]),
)
def test_decoding_all_tokens_at_once_equals_streaming(tokenizer, groups, preceding):
    tokens = [token for group in groups for token in group]
    whole, streamed = Detokenizer(tokenizer.decode, preceding), Detokenizer(tokenizer.decode, preceding)
    assert whole.add_all(tokens) + whole.flush() == "".join(map(streamed.add, tokens)) + streamed.flush()
