"""`helm test`: waits for the workers and generates an answer. With `handoff: always`, pages must have moved."""

import os
import secrets
import sys
import time
from contextlib import suppress

import grpc

from kvbaton.client import Client, RequestError
from kvbaton.v1.inference_pb2 import EmbedRequest, RerankRequest
from kvbaton.v1.inference_pb2_grpc import InferenceStub

address, roles, handoff = sys.argv[1], set(sys.argv[2].split(",")), sys.argv[3]
local_tokens, cold_start_seconds, startup_seconds = map(int, sys.argv[4:])
timeout = 120 + cold_start_seconds
client = Client(address, api_key=os.environ["KVBATON_API_KEY"], admin_key=os.environ["KVBATON_ADMIN_KEY"])


def encodes() -> bool:
    stub = InferenceStub(grpc.insecure_channel(address))
    key = [("authorization", f"Bearer {os.environ['KVBATON_API_KEY']}")]
    for call, request in (
        (stub.Embed, EmbedRequest(inputs=[{"text": "baton"}])),
        (stub.Rerank, RerankRequest(query="baton", documents=["relay"])),
    ):
        with suppress(grpc.RpcError):
            call(request, metadata=key, timeout=timeout)
            return True
    return False


def ask() -> str:
    model = client.model_info(timeout=10)
    # The model may have no tokenizer.
    prompt = [model.vocab_size // 2] * min(local_tokens + 64, model.max_length - 8)
    try:
        # With a salt of its own, no worker has the prompt in its cache.
        answer = client.generate(
            prompt, max_tokens=8, ignore_eos=True, cache_salt=secrets.token_hex(), timeout=timeout
        )
    except RequestError as error:
        refused = error.code.name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNIMPLEMENTED")
        if refused and roles == {"unified"} and encodes():
            return "the model does not generate, and it embeds or scores text"
        raise
    if answer.completion_tokens != 8:
        sys.exit(f"asked for 8 tokens and got {answer.completion_tokens}")
    return "generated 8 tokens"


def missing() -> str:
    try:
        if cold_start_seconds:  # only requests wake the workers, and keep them awake
            ask()
        workers = client.status(timeout=10).workers
    except RequestError as error:
        return error.message
    ready = {worker.deployed_role or worker.role for worker in workers if worker.state == "ready"}
    return " and ".join(f"no {role} worker is ready" for role in roles - ready)


# `helm install --wait` does not wait for the one pod of a Deployment that an upgrade may do without.
deadline = time.monotonic() + max(startup_seconds, cold_start_seconds)
while reason := missing():
    if time.monotonic() > deadline:
        sys.exit(reason)
    time.sleep(2)

try:
    before = {worker.id: worker.pages_received for worker in client.status(timeout=10).workers}
    outcome, status = ask(), client.status(timeout=10)
except RequestError as error:
    sys.exit(error.message)
moved = any(each.pages_received > before.get(each.id, 0) for each in status.workers)
if handoff == "always" and len(roles) > 1 and not moved:
    sys.exit("; ".join(["an answer came, but no page was handed off", *status.warnings]))
print(f"{outcome}; pages move by", *{worker.transport for worker in status.workers})
