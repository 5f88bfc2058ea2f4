// Causal prefill attention over the paged KV cache, by the method of FlashAttention-3 (arXiv 2407.08608).
// attention.py defines the names in capitals that are not defined here.
//
// A block of threads takes one head of one tile at a time, and has three warpgroups. The first copies keys and values
// from their pages to a ring of buffers. The others have 64 queries each, and take turns on the tensor cores, so
// that one computes its softmax while the other multiplies.
//
// A head whose sums would not fit the registers counts as SLICES heads, each with all of its keys and a slice of its
// values.

#include "softmax.cuh"

constexpr int QUERIES = 128;
constexpr int ITEM = FP8 ? 1 : 2;  // bytes of a value in the pool
// FP8 keys are multiplied as they are. Each query is then the sum of two FP8 vectors, which takes as many bytes as
// bf16 and is as exact from 0.25 to 448. FP8 values become f16.
constexpr int QUERY_BYTES = QUERIES * DIM * 2, KEY_BYTES = KEYS * DIM * ITEM, VALUE_BYTES = KEYS * VALUE_DIM * 2;
// The loader's threads give their spare registers to the others. Where those then have enough, they hold their
// queries in them, which spares shared memory a fifth of its reads.
constexpr int LOADER_REGISTERS = FP8 && DIM == 256 ? 72 : 56;
constexpr bool HOLDS_QUERIES = DIM <= 128;

struct Arguments {
  const char* queries;
  const char* pool;  // at this layer's keys of KV head 0 in page 0
  unsigned short* out;
  const int *tiles, *positions, *slots, *table;
  float4* partials;  // [PARTIALS, 8 warps, VALUE_DIM / 8 + 1, 32 lanes]
  u32* counters;     // [PARTIALS, 8 warps], zeros between launches
  const float* sinks;  // [HEADS], if there are SINKS
  int num_tiles, table_width;
  float scale;  // of the scores, for a softmax in base 2
};

// A few tiles over a long context would leave most of the GPU idle, so their contexts are cut into parts.
// Every warp makes the same plan, and its lane t holds what concerns tile t. Tiles after the first 32 stay whole.
struct Plan {
  int parts, end;  // of this tile, and of all up to it

  INLINE Plan(const Arguments& in) : parts(1) {
    int lane = threadIdx.x % 32;
    bool real = lane < in.num_tiles && in.tiles[2 * lane + 1];
    int blocks = real ? in.positions[in.tiles[2 * lane]] / KEYS + 1 : 0;
    int longest = __reduce_max_sync(~0u, blocks), total = __reduce_add_sync(~0u, blocks), quickest = 1 << 30;
    // Times count blocks of keys. Starting and ending a part takes about two, and merging it one.
    if (!WINDOW && !__all_sync(~0u, real)) for (int most = 1; most <= min(32, longest / 8); ++most) {
      int size = ceil_div(longest, most), own = ceil_div(blocks, size), all = __reduce_add_sync(~0u, own);
      if (all * HEADS > PARTIALS) break;
      int rounds = ceil_div(__reduce_add_sync(~0u, 4 * blocks > 3 * size * own ? own : 0) * HEADS, gridDim.x);
      int time = max(rounds * (size + 2), ceil_div((total + 2 * all) * HEADS, gridDim.x)) + most;
      if (time < quickest) quickest = time, parts = max(own, 1);
    }
    end = running_sum(parts);
  }
};

// One head of one part of a tile.
struct Work {
  int item, token, count, part, parts;
  int start, stop;   // the positions of the queries
  int lowest;        // the first position that any of them sees
  int first, limit;  // the positions of the part's keys, from a multiple of KEYS

  INLINE int head() const { return item % HEADS; }

  // Tiles come longest first. Rounds go over the thread blocks in alternate directions, which evens out their loads.
  INLINE bool take(const Arguments& in, const Plan& plan, int round) {
    item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    int tile = min(__popc(__ballot_sync(~0u, plan.end <= item / HEADS)), 31);
    parts = __shfl_sync(~0u, plan.parts, tile);
    part = item / HEADS - __shfl_sync(~0u, plan.end, tile) + parts;
    if (part >= parts) tile += part - parts + 1, part = 0, parts = 1;
    if (tile >= in.num_tiles || (count = in.tiles[2 * tile + 1]) == 0) return false;
    token = in.tiles[2 * tile], start = in.positions[token], stop = start + count;
    lowest = WINDOW ? max(start - WINDOW + 1, 0) : 0;
    u32 blocks = start / KEYS + 1;
    first = (WINDOW ? lowest / KEYS : blocks * part / parts) * KEYS;
    limit = part + 1 == parts ? stop : blocks * (part + 1) / parts * KEYS;
    return true;
  }
};

// Buffers in shared memory, which the loader fills and the others read, in the same order. `n` counts the uses.
template <int COUNT, int EVEN_BYTES, int ODD_BYTES>
struct Ring {
  u32 buffers, barriers;

  INLINE u32 buffer(u32 n) const {
    return buffers + n % COUNT / 2 * (EVEN_BYTES + ODD_BYTES) + n % COUNT % 2 * EVEN_BYTES;
  }
  INLINE u32 filled(u32 n) const { return barriers + n % COUNT * 16; }
  INLINE u32 freed(u32 n) const { return filled(n) + 8; }

  INLINE void init() const {
    for (int n = 0; n < COUNT; ++n) barrier_init(filled(n), 128), barrier_init(freed(n), 8);
  }
  INLINE u32 await_free(u32 n) const {
    barrier_wait(freed(n), n / COUNT - 1);
    return buffer(n);
  }
  INLINE u32 await_filled(u32 n) const {
    barrier_wait(filled(n), n / COUNT);
    return buffer(n);
  }
  INLINE void free(u32 n) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(freed(n));
  }
  // After plain stores. Asynchronous copies arrive by themselves, and need no fence.
  INLINE void publish(u32 n) const {
    fence_for_tensor_cores();
    barrier_arrive(filled(n));
  }
};
typedef Ring<1, QUERY_BYTES, 0> QueryRing;
typedef Ring<2 * STAGES, KEY_BYTES, VALUE_BYTES> KVRing;  // keys and values alternate

// The loader

// Sixteen values of a query become a chunk of their roundings to FP8, and a chunk of what those lack.
INLINE void store_in_two_terms(u32 rounded_to, u32 lacking_to, const uint4* from) {
  uint4 x = __ldcg(from), y = __ldcg(from + 1);
  u32 pairs[] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w}, rounded[4] = {}, lacking[4] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    float low, high, low_kept, high_kept;
    UNPACK(RESULT, pairs[i], low, high);
    unsigned short two = fp8_from_floats(low, high);
    UNPACK(f16, halves_from_fp8(two), low_kept, high_kept);
    rounded[i / 2] |= two << i % 2 * 16;
    lacking[i / 2] |= fp8_from_floats(low - low_kept, high - high_kept) << i % 2 * 16;
  }
  store_shared(rounded_to, rounded[0], rounded[1], rounded[2], rounded[3]);
  store_shared(lacking_to, lacking[0], lacking[1], lacking[2], lacking[3]);
}

// The small terms come first, since the tensor cores keep few digits when they add FP8 products to a larger sum.
INLINE void load_queries(const Arguments& in, const Work& work, QueryRing ring, int round) {
  constexpr int PANELS = DIM * ITEM / 128;
  const char* from = in.queries + ((u64)work.token * QUERY_STRIDE + work.head() / SLICES * QUERY_HEAD_STRIDE) * 2;
  u32 buffer = ring.await_free(round);
  _Pragma("unroll 4") for (int i = 0; i < QUERIES / 16; ++i) UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    int row = 16 * i + threadIdx.x / 8, chunk = 8 * panel + threadIdx.x % 8;
    const uint4* query = (const uint4*)(from + min(row, work.count - 1) * QUERY_STRIDE * 2);
    u32 to = buffer + chunk_offset<QUERIES>(row, threadIdx.x % 8) + panel * QUERIES * 128;
    if (FP8) store_in_two_terms(to + QUERY_BYTES / 2, to, query + 2 * chunk);
    else copy_or_zero(to, query + chunk, true);
  }
  if (FP8) ring.publish(round);
  else barrier_arrive_after_copies(ring.filled(round));
}

// A thread's share of a block of keys, or of values: one 16-byte chunk of every 128 bytes, in every fourth row of its
// warp's run of rows.
struct Share {
  static constexpr int RUN = KEYS / 4, STEPS = RUN / 4, IN_PAGE = PAGE < RUN ? PAGE : RUN, PAGES = RUN / IN_PAGE;
  int at, pages[PAGES];  // the position of its first row, and the pages of all

  static INLINE u32 chunk() { return threadIdx.x % 8; }
  static INLINE u32 row() { return threadIdx.x / 32 * RUN + threadIdx.x % 32 / 8; }

  INLINE Share(const int* table, const Work& work, int block) : at(block + row()) {
    UNROLL for (int i = 0; i < PAGES; ++i)
      pages[i] = table[(u32)min(max(at + i * IN_PAGE, work.lowest), work.stop - 1) / PAGE];
  }
  // The other positions become zeros: stale bytes may be NaN, which a weight of 0 would not hide.
  INLINE bool real(const Work& work, int step) const {
    return 4 * step < work.stop - at && (!WINDOW || 4 * step >= work.lowest - at);
  }
  // `plane` is 0 for keys and 1 for values.
  INLINE const char* source(const char* keys, int plane, int step) const {
    int dim = plane ? SLICES * VALUE_DIM : DIM;
    const char* first = keys + ((u64)pages[4 * step / IN_PAGE] * PAGE_STRIDE + (u32)at % PAGE * dim) * ITEM;
    asm("add.u64 %0, %0, %1;" : "+l"(first) : "l"(chunk() * 16ull));  // opaque, so that the rows share this register
    return first + (plane * PAGE * DIM + 4 * step % IN_PAGE * dim) * ITEM;
  }
  // As `chunk_offset` of that step's row, in a form that takes few registers.
  static INLINE u32 target(u32 buffer, u32 chunk, int step) {
    return (buffer + chunk_offset<KEYS>(row(), chunk) ^ step % 2 * 64) + step * 4 * 128;
  }
};

// Fills buffer n with a block's keys or values.
template <int PLANE>
INLINE void copy_plane(const char* keys, const Work& work, const Share& share, KVRing ring, u32 n) {
  u32 buffer = ring.await_free(n);
  UNROLL for (int step = 0; step < Share::STEPS; ++step)
    UNROLL for (int panel = 0; panel < (PLANE ? VALUE_DIM : DIM) * ITEM / 128; ++panel)
      copy_or_zero(Share::target(buffer, Share::chunk(), step) + panel * KEYS * 128,
                   share.source(keys, PLANE, step) + panel * 128, share.real(work, step));
  barrier_arrive_after_copies(ring.filled(n));
}

// The same for FP8 values, which become f16 on their way through registers.
INLINE void convert_values(const char* keys, const Work& work, const Share& share, KVRing ring, u32 n) {
  constexpr int PANELS = (VALUE_DIM + 127) / 128;
  uint4 held[Share::STEPS][PANELS];
  UNROLL for (int step = 0; step < Share::STEPS; ++step) UNROLL for (int panel = 0; panel < PANELS; ++panel)
    held[step][panel] =
        share.real(work, step) ? __ldcg((const uint4*)share.source(keys, 1, step) + 8 * panel) : uint4{};
  // Half of the threads store their second chunk first, or pairs of them would share banks.
  bool swaps = Share::chunk() & 4;
  u32 buffer = ring.await_free(n);
  UNROLL for (int step = 0; step < Share::STEPS; ++step) UNROLL for (int panel = 0; panel < PANELS; ++panel)
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      uint4 x = held[step][panel];
      u32 a = turn == swaps ? x.x : x.z, b = turn == swaps ? x.y : x.w;
      store_shared(Share::target(buffer, 2 * Share::chunk() + (turn != swaps), step) + 2 * panel * KEYS * 128,
                   halves_from_fp8(a), halves_from_fp8(a >> 16), halves_from_fp8(b), halves_from_fp8(b >> 16));
    }
  ring.publish(n);
}

INLINE void load(const Arguments& in, const Plan& plan, QueryRing queries, KVRing ring) {
  Work work;
  u32 n = 0;
  for (int round = 0; work.take(in, plan, round); ++round) {
    const int* table = in.table + (u64)in.slots[work.token] * in.table_width;
    const char* keys = in.pool + (u64)(work.head() / GROUP) * KV_HEAD_STRIDE * ITEM;
    Share share(table, work, work.first);
    load_queries(in, work, queries, round);
    for (int block = work.first; block < work.limit; block += KEYS, n += 2) {
      Share next(table, work, block + KEYS);  // early, which hides the wait for the page table
      copy_plane<0>(keys, work, share, ring, n);
      if (FP8) convert_values(keys, work, share, ring, n + 1);
      else copy_plane<1>(keys + work.head() % SLICES * VALUE_DIM * ITEM, work, share, ring, n + 1);
      share = next;
    }
  }
  await_copies();
}

// The two warpgroups that compute

// `ahead` is the position of the thread's first query, less that of its first key.
INLINE void mask(float (&scores)[KEYS / 2], int ahead) {
  UNROLL for (int i = 0; i < KEYS / 2; ++i) {
    int behind = ahead + i / 2 % 2 * 8 - i / 4 * 8 - i % 2;
    if (behind < 0 || (WINDOW && behind >= WINDOW)) scores[i] = MINUS_INFINITY;
  }
}

INLINE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys, const u32 (&held)[DIM / 4]) {
  u64 a = descriptor<QUERIES>(queries), b = descriptor<KEYS>(keys);
  begin_products();
  UNROLL for (int k = 0; k < DIM / 16; ++k) {
    u64 queries_k = a + chunk_offset<QUERIES>(0, 2 * k) / 16;
    u64 keys_k = b + chunk_offset<KEYS>(0, 2 * k % (DIM * ITEM / 16)) / 16;
#if FP8 && DIM == 128
    multiply_fp8(scores, held + 4 * k, keys_k, k);
#elif FP8
    multiply_fp8(scores, queries_k, keys_k, k);
#else
    if (HOLDS_QUERIES) multiply_held<KEYS, TRANSPOSED>(scores, held + 4 * k, keys_k, k);
    else multiply_shared<KEYS, TRANSPOSED>(scores, queries_k, keys_k, k);
#endif
  }
  commit_products();
}

INLINE void start_sums(float (&sums)[VALUE_DIM / 2], const u32 (&weights)[KEYS / 4], u32 values) {
  constexpr int N = VALUE_DIM < 128 ? VALUE_DIM : 128;
  u64 b = descriptor<KEYS>(values);
  pin(sums);
  begin_products();
  UNROLL for (int k = 0; k < KEYS / 16; ++k) UNROLL for (int column = 0; column < VALUE_DIM; column += N)
    multiply_held<N, PLAIN>(sums + column / 2, weights + 4 * k, b + chunk_offset<KEYS>(16 * k, column / 8) / 16, 1);
  commit_products();
}

// Saves a warp's results for one part. The warp that saves its tile's last gets those of all parts, and returns true.
INLINE bool merge_parts(const Arguments& in, const Work& work, Softmax<KEYS>& softmax, float (&sums)[VALUE_DIM / 2]) {
  int warp = threadIdx.x / 32 - 4, lane = threadIdx.x % 32, first = work.item - work.part * HEADS, earlier;
  constexpr int SAVED = (VALUE_DIM / 8 + 1) * 32;
  auto saved = [&](int part) { return in.partials + ((first + part * HEADS) * 8 + warp) * SAVED + lane; };
  float4* own = saved(work.part);
  own[0] = {softmax.highest[0], softmax.highest[1], softmax.total[0], softmax.total[1]};
  UNROLL for (int i = 0; i < VALUE_DIM / 2; i += 4) own[32 + 8 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  __syncwarp();
  if (lane == 0) earlier = count_up(in.counters + first * 8 + warp, work.parts);
  if (__shfl_sync(~0u, earlier, 0) < work.parts - 1) return false;
  __syncwarp();
  softmax = Softmax<KEYS>();
  UNROLL for (float& sum : sums) sum = 0;
  for (int part = 0; part < work.parts; ++part) {
    float4 its = __ldcg(saved(part));
    float highest[] = {its.x, its.y}, total[] = {its.z, its.w}, kept[2], added[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float most = fmaxf(softmax.highest[half], highest[half]);
      kept[half] = exp2_fast((softmax.highest[half] - most) * in.scale);
      added[half] = exp2_fast((highest[half] - most) * in.scale);
      softmax.highest[half] = most;
      softmax.total[half] = softmax.total[half] * kept[half] + total[half] * added[half];
    }
    UNROLL for (int i = 0; i < VALUE_DIM / 2; i += 4) {
      its = __ldcg(saved(part) + 32 + 8 * i);
      float four[] = {its.x, its.y, its.z, its.w};
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = sums[i + j] * kept[j / 2] + four[j] * added[j / 2];
    }
  }
  return true;
}

INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }

INLINE void compute(const Arguments& in, const Plan& plan, QueryRing query_ring, KVRing ring, int group) {
  int row = group * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  if (group == 1) pass_turn(group);
  Work work;
  u32 n = 0;
  for (int round = 0; work.take(in, plan, round); ++round, n += 2) {
    float scores[KEYS / 2], sums[VALUE_DIM / 2] = {};
    u32 weights[KEYS / 4], held[DIM / 4];
    Softmax<KEYS> softmax;
    int lowest_query = work.start + group * 64;
    auto weigh = [&](int at) {
      if (at + KEYS > lowest_query + 1 || (WINDOW && at < lowest_query + 64 - WINDOW))
        mask(scores, work.start + row - at - column);
      softmax.weigh(scores, in.scale);
    };
    auto round_weights = [&] {
      UNROLL for (int i = 0; i < KEYS / 4; ++i) PACK(OPERAND, weights[i], scores[2 * i], scores[2 * i + 1]);
    };

    u32 queries = query_ring.await_filled(round) + chunk_offset<QUERIES>(group * 64, 0);
    if (HOLDS_QUERIES) {
      int lane = threadIdx.x % 32;
      UNROLL for (int k = 0; k < DIM / 16; ++k)
        load_operand(held + 4 * k,
                     query_ring.buffer(0) + chunk_offset<QUERIES>(row / 16 * 16 + lane % 16, 2 * k + lane / 16));
      __syncwarp();
      query_ring.free(round);
    }
    start_scores(scores, queries, ring.await_filled(n), held);
    await_products<0>(scores);
    ring.free(n);
    weigh(work.first);
    round_weights();
    u32 values = ring.await_filled(n + 1);
    // Each pass weighs one block of keys, while the tensor cores sum the values of the block before.
    for (int at = work.first + KEYS; at < work.limit; at += KEYS, n += 2) {
      u32 keys = ring.await_filled(n + 2);
      await_turn(group);
      start_scores(scores, queries, keys, held);
      start_sums(sums, weights, values);
      pass_turn(group);
      await_products<1>(scores);
      ring.free(n + 2);
      weigh(at);
      values = ring.await_filled(n + 3);
      await_products<0>(sums);
      ring.free(n + 1);
      round_weights();
      if (__any_sync(~0u, softmax.rescale[0] != 1 || softmax.rescale[1] != 1))
        UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) sums[i] *= softmax.rescale[i / 2 % 2];
    }
    if (!HOLDS_QUERIES) query_ring.free(round);
    start_sums(sums, weights, values);
    await_products<0>(sums);
    ring.free(n + 1);

    if (!WINDOW && work.parts > 1 && (row / 16 * 16 >= work.count || !merge_parts(in, work, softmax, sums))) continue;
    UNROLL for (int half = 0; half < 2; ++half) {
      float sunk = SINKS ? exp2_fast(in.sinks[work.head() / SLICES] * LOG2_E - softmax.highest[half] * in.scale) : 0;
      float share = __fdividef(1, quad_sum(softmax.total[half]) + sunk);
      u32* out = (u32*)(in.out + (u64)(work.token + row + 8 * half) * OUT_STRIDE + work.head() * VALUE_DIM + column);
      if (row + 8 * half < work.count) UNROLL for (int j = 0; j < VALUE_DIM / 8; ++j)
        PACK(RESULT, out[4 * j], sums[4 * j + 2 * half] * share, sums[4 * j + 2 * half + 1] * share);
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) prefill(const Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  u32 base = address(shared), barriers = base + QUERY_BYTES + STAGES * (KEY_BYTES + VALUE_BYTES);
  QueryRing queries{base, barriers};
  KVRing ring{base + QUERY_BYTES, barriers + 16};
  if (threadIdx.x == 0) queries.init(), ring.init();
  Plan plan(in);
  __syncthreads();
  // In this order, so that decode.cu finds its inputs ready when it starts.
  await_earlier_kernels();
  start_next_kernel();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // so that the compiler knows that a warp agrees
  if (warpgroup == 0) {
    give_up_registers<LOADER_REGISTERS>();
    load(in, plan, queries, ring);
  } else {
    take_registers<(504 - LOADER_REGISTERS) / 2>();
    compute(in, plan, queries, ring, warpgroup - 1);
  }
}
