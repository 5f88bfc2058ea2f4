"""Embeddings and scores through the mesh, against sentence-transformers."""

import json
import shutil

import aiohttp
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from testing.oracle import load
from tests.mesh.test_requests import refusal

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Berlin has about 3.7 million people.", " Grüße, 世界! ", "a", "Rivers run to the sea. " * 30]
LONG = "Berlin is a city by the river Spree. " * 100


async def test_minilm_equals_sentence_transformers_with_no_decode_worker(real):
    await real.serve(MINILM, "p1", chunk_tokens=None)
    oracle = SentenceTransformer(MINILM, device="cpu")
    answer = await real.http.embeddings.create(model="tiny", input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in answer.data], oracle.encode(TEXTS), atol=1e-5)
    assert answer.usage.prompt_tokens == sum(len(oracle.tokenizer.encode(text)) for text in TEXTS)
    cut = await real.client.embed([LONG] * 3, truncate=True)
    np.testing.assert_allclose([each.values for each in cut.embeddings], oracle.encode([LONG] * 3), atol=1e-5)
    assert cut.prompt_tokens == 3 * 256
    sparse = " " * 20_000 + TEXTS[0]
    (vector,) = (await real.client.embed(sparse, truncate=True)).embeddings
    np.testing.assert_allclose(vector.values, oracle.encode(TEXTS[0]), atol=1e-5)
    (vector,) = (await real.client.embed("a [SEP] b")).embeddings
    np.testing.assert_allclose(vector.values, oracle.encode("a [ SEP ] b"), atol=1e-5)
    for call, field, words in [
        (real.client.embed(["a", LONG]), "inputs[1]", "from 1 to 256; truncate"),
        (real.client.embed([""]), "inputs[0]", "empty"),
        (real.client.embed([[10**6]]), "inputs[0]", "token id"),
        (real.client.embed("a", dimensions=64), "dimensions", "Matryoshka"),
        (real.client.embed("a", prompt_name="poem"), "prompt_name", "poem"),
        (real.client.rerank("a", ["b"]), "model", "no cross-encoder"),
        (real.client.generate("a"), "model", "does not generate"),
    ]:
        error = await refusal(call)
        assert error.field == field and words in error.message, error.message


async def test_a_cross_encoder_equals_sentence_transformers(real):
    await real.serve(RERANKER, "u1", chunk_tokens=None)
    query, documents = "How many people live in Berlin?", [*TEXTS, LONG]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, each) for each in documents])
    results = (await real.client.rerank(query, documents, truncate=True)).results
    assert [each.index for each in results] == list(np.argsort(-expected))
    assert [each.relevance_score for each in results] == pytest.approx(
        sorted(expected, reverse=True), abs=1e-3
    )
    body = {"query": query, "documents": [TEXTS[2], {"text": TEXTS[0]}], "top_n": 1}
    async with aiohttp.ClientSession() as http, http.post(f"{real.url}/v1/rerank", json=body) as response:
        (best,) = (await response.json())["results"]
    assert best == {
        "index": 1,
        "relevance_score": pytest.approx(expected[0], abs=1e-3),
        "document": {"text": TEXTS[0]},
    }
    assert (await refusal(real.client.rerank(query, documents))).field == "documents[4]"


@pytest.mark.parametrize("pooling", ["last", "mean"])
async def test_a_decoder_pools_over_chunks_and_keeps_matryoshka_sizes(real, checkpoints, tmp_path, pooling):
    folder = shutil.copytree(checkpoints / "text", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"matryoshka_dimensions": [16, 64]}
    (folder / "config.json").write_text(json.dumps(config))
    await real.serve(folder, "p1", "d1", pooling=pooling)
    tokens = list(range(10, 210))
    with torch.no_grad():
        states = load(str(checkpoints / "text")).model(torch.tensor([tokens])).last_hidden_state[0]
    pooled = states[-1] if pooling == "last" else states.mean(0)
    for dimensions in (None, 16, 64):
        (vector,) = (await real.client.embed([tokens], dimensions=dimensions)).embeddings
        np.testing.assert_allclose(
            vector.values, torch.nn.functional.normalize(pooled[:dimensions], dim=0), atol=1e-5
        )
    assert real.workers["d1"].model.computed_tokens == 0
    for dimensions, words in ((0, "from 1 to 64"), (65, "from 1 to 64"), (17, "one of 16, 64")):
        assert words in (await refusal(real.client.embed([tokens], dimensions=dimensions))).message
