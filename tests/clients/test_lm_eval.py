"""lm-evaluation-harness on local tasks, compared with its own Transformers backend."""

import json

import lm_eval
import pytest
from serving import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITIES = ["Paris", "Rome", "Tokyo", "New Delhi"]
COUNTRIES = ["France", "Italy", "Japan", "India"]


def evaluate(data_path, model, **arguments):
    """The responses of a multiple-choice task and of a generation task."""
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data_path)}}, "test_split": "test"}
    common["doc_to_text"] = "The capital of {{country}} is"
    choice = {"task": "choice", "output_type": "multiple_choice", "doc_to_choice": CITIES, "doc_to_target": "index"}
    generation = {"task": "generation", "output_type": "generate_until", "doc_to_target": "city"}
    generation["generation_kwargs"] = {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}
    tasks = [common | choice, common | generation]
    samples = lm_eval.simple_evaluate(model, arguments, tasks, batch_size=4, device="cpu")["samples"]
    scores = [score for sample in samples["choice"] for score in sample["filtered_resps"]]
    return scores, [sample["filtered_resps"] for sample in samples["generation"]]


def test_scores_and_generations_are_those_of_transformers(tmp_path):
    path = tmp_path / "capitals.json"
    path.write_text(json.dumps([{"country": c, "city": CITIES[i], "index": i} for i, c in enumerate(COUNTRIES)]))
    expected_scores, expected_texts = evaluate(path, "hf", pretrained=MODEL, dtype="float32")
    with serve(MODEL, "--dtype", "float32", "--context", 2048) as server:
        scores, texts = evaluate(path, "local-completions", base_url=f"{server.url}/v1/completions")
    assert texts == expected_texts
    assert [logprob for logprob, _ in scores] == pytest.approx([logprob for logprob, _ in expected_scores], abs=1e-3)
    assert [is_greedy for _, is_greedy in scores] == [is_greedy for _, is_greedy in expected_scores]
