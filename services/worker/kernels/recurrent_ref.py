"""A recurrence and the gated norm after it, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .convolution_ref import spans
from .operands import Batch, Norm, StateRows
from .recurrent_operands import Recurrence

_CHUNK = 64


def recur(mixed: Tensor, projected: Tensor, layer: Recurrence, matrices: StateRows, batch: Batch) -> Tensor:
    """Run each row's tokens through its matrices. A row at position 0 starts from zeros.

    mixed: what `convolve` returned. Returns [tokens, values].
    """
    sizes, columns = layer.sizes, layer.columns
    queries, keys = (
        mixed[:, start : start + sizes.groups * sizes.key_dim].float().unflatten(1, (sizes.groups, 1, -1))
        for start in sizes.starts[:2]
    )
    by_head = (sizes.groups, sizes.heads // sizes.groups, -1)
    values = mixed[:, sizes.starts[2] :][:, : sizes.values].float().unflatten(1, by_head)
    steps = F.softplus(projected.index_select(1, columns.steps).float() + layer.step_bias)
    rates = steps if columns.rates is None else projected.index_select(1, columns.rates).float().sigmoid()
    log_decays = -layer.log_decay.float().exp() * steps
    by_token = (queries, keys, values, rates.unflatten(1, by_head), log_decays.unflatten(1, by_head))
    out = torch.zeros_like(values)
    for span in spans(batch, layer):
        state = matrices.read(span.slot)[0].unflatten(0, by_head)
        if not span.resumes:
            state.zero_()
        for first in range(span.tokens.start, span.tokens.stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, span.tokens.stop))
            found, writes = _advance(state, sizes.delta, *(each[chunk].movedim(0, 2) for each in by_token))
            out[chunk] = found.movedim(2, 0)
        if span.is_run and layer.log:  # a run is one chunk
            layer.log.keys[span.tokens] = keys[span.tokens].flatten(1)
            layer.log.writes[span.tokens] = writes.movedim(2, 0).flatten(1)
            layer.log.decays[span.tokens] = log_decays[span.tokens].exp()
        else:
            matrices.write(span.slot, state.flatten(0, 2)[None])
    if layer.skip is not None:
        out += values * layer.skip.view(by_head)
    return out.flatten(1).to(mixed.dtype)


def gated_norm(found: Tensor, projected: Tensor, layer: Recurrence, norm: Norm, width: int) -> Tensor:
    """Norm each run of this width. A delta net gates after that, and Mamba2 before. A short weight repeats.

    found: what `recur` returned. Returns [tokens, values].
    """
    runs = (len(found), -1, width)
    gates = F.silu(projected.index_select(1, layer.columns.gates).float()).view(runs)
    x = found.float().view(runs) * (1 if layer.sizes.delta else gates)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight.view(-1, width)
    return (x * gates if layer.sizes.delta else x).flatten(1).to(found.dtype)


def _advance(
    state: Tensor,
    delta: bool,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rates: Tensor,
    log_decays: Tensor,
) -> tuple[Tensor, Tensor]:
    """Move `state` over a chunk, and return the outputs and what each token has written.

    All are [group, head or 1, token, dim or 1], but for the state.
    """
    log_cumulative = log_decays.cumsum(2)
    kept, between = log_cumulative.exp(), (log_cumulative - log_cumulative.mT).tril().exp().tril()
    if delta:
        # Each token's write depends on those before it in the chunk: a triangular system.
        overlaps = rates * (keys @ keys.mT) * between
        missing = rates * (values - kept * (keys @ state.mT))
        writes = torch.linalg.solve_triangular(overlaps, missing, upper=False, unitriangular=True)
    else:
        writes = rates * values
    found = kept * (queries @ state.mT) + ((queries @ keys.mT) * between) @ writes
    state.mul_(kept[:, :, -1:]).add_(writes.mT @ (keys * between[:, :, -1:].mT))
    return found, writes
