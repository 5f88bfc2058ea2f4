import msgspec
import pytest

from kvbaton.sampling_params import (
    SamplingContext,
    SamplingOptions,
    SamplingParams,
    resolve,
    sampling_defaults,
)
from kvbaton.v1.inference_pb2 import GenerateRequest

MODEL = SamplingContext(
    sampling_defaults({}), frozenset({2}), 100, lambda texts: [[len(each)] for each in texts]
)


def test_every_option_is_a_field_of_the_proto():
    assert set(SamplingOptions.__struct_fields__) <= set(GenerateRequest.DESCRIPTOR.fields_by_name)


def test_parameters_reach_a_worker_whole():
    options = SamplingOptions(top_k=3, logit_bias={"7": -1}, allowed_token_ids=[9, 4], bad_words=["abc"])
    params = resolve(options, MODEL)
    assert SamplingParams.decode(params.encode()) == params != SamplingParams()


def test_an_older_worker_fails_only_the_requests_that_use_a_newer_option():
    class Newer(SamplingParams):
        typical_p: float = 1.0

    assert SamplingParams.decode(Newer(top_k=3).encode()) == SamplingParams(top_k=3)
    with pytest.raises(msgspec.ValidationError, match="typical_p"):
        SamplingParams.decode(Newer(typical_p=0.5).encode())
