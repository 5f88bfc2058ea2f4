"""What one sequence adds to its tenant's usage metrics and to its token limit."""

from .. import metrics
from ..protocol.tenant import Tenant
from ..rate_limits import RateLimits
from .delta import SequenceState


class TenantMeter:
    """The samples of a request share its prompt, so only the first is charged for that."""

    def __init__(self, tenant: Tenant, limits: RateLimits, sequence: SequenceState, *, resumed: bool) -> None:
        self.name = tenant.name
        self._tenant, self._limits, self._sequence = tenant, limits, sequence
        self._resumed = resumed  # its prompt has been counted once, unless the caller only says so
        self._completion = metrics.TENANT_TOKENS.labels(tenant.name, "completion")
        self._deposit = 0  # for a prompt that has no first token yet
        metrics.TENANT_OPEN.labels(tenant.name).inc()

    def on_start(self, prompt_tokens: int) -> None:
        self._deposit = 0 if self._sequence.sample else prompt_tokens
        self._limits.charge_tokens(self._tenant, self._deposit)

    def on_first_token(self, seconds: float) -> None:
        metrics.TENANT_FIRST_TOKEN.labels(self.name).observe(seconds)
        self._count_prompt()

    def on_tokens(self, count: int) -> None:
        self._completion.inc(count)
        self._limits.charge_tokens(self._tenant, count)

    def on_server_error(self) -> None:
        self._limits.charge_tokens(self._tenant, -self._deposit)

    def on_end(self, outcome: str) -> None:
        if outcome in ("stop", "length"):  # an embedding, or a prompt that is only scored, has no first token
            self._count_prompt()
        metrics.TENANT_OPEN.labels(self.name).dec()
        metrics.TENANT_REQUESTS.labels(self.name, outcome).inc()

    def _count_prompt(self) -> None:
        tokens, self._deposit = self._deposit, 0
        if tokens and self._resumed:
            metrics.TENANT_TOKENS.labels(self.name, "resumed").inc(tokens)
        elif tokens:
            metrics.TENANT_TOKENS.labels(self.name, "prompt").inc(tokens)
            metrics.TENANT_TOKENS.labels(self.name, "cached").inc(self._sequence.cached_tokens)
