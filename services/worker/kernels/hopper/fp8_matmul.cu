// The matmul of FP8 weights and inputs, for a dense layer or for the experts of a mixture. fp8.py defines the names
// in capitals that are not defined here.
//
// The kernel is persistent: a block takes tiles in turn, each of ROWS rows of a weight and up to TOKENS tokens. Its
// first warpgroup is the producer. It finds the tiles, and copies them to a ring of stages, 128 inputs at a time.
// Each other warpgroup is a consumer, and multiplies 64 rows. It scales the products of every stage and adds them up
// in float32, which the tensor cores would not do for FP8.
//
// A tile ends with an extra stage for the epilogue. That one has no inputs: its notes hold the tokens' scales and
// output rows, and the consumers transpose the outputs in its buffer.

#include "epilogue.cuh"
#include "expert_tiles.cuh"

constexpr int THREADS = 128 + 2 * ROWS, HALF = ROWS / 2;
constexpr int AT_ONCE = TOKENS < 128 ? TOKENS : 128;  // tokens of one instruction
constexpr int BAND = 2048 / TOKENS;  // a dense layer's tiles of tokens that go through the weight together
constexpr bool SHARES_REGISTERS = ROWS == 128 && TOKENS >= 128;  // the multiplying warps need more than 168
constexpr int BATCH = ROWS == 64 && TOKENS <= 32 ? 4 : 1;  // small stages share one wait for the tensor cores

struct Arguments {
  TensorMap weight, x_map;  // in boxes of HALF rows, and for a dense layer, of TOKENS tokens
  const uint4* x;
  const float *token_scales, *scales;
  const unsigned short* bias;  // of a dense layer, or null
  unsigned short* out;
  const int *counts, *pairs;  // as in `Routes`, or null for a dense layer
  int experts, pairs_per_row;  // of x
  int tokens, outputs, inputs;
  int groups;  // the scales of a row: one, or one for every 128 inputs
  Epilogue epilogue;
  float scale;  // of what is ADDED

  INLINE bool gated() const { return epilogue >= SILU; }
  INLINE int steps() const { return ceil_div(inputs, 128); }
  INLINE int width() const { return gated() ? HALF : ROWS; }    // a tile's outputs
  INLINE int apart() const { return gated() ? outputs : HALF; }  // the rows from a tile's first half to its second
  INLINE int rows() const { return outputs * (1 + gated()); }    // of one expert
};

struct Shared {
  struct { char x[TOKENS * 128], weights[ROWS * 128]; } buffers[STAGES];
  struct Notes {
    union {
      float scales[ROWS];
      struct { float token_scales[TOKENS]; int out_rows[TOKENS]; } end;
    };
    int tokens, output;  // of the tile. No tokens means that the block is done.
    u64 filled, freed;   // barriers
  } notes[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A place in the ring.
struct Cursor {
  Shared& shared;
  int stage = 0, round = 0;

  INLINE void advance() { if (++stage == STAGES) stage = 0, ++round; }
  INLINE Shared::Notes& notes() const { return shared.notes[stage]; }
  INLINE u32 x() const { return address(shared.buffers[stage].x); }
  INLINE u32 weights() const { return address(shared.buffers[stage].weights); }
  INLINE u32 filled() const { return address(&notes().filled); }
  INLINE void await_filled() const { barrier_wait(filled(), round); }
  INLINE void await_freed() const { barrier_wait(address(&notes().freed), round - 1); }
  INLINE void free() const { if (threadIdx.x % 32 == 0) barrier_arrive(address(&notes().freed)); }
};

struct Tile {
  int output, first_row;  // its first output, and the row of the weight that gives it
  int token, tokens;      // for an expert, these are places in `pairs`. Past the last tile there are none.

  INLINE Tile(const Arguments& in, ExpertTiles<TOKENS>& experts, u32 number) {
    u32 across = ceil_div(in.outputs, in.width());
    if (in.counts) {
      ExpertTile own = experts.find(in.counts, in.experts, number / across);
      output = number % across * in.width(), first_row = own.expert * in.rows() + output;
      token = own.expert * in.tokens + own.first, tokens = own.pairs;
    } else {
      u32 down = ceil_div(in.tokens, TOKENS), band = number / (BAND * across) * BAND, within = number - band * across;
      u32 height = max(1, min((int)(down - band), BAND));
      first_row = output = within / height * in.width(), token = (band + within % height) * TOKENS;
      tokens = number < down * across ? min(in.tokens - token, TOKENS) : 0;
    }
    first_row = __shfl_sync(~0u, first_row, 0), token = __shfl_sync(~0u, token, 0);  // into uniform registers
  }

  // Past the last token, the last is read again.
  INLINE int out_row(const Arguments& in, int own) const {
    own = token + min(own, tokens - 1);
    return in.counts ? __ldcg(in.pairs + own) : own;
  }
};

// One warp would need longer to start a stage's copies than they take, so the warps call this in turns. Its first
// lane makes the 129th arrival at the stage's barrier, beside one from each thread of the first warpgroup.
INLINE void load_weights(const Arguments& in, const Tile& tile, const Cursor& at, int step) {
  int lane = threadIdx.x % 32;
  if (lane == 0) {
    u64 policy = (in.counts ? TOKENS < 128 : in.tokens <= TOKENS) ? evict_first() : evict_normally();
    at.notes().tokens = tile.tokens;
    barrier_expect(at.filled(), 128 * (in.counts ? ROWS : ROWS + TOKENS));
    UNROLL for (int half = 0; half < 2; ++half)
      copy_box(at.weights() + half * HALF * 128, in.weight, tile.first_row + half * in.apart(), 64 * step,
               at.filled(), policy);
  }
  const float* scales = in.scales + min(step, in.groups - 1);
  UNROLL for (int first = 0; first < ROWS; first += 32) {
    u32 row = min(tile.first_row + first % HALF + first / HALF * in.apart() + lane, in.experts * in.rows() - 1);
    copy_word(address(at.notes().scales + first + lane), scales + row * in.groups);
  }
}

// Each thread of the first warpgroup arrives at a stage that has no inputs.
INLINE void announce(Cursor& at, int tokens, int output) {
  if (threadIdx.x == 0) at.notes().tokens = tokens, at.notes().output = output, barrier_arrive(at.filled());
  barrier_expect_copies(at.filled()), barrier_arrive(at.filled());
  at.advance();
}

// The weights of the first `early` steps are fetched before the kernel ahead has ended.
INLINE void load_tile(const Arguments& in, const Tile& tile, Cursor& at, int early) {
  constexpr int EACH = (TOKENS + 127) / 128;
  int thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), chunk = thread % 8, out_rows[EACH];
  ROLLED for (int step = warp; step < early; step += 4) load_weights(in, tile, Cursor{at.shared, step}, step);
  await_earlier_kernels();
  float share = __frcp_rn(in.pairs_per_row);  // a division of integers takes 20 instructions
  auto x_row = [&](int out_row) { return in.counts ? (u32)((out_row + 0.5f) * share) : out_row; };
  u32 rows[TOKENS / 16];
  UNROLL for (int i = 0; i < EACH; ++i) out_rows[i] = tile.out_row(in, 128 * i + thread);
  UNROLL for (int i = 0; i < TOKENS / 16; ++i) rows[i] = tile.out_row(in, 16 * i + thread / 8);
  UNROLL for (u32& each : rows) each = x_row(each) * (in.inputs / 16);
  pin(rows);
  ROLLED for (int step = 0; step < in.steps(); ++step, at.advance()) {
    at.await_freed();
    if (step % 4 == warp) {
      if (step >= early) load_weights(in, tile, at, step);
      if (!in.counts && thread % 32 == 0)
        copy_box(at.x(), in.x_map, tile.token, 64 * step, at.filled(), evict_normally());
    }
    if (in.counts) {
      u32 from = 8 * step + chunk, to = at.x() + chunk_offset<TOKENS>(thread / 8, chunk);
      bool real = from < in.inputs / 16;
      UNROLL for (int i = 0; i < TOKENS / 16; ++i) {
        if (i && i % 2 == 0 && 16 * i >= tile.tokens) break;
        copy_or_zero(to + 2048 * i, in.x + (rows[i] + real * from), real);
      }
    }
    barrier_arrive_after_copies(at.filled());
  }
  at.await_freed();
  UNROLL for (int i = 0, own = thread; i < EACH; ++i, own += 128)
    if (own < TOKENS) {
      at.notes().end.out_rows[own] = out_rows[i];
      copy_word(address(at.notes().end.token_scales + own), in.token_scales + x_row(out_rows[i]));
    }
  announce(at, tile.tokens, tile.output);
}

INLINE void load(const Arguments& in, Cursor at) {
  if (threadIdx.x == 0) prefetch_map(in.weight);
  if (in.counts) await_earlier_kernels();
  ExpertTiles<TOKENS> experts;
  int early = min(in.counts ? 4 : STAGES, in.steps());
  ROLLED for (u32 number = blockIdx.x;; number += gridDim.x, early = 0) {
    Tile tile(in, experts, number);
    if (!tile.tokens) break;
    load_tile(in, tile, at, early);
  }
  at.await_freed();
  announce(at, 0, 0);
}

// A warp has two runs of eight rows of a tile. Gated, they are from its two halves, so a thread has a gate and its up.
INLINE int tile_row(const Arguments& in, int run) {
  int warp = threadIdx.x / 32 - 4;
  return in.gated() ? 8 * warp + HALF * run : 16 * warp + 8 * run;
}

// Past the tile's last token, a warpgroup multiplies whatever lies there, and nothing reads those sums.
// `places` are where this thread finds its weights and its first scale.
template <int STEPS>
INLINE void multiply_steps(const Arguments& in, Cursor& at, int tokens, u32 (&places)[2], float (&sums)[TOKENS / 2]) {
  Cursor ahead = at;
  u32 a[STEPS][16];
  u64 x[STEPS];
  float scales[STEPS][2], d[STEPS][AT_ONCE / 2];
  UNROLL for (int step = 0; step < STEPS; ++step, ahead.advance()) {
    ahead.await_filled();
    UNROLL for (int k = 0; k < 4; ++k) load_operand(a[step] + 4 * k, ahead.weights() + (places[0] ^ 32 * k));
    UNROLL for (int run = 0; run < 2; ++run)
      scales[step][run] = ahead.notes().scales[places[1] + run * (in.gated() ? HALF : 8)];
    x[step] = descriptor<TOKENS>(ahead.x());
  }
  UNROLL for (int token = 0; token < TOKENS; token += AT_ONCE) {
    if (token && token >= tokens) break;
    begin_products();
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int step = 0; step < STEPS; ++step)
        multiply_fp8(d[step], a[step] + 4 * k, x[step] + 8 * token + 2 * k, k);
    commit_products();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      await_products<0>(d[step]);
      UNROLL for (int i = 0; i < AT_ONCE / 2; ++i)
        sums[token / 2 + i] = fmaf(d[step][i], scales[step][i / 2 % 2], sums[token / 2 + i]);
    }
    pin(sums);
  }
  UNROLL for (int step = 0; step < STEPS; ++step) at.free(), at.advance();
}

// A warpgroup stages 128 bytes for each token, of which a gate leaves the first half.
INLINE void finish(const Arguments& in, const Cursor& at, const float (&sums)[TOKENS / 2]) {
  const Shared::Notes& notes = at.notes();
  int group = threadIdx.x / 128 - 1;
  auto sync_warpgroup = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory"); };
  auto bias = [&](int row) { return in.bias && row < in.rows() ? in.bias[row] : 0u; };
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, tokens = notes.tokens, shift = in.gated() ? 2 : 3;
  int row = notes.output + tile_row(in, 0) + lane / 4, run = lane / 8 % 2;
  char* staged = at.shared.buffers[at.stage].x + group * AT_ONCE * 128;
  u32 own = chunk_offset<AT_ONCE>(lane / 16 * 8 + lane % 8, in.gated() ? warp + 4 * run : 2 * warp + run);
  float biases[2];
  UNPACK(OPERAND, bias(row) | bias(row + (in.gated() ? in.outputs : 8)) << 16, biases[0], biases[1]);
  UNROLL for (int start = 0; start < TOKENS; start += AT_ONCE) {
    if (start >= tokens) break;
    if (start) sync_warpgroup();
    UNROLL for (int token = 0; token < AT_ONCE; token += 16) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 2; ++i) {
        float2 scales = ((const float2*)(notes.end.token_scales + start + token + 8 * i))[lane % 4];
        float x[4];
        UNROLL for (int j = 0; j < 4; ++j)
          x[j] = fmaf(sums[(start + token) / 2 + 4 * i + j], j % 2 ? scales.y : scales.x, biases[j / 2]) * in.scale;
        if (in.gated()) UNROLL for (int j = 0; j < 2; ++j) x[j] = gated(x[j], x[2 + j], in.epilogue == GELU);
        PACK(OPERAND, pairs[2 * i], x[0], x[1]);
        PACK(OPERAND, pairs[2 * i + 1], x[2], x[3]);
      }
      store_transposed(address(staged) + 128 * token + own, pairs);
    }
    sync_warpgroup();
    int chunk = lane & (1 << shift) - 1, output = notes.output + 8 * ((group << shift) + chunk);
    int end = output < in.outputs ? min(tokens - start, AT_ONCE) : 0;
    _Pragma("unroll 4") for (int token = threadIdx.x % 128 >> shift; token < end; token += 128 >> shift) {
      uint4 eight = *(const uint4*)(staged + chunk_offset<AT_ONCE>(token, chunk));
      unsigned short* to = in.out + (u64)notes.end.out_rows[start + token] * in.outputs + output;
      if (in.epilogue == ADDED) add_in_memory(to, eight);
      else *(uint4*)to = eight;
    }
    __syncwarp();
  }
  fence_for_tensor_cores();  // the copy engine writes this buffer next
  __syncwarp();
}

INLINE void multiply(const Arguments& in, Cursor at) {
  u32 lane = threadIdx.x % 32;
  u32 places[] = {chunk_offset<ROWS>(tile_row(in, lane / 8 % 2) + lane % 8, lane / 16), tile_row(in, 0) + lane / 4};
  for (pin(places);; at.free(), at.advance()) {
    at.await_filled();
    int tokens = __shfl_sync(~0u, at.notes().tokens, 0), left = in.steps();
    if (!tokens) return;
    float sums[TOKENS / 2] = {};
    ROLLED for (; left >= BATCH; left -= BATCH) multiply_steps<BATCH>(in, at, tokens, places, sums);
    if (BATCH > 1) ROLLED for (; left; --left) multiply_steps<1>(in, at, tokens, places, sums);
    at.await_filled();
    finish(in, at, sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) fp8_matmul(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *(Shared*)bytes;
  start_next_kernel();
  if (threadIdx.x < STAGES) {
    barrier_init(address(&shared.notes[threadIdx.x].filled), 129);
    barrier_init(address(&shared.notes[threadIdx.x].freed), ROWS / 16);
    fence_for_tensor_cores();
  }
  __syncthreads();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0)) {
    if constexpr (SHARES_REGISTERS) take_registers<224>();
    multiply(in, Cursor{shared});
  } else {
    if constexpr (SHARES_REGISTERS) give_up_registers<56>();
    load(in, Cursor{shared});
  }
}
