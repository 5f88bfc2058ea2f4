"""A batch scheduler with both KV connectors, and short ways to make sequences and step outputs."""

from kvbaton.worker.batching.batch_builder import BatchBuilder, Limits
from kvbaton.worker.batching.pacing import Pacing
from kvbaton.worker.batching.scheduler import ModelRunnerOutput, Scheduler
from kvbaton.worker.kv_tiers.host_connector import HostConnector
from kvbaton.worker.kv_transfer.peer_connector import PeerConnector
from kvbaton.worker.kvcache.manager import KVCacheManager
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import Request, Sequence, SequenceState, Transfer
from tests.toy_model import ToyModel


class Copies:
    """The copies beside the steps, which happen only when the test says so."""

    def __init__(self, connector):
        self.connector, self.saves, self.loads = connector, [], []
        self.scheduler = self.model = None
        connector.loader, connector.saver.start = self, self.saves.append

    def load(self, load):
        if not load.in_step:
            self.scheduler.begin_copy(load.sequence)
            self.loads.append(load)

    def step_loaded(self, load):
        pass

    def end_save(self):
        self.model.host.copy((save := self.saves.pop(0)).pairs, save=True)
        self.connector.saver.finish(save)

    def end_load(self, index=0):
        self.model.host.copy((load := self.loads.pop(index)).pairs, save=False)
        self.connector.end_load(load)
        (self.scheduler.end_copy if load.partial else self.scheduler.finish_load)(
            load.sequence, load.num_tokens
        )

    def end_all(self):
        while self.saves or self.loads:
            self.end_save() if self.saves else self.end_load()


def new_sequence(
    tokens, new_tokens, *, name="", prompt_length=None, receiving=False, sending=False, **request
):
    request = Request(name, prompt_length or len(tokens), len(tokens) + new_tokens, **request)
    return Sequence(request, list(tokens), Transfer(receiving, sending))


def new_manager(cache, *, slots=8, reserve=0, host=0, chunk=64):
    """It gets an attribute `copies`."""
    connectors = [PeerConnector(), connector := HostConnector(cache)]
    connector.host.grow(host)
    kv = KVCacheManager(cache, connectors, num_slots=slots, reserve_tokens=reserve, snapshot_spacing=chunk)
    kv.copies = Copies(connector)
    return kv


def take_back(scheduler, sequence):
    sequence.transfer.sending = False
    scheduler.unpause(sequence)


class Bench:
    """Runs a scheduler's steps on the toy model, one at a time."""

    def __init__(self, pages, *, spec=KVCacheSpec(4), chunk=64, builder=BatchBuilder, pacing=None, **options):  # noqa: B008
        self.kv = new_manager(RadixCache(pages, spec), chunk=chunk, **options)
        self.scheduler = Scheduler(self.kv, builder(self.kv, Limits(chunk, pacing=pacing or Pacing())))
        self.model, self.copies = ToyModel(pages, spec, options.get("host", 0)), self.kv.copies
        self.copies.scheduler, self.copies.model = self.scheduler, self.model
        self.count = 0

    def add(self, prompt, new_tokens, **fields):
        """`prompt` is its tokens, or a length."""
        self.count += 1
        tokens = [self.count] * prompt if isinstance(prompt, int) else prompt
        self.scheduler.add(sequence := new_sequence(tokens, new_tokens, **fields))
        return sequence

    def step(self):
        self.copies.connector.saver.run_ahead()
        while not (step := self.scheduler.schedule()) and (self.copies.saves or self.copies.loads):
            self.copies.end_all()
        assert step is not None
        output = ModelRunnerOutput(self.model.run(step), self.model.logprobs, [])
        for sequence in self.scheduler.update_from_output(output).new_tokens:
            if sequence.state is SequenceState.FINISHED:
                self.scheduler.remove(sequence)
        return step

    def run_until(self, condition):
        while not condition():
            self.step()
