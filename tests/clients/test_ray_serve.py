"""examples/ray_serve.py with two CPU replicas."""

import operator
import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import ray
from ray import serve
from serving import until, user

from reasoning_checkpoint import CONTENT, write_reasoning_checkpoint

SESSION_COUNT = 12


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_serve.py"))
    checkpoint = write_reasoning_checkpoint(tmp_path_factory.mktemp("ray"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # Without a cluster config, Ray queries cloud metadata addresses even if usage statistics are disabled.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1"
        )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(example["build_application"](str(checkpoint), "cpu", replica_count=2, threads=1))
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    finally:
        serve.shutdown()
        ray.shutdown()


def get_session_client(client, session):
    return client.with_options(default_headers={"X-Session-Id": f"session-{session}"})


def list_replicas():
    return [actor for actor in ray.util.list_named_actors(all_namespaces=True) if "TautReplica" in actor["name"]]


def test_a_conversation_stays_on_its_replica(client):
    """Only one replica has a stored response, so it shows which sessions share that replica."""
    first = get_session_client(client, 0).responses.create(model="any", input="1")
    reachable_count = 0
    for session in range(4 * SESSION_COUNT):
        responses, previous_id = get_session_client(client, session).responses, None
        for _ in range(3):
            previous_id = responses.create(model="any", input="1", previous_response_id=previous_id).id
        try:
            reachable_count += responses.retrieve(first.id).id == first.id
        except openai.NotFoundError:
            continue
    assert 0 < reachable_count < 4 * SESSION_COUNT


def test_killing_a_replica_under_load_loses_no_request(client):
    """The client's default retries cover the requests that the replica held."""
    is_finished, counts = threading.Event(), [0] * SESSION_COUNT

    def send_requests(session):
        while not is_finished.is_set():
            answer = get_session_client(client, session).chat.completions.create(model="any", messages=user("1"))
            assert answer.choices[0].message.content == CONTENT
            counts[session] += 1

    def wait_for_progress():
        targets = [count + 5 for count in counts]
        until(lambda: any(future.done() for future in futures) or all(map(operator.ge, counts, targets)))

    with ThreadPoolExecutor(SESSION_COUNT) as pool:
        futures = [pool.submit(send_requests, session) for session in range(SESSION_COUNT)]
        try:
            wait_for_progress()
            victim = list_replicas()[0]
            ray.kill(ray.get_actor(**victim))
            wait_for_progress()
            until(lambda: len(replicas := list_replicas()) == 2 and victim not in replicas)
            wait_for_progress()
        finally:
            is_finished.set()
    for future in futures:
        future.result()
    print(f"{sum(counts)} requests")
