// Attention for decode rows. A block of threads takes one segment of one row at a time, for the query heads of one KV
// head. Its third warpgroup counts the finished segments, so that the consumer need not wait for memory. The block
// that finishes a row's last segment folds them all.

#include "attention.cuh"

constexpr int OWN = GROUP / SLICES, UNITS = HEADS / OWN;  // the heads of an item, and the items of a segment
constexpr int SAVED = VALUE_DIM / 4 + 1;                  // float4 in `partials`, for each head of each item
constexpr int FEW_SEGMENTS = 2;                           // a row with more counts as long

typedef Ring<2, 0, 0> SavedRing;  // only its barriers are used

INLINE int segments_of(int length) {
  return length ? segment_of(length - 1) - segment_of(WINDOW ? max(length - WINDOW, 0) : 0) + 1 : 0;
}

// Numbers the segments of all rows. A long row's are long, and slow to fold, so those rows come first: they count in
// the first ROWS of `ends`, and the others in the second.
struct Plan {
  int ends[2 * ROWS];

  // One warp runs this.
  INLINE void make(const Arguments& in) {
    int sums[2] = {}, listed = 0;
    _Pragma("unroll 4") for (; listed < in.count; listed += 32) {
      int row = listed + threadIdx.x, count = row < in.count ? segments_of(in.work[row]) : 0;
      int both = running_sum(count > FEW_SEGMENTS ? count : count << 16), all = __shfl_sync(~0u, both, 31);
      ends[row] = sums[0] + (both & 0xffff), ends[ROWS + row] = sums[1] + (both >> 16);
      sums[0] += all & 0xffff, sums[1] += all >> 16;
    }
    _Pragma("unroll 8") for (int first = 0; first < ROWS; first += 32) {
      int row = first + threadIdx.x;
      if (first >= listed) ends[row] = sums[0];
      ends[ROWS + row] = sums[0] + (first < listed ? ends[ROWS + row] : sums[1]);
    }
  }
  INLINE int items() const { return ends[2 * ROWS - 1] * UNITS; }

  INLINE bool find(const Arguments& in, int round, Work& work) const {
    work.take(round);
    if (work.item >= items()) return false;
    int row = 0, unit = work.item % UNITS;
    UNROLL for (int step = ROWS; step; step /= 2) row += ends[row + step - 1] <= work.item / UNITS ? step : 0;
    row = __shfl_sync(~0u, row, 0), work.token = row & ROWS - 1;
    int length = __shfl_sync(~0u, in.work[work.token], 0);
    work.head = unit / SLICES * GROUP + unit % SLICES, work.count = OWN;
    work.parts = segments_of(length), work.part = work.item / UNITS - ends[row] + work.parts;
    work.find_keys(length - 1, length);
    return true;
  }
};

// Each thread of a warpgroup asks the L2 cache for one of the work's first pages.
INLINE void prefetch(const Arguments& in, const Work& work) {
  if (int at = max(work.first, work.lowest) + PAGE * (threadIdx.x % 128); at < work.limit)
    prefetch_to_l2(work.keys(in) + (u64)work.table(in)[at / PAGE] * PAGE_STRIDE * ITEM, 2 * PAGE * DIM * ITEM);
}

INLINE float4* saved(const Arguments& in, int item, int row) { return in.partials + ((u64)item * OWN + row) * SAVED; }

INLINE void save(const Arguments& in, const Work& work, const Result& result) {
  UNROLL for (int half = 0, row = first_row(); half < 2 && row < OWN; ++half, row += 8) {
    float2* to = (float2*)saved(in, work.item, row) + threadIdx.x % 4;
    UNROLL for (int j = 0; j < VALUE_DIM / 8; ++j)
      to[4 * j] = {result.sums[4 * j + 2 * half], result.sums[4 * j + 2 * half + 1]};
    if (threadIdx.x % 4 == 0) to[VALUE_DIM / 2] = {result.folds[half].highest, result.folds[half].total};
  }
}

// A thread takes four dims of one head.
INLINE void fold_segments(const Arguments& in, const Work& work) {
  constexpr int AT_ONCE = 12;
  int earliest = work.item + (work.parts - 1 - work.part) * UNITS;
  ROLLED for (int at = threadIdx.x % 128; at < OWN * VALUE_DIM / 4; at += 128) {
    int row = at / (VALUE_DIM / 4), four = at % (VALUE_DIM / 4);
    Fold fold;
    float sums[4] = {};
    ROLLED for (int first = 0; first < work.parts; first += AT_ONCE) {
      float4 parts[AT_ONCE];
      float2 softmaxes[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float4* its = saved(in, earliest - min(first + i, work.parts - 1) * UNITS, row);
        parts[i] = __ldcg(its + four), softmaxes[i] = __ldcg((const float2*)(its + VALUE_DIM / 4));
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) if (first + i < work.parts) {
        fold.add(softmaxes[i].x, softmaxes[i].y, in.scale);
        UNROLL for (int j = 0; j < 4; ++j) sums[j] = fold.folded(sums[j], (&parts[i].x)[j]);
      }
    }
    float share = fold.share(work.sink(in, row), in.scale);
    uint2 pairs;
    PACK(RESULT, pairs.x, sums[0] * share, sums[1] * share);
    PACK(RESULT, pairs.y, sums[2] * share, sums[3] * share);
    ((uint2*)work.out(in, row))[four] = pairs;
  }
}

INLINE void count_and_fold(const Arguments& in, const Plan& plan, SavedRing ring) {
  Work work;
  for (int round = 0, n = 0; plan.find(in, round, work); ++round) {
    if (work.parts == 1) continue;
    ring.await_filled(n);
    u32* finished = in.counters + work.token * UNITS + work.item % UNITS;
    bool last = any_of_threads<1, 128>(threadIdx.x % 128 == 0 && count_up(finished, work.parts) == work.parts - 1);
    ring.free(n++);
    if (last) fold_segments(in, work);
  }
}

// Beside a prompt they may lie over its tokens, and are left alone.
INLINE void zero_padding_rows(const Arguments& in) {
  for (int row = blockIdx.x; row < in.count; row += gridDim.x)
    for (int at = threadIdx.x % 128; !in.work[row] && at < OUT_STRIDE / 8; at += 128)
      ((uint4*)in.out)[row * (OUT_STRIDE / 8) + at] = {};
}

extern "C" __global__ void __launch_bounds__(384, 1) decode(const Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  start_next_kernel();
  Rings rings(address(shared));
  SavedRing saved_ring{0, address(shared) + Rings::BYTES - 32};
  Plan& plan = *(Plan*)(shared + Rings::BYTES);
  if (threadIdx.x < 32) plan.make(in);
  if (threadIdx.x == 32) saved_ring.init();
  __syncthreads();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  Work work;
  u32 n = 0;
  // A few blocks would mostly wait for memory. The L2 cache also sees the keys that the kernel ahead has yet to write.
  if (warpgroup == 0 && plan.items() < gridDim.x && plan.find(in, 0, work)) prefetch(in, work);
  if (!in.beside_prefill) await_earlier_kernels();
  if (warpgroup == 0) {
    give_up_registers<104>();
    for (int round = 0; plan.find(in, round, work); ++round) load(in, work, rings, round, n);
    await_copies();
    if (FP8) for (u32 left = min(n, 2 * FP8Values::LAG); left; left -= 2)
      FP8Values().convert_in_place(rings.kv, n - left + 1);
  } else if (warpgroup == 1) {
    take_registers<232>();
    for (int round = 0, saves = 0; plan.find(in, round, work); ++round) {
      Result result;
      scan(in, work, rings, 0, round, n, nullptr, result);
      if (work.parts == 1) {
        result.store(in, work);
      } else {
        save(in, work, result);
        saved_ring.await_free(saves), barrier_arrive(saved_ring.filled(saves++));
      }
    }
  } else {
    if (!in.beside_prefill) zero_padding_rows(in);
    count_and_fold(in, plan, saved_ring);
    // The next kernel waits for this one alone, so this one must outlast the prefill.
    if (blockIdx.x == 0) await_earlier_kernels();
  }
}
