"""Running out of memory on an image raises an error that says so."""

import os
import subprocess
import sys

from PIL import Image

PROGRAM = """
import resource, sys
import numpy as np
import taut, taut.images

model = taut.Model(sys.argv[1], "cpu", context=8192, max_pixels=4_000_000, threads=1)
pixels = np.zeros((2000, 2000, 3), np.uint8)
model.prepare_image(pixels[:56, :56])
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 4_000_000, resource.getrlimit(resource.RLIMIT_AS)[1]))
for image in (sys.argv[2], pixels):
    try:
        model.prepare_image(image)
    except taut.Error as error:
        print(error)
"""


def test_out_of_memory_names_the_image(seeded_vision, tmp_path):
    path = tmp_path / "large.png"
    Image.new("L", (9000, 8000)).save(path, compress_level=1)
    command = [sys.executable, "-c", PROGRAM, seeded_vision("qwen2_5_vl"), path]
    # Otherwise malloc could serve a bitmap from address space that it has already reserved.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    decoding, resizing = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert decoding.startswith(f"out of memory while decoding the image '{path}'; downscale it")
    assert resizing.startswith("out of memory while resizing an image of 2000 x 2000 pixels; downscale it")
