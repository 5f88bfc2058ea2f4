"""`hold.py HOST PROMPT` keeps one long stream open. For each line of input, it prints the tokens so far."""

import json
import os
import secrets
import sys
import threading

from kvbaton.client import Client
from kvbaton.rpc.server import join_address

tokens = []


def answer():
    for _ in sys.stdin:
        print(json.dumps(tokens), flush=True)
    os._exit(0)


threading.Thread(target=answer, daemon=True).start()
client = Client(join_address(sys.argv[1], 50051), api_key=os.environ["KVBATON_API_KEY"])
options = {"max_tokens": 40_000, "temperature": 0, "ignore_eos": True, "cache_salt": secrets.token_hex()}
try:
    for delta in client.stream(json.loads(sys.argv[2]), **options):
        tokens += delta.token_ids
    print("the stream ended", flush=True)
except Exception as error:
    print(repr(error), flush=True)
os._exit(1)
