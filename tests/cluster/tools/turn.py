"""`turn.py HOST PROMPT [SESSION]` adds a greedy turn to a session, or to a new one, and prints what came of it."""

import json
import os
import sys

from kvbaton.client import Client

client = Client(f"{sys.argv[1]}:50051", api_key=os.environ["KVBATON_API_KEY"])
session = sys.argv[3] if sys.argv[3:] else client.open_session()
options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
answer = client.generate(json.loads(sys.argv[2]), session_id=session, **options)
print(json.dumps([session, answer.prompt_tokens, list(answer.token_ids)]))
