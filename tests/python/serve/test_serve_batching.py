"""Concurrent clients, and what the shared prefix cache reveals to them."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import schema_format, serve, until, user

import taut
from checkpoints import copy_of, edit_json
from scripted import EOS, TEMPLATE, write_byte_tokenizer
from taut.text import PromptEncoder

MAX_SEQUENCES = 6
FIXED_PREFIX = "Be brief."
GUESSES = ["1111", "4111", "4711", "4721", "4", "47", "472"]
IDENTITY_FIELDS = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"]


@pytest.fixture(scope="module")
def checkpoint_directory(seeded, tmp_path_factory):
    directory = copy_of(seeded("llama"), tmp_path_factory.mktemp("batching"))
    write_byte_tokenizer(directory)
    return directory


@pytest.fixture(scope="module")
def server(checkpoint_directory, device):
    options = ["--dtype", "float32", "--context", 200_000, "--cache-tokens", 200_000, "--prefix", FIXED_PREFIX]
    options += ["--default-max-tokens", 200_000]
    with serve(checkpoint_directory, *options, "--max-sequences", MAX_SEQUENCES, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def model(checkpoint_directory, device):
    return taut.Model(checkpoint_directory, device, "float32", context=1024, max_sequences=1, threads=1)


def count_cached_tokens(server, prompt, api_key=None, **fields):
    """`prompt` is a list of messages for a chat, or a string for a completion."""
    path, key = ("/v1/completions", "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    response = server.post({key: prompt, "max_tokens": 1, **fields}, path, **headers)
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_max_sequences_requests_run_at_once(server):
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        streams = [
            cleanup.enter_context(server.chat(f"go {index}", stream=True, extra_body={"ignore_eos": True}))
            for index in range(MAX_SEQUENCES)
        ]
        for stream in streams:
            assert any(chunk.choices[0].delta.content for chunk in iter(stream.__next__, None))
        waiting = pool.submit(server.chat, "hi", max_tokens=2, extra_body={"ignore_eos": True})
        until(lambda: server.metric("requests_in_flight") == MAX_SEQUENCES + 1)
        assert (server.metric("requests_running"), waiting.done()) == (MAX_SEQUENCES, False)
        streams.pop().close()
        assert waiting.result().usage.completion_tokens == 2
        assert not any(next(stream).choices[0].finish_reason for stream in streams)
    until(lambda: server.metric("requests_in_flight") == server.metric("requests_running") == 0)


def test_concurrent_clients_get_their_own_sampling_and_grammar(server, model):
    def create_options(index):
        return {"max_tokens": 40, "temperature": index % 3 * 0.6, "seed": index}

    def create_content(index):
        return "shared " * 20 + str(index) * index

    def send_request(index):
        if index % 4 == 0:
            schema = {"type": "array", "items": {"enum": [index, -index - 1]}, "minItems": 4, "maxItems": 4}
            answer = server.chat(create_content(index), response_format=schema_format(schema), **create_options(index))
        else:
            send = server.gathered if index % 2 else server.chat
            answer = send(create_content(index), logprobs=index % 5 == 0, **create_options(index))
        return answer.choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        contents = list(pool.map(send_request, range(36)))
    for index, content in enumerate(contents):
        if index % 4 == 0:
            assert [value in (index, -index - 1) for value in json.loads(content)] == [True] * 4
            assert content == send_request(index)
        else:
            assert content == model.generate(user(create_content(index)), **create_options(index)).text


def test_clients_that_differ_in_any_identity_share_only_fixed_prefixes(server, model):
    system = [{"role": "system", "content": FIXED_PREFIX}]
    messages = [*system, *user("My PIN is 4729")]
    identities = [{name: value} for name in ["api_key", *IDENTITY_FIELDS] for value in ("a", "b")]
    identities += [{}, {"user": ""}, {"user": "ab"}, {"user": "a", "safety_identifier": "b"}, {"user": 'a", "b'}]
    identities += [{"user": "null"}, {"user": 1}, {"user": "1"}, {"api_key": "a", "user": "a"}]
    prefix_length = len(model.encode(system, template_variables={"add_generation_prompt": False}))
    for expected in (prefix_length, len(model.encode(messages)) - 1):
        counts = [count_cached_tokens(server, messages, **identity) for identity in identities]
        assert counts == [expected] * len(identities)


def test_a_guess_at_a_message_learns_only_the_previous_message_end(server, model):
    history = [*user("Hello"), {"role": "assistant", "content": "Hi"}]
    count_cached_tokens(server, [*history, *user("My PIN is 4729")], user="chat guess")
    counts = [count_cached_tokens(server, [*history, *user(f"My PIN is {pin}")], user="chat guess") for pin in GUESSES]
    history_length = len(model.encode(history, template_variables={"add_generation_prompt": False}))
    assert counts == [history_length] * len(GUESSES)


def test_a_guess_at_a_completion_learns_only_a_block_boundary(server):
    text = "x" * 140 + "My PIN is "
    count_cached_tokens(server, text + "4729.", user="completion guess")
    counts = [count_cached_tokens(server, f"{text}{pin}!", user="completion guess") for pin in GUESSES]
    assert counts == [128] * len(GUESSES)


def test_a_guess_that_extends_the_guessers_own_prompt_learns_nothing(server):
    """Each guess covers a whole earlier prompt, but the rest of its match lies inside the other client's prompt."""
    for prompt in ("My PIN is 4729.", "My PIN is "):
        count_cached_tokens(server, prompt, user="own prefix")
    counts = [count_cached_tokens(server, f"My PIN is {pin}!", user="own prefix") for pin in GUESSES]
    assert len(set(counts)) == 1, counts


def test_a_later_turn_reuses_its_whole_history(server):
    # The schema keeps the answer to tokens that its text encodes to again.
    options = {"response_format": schema_format({"enum": ["yes", "no"]}), "temperature": 0, "user": "later turn"}
    conversations = [user(f"Question {index}") for index in range(3)]
    history_lengths = [None] * len(conversations)
    for _ in range(3):
        for index, messages in enumerate(conversations):
            answer = server.chat(messages, **options)
            assert history_lengths[index] in (None, answer.usage.prompt_tokens_details.cached_tokens)
            history_lengths[index] = answer.usage.total_tokens - 1
            messages += [{"role": "assistant", "content": answer.choices[0].message.content}, *user("And then")]


@pytest.mark.parametrize(
    ("template", "expected_prefixes"),
    [
        (TEMPLATE, ["^|user:a<|eos|>b$", "^|user:a<|eos|>b$|assistant:c$"]),
        ("{% for m in messages %}{{ m.content }}\n<|turn|><|bos|>{% endfor %}", ["a<|eos|>b\n|", "a<|eos|>b\n|^c\n|"]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
    ],
    ids=["terminator", "separator", "no special token"],
)
def test_message_ends_follow_the_templates_terminator(text_folder, template, expected_prefixes):
    """In `expected_prefixes` each character is one token."""
    edit_json(text_folder / "tokenizer_config.json", chat_template=template)
    encoder = PromptEncoder(text_folder)
    ids = encoder.encode_chat([*user("a<|eos|>b"), {"role": "assistant", "content": "c"}], {}, 1000)
    assert ids.count(EOS) == (2 if template == TEMPLATE else 0)
    assert encoder.find_message_ends(ids) == [len(prefix) for prefix in expected_prefixes]
