"""`make run`: become `kvbaton serve`, while a child waits for it and streams one answer."""

import os
import sys
import time

QUESTION = "In two sentences, what is a relay race?"


def ask_when_ready(server: int, grpc_port: str) -> None:
    from kvbaton.client import Client, RequestError

    while os.getppid() == server:
        time.sleep(0.5)
        with Client(f"127.0.0.1:{grpc_port}", api_key=os.environ.get("KVBATON_API_KEY")) as client:
            try:
                info = client.model_info(timeout=5)
                prompt = [{"role": "user", "content": QUESTION}] if info.has_chat_template else QUESTION
                pieces = client.stream(prompt, max_tokens=80, temperature=0)
                print(f"\n> {QUESTION}\n{next(pieces).text}", end="", flush=True)
                for piece in pieces:
                    print(piece.text, end="", flush=True)
            except RequestError as error:
                if error.code.name == "UNAVAILABLE":
                    continue
                sys.exit(f"the first request failed: {error.message}")
        chat = f"{os.path.dirname(sys.executable)}/kvbaton chat --address 127.0.0.1:{grpc_port}"
        print(f"\n\nStill serving. Try `{chat}`; Ctrl-C stops it.", flush=True)
        return


def main() -> None:
    model, http_port, grpc_port, *flags = sys.argv[1:]
    server = os.getpid()
    if os.fork():
        ports = ["--http-port", http_port, "--grpc-port", grpc_port]
        os.execv(sys.executable, [sys.executable, "-m", "kvbaton", "serve", model, *ports, *flags])
    try:
        ask_when_ready(server, grpc_port)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
