"""The Python side of interfaces.py, which does what answer.cpp does: answer.py CHECKPOINT_FOLDER SETTINGS"""

import json
import sys

import taut


def main() -> None:
    model = taut.Model(sys.argv[1], **json.loads(sys.argv[2]))
    mask = b"\x55" * (4 * -(-model.vocab_size // 32))
    for request in map(json.loads, sys.stdin):
        prompt = request.pop("prompt")
        if "token_mask" in request:
            request["token_mask"] = lambda _: mask
        for _ in [model.logits(prompt)] if "logits" in request else model.stream(prompt, ignore_eos=True, **request):
            print(end=".", flush=True)
        print(flush=True)


if __name__ == "__main__":
    main()
