// Decode attention without batch invariance. It is quicker than decode.cu, most of all for FP8 pages, but adds in
// another order than prefill. attention_variant.py defines the names in capitals that are not defined here.
//
// A block of threads takes one split of one row (see splits.py), for up to eight query heads of one KV head. Its four
// warps take the split's keys in turns, straight from their pages into registers. The block that finishes a row's
// last split merges them all, in the order of their positions.

#include "instructions.cuh"

constexpr int ITEM = FP8 ? 1 : 2, CHUNK = 16 / ITEM;  // bytes of a value in the pool, and values in one load
constexpr int RUNS = FP8 && DIM < 256 ? 2 : 1;        // of 16 keys, in a warp's turn
constexpr int TURN = 16 * RUNS, ROUND = 4 * TURN;
constexpr int SHARERS = (GROUP + 7) / 8, OWN = GROUP < 8 ? GROUP : 8;  // blocks for each KV head, and their heads
constexpr int UNITS = HEADS / GROUP * SHARERS;  // blocks for each split
constexpr int FEW_SPLITS = 4;                   // a row with more counts as long

struct Arguments {
  const unsigned short* queries;
  const char* pool;  // at this layer's keys of KV head 0 in page 0
  unsigned short* out;
  const int *lengths, *slots, *table;
  float *partials, *weights;  // [rows, HEADS, CAPACITY, DIM] and [rows, HEADS, CAPACITY]
  u32* counters;              // [1 + ROWS * UNITS], zeros between launches
  const float* sinks;         // [HEADS], if there are SINKS
  int rows, table_width;
  int beside_prefill;  // the kernel before this one is prefill.cu, which has waited for our inputs
  float scale;         // of the scores, for a softmax in base 2
};

// As `cut` in splits.py.
struct Cut {
  int lowest, size, count;

  INLINE Cut(int length) {
    lowest = WINDOW ? max(length - WINDOW, 0) : 0;
    size = max(SIZE, (1 << 32 - __clz(max(length - lowest, 1) - 1)) / MOST);
    count = ceil_div(length, size) - lowest / size;
  }
};

// Numbers the splits of all rows. One warp runs this. A long row's last merge is slow, so those rows come first: they
// count in the first ROWS of `ends`, and the others in the second.
INLINE void list_splits(const Arguments& in, int* ends) {
  int sums[2] = {}, listed = 0;
  _Pragma("unroll 4") for (; listed < in.rows; listed += 32) {
    int row = listed + threadIdx.x, count = row < in.rows ? Cut(in.lengths[row]).count : 0;
    int both = running_sum(count > FEW_SPLITS ? count : count << 16), all = __shfl_sync(~0u, both, 31);
    ends[row] = sums[0] + (both & 0xffff), ends[ROWS + row] = sums[1] + (both >> 16);
    sums[0] += all & 0xffff, sums[1] += all >> 16;
  }
  _Pragma("unroll 8") for (int first = 0; first < ROWS; first += 32) {
    int row = first + threadIdx.x;
    if (first >= listed) ends[row] = sums[0];
    ends[ROWS + row] = sums[0] + (first < listed ? ends[ROWS + row] : sums[1]);
  }
}

// One item of the launch. Items are numbered by split, and within a split by unit.
struct Work {
  int row, unit, split, splits;
  int head, heads;   // the first of its query heads, and their number
  int first, stop;   // the positions of its keys
  const int* table;  // the row's pages
  const char* keys;  // of its KV head in page 0

  INLINE Work(const Arguments& in, const int* ends, int item) : row(0), unit(item % UNITS) {
    UNROLL for (int step = ROWS; step; step /= 2) row += ends[row + step - 1] <= item / UNITS ? step : 0;
    int end = ends[row], length = in.lengths[row &= ROWS - 1];
    Cut cut(length);
    splits = cut.count, split = item / UNITS - end + splits;
    int from = (cut.lowest / cut.size + split) * cut.size;
    first = max(from, cut.lowest), stop = min(from + cut.size, length);
    head = unit / SHARERS * GROUP + unit % SHARERS * 8, heads = min(GROUP - unit % SHARERS * 8, OWN);
    table = in.table + (u64)in.slots[row] * in.table_width;
    keys = in.pool + (u64)(unit / SHARERS) * KV_HEAD_STRIDE * ITEM;
  }
  // Stale bytes may be NaN, which a weight of 0 would not hide: positions outside the split read one inside.
  INLINE u32 inside(int at) const { return min(WINDOW ? max(at, first) : at, stop - 1); }
  INLINE int page(int at) const { return table[inside(at) / PAGE]; }
  INLINE const char* key(int page, int at) const {
    return keys + ((u64)page * PAGE_STRIDE + inside(at) % PAGE * DIM) * ITEM;
  }
  INLINE int start() const { return first / 16 * 16 + threadIdx.x / 32 * TURN; }  // of this warp's first turn
};

// What the four warps have found, for each head.
struct Found {
  float sums[4][OWN][DIM], highest[4][OWN], total[4][OWN];
};

// The tensor cores may sum over a head's dims in any order, so each thread takes whole chunks of them. A thread with
// `lane / 4 == g` and `lane % 4 == t` has the scores of head g, and some dims of the sums of heads 2t and 2t + 1.
INLINE void scan(const Arguments& in, const Work& work, Found& found) {
  constexpr int KEY_LOADS = DIM / CHUNK / 4, VALUE_LOADS = DIM / CHUNK / 8;
  int lane = threadIdx.x % 32, g = lane / 4, t = threadIdx.x % 4, warp = threadIdx.x / 32;
  int at = work.start(), pages[RUNS];
  u32 keys[2 * RUNS][4 * KEY_LOADS], values[RUNS][4][4 * VALUE_LOADS], query[DIM / 8];
  auto find_pages = [&](int from) {
    UNROLL for (int run = 0; run < RUNS; ++run) pages[run] = work.page(from + 16 * run);
  };
  auto load_keys = [&](int from) {
    UNROLL for (int j = 0; j < 2 * RUNS; ++j) UNROLL for (int i = 0; i < KEY_LOADS; ++i)
      load_once(keys[j] + 4 * i, work.key(pages[j / 2], from + 8 * j + g) + 16 * t + 64 * i);
  };
  auto load_values = [&](int from) {
    UNROLL for (int j = 0; j < 4 * RUNS; ++j) UNROLL for (int i = 0; i < VALUE_LOADS; ++i) {
      const char* key = work.key(pages[j / 4], from + j / 2 * 8 + 2 * t + j % 2);
      load_once(values[j / 4][j % 4] + 4 * i, key + PAGE * DIM * ITEM + 16 * g + 128 * i);
    }
  };
  find_pages(at);
  const unsigned short* own =
      in.queries + work.row * QUERY_STRIDE + (work.head + min(g, work.heads - 1)) * QUERY_HEAD_STRIDE;
  UNROLL for (int i = 0; i < DIM / 32; ++i)
    load_once(query + 4 * i, own + 8 * i / CHUNK * 4 * CHUNK + t * CHUNK + 8 * i % CHUNK);
  load_keys(at), load_values(at);
  if (CONVERTS_QUERIES) UNROLL for (u32& pair : query) pair = halves_from_bf16(pair);

  float sums[DIM / 16][4] = {}, highest = -1e30f, total = 0;
  for (; at < work.stop; at += ROUND) {
    bool more = at + ROUND < work.stop;
    find_pages(at + ROUND);
    float scores[2 * RUNS][4] = {}, most = highest;
    UNROLL for (int k = 0; k < DIM / 16; ++k) UNROLL for (int j = 0; j < 2 * RUNS; ++j) {
      u32 low = FP8 ? halves_from_fp8(keys[j][k]) : keys[j][2 * k / (1 + FP8)];
      u32 high = FP8 ? halves_from_fp8(keys[j][k] >> 16) : keys[j][(2 * k + 1) / (1 + FP8)];
      multiply_in_warp(scores[j], query[2 * k], 0, query[2 * k + 1], 0, low, high);
    }
    if (more) load_keys(at + ROUND);
    UNROLL for (int j = 0; j < 2 * RUNS; ++j) UNROLL for (int i = 0; i < 2; ++i) {
      int position = at + 8 * j + 2 * t + i;
      if (position >= work.stop || (WINDOW && position < work.first)) scores[j][i] = MINUS_INFINITY;
      most = fmaxf(most, scores[j][i]);
    }
    most = quad_max(most);
    float rescale = exp2_fast((highest - most) * in.scale);
    highest = most, total *= rescale;
    u32 weights[2 * RUNS];
    UNROLL for (int j = 0; j < 2 * RUNS; ++j) {
      float low = exp2_fast((scores[j][0] - most) * in.scale), high = exp2_fast((scores[j][1] - most) * in.scale);
      total += low + high;
      PACK(OPERAND, weights[j], low, high);
    }
    float of_heads[] = {__shfl_sync(~0u, rescale, 8 * t), __shfl_sync(~0u, rescale, 8 * t + 4)};
    UNROLL for (int m = 0; m < DIM / 16; ++m) {
      UNROLL for (int i = 0; i < 4; ++i) sums[m][i] *= of_heads[i % 2];
      UNROLL for (int run = 0; run < RUNS; ++run) {
        u32 pairs[4];  // two dims, each of two neighbouring positions, and the same eight positions on
        UNROLL for (int half = 0; half < 2; ++half) {
          u32 even = values[run][2 * half][m / (1 + FP8)], odd = values[run][2 * half + 1][m / (1 + FP8)];
          u32 both = __byte_perm(even, odd, m % 2 ? 0x7362 : 0x5140);
          pairs[2 * half] = FP8 ? halves_from_fp8(both) : __byte_perm(even, odd, 0x5410);
          pairs[2 * half + 1] = FP8 ? halves_from_fp8(both >> 16) : __byte_perm(even, odd, 0x7632);
        }
        multiply_in_warp(sums[m], pairs[0], pairs[1], pairs[2], pairs[3], weights[2 * run], weights[2 * run + 1]);
      }
    }
    if (more) load_values(at + ROUND);
  }

  total = quad_sum(total);
  if (t == 0 && g < OWN) found.highest[warp][g] = highest * in.scale, found.total[warp][g] = total;
  UNROLL for (int m = 0; m < DIM / 16; ++m) UNROLL for (int i = 0; i < 2; ++i) {
    int dim = 2 * m / CHUNK * 8 * CHUNK + g * CHUNK + 2 * m % CHUNK;
    if (2 * t + i < OWN) *(float2*)&found.sums[warp][2 * t + i][dim] = {sums[m][i], sums[m][2 + i]};
  }
}

// A weighted mean of four dims, in the making.
struct Mean {
  float4 sums = {};
  float highest = -1e30f, total = 0;

  // `more` and `weight` count 2 ** `exponent` times.
  INLINE void add(float4 more, float weight, float exponent) {
    float most = fmaxf(highest, exponent), kept = exp2_fast(highest - most), added = exp2_fast(exponent - most);
    sums = {sums.x * kept + more.x * added, sums.y * kept + more.y * added,
            sums.z * kept + more.z * added, sums.w * kept + more.w * added};
    highest = most, total = total * kept + weight * added;
  }
  INLINE float4 value() const {
    float share = __fdividef(1, total);
    return {sums.x * share, sums.y * share, sums.z * share, sums.w * share};
  }
  INLINE void store(unsigned short* out, const float* sink) {
    if (SINKS) add({}, 1, *sink * LOG2_E);
    float4 mean = value();
    uint2 pairs;
    PACK(RESULT, pairs.x, mean.x, mean.y);
    PACK(RESULT, pairs.y, mean.z, mean.w);
    *(uint2*)out = pairs;
  }
};

INLINE void merge(const Arguments& in, const Work& work, const Found& found) {
  u64 first_head = (u64)work.row * HEADS + work.head;
  for (int at = 4 * threadIdx.x; at < work.heads * DIM; at += 4 * 128) {
    int head = at / DIM, dim = at % DIM;
    Mean mean;
    UNROLL for (int warp = 0; warp < 4; ++warp)
      mean.add(*(const float4*)&found.sums[warp][head][dim], found.total[warp][head], found.highest[warp][head]);
    u64 partial = (first_head + head) * CAPACITY + work.split;
    if (work.splits == 1) mean.store(in.out + first_head * DIM + at, in.sinks + work.head + head);
    else *(float4*)(in.partials + partial * DIM + dim) = mean.value();
    if (work.splits > 1 && dim == 0) in.weights[partial] = mean.highest + __log2f(mean.total);
  }
  if (work.splits == 1) return;
  __syncthreads();
  u32* finished = in.counters + 1 + work.row * UNITS + work.unit;
  if (!__syncthreads_or(threadIdx.x == 0 && count_up(finished, work.splits) == work.splits - 1)) return;
  for (int at = 4 * threadIdx.x; at < work.heads * DIM; at += 4 * 128) {
    u64 partial = (first_head + at / DIM) * CAPACITY;
    Mean mean;
    for (int first = 0; first < work.splits; first += 16) {
      float4 parts[16];
      float exponents[16];
      UNROLL for (int i = 0; i < 16; ++i) {
        u64 its = partial + min(first + i, work.splits - 1);
        parts[i] = __ldcg((const float4*)(in.partials + its * DIM + at % DIM)), exponents[i] = __ldcg(in.weights + its);
      }
      UNROLL for (int i = 0; i < 16; ++i) if (first + i < work.splits) mean.add(parts[i], 1, exponents[i]);
    }
    mean.store(in.out + first_head * DIM + at, in.sinks + work.head + at / DIM);
  }
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT) quick_decode(const Arguments in) {
  __shared__ int ends[2 * ROWS], next;
  extern __shared__ __align__(16) Found found[];
  start_next_kernel();
  if (threadIdx.x < 32) list_splits(in, ends);
  __syncthreads();
  int items = ends[2 * ROWS - 1] * UNITS, item = blockIdx.x;
  // A few blocks would mostly wait for memory. The L2 cache also sees the keys that the kernel ahead has yet to write.
  if (item < items && 8 * items < gridDim.x) {
    Work work(in, ends, item);
    if (int at = work.first + PAGE * threadIdx.x; at < work.stop)
      prefetch_to_l2(work.keys + (u64)work.page(at) * PAGE_STRIDE * ITEM, 2 * PAGE * DIM * ITEM);
  }
  if (!in.beside_prefill) {
    await_earlier_kernels();
    // Rows of padding become zeros. Beside a prompt they may lie over its tokens.
    for (int row = blockIdx.x; row < in.rows; row += gridDim.x)
      if (!in.lengths[row])
        for (int at = threadIdx.x; at < HEADS * DIM / 8; at += 128) ((uint4*)in.out)[row * (HEADS * DIM / 8) + at] = {};
  }
  // After its first item, a block takes the next that nobody has.
  while (item < items) {
    Work work(in, ends, item);
    scan(in, work, *found);
    int ticket = threadIdx.x == 0 && items > gridDim.x ? atomicInc(in.counters, items - 1) : items;
    __syncthreads();
    merge(in, work, *found);
    if (threadIdx.x == 0) next = gridDim.x + ticket;
    __syncthreads();
    item = next;
  }
  // The next kernel waits for this one alone, so this one must outlast the prefill.
  if (blockIdx.x == 0) await_earlier_kernels();
}
