"""Serves one replica of a model on each GPU of a Ray cluster, or several on CPUs. Needs `pip install "ray[serve]"`."""

import argparse
import os

from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig

import taut
from taut.serve.access import Access
from taut.serve.app import create_app
from taut.serve.config import ServerConfig

# Requests with an equal X-Session-Id header reach the replica that holds their KV cache and their stored responses.
SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@serve.deployment(
    max_ongoing_requests=ServerConfig.queue,  # Ray's default of 5 would limit the batch.
    graceful_shutdown_timeout_s=60,
    request_router_config=RequestRouterConfig(request_router_class=SESSION_ROUTER),
)
@serve.ingress()
class TautReplica:
    def __init__(self, source: str, device: str, threads: int, api_key: str | None) -> None:
        # Ray shows each replica only its own GPU.
        self._model = taut.Model(source, device, threads=threads)
        self._config = ServerConfig(source, Access(api_key))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._model, self._config)


def build_application(source: str, device: str, replica_count: int, threads: int) -> serve.Application:
    resources = {"num_cpus": threads, "num_gpus": int(device == "cuda")}
    deployment = TautReplica.options(num_replicas=replica_count, ray_actor_options=resources)
    return deployment.bind(source, device, threads, os.environ.get("TAUT_API_KEY"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a directory that every machine has")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads for each replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    serve.start(http_options={"host": arguments.host, "port": arguments.port})
    serve.run(
        build_application(arguments.model, arguments.device, arguments.replicas, arguments.threads), blocking=True
    )


if __name__ == "__main__":
    main()
