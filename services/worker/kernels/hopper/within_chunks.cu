// The part of a recurrence that does not depend on the state, for keys of 128. `_within_chunks` in recurrent_chunks.py
// describes the results, and recurrence.py defines the names in capitals that are not defined here.
//
// A block of threads is one warpgroup. It takes one chunk, for some heads that share their queries and keys.

#include "instructions.cuh"

constexpr int CHUNK = 64, KEY_DIM = 128, PANEL = CHUNK * 128;

struct Arguments {
  const unsigned short *mixed, *projected;
  const int *tiles, *step_columns, *rate_columns;
  const float *log_decay, *step_bias;
  unsigned short *reads, *solved;
  float* decays;
  int tokens, stride;  // of `projected`
};

struct Shared {
  char panels[4][PANEL];  // the keys and the queries, and later the operands of the inverse
  char staged[PANEL];
  float logs[OWN_HEADS][CHUNK], rates[OWN_HEADS][CHUNK];  // `logs` of what is left of the state, in base 2
};

struct Chunk {
  int token, count, head;  // the first token, their number, and the block's first head
};

// A thread's pair i of a [CHUNK, CHUNK] product is in this row, and in this column and the next.
INLINE int row_of(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8; }
INLINE int column_of(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2; }

INLINE float as_float(unsigned short bits) {
  float value;
  asm("cvt.f32." NAME(OPERAND) " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// As `rate_and_log_decay` in recurrent_common.py. A warp takes a head, and a lane two tokens.
INLINE void find_decays(const Arguments& in, const Chunk& chunk, Shared& shared, int own) {
  int head = chunk.head + own, lane = threadIdx.x % 32;
  float rates[2], logs[2], speed = -1.4426950409f * __expf(in.log_decay[head]);
  UNROLL for (int i = 0; i < 2; ++i) {
    const unsigned short* inputs = in.projected + (u64)(chunk.token + min(2 * lane + i, chunk.count - 1)) * in.stride;
    float step = as_float(inputs[in.step_columns[head]]) + in.step_bias[head];
    rates[i] = step = fmaxf(step, 0) + log1pf(__expf(-fabsf(step)));
    if (DELTA) rates[i] = __fdividef(1, 1 + __expf(-as_float(inputs[in.rate_columns[head]])));
    logs[i] = speed * step;
    if (2 * lane + i >= chunk.count) rates[i] = logs[i] = 0;
  }
  float before = __shfl_up_sync(~0u, running_sum(logs[0] + logs[1]), 1) * (lane > 0);
  logs[1] += logs[0] += before;
  float last = __shfl_sync(~0u, logs[1], 31), *kept = in.decays + (u64)2 * head * in.tokens + chunk.token + 2 * lane;
  UNROLL for (int i = 0; i < 2; ++i) {
    shared.logs[own][2 * lane + i] = logs[i], shared.rates[own][2 * lane + i] = rates[i];
    if (2 * lane + i < chunk.count)
      kept[i] = exp2_fast(logs[i]), kept[in.tokens + i] = exp2_fast(last - logs[i]) * (DELTA ? 1 : rates[i]);
  }
}

// Pair i of a product, times what is left at each row's token of each column's write.
INLINE float2 faded(const float (&product)[32], int i, const float* logs) {
  float2 columns = *(const float2*)(logs + column_of(i));
  float row = logs[row_of(i)];
  return {column_of(i) <= row_of(i) ? product[2 * i] * exp2_fast(row - columns.x) : 0,
          column_of(i) < row_of(i) ? product[2 * i + 1] * exp2_fast(row - columns.y) : 0};
}

INLINE void store_panel(char* panel, const u32 (&pairs)[16]) {
  int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
  UNROLL for (int k = 0; k < 4; ++k)
    store_operand(address(panel) + chunk_offset<CHUNK>(row, 2 * k + threadIdx.x % 32 / 16), pairs + 4 * k);
}

// A warp's rows pass through shared memory, so that it writes them whole.
INLINE void write_out(unsigned short* to, const u32 (&pairs)[16], const Chunk& chunk, int own, Shared& shared) {
  store_panel(shared.staged, pairs);
  __syncwarp();
  UNROLL for (int i = 0; i < 4; ++i) {
    int row = threadIdx.x / 32 * 16 + 4 * i + threadIdx.x % 32 / 8;
    uint4* line = (uint4*)(to + ((u64)(chunk.token + row) * HEADS + chunk.head + own) * CHUNK);
    if (row < chunk.count) line[threadIdx.x % 8] = *(uint4*)(shared.staged + chunk_offset<CHUNK>(row, threadIdx.x % 8));
  }
  __syncwarp();
}

INLINE void multiply_panel(float (&sums)[32], const u32 (&pairs)[16], const char* panel, int adds) {
  pin(sums);
  begin_products();
  UNROLL for (int k = 0; k < 4; ++k)
    multiply_halves<PLAIN>(sums, pairs + 4 * k, descriptor<CHUNK>(address(panel) + 16 * k * 128), adds | k);
  commit_products();
  await_products<0>(sums);
}

// As `_invert` in recurrent_chunks.py.
INLINE void solve(const Arguments& in, const Chunk& chunk, Shared& shared, int own, const float (&overlaps)[32]) {
  u32 lower[16], known[16], other[16];
  float inverse[32], half[32] = {};
  UNROLL for (int i = 0; i < 16; ++i) {
    float2 pair = faded(overlaps, i, shared.logs[own]);
    float rate = shared.rates[own][row_of(i)];
    int below = row_of(i) - column_of(i);
    PACK(f16, lower[i], pair.x * rate, pair.y * rate);  // no level takes the diagonal
    inverse[2 * i] = below == 1 ? -pair.x * rate : below == 0, inverse[2 * i + 1] = below == 1;
  }
  _Pragma("unroll 1") for (int level = 1; level < 6; ++level) {
    auto panels = shared.panels + (own + level) % 2 * 2;  // in turns, since other warps may still read the last two
    UNROLL for (int i = 0; i < 16; ++i) {
      PACK(f16, known[i], inverse[2 * i], inverse[2 * i + 1]);
      other[i] = (row_of(i) ^ column_of(i)) >> level == 1 ? lower[i] : 0;
    }
    store_panel(panels[0], other), store_panel(panels[1], known);
    fence_for_tensor_cores();
    __syncthreads();
    multiply_panel(half, known, panels[0], 0);
    UNROLL for (int i = 0; i < 16; ++i) PACK(f16, other[i], -half[2 * i], -half[2 * i + 1]);
    multiply_panel(inverse, other, panels[1], 1);
  }
  UNROLL for (int i = 0; i < 16; ++i) {
    float2 rates = *(const float2*)(shared.rates[own] + column_of(i));
    PACK(f16, known[i], inverse[2 * i] * rates.x, inverse[2 * i + 1] * rates.y);
  }
  write_out(in.solved, known, chunk, own, shared);
}

extern "C" __global__ void __launch_bounds__(128, 3) within_chunks(const Arguments in) {
  extern __shared__ __align__(1024) Shared memory[];
  Shared& shared = *memory;
  int half_tile = blockIdx.x / (HEADS / OWN_HEADS), skipped = half_tile % 2 * CHUNK;
  const int* tile = in.tiles + half_tile / 2 * 2;
  Chunk chunk{tile[0] + skipped, min(tile[1] - skipped, CHUNK), (int)blockIdx.x % (HEADS / OWN_HEADS) * OWN_HEADS};
  start_next_kernel();
  await_earlier_kernels();
  if (chunk.count <= 0) return;
  UNROLL for (int i = 0; i < 4; ++i) UNROLL for (int panel = 0; panel < 4; ++panel) {
    int line = 16 * i + threadIdx.x / 8, real = line < chunk.count;
    int channel = (panel < 2 ? KEYS_AT : QUERIES_AT) + chunk.head / (HEADS / GROUPS) * KEY_DIM + panel % 2 * 64;
    copy_or_zero(address(shared.panels[panel]) + chunk_offset<CHUNK>(line, threadIdx.x % 8),
                 in.mixed + (u64)(chunk.token + real * line) * CHANNELS + channel + threadIdx.x % 8 * 8, real);
  }
  for (int own = threadIdx.x / 32; own < OWN_HEADS; own += 4) find_decays(in, chunk, shared, own);
  await_copies();
  fence_for_tensor_cores();
  __syncthreads();

  float scores[32], overlaps[32];
  begin_products();
  UNROLL for (int k = 0; k < KEY_DIM / 16; ++k) {
    u64 keys = descriptor<CHUNK>(address(shared.panels) + chunk_offset<CHUNK>(0, 2 * k));
    multiply_shared<CHUNK, TRANSPOSED>(scores, keys + 2 * PANEL / 16, keys, k);
    if (DELTA) multiply_shared<CHUNK, TRANSPOSED>(overlaps, keys, keys, k);
  }
  commit_products();
  await_products<0>(scores);
  if (DELTA) pin(overlaps);
  _Pragma("unroll 1") for (int own = 0; own < OWN_HEADS; ++own) {
    u32 pairs[16];
    UNROLL for (int i = 0; i < 16; ++i) {
      float2 pair = faded(scores, i, shared.logs[own]);
      float2 rates = DELTA ? float2{1, 1} : *(const float2*)(shared.rates[own] + column_of(i));
      PACK(OPERAND, pairs[i], pair.x * rates.x, pair.y * rates.y);
    }
    write_out(in.reads, pairs, chunk, own, shared);
  }
  if (!DELTA) return;
  __syncthreads();
  _Pragma("unroll 1") for (int own = 0; own < OWN_HEADS; ++own) solve(in, chunk, shared, own, overlaps);
}
