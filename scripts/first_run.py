"""`make run`: become `kvbaton serve`, while a child waits for it and streams one answer."""

import os
import sys
import time

QUESTION = "In two sentences, what is a relay race?"


def is_serving(address: str) -> bool:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(address) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
    return bool(answer.status == answer.SERVING)


def ask_when_ready(server: int, address: str) -> None:
    from kvbaton.client import Client, RequestError

    while not is_serving(address):
        if os.getppid() != server:
            return
        time.sleep(0.5)
    with Client(address, api_key=os.environ.get("KVBATON_API_KEY")) as client:
        try:
            chats = client.model_info().has_chat_template
            print(f"\n> {QUESTION}", flush=True)
            prompt = [{"role": "user", "content": QUESTION}] if chats else QUESTION
            for delta in client.stream(prompt, max_tokens=80, temperature=0):
                print(delta.text, end="", flush=True)
        except RequestError as error:
            sys.exit(f"the first request failed: {error.message}")
    chat = f"{os.path.dirname(sys.executable)}/kvbaton chat --address {address}"
    print(f"\n\nStill serving. Try `{chat}`; Ctrl-C stops it.", flush=True)


def main() -> None:
    model, http_port, grpc_port, *flags = sys.argv[1:]
    server = os.getpid()
    if os.fork():
        ports = ["--http-port", http_port, "--grpc-port", grpc_port]
        os.execv(sys.executable, [sys.executable, "-m", "kvbaton", "serve", model, *ports, *flags])
    try:
        ask_when_ready(server, f"127.0.0.1:{grpc_port}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
