// Carries recurrent states through their rows' chunks, for keys of 128, as `_across_chunks` in recurrent_chunks.py.
// recurrence.py defines the names in capitals that are not defined here.
//
// A block of threads takes 64 rows of one head's matrix. One warpgroup holds them as its sums, so tokens run along the
// columns of every product. The other copies each chunk to a ring of buffers, and writes out the results left there.

#include "instructions.cuh"

constexpr int CHUNK = 64, KEY_DIM = 128, PANEL = CHUNK * 128, STAGES = 4, SLICES = HEADS * VALUE_DIM / 64;
// A buffer has a line for each token. The results replace the values.
constexpr int KEYS = 0, QUERIES = 2 * PANEL, VALUES = 4 * PANEL, READS = 5 * PANEL, SOLVED = 6 * PANEL;

struct Arguments {
  const unsigned short *mixed, *reads, *solved;
  const float *decays, *skip;
  unsigned short* out;
  const int *firsts, *counts, *slots, *starts, *table;
  float* pool;
  int tokens, rows, table_width, first_row;
};

struct Shared {
  char buffers[STAGES][7 * PANEL];
  float kept[STAGES][CHUNK], onward[STAGES][CHUNK];
  u64 filled[STAGES], freed[STAGES];  // barriers
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE int first_value() { return blockIdx.x % SLICES * 64; }
INLINE int head() { return first_value() / VALUE_DIM; }

// Steps through this block's chunks. The blocks with the same slice take the prefill rows in turns.
struct Chunks {
  int row, start = 0;  // within the row

  INLINE Chunks(const Arguments& in) {
    u32 found = 0;
    for (row = 0; row < in.rows && !found; row += 32)
      found = __ballot_sync(~0u, row + threadIdx.x % 32 < in.rows && in.counts[row + threadIdx.x % 32]);
    row = found ? row - 33 + __ffs(found) + blockIdx.x / SLICES : in.rows;
    find(in);
  }
  INLINE void next(const Arguments& in) {
    start += CHUNK;
    if (start >= size) row += gridDim.x / SLICES, start = 0, find(in);
  }
  INLINE bool any() const { return size; }
  INLINE int token() const { return first + start; }
  INLINE int count() const { return min(size - start, CHUNK); }
  INLINE bool last() const { return start + CHUNK >= size; }

 private:
  int first, size;  // of the row's tokens

  INLINE void find(const Arguments& in) {
    while (row < in.rows && !in.counts[row]) row += gridDim.x / SLICES;
    size = row < in.rows ? in.counts[row] : 0, first = size ? in.firsts[row] : 0;
  }
};

// A thread of the loader takes one 16-byte chunk of each panel, in four lines. Those of no token become zeros.
INLINE void load_chunk(const Arguments& in, const Chunks& chunk, Shared& shared, int stage) {
  int column = threadIdx.x % 8 * 8, member = threadIdx.x % CHUNK, plane = threadIdx.x / CHUNK;
  UNROLL for (int line = threadIdx.x / 8, i = 0; i < 4; line += 16, ++i) {
    bool real = line < chunk.count();
    u64 token = chunk.token() + real * line, square = (token * HEADS + head()) * CHUNK + column;
    u32 to = address(shared.buffers[stage]) + chunk_offset<CHUNK>(line, threadIdx.x % 8);
    const unsigned short* channels = in.mixed + token * CHANNELS + column;
    UNROLL for (int panel = 0; panel < 2; ++panel) {
      const unsigned short* of_group = channels + head() / (HEADS / GROUPS) * KEY_DIM + 64 * panel;
      copy_or_zero(to + KEYS + panel * PANEL, of_group + KEYS_AT, real);
      copy_or_zero(to + QUERIES + panel * PANEL, of_group + QUERIES_AT, real);
    }
    copy_or_zero(to + VALUES, channels + VALUES_AT + first_value(), real);
    copy_or_zero(to + READS, in.reads + square, real);
    if (DELTA) copy_or_zero(to + SOLVED, in.solved + square, real);
  }
  // Past the last token, its decays repeat. They only multiply zeros there.
  copy_word(address((plane ? shared.onward : shared.kept)[stage] + member),
            in.decays + (u64)(2 * head() + plane) * in.tokens + chunk.token() + min(member, chunk.count() - 1));
  barrier_arrive_after_copies(address(shared.filled + stage));
}

INLINE void load_and_store(const Arguments& in, Chunks loaded, Shared& shared) {
  Chunks stored = loaded;
  for (int stage = 0; stage < STAGES && loaded.any(); ++stage, loaded.next(in)) load_chunk(in, loaded, shared, stage);
  for (u32 n = 0; stored.any(); ++n, stored.next(in)) {
    barrier_wait(address(shared.freed + n % STAGES), n / STAGES);
    UNROLL for (int line = threadIdx.x / 8, i = 0; i < 4; line += 16, ++i) {
      uint4* to = (uint4*)(in.out + (u64)(stored.token() + line) * (HEADS * VALUE_DIM) + first_value());
      const char* from = shared.buffers[n % STAGES] + VALUES + chunk_offset<CHUNK>(line, threadIdx.x % 8);
      if (line < stored.count()) to[threadIdx.x % 8] = *(const uint4*)from;
    }
    if (loaded.any()) load_chunk(in, loaded, shared, n % STAGES), loaded.next(in);
  }
}

// Pair i of a thread's sums has the two tokens of `of_tokens(...)[4 * (i / 2)]`.
INLINE const float2* of_tokens(const float* chunk) { return (const float2*)chunk + threadIdx.x % 4; }

INLINE void advance(const Arguments& in, Shared& shared, int stage, float (&state)[KEY_DIM / 2]) {
  u32 buffer = address(shared.buffers[stage]), lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32;
  u32 values_at = buffer + VALUES + chunk_offset<CHUNK>(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
  auto operand = [&](int at, int k) { return descriptor<CHUNK>(buffer) + (at + chunk_offset<CHUNK>(0, 2 * k)) / 16; };
  const float2 *kept = of_tokens(shared.kept[stage]), *onward = of_tokens(shared.onward[stage]);
  u32 before[KEY_DIM / 4], pairs[CHUNK / 4], faded[CHUNK / 4];
  float writes[CHUNK / 2], found[CHUNK / 2];

  UNROLL for (int i = 0; i < KEY_DIM / 4; ++i) PACK(OPERAND, before[i], state[2 * i], state[2 * i + 1]);
  begin_products();
  if (DELTA) {
    UNROLL for (int k = 0; k < KEY_DIM / 16; ++k)
      multiply_held<CHUNK, TRANSPOSED>(writes, before + 4 * k, operand(KEYS, k), k);
    commit_products();
  }
  UNROLL for (int k = 0; k < KEY_DIM / 16; ++k)
    multiply_held<CHUNK, TRANSPOSED>(found, before + 4 * k, operand(QUERIES, k), k);
  commit_products();
  UNROLL for (int k = 0; k < CHUNK / 16; ++k) load_transposed(pairs + 4 * k, values_at + k * 16 * 128);

  if (DELTA) {
    await_products<1>(writes);
    UNROLL for (int i = 0; i < CHUNK / 4; ++i) {
      float2 value, its = kept[i / 2 * 4];
      UNPACK(OPERAND, pairs[i], value.x, value.y);
      PACK(f16, pairs[i], value.x - its.x * writes[2 * i], value.y - its.y * writes[2 * i + 1]);
    }
    pin(writes);
    begin_products();
    UNROLL for (int k = 0; k < CHUNK / 16; ++k)
      multiply_halves<TRANSPOSED>(writes, pairs + 4 * k, operand(SOLVED, k), k);
    commit_products();
  } else {
    UNROLL for (int i = 0; i < CHUNK / 4; ++i) UNPACK(OPERAND, pairs[i], writes[2 * i], writes[2 * i + 1]);
  }
  await_products<DELTA>(found);
  float left = shared.kept[stage][CHUNK - 1];
  UNROLL for (float& each : state) each *= left;
  pin(state);
  float skip = DELTA ? 0 : in.skip[head()];
  UNROLL for (int i = 0; i < CHUNK / 2; ++i) {
    found[i] *= i % 2 ? kept[i / 4 * 4].y : kept[i / 4 * 4].x;
    if (!DELTA) found[i] += skip * writes[i];
  }
  pin(found);
  if (DELTA) {
    await_products<0>(writes);
    UNROLL for (int i = 0; i < CHUNK / 4; ++i) PACK(OPERAND, pairs[i], writes[2 * i], writes[2 * i + 1]);
  }
  begin_products();
  UNROLL for (int k = 0; k < CHUNK / 16; ++k)
    multiply_held<CHUNK, TRANSPOSED>(found, pairs + 4 * k, operand(READS, k), 1);
  commit_products();
  UNROLL for (int i = 0; i < CHUNK / 4; ++i)
    PACK(OPERAND, faded[i], writes[2 * i] * onward[i / 2 * 4].x, writes[2 * i + 1] * onward[i / 2 * 4].y);
  begin_products();
  UNROLL for (int k = 0; k < CHUNK / 16; ++k)
    multiply_held<KEY_DIM, PLAIN>(state, faded + 4 * k, operand(KEYS + 16 * k * 128, 0), 1);
  commit_products();

  await_products<1>(found);
  UNROLL for (int k = 0; k < CHUNK / 16; ++k) {
    u32 results[4];
    UNROLL for (int i = 0; i < 4; ++i) PACK(OPERAND, results[i], found[8 * k + 2 * i], found[8 * k + 2 * i + 1]);
    store_transposed(values_at + k * 16 * 128, results);
  }
  await_products<0>(state);
}

INLINE void compute(const Arguments& in, Chunks chunk, Shared& shared) {
  for (u32 n = 0; chunk.any();) {
    float state[KEY_DIM / 2];
    float2* stored[2];
    bool resumes = in.starts[chunk.row] > 0, last = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      int row = in.first_row + first_value() + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      u64 page = in.table[(u64)in.slots[chunk.row] * in.table_width + row / PAGE_ROWS];
      stored[half] = (float2*)(in.pool + page * PAGE_STRIDE + row % PAGE_ROWS * KEY_DIM) + threadIdx.x % 4;
    }
    UNROLL for (int i = 0; i < KEY_DIM / 4; ++i) {
      float2 pair = resumes ? __ldcg(stored[i % 2] + i / 2 * 4) : float2{};
      state[2 * i] = pair.x, state[2 * i + 1] = pair.y;
    }
    for (; !last; last = chunk.last(), chunk.next(in), ++n) {
      barrier_wait(address(shared.filled + n % STAGES), n / STAGES);
      advance(in, shared, n % STAGES, state);
      barrier_arrive(address(shared.freed + n % STAGES));
    }
    UNROLL for (int i = 0; i < KEY_DIM / 4; ++i) stored[i % 2][i / 2 * 4] = {state[2 * i], state[2 * i + 1]};
  }
}

extern "C" __global__ void __launch_bounds__(256, 1) across_chunks(const Arguments in) {
  extern __shared__ __align__(1024) Shared shared[];
  if (threadIdx.x < STAGES)
    barrier_init(address(shared->filled + threadIdx.x), 128), barrier_init(address(shared->freed + threadIdx.x), 128);
  Chunks chunks(in);
  __syncthreads();
  start_next_kernel();
  await_earlier_kernels();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == 0) load_and_store(in, chunks, *shared);
  else compute(in, chunks, *shared);
}
