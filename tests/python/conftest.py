import functools
import os
import signal

import pytest
import torch
import transformers
from hypothesis import settings

from checkpoints import SHAPES, copy_of, seeded_model
from scripted import write_byte_tokenizer
from vision_checkpoints import write_vision_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """Gives the folder of a named shape. Tests that change it work on a copy."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        seeded_model(SHAPES[name]).bfloat16().save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def seeded_vision(tmp_path_factory):
    """The same for models that take images."""
    return functools.cache(lambda name: write_vision_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def folder(seeded, tmp_path):
    """A Llama checkpoint to change."""
    return copy_of(seeded("llama"), tmp_path)


@pytest.fixture
def text_folder(folder):
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def real_model():
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("real weights need the Hub")
    from taut.hub import find_checkpoint

    return find_checkpoint(REAL_MODEL)
