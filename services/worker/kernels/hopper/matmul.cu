// The matmul for up to TOKENS tokens, whose time is that of reading the weight. matmul.py defines the names in
// capitals that are not defined here.
//
// A block of threads takes some rows of the weight. One thread copies them and the tokens to a ring of buffers, and
// has the weight's first columns there before the kernel ahead has ended. Each warpgroup after the first multiplies
// 64 rows. Two blocks may share a tile, with half of the inputs each, and then read each other's sums.

#include "epilogue.cuh"

struct Arguments {
  TensorMap weight, x;  // whose boxes have 64 inputs, of `width()` rows and of all tokens
  unsigned short* out;
  const unsigned short* bias;  // or null
  int tokens, outputs, inputs;
  int rows, splits, stages;  // of a tile. Gated, half of its rows are gates, and the others their ups.
  Epilogue epilogue;
  float scale;  // of what is ADDED

  INLINE bool gated() const { return epilogue >= SILU; }
  INLINE int width() const { return gated() ? rows / 2 : rows; }
  INLINE int groups() const { return ceil_div(rows, 64); }
  INLINE int stage_bytes() const { return (rows + TOKENS) * 128; }
  INLINE int pitch() const { return 64 * groups() + 4; }  // floats from one token's sums to the next's
};

struct Block {
  u32 buffers, barriers;
  int split, output;  // which of the tile's blocks this is, and the tile's first output
  int first, steps;   // of 64 inputs

  INLINE Block(const Arguments& in, u32 shared) : buffers(shared + 1024), barriers(shared) {
    int all = ceil_div(in.inputs, 64);
    split = blockIdx.x % in.splits, output = blockIdx.x / in.splits * in.width();
    first = all * split / in.splits, steps = all * (split + 1) / in.splits - first;
  }
  INLINE u32 filled(int stage) const { return barriers + 16 * stage; }
  INLINE u32 freed(int stage) const { return filled(stage) + 8; }
};

// One thread runs this.
INLINE void load(const Arguments& in, const Block& block) {
  auto load_weights = [&](int step, int stage) {
    u32 to = block.buffers + stage * in.stage_bytes(), filled = block.filled(stage);
    int input = 64 * (block.first + step);
    barrier_expect(filled, (in.rows + in.tokens) * 128);
    copy_box(to, in.weight, block.output, input, filled, evict_first());
    if (in.gated()) copy_box(to + in.rows * 64, in.weight, in.outputs + block.output, input, filled, evict_first());
  };
  for (int step = 0; step < min(in.stages, block.steps); ++step) load_weights(step, step);
  prefetch_map(in.x);
  await_earlier_kernels();
  for (int step = 0, stage = 0, round = 0; step < block.steps; ++step) {
    if (round) barrier_wait(block.freed(stage), round - 1), load_weights(step, stage);
    u32 to = block.buffers + stage * in.stage_bytes() + in.rows * 128;
    copy_box(to, in.x, 0, 64 * (block.first + step), block.filled(stage), evict_normally());
    if (++stage == in.stages) stage = 0, ++round;
  }
}

// Adds to `d`, as `multiply_shared` does.
INLINE void multiply_tokens(float (&d)[TOKENS / 2], u64 a, u64 b) {
#if TOKENS == 16
  asm volatile(WGMMA(16, "1") " {" FIRST8 "}, %8, %9, adds, 1, 1, 0, 0; }" : SUMS8(0) : "l"(a), "l"(b));
#elif TOKENS == 32
  asm volatile(WGMMA(32, "1") " {" FIRST16 "}, %16, %17, adds, 1, 1, 0, 0; }" : SUMS8(0), SUMS8(8) : "l"(a), "l"(b));
#else
  asm volatile(WGMMA(48, "1") " {" FIRST24 "}, %24, %25, adds, 1, 1, 0, 0; }"
               : SUMS8(0), SUMS8(8), SUMS8(16) : "l"(a), "l"(b));
#endif
}

// Past the tile's last row or token, a warpgroup multiplies whatever lies there, and nothing reads those sums.
INLINE void multiply(const Arguments& in, const Block& block, int group, float* staged) {
  float d[TOKENS / 2] = {};
  for (int step = 0, stage = 0, round = 0, before = 0; step < block.steps; ++step) {
    u32 buffer = block.buffers + stage * in.stage_bytes();
    u64 weights = descriptor<64>(buffer + group * 64 * 128), x = descriptor<TOKENS>(buffer + in.rows * 128);
    barrier_wait(block.filled(stage), round);
    pin(d);
    begin_products();
    UNROLL for (int k = 0; k < 4; ++k) multiply_tokens(d, weights + 2 * k, x + 2 * k);
    commit_products();
    await_products<1>(d);
    if (step && threadIdx.x % 32 == 0) barrier_arrive(block.freed(before));
    before = stage;
    if (++stage == in.stages) stage = 0, ++round;
  }
  await_products<0>(d);
  asm volatile("bar.sync 1, %0;" ::"r"(128 * in.groups()) : "memory");  // no warpgroup reads the buffers any more
  int lane = threadIdx.x % 32, pitch = in.pitch();
  float* own = staged + lane % 4 * 2 * pitch + (threadIdx.x / 32 - 4) * 16 + lane / 4;
  UNROLL for (int i = 0; i < TOKENS / 2; ++i) own[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = d[i];
}

// The tile's blocks take the tokens in turns, and a thread four outputs of some of those.
template <int SPLITS, int HALVES>
INLINE void finish(const Arguments& in, const Block& block, const float* staged) {
  int across = in.width() / 4, at_once = blockDim.x / across;
  int row = threadIdx.x % across * 4, output = block.output + row;
  if (threadIdx.x >= at_once * across || output >= in.outputs) return;
  for (int token = threadIdx.x / across * SPLITS + block.split; token < in.tokens; token += at_once * SPLITS) {
    float4 sums[HALVES];
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const float* own = staged + token * in.pitch() + half * in.width() + row;
      sums[half] = *(const float4*)own;
      if (SPLITS > 1) sums[half] = sums[half] + load_from_block(address(own), 1 - block.split);
      sums[half] = sums[half] + bias_at(in.bias, half * in.outputs + output);
    }
    store_four(in.out + (u64)token * in.outputs + output, sums, in.epilogue, in.scale);
  }
}

extern "C" __global__ void __launch_bounds__(640, 1) matmul(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  Block block(in, address(shared));
  float* staged = (float*)(shared + 1024);  // replaces the buffers
  if (threadIdx.x < MOST_STAGES) {
    barrier_init(block.filled(threadIdx.x), 1), barrier_init(block.freed(threadIdx.x), 4 * in.groups());
    fence_for_tensor_cores();
  }
  __syncthreads();
  start_next_kernel();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) load(in, block);
  __syncwarp();
  if (warpgroup && warpgroup <= in.groups()) multiply(in, block, warpgroup - 1, staged);
  await_earlier_kernels();
  if (in.splits == 1) {
    __syncthreads();
    in.gated() ? finish<1, 2>(in, block, staged) : finish<1, 1>(in, block, staged);
  } else {
    sync_cluster();
    in.gated() ? finish<2, 2>(in, block, staged) : finish<2, 1>(in, block, staged);
    __syncwarp();
    outlast_cluster();
  }
}
