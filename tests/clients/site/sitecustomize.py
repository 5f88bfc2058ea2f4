"""Makes a server use the logit processor `scripted` for every request, since no unchanged client asks for one."""

import msgspec

from kvbaton import sampling_params

_resolve = sampling_params.resolve
sampling_params.resolve = lambda options, model: _resolve(
    msgspec.structs.replace(options, logit_processor="scripted"), model
)
