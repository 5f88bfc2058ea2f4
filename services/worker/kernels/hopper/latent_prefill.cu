// Causal prefill of MLA in its absorbed form (see mla_ref.py), for latents of 512 and rotary keys of 64.
// mla.py defines the names in capitals that are not defined here.
//
// A block of threads takes 64 (token, head) pairs of a tile. Their sums fill the registers of two warpgroups, which
// also copy the latents to three buffers in shared memory. A third warpgroup holds the queries and computes the
// weights, which it writes over the block's rotary keys.

#include "softmax.cuh"

constexpr int RANK = 512, ROPE = 64, QUERIES = 64, KEYS = 64;
constexpr int PANEL = KEYS * 128, ROPE_AT = RANK / 64 * PANEL, BUFFER_BYTES = ROPE_AT + PANEL;

struct Arguments {
  const unsigned short *absorbed, *rotary;
  const unsigned short* pool;  // at this layer in page 0
  unsigned short* out;
  const int *tiles, *positions, *slots, *table;
  int token_stride, head_stride, table_width;  // the strides are those of `absorbed`
  float scale;                                 // of the scores, for a softmax in base 2
};

struct Shared {
  char buffers[3][BUFFER_BYTES];  // the last starts with the absorbed queries
  char rotary[PANEL];
  char unheld[QUERIES * 32];  // the absorbed queries' last 16 dims, for which there are no registers
  float rescale[3][QUERIES];
  u64 loaded[3], weighed[3];  // barriers

  // One over the sum of each query's weights. They replace the rotary queries after the last block.
  INLINE float* shares() { return (float*)rotary; }
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Work {
  int token, skipped, pairs;  // the tile's first token, its pairs before this block's, and all its pairs
  int start, stop;            // the positions of the tile's first query, and after this block's last

  INLINE int blocks() const { return ceil_div(stop, KEYS); }
};

// The 256 threads that sum also load. Each takes one chunk of every panel, in two rows.

INLINE void load_queries(const Arguments& in, const Work& work, Shared& shared) {
  UNROLL for (int row = threadIdx.x / 8; row < QUERIES; row += 32) {
    int pair = min(work.skipped + row, work.pairs - 1), chunk = threadIdx.x % 8;
    u64 token = work.token + pair / HEADS, head = pair % HEADS;
    const unsigned short* absorbed = in.absorbed + token * in.token_stride + head * in.head_stride + 8 * chunk;
    const unsigned short* rotary = in.rotary + token * ROTARY_STRIDE + head * ROTARY_HEAD_STRIDE + 8 * chunk;
    u32 offset = chunk_offset<QUERIES>(row, chunk);
    UNROLL for (int panel = 0; panel < RANK / 64; ++panel)
      copy_or_zero(address(shared.buffers[2]) + offset + panel * PANEL, absorbed + 64 * panel, true);
    copy_or_zero(address(shared.rotary) + offset, rotary, true);
    if (chunk >= 6) copy_or_zero(address(shared.unheld) + narrow_offset(row, chunk - 6), absorbed + RANK - 64, true);
  }
}

INLINE void load_block(const Arguments& in, const Work& work, const int* table, Shared& shared, int block) {
  if (block >= work.blocks()) return;
  u32 to = address(shared.buffers[block % 3]) + chunk_offset<KEYS>(threadIdx.x / 8, threadIdx.x % 8);
  UNROLL for (int half = 0; half < 2; ++half) {
    // Later positions become zeros: stale bytes may be NaN, which a weight of 0 would not hide.
    u32 at = block * KEYS + threadIdx.x / 8 + 32 * half, page = table[min(at, work.stop - 1) / PAGE];
    const unsigned short* from = in.pool + (u64)page * PAGE_STRIDE + (at % PAGE * (RANK + ROPE) + threadIdx.x % 8 * 8);
    UNROLL for (int panel = 0; panel <= RANK / 64; ++panel)
      copy_or_zero(to + half * PANEL / 2 + panel * PANEL, from + 64 * panel, at < work.stop);
  }
  barrier_arrive_after_copies(address(shared.loaded + block % 3));
}

INLINE void weigh(const Arguments& in, const Work& work, Shared& shared) {
  int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
  int row = first_row + lane / 4, column = lane % 4 * 2;
  constexpr int HELD = RANK / 16 - 1;
  u32 queries[4 * HELD];
  Softmax<KEYS> softmax;
  barrier_wait(address(shared.loaded), 0);
  UNROLL for (int k = 0; k < HELD; ++k)
    load_operand(queries + 4 * k,
                 address(shared.buffers[2]) + chunk_offset<QUERIES>(first_row + lane % 16, 2 * k + lane / 16));
  for (int block = 0; block < work.blocks(); ++block) {
    int n = block % 3, at = block * KEYS;
    u32 buffer = address(shared.buffers[n]);
    u64 keys = descriptor<KEYS>(buffer), rotary = descriptor<QUERIES>(address(shared.rotary));
    float scores[KEYS / 2];
    barrier_wait(address(shared.loaded + n), block / 3);
    begin_products();
    UNROLL for (int k = 0; k < HELD; ++k)
      multiply_held<KEYS, TRANSPOSED>(scores, queries + 4 * k, keys + chunk_offset<KEYS>(0, 2 * k) / 16, k);
    u64 unheld = narrow_descriptor(address(shared.unheld));
    multiply_shared<KEYS, TRANSPOSED>(scores, unheld, keys + chunk_offset<KEYS>(0, 2 * HELD) / 16, 1);
    UNROLL for (int k = 0; k < ROPE / 16; ++k)
      multiply_shared<KEYS, TRANSPOSED>(scores, rotary + 2 * k, keys + ROPE_AT / 16 + 2 * k, 1);
    commit_products();
    await_products<0>(scores);
    if (at + KEYS > work.start + work.skipped / HEADS + 1) UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      int own = work.start + (work.skipped + row + i / 2 % 2 * 8) / HEADS;
      if (i / 4 * 8 + i % 2 > own - at - column) scores[i] = MINUS_INFINITY;
    }
    softmax.weigh(scores, in.scale);
    sync_threads<1, 128>();  // all four warps have read the rotary keys
    UNROLL for (int i = 0; i < KEYS / 4; ++i) {
      u32 pair;
      PACK(OPERAND, pair, scores[2 * i], scores[2 * i + 1]);
      *(u32*)(shared.buffers[n] + ROPE_AT + chunk_offset<QUERIES>(row + i % 2 * 8, i / 2) + 2 * column) = pair;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      shared.rescale[n][row + 8 * half] = softmax.rescale[half];
      if (at + KEYS >= work.stop) shared.shares()[row + 8 * half] = __fdividef(1, quad_sum(softmax.total[half]));
    }
    fence_for_tensor_cores();
    barrier_arrive(address(shared.weighed + n));
  }
}

INLINE void sum(const Arguments& in, const Work& work, Shared& shared) {
  constexpr int OWN = RANK / 2;  // dims of a warpgroup
  int group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
  int row = first_row + lane / 4, own_at = group * ROPE_AT / 2;
  const int* table = in.table + (u64)in.slots[work.token] * in.table_width;
  load_queries(in, work, shared);
  for (int block = 0; block < 2; ++block) load_block(in, work, table, shared, block);
  barrier_wait(address(shared.weighed), 0);  // by now the queries have left their buffer
  load_block(in, work, table, shared, 2);
  float sums[OWN / 2] = {};
  for (int block = 0; block < work.blocks(); ++block) {
    int n = block % 3;
    barrier_wait(address(shared.weighed + n), block / 3);
    float rescale[] = {shared.rescale[n][row], shared.rescale[n][row + 8]};
    if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1))
      UNROLL for (int i = 0; i < OWN / 2; ++i) sums[i] *= rescale[i / 2 % 2];
    u64 weights = descriptor<QUERIES>(address(shared.buffers[n]) + ROPE_AT);
    u64 latents = descriptor<KEYS>(address(shared.buffers[n]) + own_at);
    pin(sums);
    begin_products();
    UNROLL for (int k = 0; k < KEYS / 16; ++k) UNROLL for (int dim = 0; dim < OWN; dim += 128)
      multiply_shared<128, PLAIN>(sums + dim / 2, weights + 2 * k,
                                  latents + chunk_offset<KEYS>(16 * k, dim / 8) / 16, 1);
    commit_products();
    await_products<0>(sums);
    sync_threads<2, 256>();
    load_block(in, work, table, shared, block + 3);
  }

  // A warp's results pass through shared memory, so that it writes whole rows.
  char* staged = shared.buffers[0] + own_at;
  UNROLL for (int i = 0; i < OWN / 4; ++i) {
    float share = shared.shares()[row + i % 2 * 8];
    u32* pair = (u32*)(staged + chunk_offset<QUERIES>(row + i % 2 * 8, i / 2)) + lane % 4;
    PACK(OPERAND, *pair, sums[2 * i] * share, sums[2 * i + 1] * share);
  }
  __syncwarp();
  uint4* out = (uint4*)(in.out + ((u64)work.token * HEADS + work.skipped) * RANK + group * OWN) + lane;
  UNROLL for (int each = first_row; each < first_row + 16; ++each)
    if (work.skipped + each < work.pairs) out[each * RANK / 8] = *(uint4*)(staged + chunk_offset<QUERIES>(each, lane));
}

extern "C" __global__ void __launch_bounds__(384, 1) latent_prefill(const Arguments in) {
  extern __shared__ __align__(1024) Shared shared[];
  constexpr int PER_TILE = 128 * HEADS / QUERIES;
  int tile = blockIdx.x / PER_TILE, count = in.tiles[2 * tile + 1];
  Work work{in.tiles[2 * tile], (int)(blockIdx.x % PER_TILE * QUERIES), count * HEADS};
  work.start = in.positions[work.token];
  work.stop = work.start + min((work.skipped + QUERIES - 1) / HEADS + 1, count);
  if (threadIdx.x == 0) for (int n = 0; n < 3; ++n)
    barrier_init(address(shared->loaded + n), 256), barrier_init(address(shared->weighed + n), 128);
  __syncthreads();
  start_next_kernel();
  await_earlier_kernels();
  if (work.skipped >= work.pairs) return;
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == 2) {
    take_registers<184>();
    weigh(in, work, *shared);
  } else {
    give_up_registers<160>();
    sum(in, work, *shared);
  }
}
