// Attention for tiles of prefill rows (see tiles.py). A block of threads takes one head of one tile at a time.

#include "attention.cuh"

// In `partials`, a warp has this many float4 for each item of a launch that cuts tiles, or past those for its block.
constexpr int SAVED = (VALUE_DIM / 8 + 1) * 32;

// A few tiles over a long context would leave most of the GPU idle, so the last tiles are cut into their segments.
// Every warp makes the same plan, and its lane t holds what concerns tile t. With over 31 tiles, all stay whole.
struct Plan {
  int parts, end;  // of this tile, and of all up to it

  INLINE Plan(const Arguments& in) : parts(1) {
    int lane = threadIdx.x % 32, count = lane < in.count ? in.work[2 * lane + 1] : 0;
    int last = count ? in.positions[in.work[2 * lane]] + count - 1 : 0, segments = segment_of(last) + 1;
    int tiles = __popc(__ballot_sync(~0u, count)), blocks = last / KEYS + 1, quickest = 1 << 30;
    // Times count blocks of keys. Starting and ending an item takes about two, saving it three, and folding it one.
    int longest = (segment_start(segments) - segment_start(segments - 1)) / KEYS;
    int rounds = ceil_div((lane + 1) * HEADS, gridDim.x);
    auto time = [&](bool own, int latency, int sum) {
      return max(__reduce_max_sync(~0u, own * latency), __reduce_add_sync(~0u, own * sum) * HEADS / gridDim.x);
    };
    if (!WINDOW && tiles < 32 && __any_sync(~0u, segments > 1)) for (int whole = tiles; whole >= 0; --whole) {
      bool cut = lane >= whole && lane < tiles;
      if (__reduce_add_sync(~0u, cut ? segments : lane < whole) * HEADS > PARTIALS) break;
      int both = time(lane < whole, rounds * (blocks + 2), blocks + 2) +
                 time(cut, min(longest, blocks) + 5 + segments, blocks + 6 * segments);
      if (both < quickest) quickest = both, parts = cut ? segments : lane < whole;
    }
    end = running_sum(parts);
  }

  // The longest items come first: tiles are sorted, and all give their last segment before any gives another.
  INLINE bool find(const Arguments& in, int round, Work& work) const {
    work.take(round);
    int tile = work.item / HEADS;
    work.head = work.item % HEADS, work.part = 0, work.parts = 1;
    if (!WINDOW && __any_sync(~0u, parts > 1)) {
      u32 left;  // the tiles that have such a part
      for (; (left = __ballot_sync(~0u, parts > work.part)) && tile >= __popc(left); ++work.part) tile -= __popc(left);
      if (!left) return false;
      tile = __popc(__ballot_sync(~0u, __popc(left << 31 - threadIdx.x % 32) <= tile));
      work.parts = __shfl_sync(~0u, parts, tile);
      // From here on it is the item's place in `partials`, where a tile's parts lie together.
      work.item = (__shfl_sync(~0u, end, tile) - work.parts + work.part) * HEADS + work.head;
    }
    if (tile >= in.count || (work.count = in.work[2 * tile + 1]) == 0) return false;
    work.token = in.work[2 * tile];
    work.find_keys(in.positions[work.token], in.positions[work.token] + work.count);
    return true;
  }
};

INLINE float4* saved_by_warp(float4* slots, int slot) {
  return slots + (slot * 8 + threadIdx.x / 32 - 4) * SAVED + threadIdx.x % 32;
}

// Saves a warp's result for one segment. The warp that saves its tile's last folds them all, and returns true.
INLINE bool fold_parts(const Arguments& in, const Work& work, Result& result) {
  int first = work.item - work.part * HEADS, earlier;
  float4* own = saved_by_warp(in.partials, work.item);
  Fold* folds = result.folds;
  result.save(own), own[SAVED - 32] = {folds[0].highest, folds[1].highest, folds[0].total, folds[1].total};
  __syncwarp();
  if (threadIdx.x % 32 == 0) earlier = count_up(in.counters + first * 8 + threadIdx.x / 32 - 4, work.parts);
  if (__shfl_sync(~0u, earlier, 0) < work.parts - 1) return false;
  __syncwarp();
  result = Result();
  for (int part = work.parts - 1; part >= 0; --part) {
    const float4* saved = saved_by_warp(in.partials, first + part * HEADS);
    float4 its = __ldcg(saved + SAVED - 32);
    folds[0].add(its.x, its.z, in.scale), folds[1].add(its.y, its.w, in.scale);
    UNROLL for (int i = 0; i < VALUE_DIM / 2; i += 4) {
      its = __ldcg(saved + 8 * i);
      UNROLL for (int j = 0; j < 4; ++j) result.sums[i + j] = folds[j / 2].folded(result.sums[i + j], (&its.x)[j]);
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(384, 1) prefill(const Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  Rings rings(address(shared));
  Plan plan(in);
  __syncthreads();
  // In this order, so that decode.cu finds its inputs ready when it starts.
  await_earlier_kernels();
  start_next_kernel();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // so that the compiler knows that a warp agrees
  Work work;
  u32 n = 0;
  if (warpgroup == 0) {
    give_up_registers<LOADER_REGISTERS>();
    for (int round = 0; plan.find(in, round, work); ++round) load(in, work, rings, round, n);
    await_copies();
  } else {
    take_registers<CONSUMER_REGISTERS>();
    if (warpgroup == 2) pass_turn(1);
    for (int round = 0; plan.find(in, round, work); ++round) {
      float4* earlier = FOLDS_IN_SHARED
          ? (float4*)(shared + Rings::BYTES) + (threadIdx.x / 32 - 4) * (SAVED - 32) + threadIdx.x % 32
          : saved_by_warp(in.partials, PARTIALS + blockIdx.x);
      Result result;
      scan(in, work, rings, warpgroup - 1, round, n, earlier, result);
      // A vote shows the compiler that the warp agrees. It then keeps the loop's counters in uniform registers.
      bool has_rows = __any_sync(~0u, first_row() < work.count);
      if (WINDOW || work.parts == 1 || (has_rows && fold_parts(in, work, result))) result.store(in, work);
    }
  }
}
