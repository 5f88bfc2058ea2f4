"""Two revisions of a tiny model, small enough for a ConfigMap, and what `transformers` answers with each."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.tiny_models import TINY, save_tiny_model

PROMPT_TOKENS, ANSWER_TOKENS = 200, 800


def save_revision(folder, number):
    # The configs differ, as kvbaton's API server tells models in folders apart by theirs.
    model = save_tiny_model(folder, "llama", seed=number, max_position_embeddings=65536 + number)
    words = {f"▁w{token}": token for token in range(TINY["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


@torch.no_grad()
def continuations(model, prompts):
    """Greedy answers, and for each the least lead that a chosen token had."""
    tokens, cache, answers, leads = prompts, None, [], []
    for _ in range(ANSWER_TOKENS):
        output = model(tokens, past_key_values=cache, use_cache=True)
        best = output.logits[:, -1].topk(2)
        tokens, cache = best.indices[:, :1], output.past_key_values
        answers.append(tokens)
        leads.append(best.values[:, 0] - best.values[:, 1])
    return torch.cat(answers, 1), torch.stack(leads).amin(0)


def clear_cases(revisions):
    """Prompts, and each revision's answers. None has a near tie, so any other answer is a wrong one."""
    seeded = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, TINY["vocab_size"], (24, PROMPT_TOKENS), generator=seeded)
    answers, leads = zip(*(continuations(model, prompts) for model in revisions), strict=True)
    clear = torch.stack(leads).amin(0) > 1e-4
    assert clear.sum() >= 5
    return prompts[clear].tolist(), [each[clear].tolist() for each in answers]


@torch.no_grad()
def wrong_tokens(model, prompt, answer):
    """How many tokens of a greedy answer are not the best after those before them, near ties aside."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return int((logits.amax(1) - logits[range(len(answer)), answer] > 1e-2).sum())


def text_answer(model, prompt, tokens):
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    output = loaded.generate(**inputs, do_sample=False, max_new_tokens=tokens)
    return tokenizer.decode(output[0], skip_special_tokens=True).removeprefix(prompt)
