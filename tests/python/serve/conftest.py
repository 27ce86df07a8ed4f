import pytest
import torch

import taut
from checkpoints import copy_of, edit_json, edit_tensors
from reasoning_checkpoint import write_reasoning_checkpoint
from scripted import EOS, TEMPLATE, byte_tokenizer, write_byte_tokenizer, write_reciter

PIECES = ["<tool_call>", "</tool_call>", '\n{"name": "we', 'ather", "argu', 'ments": {"city": ', '"Os}', 'lo"}}\n']
OPEN, CLOSE, *CALL = range(260, 260 + len(PIECES))
# The last character of the last message picks the script.
SCRIPTS = [[*"1héy€!".encode(), EOS], [*b"2Ok\n", OPEN, *CALL, CLOSE, EOS], [*b"3ab~", EOS]]
HERMES_TEMPLATE = (
    "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}"
    "{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="session")
def reciter_folder(tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), *SCRIPTS)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=HERMES_TEMPLATE)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][ord("~")].fill_(torch.nan))
    return folder


@pytest.fixture(scope="session")
def reciter(reciter_folder):
    """Recites, writes tool calls in tags, and breaks down after a '~'."""
    from serving import serve

    with serve(reciter_folder, "--name", "org/reciter", "--context", 2000, "--max-body-mb", 2) as server:
        yield server


@pytest.fixture(scope="session")
def reasoning_server(tmp_path_factory):
    """Plays the scripts of reasoning_checkpoint.py."""
    from serving import serve

    with serve(write_reasoning_checkpoint(tmp_path_factory.mktemp("reasoning")), "--context", 2000) as server:
        yield server


@pytest.fixture(scope="session")
def babbler_folder(seeded, tmp_path_factory):
    folder = copy_of(seeded("llama"), tmp_path_factory.mktemp("babbler"))
    write_byte_tokenizer(folder)
    tools = "{% if tools %}Environment: ipython. Give name and parameters: {{ tools | tojson }}{% endif %}"
    edit_json(folder / "tokenizer_config.json", chat_template=tools + TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def babbler(babbler_folder, device):
    """Has seeded weights, Llama 3's tool calls, one sequence, and a context that would take minutes to fill."""
    from serving import serve

    options = ["--max-sequences", 1, "--queue", 2, "--context", 500_000, "--dtype", "float32"]
    options += ["--default-max-tokens", 500_000]
    with serve(babbler_folder, *options, device=device) as server:
        yield server


@pytest.fixture(scope="session")
def seer_folder(seeded_vision, tmp_path_factory):
    folder = copy_of(seeded_vision("qwen2_5_vl"), tmp_path_factory.mktemp("seer"))
    edit_json(folder / "tokenizer_config.json", eos_token="<|eos|>")
    return folder


@pytest.fixture(scope="session")
def seer(seer_folder, device):
    """Takes images, and has no tools in its template. In float32 an answer does not depend on what was cached."""
    from serving import serve

    limits = ["--context", 4096, "--cache-tokens", 4096, "--max-sequences", 8, "--queue", 7]
    with serve(seer_folder, *limits, "--dtype", "float32", device=device) as server:
        yield server


@pytest.fixture(scope="session")
def seer_model(seer_folder, device):
    return taut.Model(seer_folder, device, "float32", context=4096, threads=1)
