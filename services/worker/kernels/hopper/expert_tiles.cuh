// The tiles of all experts are numbered through, and a block finds its own from the router's counts.

#include "instructions.cuh"

struct ExpertTile {
  int expert, first, pairs;  // `first` is a place among the expert's pairs. Past the last tile there are no pairs.
};

// A whole warp calls this. `counts` is as in `Routes`.
template <int HEIGHT>
INLINE ExpertTile find_expert_tile(const int* counts, int experts, int tile) {
  ExpertTile found = {};
  for (int start = 0; start < experts && !found.pairs; start += 128) {
    int count[4];
    UNROLL for (int i = 0, at = start + threadIdx.x % 32; i < 4; ++i, at += 32)
      count[i] = at < experts ? __ldcg(counts + at) : 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      int own = ceil_div(count[i], HEIGHT), end = running_sum(own);
      if (int lane = __popc(__ballot_sync(~0u, end <= tile)); lane < 32 && !found.pairs) {
        int first = (tile - __shfl_sync(~0u, end - own, lane)) * HEIGHT;
        found = {start + 32 * i + lane, first, min(__shfl_sync(~0u, count[i], lane) - first, HEIGHT)};
      }
      tile -= __shfl_sync(~0u, end, 31);
    }
  }
  return found;
}
