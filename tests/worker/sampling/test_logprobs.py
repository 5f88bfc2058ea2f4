import torch

from kvbaton.worker.protocol.scheduler_output import LogprobsParams, ScheduledLogprobs
from kvbaton.worker.sampling.logprobs import PendingLogprobs


def test_equal_logprobs_are_listed_by_their_ids_in_a_vocabulary_of_odd_size():
    logits = torch.zeros(1, 1001)
    logits[0, 7::25], logits[0, 1000] = 1, 2
    pending = PendingLogprobs([ScheduledLogprobs(0, 0, [], True, LogprobsParams(41))])
    pending.add_sampled(logits, torch.tensor([3]))
    ((found,),) = pending.read()
    assert found.top_ids == [1000, *range(7, 1000, 25)]
    torch.testing.assert_close(torch.tensor(found.top_logprobs), logits.log_softmax(1)[0, found.top_ids])
