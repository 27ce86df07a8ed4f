"""Paths that start with `~`, in a directory whose name is not UTF-8."""

import os
import shutil

import pytest

import taut
from taut.cli import _parse, main
from vision_checkpoints import picture

LATIN_1_NAME = os.fsdecode(b"mod\xe8le")


@pytest.fixture
def home(tmp_path, monkeypatch, seeded_vision):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(seeded_vision("qwen2_5_vl"), tmp_path / LATIN_1_NAME)
    picture(90, 60).save(tmp_path / LATIN_1_NAME / "a.png")
    return tmp_path


def test_python_expands_the_home_directory(home):
    model = taut.Model(f"~/{LATIN_1_NAME}", "cpu", context=99)
    assert model.folder == home / LATIN_1_NAME
    assert model.prepare_image(f"~/{LATIN_1_NAME}/a.png").layout.width == 84


def test_run_expands_the_home_directory(home, capfd, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    monkeypatch.setattr("warnings.showwarning", None)  # main replaces it.
    (home / "ids.txt").write_text("97")
    options = [f"--image=~/{LATIN_1_NAME}/a.png", "--vocabulary=~/ids.txt", "--max-tokens=2", "--context=99"]
    assert main(["run", f"~/{LATIN_1_NAME}", "hi", "--device=cpu", *options]) == 0
    assert capfd.readouterr().out == "aa\n"


def test_bench_expands_the_home_directory(home):
    _, arguments = _parse(["bench", "--checkpoints=~/a", "--import=~/b", "--report=~/c"])
    assert (arguments.checkpoints, arguments.imports, arguments.report) == (home / "a", [home / "b"], home / "c")
