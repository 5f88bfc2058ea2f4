// The tiles of all experts are numbered through, and a warp finds its own from the router's counts.

#include "instructions.cuh"

struct ExpertTile {
  int expert, first, pairs;  // `first` is a place among the expert's pairs. Past the last tile there are no pairs.
};

// It holds the counts of 128 experts at a time, so tiles must be asked for in order.
template <int HEIGHT>
struct ExpertTiles {
  int start = -128, tiles = 0;  // the first of those experts, and the tiles up to the last
  int count[4], end[4];         // each one's pairs, and the tiles up to it

  // A whole warp calls this. `counts` is as in `Routes`.
  INLINE ExpertTile find(const int* counts, int experts, int tile) {
    while (tile >= tiles) {
      if ((start += 128) >= experts) return {};
      UNROLL for (int i = 0, at = start + threadIdx.x % 32; i < 4; ++i, at += 32)
        count[i] = at < experts ? __ldcg(counts + at) : 0;
      UNROLL for (int i = 0; i < 4; ++i)
        end[i] = tiles + running_sum(ceil_div(count[i], HEIGHT)), tiles = __shfl_sync(~0u, end[i], 31);
    }
    int before = 0, pairs, last;
    UNROLL for (int i = 0; i < 4; ++i) before += __popc(__ballot_sync(~0u, end[i] <= tile));
    UNROLL for (int i = 0; i < 4; ++i) if (before >= 32 * i) pairs = count[i], last = end[i];
    pairs = __shfl_sync(~0u, pairs, before), last = __shfl_sync(~0u, last, before);
    int first = (tile - last + ceil_div(pairs, HEIGHT)) * HEIGHT;
    return {start + before, first, min(pairs - first, HEIGHT)};
  }
};
