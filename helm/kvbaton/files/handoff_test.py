"""`helm test`: generates an answer, and checks that its pages went from one worker to another."""

import os
import secrets
import sys
import time

from kvbaton.client import Client, RequestError

address, layout, local_tokens, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
roles = {"unified"} if layout == "unified" else {"prefill", "decode"}
client = Client(address, api_key=os.environ["KVBATON_API_KEY"], admin_key=os.environ["KVBATON_ADMIN_KEY"])


def missing() -> str:
    try:
        ready = {worker.role for worker in client.status(timeout=10).workers if worker.state == "ready"}
    except RequestError as error:
        return error.message
    return " and ".join(f"no {role} worker is ready" for role in roles - ready)


# `helm install --wait` does not wait for the one pod of a Deployment that an upgrade may do without.
deadline = time.monotonic() + seconds
while reason := missing():
    if time.monotonic() > deadline:
        sys.exit(reason)
    time.sleep(2)

before = {worker.id: worker.pages_received for worker in client.status(timeout=10).workers}
length = min(local_tokens + 64, client.model_info(timeout=10).max_length - 8)
prompt = (client.tokenize("Pass the baton. ", timeout=10) * length)[:length]
# With a salt of its own, no worker has the prompt in its cache.
answer = client.generate(prompt, max_tokens=8, ignore_eos=True, cache_salt=secrets.token_hex(), timeout=120)
if answer.completion_tokens != 8:
    sys.exit(f"asked for 8 tokens and got {answer.completion_tokens}")
status = client.status(timeout=10)
if layout != "unified" and not any(each.pages_received > before.get(each.id, 0) for each in status.workers):
    sys.exit("; ".join(["an answer came, but no page was handed off", *status.warnings]))
print(f"generated {answer.text!r}; pages move by", *{worker.transport for worker in status.workers})
