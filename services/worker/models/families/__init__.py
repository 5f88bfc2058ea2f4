"""One file for each family of decoders. `llama.py` is the shortest example.

A family's file has `load(checkpoint, loader) -> Decoder`, and a line for each of its model types in `DECODERS` in
kvbaton/checkpoint/hf_config.py, where the API server can read it without torch. `load` makes a `BuildContext`, and
a `Layer` for each of `ctx.layers()`, out of an `AttentionBlock` and an `MlpBlock`.

Loading
- `load` runs twice: first as a dry run on the meta device, to check the config and add up the weights. So compute
  nothing from a weight's values there. Nor keep anything derived from them: weights are updated in place.
- Load each projection with `ctx.linear`, and call it with `batch.lora`. It then has every weight format and LoRA.
- Take other weights from `ctx.loader`, under their names and in their shapes in the checkpoint. A block asks
  `ctx.ranks` for its shard of the heads, width or experts, and loads only that.
- Refuse what the config asks for and the code does not do, with `ctx.require` or a `StartupError`.
- A config without a `transformers` class is a plain namespace, with no defaults for missing fields.

The KV cache (kvcache/layout.py)
- While it loads, a block adds a spec to `ctx.kv_layout`: `kv` for each token, `per_page` for each page of full
  attention, `state` for each request. It reaches that memory only in a step, by the spec's `operands` or `view`.
- Pages come with stale bytes, which may be NaN. Never read beyond a row's end, or before its window.
  A row that starts at position 0 starts from zero state, whatever its pages hold.
- Pages are shared, copied, swapped and transferred whole, between any two steps. Keep no state elsewhere.

Steps (`Batch` in kernels/operands.py)
- A step may be captured in a CUDA graph: what is launched may depend on the shapes of the batch's tensors,
  never on their values. The torch references run only on a CPU, and may read the values.
- Padding tokens have the spare slot, whose pages are all the spare page, and may hold NaN. Padding rows have
  size 0. The warm-up runs many real rows on the spare slot at once; garbage there must do no harm.
- `batch.shared(function, *arguments)` computes what the layers of a step have in common, once.
- Attention goes through `ctx.attention`. For other kernels, `ctx.pair("name")` is kernels/name.py on a GPU and
  kernels/name_ref.py elsewhere; both offer the same functions.
- A kernel that starts early (kernels/launch.py) may read weights and the batch's own tensors before
  `await_inputs`, but not the pool, and not what `shared` gave.

`check_logits` in tests/worker/runner/driving.py tests a family against an oracle on every path.
"""
