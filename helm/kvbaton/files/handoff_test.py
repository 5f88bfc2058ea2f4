"""`helm test`: generates an answer, and checks that its pages went from one worker to another."""

import os
import secrets
import sys
import time
from contextlib import suppress

import grpc

from kvbaton.client import Client, RequestError
from kvbaton.v1.inference_pb2 import EmbedRequest, RerankRequest
from kvbaton.v1.inference_pb2_grpc import InferenceStub

address, layout, local_tokens, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
roles = {"unified"} if layout == "unified" else {"prefill", "decode"}
client = Client(address, api_key=os.environ["KVBATON_API_KEY"], admin_key=os.environ["KVBATON_ADMIN_KEY"])


def missing() -> str:
    try:
        ready = {worker.role for worker in client.status(timeout=10).workers if worker.state == "ready"}
    except RequestError as error:
        return error.message
    return " and ".join(f"no {role} worker is ready" for role in roles - ready)


def encodes() -> bool:
    stub = InferenceStub(grpc.insecure_channel(address))
    key = [("authorization", f"Bearer {os.environ['KVBATON_API_KEY']}")]
    for call, request in (
        (stub.Embed, EmbedRequest(inputs=[{"text": "baton"}])),
        (stub.Rerank, RerankRequest(query="baton", documents=["relay"])),
    ):
        with suppress(grpc.RpcError):
            call(request, metadata=key, timeout=120)
            return True
    return False


# `helm install --wait` does not wait for the one pod of a Deployment that an upgrade may do without.
deadline = time.monotonic() + seconds
while reason := missing():
    if time.monotonic() > deadline:
        sys.exit(reason)
    time.sleep(2)

before = {worker.id: worker.pages_received for worker in client.status(timeout=10).workers}
model = client.model_info(timeout=10)
prompt = [model.vocab_size // 2] * min(local_tokens + 64, model.max_length - 8)  # it may have no tokenizer
try:
    # With a salt of its own, no worker has the prompt in its cache.
    answer = client.generate(
        prompt, max_tokens=8, ignore_eos=True, cache_salt=secrets.token_hex(), timeout=120
    )
except RequestError as error:
    refused = error.code.name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNIMPLEMENTED")
    if not (refused and layout == "unified" and encodes()):
        sys.exit(error.message)
    print("the model does not generate, and it embeds or scores text")
    sys.exit()
if answer.completion_tokens != 8:
    sys.exit(f"asked for 8 tokens and got {answer.completion_tokens}")
status = client.status(timeout=10)
if layout != "unified" and not any(each.pages_received > before.get(each.id, 0) for each in status.workers):
    sys.exit("; ".join(["an answer came, but no page was handed off", *status.warnings]))
print("generated 8 tokens; pages move by", *{worker.transport for worker in status.workers})
