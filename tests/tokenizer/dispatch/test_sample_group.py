from kvbaton.tokenizer.dispatch.sample_group import WAVE_TOKENS, SampleGroup


class Sample:
    ended, followed = False, None

    def follow(self, placement, prompt_logprobs):
        self.followed = placement


def test_samples_start_in_waves_each_after_the_first_of_the_wave_before():
    group, samples = SampleGroup(WAVE_TOKENS // 2), [Sample() for _ in range(7)]
    assert [group.join(sample) for sample in samples] == [False] + [True] * 6
    samples[1].ended = True
    for leader in (0, 2, 4):
        assert [group.waits_for(sample) for sample in samples] == [at == leader for at in range(7)]
        group.start_wave(samples[3], "not a leader", [])
        group.start_wave(samples[leader], leader, [])
    assert [sample.followed for sample in samples] == [None, None, 0, 0, 2, 2, 4]
    assert not any(map(group.waits_for, samples))
