from kvbaton.worker.speculative.backoff import Backoff


def share_of_speculative_steps(backoff, batch_size, gain, cost):
    choices = []
    for _ in range(1280):
        choices.append(speculates := backoff.should_speculate(batch_size))
        tokens, seconds = batch_size * (gain if speculates else 1), 0.005 * (cost if speculates else 1)
        backoff.observe(speculates, batch_size, tokens, seconds)
    return sum(choices[640:]) / 640


def test_it_backs_off_where_acceptance_or_the_batch_makes_a_loss_and_comes_back():
    backoff = Backoff()
    assert share_of_speculative_steps(backoff, 1, gain=2.0, cost=1.3) > 0.9
    assert share_of_speculative_steps(backoff, 30, gain=2.0, cost=2.5) < 0.1
    assert share_of_speculative_steps(backoff, 1, gain=1.1, cost=1.3) < 0.1
    assert share_of_speculative_steps(backoff, 1, gain=2.0, cost=1.3) > 0.9
