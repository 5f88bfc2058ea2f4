import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from . import __doc__ as purpose
from .prompts import prompts
from .texts import Text, answer
from .training import train


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.draft", description=purpose)
    parser.add_argument("model", help="a chat model of the Llama kind, small enough for a CPU")
    parser.add_argument("folder", type=Path, help="where the draft model goes")
    parser.add_argument("--prompts", type=Path, help="a file with a question on each line")
    parser.add_argument("--texts", type=int, default=1200, help="questions to answer")
    parser.add_argument("--length", type=int, default=128, help="most tokens of an answer")
    parser.add_argument("--vocabulary", type=int, default=6144, help="size of the draft vocabulary")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    lines = args.prompts.read_text("utf-8-sig").splitlines() if args.prompts else prompts(args.texts)
    questions = [line for line in lines if line.strip()][: args.texts]
    if not questions or min(args.length, args.vocabulary, args.epochs) < 1:
        parser.error("there must be a question, and every number must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").requires_grad_(False)
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokens = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    texts: list[Text] = []
    for text in answer(model, tokens, args.length, {tokenizer.eos_token_id}, batch=96):
        texts.append(text)
        if len(texts) % 100 == 0:
            print(f"{len(texts)} of {len(tokens)} questions are answered", flush=True)
    train(model, texts, args.vocabulary, args.epochs, lambda line: print(line, flush=True)).save(args.folder)


if __name__ == "__main__":
    main()
