"""The cache of tokenised messages and prepared images."""

from unittest import mock

from taut.recent_cache import RecentCache
from taut.text import PromptEncoder


def test_entries_in_use_stay_and_the_size_is_bounded():
    cache = RecentCache(10, lambda key, value: 1)
    for key in range(1, 100):
        cache.update({0: "in use", key: "new"})
    assert [cache.get(key) for key in (0, 1, 99)] == ["in use", None, "new"]
    assert 10 <= sum(cache.get(key) is not None for key in range(100)) <= 20


def test_an_update_larger_than_the_capacity_is_kept_whole():
    cache, entries = RecentCache(10, lambda key, value: 7), dict.fromkeys(range(5), "value")
    cache.update(entries)
    assert {key: cache.get(key) for key in entries} == entries


def test_interleaved_chats_are_tokenised_once_for_each_salt(text_folder):
    encoder = PromptEncoder(text_folder)
    chats = [[{"role": "user", "content": f"chat {index}"}] for index in range(4)]
    expected = [encoder.encode_chat(chat, {}, 1000, "a") for chat in chats]
    for salt, is_tokenised in [("a", False), ("b", True)]:
        with mock.patch.object(encoder, "_encode", wraps=encoder._encode) as encode:
            assert [encoder.encode_chat(chat, {}, 1000, salt) for chat in chats] == expected
        assert any("chat" in call.args[0] for call in encode.call_args_list) == is_tokenised
