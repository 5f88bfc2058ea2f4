"""`ask.py HOST MODEL PROMPT TOKENS` prints the greedy text that each of three clients gets."""

import json
import os
import subprocess
import sys

from openai import OpenAI

from kvbaton.client import Client

host, model, prompt, tokens = *sys.argv[1:4], int(sys.argv[4])
key, options = os.environ["KVBATON_API_KEY"], {"max_tokens": tokens, "temperature": 0}
openai = OpenAI(base_url=f"http://{host}:8000/v1", api_key=key, max_retries=0)
chunks = openai.completions.create(model=model, prompt=prompt, stream=True, **options)
grpcurl = [
    "grpcurl",
    "-plaintext",
    "-H",
    f"authorization: Bearer {key}",
    "-d",
    json.dumps({"text": prompt} | options),
]
answers = {
    "openai": "".join(chunk.choices[0].text for chunk in chunks),
    "grpc": Client(f"{host}-tokenizer:50051", api_key=key).generate(prompt, **options).text,
    "grpcurl": json.loads(
        subprocess.check_output([*grpcurl, f"{host}:50051", "kvbaton.v1.Inference/Generate"])
    )["text"],
}
print(json.dumps(answers))
