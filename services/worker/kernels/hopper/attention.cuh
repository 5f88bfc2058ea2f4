// Causal attention over the paged KV cache, by the method of FlashAttention-3 (arXiv 2407.08608). prefill.cu and
// decode.cu share it, so a token gets the same bits from either. attention_variant.py defines the names in capitals
// that are not defined here.
//
// A block's first warpgroup is the loader, and copies keys and values from their pages to a ring of buffers. Each of
// the CONSUMERS after it has 64 rows of queries. Two take turns on the tensor cores, so that one computes its softmax
// while the other multiplies.
//
// A head whose sums would not fit the registers counts as SLICES heads, each with all of its keys and a slice of its
// values.

#include "segments.cuh"
#include "softmax.cuh"

constexpr int ITEM = FP8 ? 1 : 2;  // bytes of a value in the pool
constexpr int CONSUMERS = DECODE ? 1 : 2;
constexpr int HALVES = DECODE && GROUP / SLICES <= 8 ? 1 : 2;  // of a thread's two rows, which lie eight apart
// FP8 keys are multiplied as they are. Each query is then the sum of two FP8 vectors, which takes as many bytes as
// bf16 and is as exact from 0.25 to 448. FP8 values become f16.
constexpr int QUERY_BYTES = QUERIES * DIM * 2, KEY_BYTES = KEYS * DIM * ITEM, VALUE_BYTES = KEYS * VALUE_DIM * 2;
// The loader's threads give their spare registers to the consumers. Where those then have enough, they hold their
// queries in them, which spares shared memory a fifth of its reads.
constexpr int LOADER_REGISTERS = FP8 && DIM == 256 ? 72 : 56, CONSUMER_REGISTERS = (504 - LOADER_REGISTERS) / 2;
constexpr bool HOLDS_QUERIES = DIM <= 128;

struct Arguments {
  const char* queries;
  const char* pool;  // at this layer's keys of KV head 0 in page 0
  unsigned short* out;
  const int *work, *positions, *slots, *table;  // `work` is the tiles, or the lengths of the decode rows
  float4* partials;                             // the results of segments
  u32* counters;                                // of finished segments; zeros between launches
  const float* sinks;                           // [HEADS], if there are SINKS
  int count, table_width;                       // `count` is that of the tiles or rows
  int beside_prefill;  // the kernel before decode.cu is prefill.cu, which has waited for the inputs of both
  float scale;         // of the scores, for a softmax in base 2
};

// Some rows of queries, and the keys of a whole context or of one of its segments. Rows are the tokens of one head in
// prefill, and the heads of one token in decode.
struct Work {
  int item, token, head, count;  // of the first row, and the number of rows
  int part, parts;               // with more than one part, each is a segment
  int start, stop;               // the positions of the queries
  int lowest;                    // the first position that any of them sees
  int first, limit;              // the positions of the keys, from a multiple of KEYS

  // Rounds go over the thread blocks in alternate directions, which evens out their loads.
  INLINE void take(int round) { item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

  // `part` counts back from the last segment, so that the longest are taken first.
  INLINE void find_keys(int from, int to) {
    start = from, stop = to, lowest = WINDOW ? max(start - WINDOW + 1, 0) : 0;
    first = lowest / KEYS * KEYS, limit = stop;
    if (parts == 1) return;
    int segment = segment_of(stop - 1) - part;
    first = max(first, segment_start(segment)), limit = min(stop, segment_start(segment + 1));
  }
  INLINE const int* table(const Arguments& in) const { return in.table + (u64)in.slots[token] * in.table_width; }
  INLINE const char* keys(const Arguments& in) const { return in.pool + (u64)(head / GROUP) * KV_HEAD_STRIDE * ITEM; }
  INLINE int head_of(int row) const { return DECODE ? head + row * SLICES : head; }
  INLINE int token_of(int row) const { return DECODE ? token : token + row; }
  INLINE unsigned short* out(const Arguments& in, int row) const {
    return in.out + (u64)token_of(row) * OUT_STRIDE + head_of(row) * VALUE_DIM;
  }
  INLINE const float* sink(const Arguments& in, int row) const { return in.sinks + head_of(row) / SLICES; }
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
    for (int n = 0; n < COUNT; ++n) barrier_init(filled(n), 128), barrier_init(freed(n), 4 * CONSUMERS);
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
  // Plain stores, which FP8 takes, need a fence before the tensor cores read them. In decode the consumer makes it,
  // since it would have the loader wait for its copies of later blocks. Those copies arrive by themselves.
  INLINE void publish(u32 n) const {
    if (!DECODE) fence_for_tensor_cores();
    barrier_arrive(filled(n));
  }
  INLINE u32 await_published(u32 n) const {
    u32 at = await_filled(n);
    if (FP8 && DECODE) fence_for_tensor_cores();
    return at;
  }
};
typedef Ring<QUERY_STAGES, QUERY_BYTES, QUERY_BYTES> QueryRing;
typedef Ring<2 * STAGES, KEY_BYTES, VALUE_BYTES> KVRing;  // keys and values alternate

// Shared memory starts with their buffers, and then has 256 bytes for barriers.
struct Rings {
  static constexpr int BUFFERS = QUERY_STAGES * QUERY_BYTES + STAGES * (KEY_BYTES + VALUE_BYTES), BYTES = BUFFERS + 256;
  QueryRing queries;
  KVRing kv;

  INLINE Rings(u32 at) : queries{at, at + BUFFERS}, kv{at + QUERY_STAGES * QUERY_BYTES, at + BUFFERS + 48} {
    if (threadIdx.x == 0) queries.init(), kv.init();
  }
};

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
  constexpr int PANELS = DIM * ITEM / 128, APART = DECODE ? QUERY_HEAD_STRIDE : QUERY_STRIDE;
  const char* from = in.queries + ((u64)work.token * QUERY_STRIDE + work.head / SLICES * QUERY_HEAD_STRIDE) * 2;
  u32 buffer = ring.await_free(round);
  _Pragma("unroll 4") for (int i = 0; i < QUERIES / 16; ++i) UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    int row = 16 * i + threadIdx.x / 8, chunk = 8 * panel + threadIdx.x % 8;
    const uint4* query = (const uint4*)(from + min(row, work.count - 1) * APART * 2);
    u32 to = buffer + chunk_offset<QUERIES>(row, threadIdx.x % 8) + panel * QUERIES * 128;
    if (FP8) store_in_two_terms(to + QUERY_BYTES / 2, to, query + 2 * chunk);
    else copy_or_zero(to, query + chunk, row < work.count);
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

// FP8 values become f16, so each chunk of a thread's share becomes two.
struct FP8Values {
  static constexpr int PANELS = (VALUE_DIM + 127) / 128;
  uint4 held[Share::STEPS][PANELS];

  // Half of the threads store their second chunk first, or pairs of them would share banks.
  static INLINE bool swaps() { return Share::chunk() & 4; }
  static INLINE u32 target(u32 buffer, int step, int panel, int turn) {
    return Share::target(buffer, 2 * Share::chunk() + (turn != swaps()), step) + 2 * panel * KEYS * 128;
  }
  static INLINE const uint4* source(const char* keys, const Share& share, int step, int panel) {
    return (const uint4*)share.source(keys, 1, step) + 8 * panel;
  }
  template <typename Body>
  static INLINE void each(Body body) {
    UNROLL for (int step = 0; step < Share::STEPS; ++step) UNROLL for (int panel = 0; panel < PANELS; ++panel)
      body(step, panel);
  }

  INLINE void publish(KVRing ring, u32 n) const {
    each([&](int step, int panel) {
      UNROLL for (int turn = 0; turn < 2; ++turn) {
        uint4 x = held[step][panel];
        u32 a = turn == swaps() ? x.x : x.z, b = turn == swaps() ? x.y : x.w;
        store_shared(target(ring.buffer(n), step, panel, turn),
                     halves_from_fp8(a), halves_from_fp8(a >> 16), halves_from_fp8(b), halves_from_fp8(b >> 16));
      }
    });
    ring.publish(n);
  }

  // Prefill has no bandwidth of shared memory to spare, so it converts them on their way through registers.
  INLINE void load_and_convert(const char* keys, const Work& work, const Share& share, KVRing ring, u32 n) {
    each([&](int step, int panel) {
      held[step][panel] = share.real(work, step) ? __ldcg(source(keys, share, step, panel)) : uint4{};
    });
    ring.await_free(n);
    publish(ring, n);
  }

  // Decode must not wait for each block. It copies a chunk to the place of one of its two, and converts it LAG blocks
  // later. The consumer frees a buffer only once it has the next, which limits that.
  static constexpr int LAG = STAGES < 4 ? STAGES - 2 : 2;

  INLINE void copy_and_convert_earlier(const char* keys, const Work& work, const Share& share, KVRing ring, u32 n) {
    u32 buffer = ring.await_free(n);
    each([&](int step, int panel) {
      copy_or_zero(target(buffer, step, panel, 0), source(keys, share, step, panel), share.real(work, step));
    });
    commit_copies();
    await_copies<LAG>();
    if (n > 2 * LAG) convert_in_place(ring, n - 2 * LAG);
  }
  INLINE void convert_in_place(KVRing ring, u32 n) {
    each([&](int step, int panel) { held[step][panel] = load_shared(target(ring.buffer(n), step, panel, 0)); });
    publish(ring, n);
  }
};

// `n` counts the buffers of keys and values, through all rounds.
INLINE void load(const Arguments& in, const Work& work, const Rings& rings, int round, u32& n) {
  const int* table = work.table(in);
  const char* keys = work.keys(in);
  Share share(table, work, work.first);
  load_queries(in, work, rings.queries, round);
  for (int block = work.first; block < work.limit; block += KEYS, n += 2) {
    Share next(table, work, block + KEYS);  // early, which hides the wait for the page table
    copy_plane<0>(keys, work, share, rings.kv, n);
    if (FP8 && DECODE) FP8Values().copy_and_convert_earlier(keys, work, share, rings.kv, n + 1);
    else if (FP8) FP8Values().load_and_convert(keys, work, share, rings.kv, n + 1);
    else copy_plane<1>(keys + work.head % SLICES * VALUE_DIM * ITEM, work, share, rings.kv, n + 1);
    share = next;
  }
}

// The consumers

INLINE int first_row() { return threadIdx.x / 32 * 16 - 64 + threadIdx.x % 32 / 4; }  // of this thread's two
INLINE int first_column() { return threadIdx.x % 4 * 2; }

// `ahead` is the position of the thread's first query, less that of its first key.
INLINE void mask(float (&scores)[KEYS / 2], int ahead) {
  UNROLL for (int i = 0; i < KEYS / 2; ++i) {
    int behind = ahead + (DECODE ? 0 : i / 2 % 2 * 8) - i / 4 * 8 - i % 2;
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

INLINE void await_turn(int consumer) {
  if (CONSUMERS > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
}
INLINE void pass_turn(int consumer) {
  if (CONSUMERS > 1) asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory");
}

// A thread's share of the result of some keys.
struct Result {
  float sums[VALUE_DIM / 2] = {};
  Fold folds[2];

  // Nothing is saved for the rows past the work's last.
  INLINE void store(const Arguments& in, const Work& work) const {
    UNROLL for (int half = 0, row = first_row(); half < 2; ++half, row += 8) {
      if (row >= work.count) break;
      float share = folds[half].share(work.sink(in, row), in.scale);
      u32* out = (u32*)(work.out(in, row) + first_column());
      UNROLL for (int j = 0; j < VALUE_DIM / 8; ++j)
        PACK(RESULT, out[4 * j], sums[4 * j + 2 * half] * share, sums[4 * j + 2 * half + 1] * share);
    }
  }
  // `earlier` has the sums of the segments before the one that was added last, four in every 32nd place.
  INLINE void fold(const float4* earlier) {
    UNROLL for (int i = 0; i < VALUE_DIM / 2; i += 4) {
      float4 four = earlier[8 * i];
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = folds[j / 2].folded((&four.x)[j], sums[i + j]);
      if (i % 32 == 28) __syncwarp();  // or the loads of all would be made first, and run out of registers
    }
  }
  INLINE void save(float4* to) const {
    UNROLL for (int i = 0; i < VALUE_DIM / 2; i += 4) to[8 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
};

// With FOLDS, it restarts at every segment, and keeps the sums of those before in `earlier`. Without, a work of
// several segments counts as one, which is quicker and gives other bits.
INLINE void scan(
    const Arguments& in, const Work& work, const Rings& rings, int consumer, int round, u32& n, float4* earlier,
    Result& result) {
  float scores[KEYS / 2];
  u32 weights[KEYS / 4], held[DIM / 4];
  const KVRing& ring = rings.kv;
  // Decode has rows to spare. No score is higher than this, so their weights are zeros, which take little power.
  bool spare = DECODE && first_row() >= QUERIES;
  Softmax<KEYS, HALVES> softmax(spare ? 1e30f : -1e30f);
  int lowest_query = work.start + consumer * 64;
  auto weigh = [&](int at) {
    if (at + KEYS > lowest_query + 1 || (WINDOW && at < lowest_query + (DECODE ? 1 : 64) - WINDOW))
      mask(scores, work.start + (DECODE ? 0 : first_row()) - at - first_column());
    softmax.weigh(scores, in.scale);
  };
  auto round_weights = [&] {
    UNROLL for (int i = 0; i < KEYS / 4; ++i) PACK(OPERAND, weights[i], scores[2 * i], scores[2 * i + 1]);
  };

  u32 queries = rings.queries.await_published(round);
  if (HOLDS_QUERIES) {
    int lane = threadIdx.x % 32;
    UNROLL for (u32& each : held) each = 0;
    if (!spare) UNROLL for (int k = 0; k < DIM / 16; ++k)
      load_operand(held + 4 * k, queries + chunk_offset<QUERIES>(first_row() / 16 * 16 + lane % 16, 2 * k + lane / 16));
    __syncwarp();
    rings.queries.free(round);
  }
  queries += chunk_offset<QUERIES>(consumer * 64, 0);
  start_scores(scores, queries, ring.await_filled(n), held);
  await_products<0>(scores);
  ring.free(n);
  weigh(work.first);
  round_weights();
  u32 values = ring.await_published(n + 1);
  // A pass weighs one block of keys, while the tensor cores sum the values of the block before.
  auto pass = [&](int at) {
    u32 keys = ring.await_filled(n + 2);
    await_turn(consumer);
    start_scores(scores, queries, keys, held);
    start_sums(result.sums, weights, values);
    pass_turn(consumer);
    await_products<1>(scores);
    ring.free(n + 2);
    weigh(at);
    values = ring.await_published(n + 3);
    await_products<0>(result.sums);
    ring.free(n + 1);
    round_weights();
    n += 2;
  };
  bool has_earlier = false;
  for (int at = work.first + KEYS;; at += KEYS) {
    int end = FOLDS ? min(work.limit, segment_start(segment_of(at - KEYS) + 1)) : work.limit;
    for (; at < end; at += KEYS) {
      pass(at);
      if (__any_sync(~0u, softmax.rescale[0] != 1 || softmax.rescale[HALVES - 1] != 1))
        UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) result.sums[i] *= softmax.rescale[i / 2 % HALVES];
    }
    UNROLL for (int half = 0; half < HALVES; ++half)
      result.folds[half].add(softmax.highest[half], quad_sum(softmax.total[half]), in.scale);
    if (!FOLDS || at >= work.limit) break;
    softmax = Softmax<KEYS, HALVES>();
    pass(at);  // which completes the sums of the segment before
    pin(weights);
    if (has_earlier) result.fold(earlier);
    result.save(earlier), has_earlier = true;
    UNROLL for (float& sum : result.sums) sum = 0;
  }
  if (!HOLDS_QUERIES) rings.queries.free(round);
  start_sums(result.sums, weights, values);
  await_products<0>(result.sums);
  ring.free(n + 1);
  n += 2;
  if (has_earlier) result.fold(earlier);
}
