// The matmul of 4-bit weights, for a dense layer or for the experts of a mixture.
//
// A block of threads takes ROWS rows of a weight and up to TOKENS tokens. Its first warpgroup copies both to a ring
// of buffers, STEP inputs at a time, and has the first weights of a dense layer there before the kernel ahead has
// ended. Each other warpgroup dequantizes 64 rows in its registers, while the tensor cores multiply those before.
// Several blocks may share a tile, with a part of the inputs each, and then read each other's sums.

#include "expert_tiles.cuh"
#include "w4a16.cuh"

constexpr int THREADS = 128 + 2 * ROWS;
constexpr int CHUNKS = STEP / 32, WORDS = STEP / 128 * SCALE_WORDS;  // a row's 16 bytes of codes and words of scales
constexpr int CODES = TOKENS * STEP * 2, SCALES = CODES + ROWS * STEP / 2;  // where they start in a buffer
constexpr int BUFFER_BYTES = (SCALES + ROWS * WORDS * 4 + 1023) / 1024 * 1024;
constexpr int AT_ONCE = TOKENS < 128 ? TOKENS : 128;  // tokens of one instruction
constexpr int BATCH = 2;  // instructions of 16 inputs, whose weights are dequantized together
constexpr int PITCH = ROWS + 4;  // floats from one token's sums to the next's
constexpr bool SHARES_REGISTERS = ROWS == 128 && (RESIDENT == 2 || TOKENS == 256);  // equal shares would be too few

struct Arguments : Product {
  const int *counts, *pairs;  // as in `Routes`, or null for a dense layer
  int experts, pairs_per_row;  // of x
  int splits, stages;
  TensorMap x_map;  // of a dense layer, in boxes of 64 inputs of TOKENS tokens

  INLINE bool has_boxes() const { return RESIDENT == 1 && (TOKENS > 128 || !counts); }  // no expert's tile is higher
  INLINE int width() const { return gated() ? ROWS / 2 : ROWS; }  // a tile's outputs. The gates precede their ups.
};

struct Block {
  char* buffers;
  u32 barriers;
  int split, first, steps;  // which of the tile's blocks this is, and its inputs
  int output, first_row;    // the tile's first output, and its expert's first row
  int token, tokens;        // for an expert, these are places in `pairs`

  INLINE Block(const Arguments& in, char* shared) : buffers(shared + 2048), barriers(address(shared)) {
    int all = ceil_div(in.blocks, STEP / 128), across = ceil_div(in.outputs, in.width()), tile = blockIdx.x / in.splits;
    split = blockIdx.x % in.splits, first = all * split / in.splits, steps = all * (split + 1) / in.splits - first;
    output = tile % across * in.width(), first_row = 0;
    token = tile / across * TOKENS, tokens = min(in.tokens - token, TOKENS);
    if (!in.counts) return;
    await_earlier_kernels();
    ExpertTile own = ExpertTiles<TOKENS>().find(in.counts, in.experts, tile / across);
    token = own.expert * in.tokens + own.first, tokens = own.pairs;
    first_row = own.expert * in.outputs * (1 + in.gated());
  }

  // Past the last output, the last is read again.
  INLINE u32 row(const Arguments& in, int own) const {
    bool up = own >= in.width();
    return first_row + min(output + own - up * in.width(), in.outputs - 1) + up * in.outputs;
  }
  INLINE int pair(const Arguments& in, int own) const {
    return in.counts ? __ldcg(in.pairs + token + own) : token + own;
  }
  INLINE char* buffer(int stage) const { return buffers + stage * BUFFER_BYTES; }
  INLINE int* pairs() const { return (int*)(buffers - 1024); }  // a copy of the tile's
  INLINE int out_row(const Arguments& in, int own) const { return in.counts ? pairs()[own] : token + own; }
  INLINE u32 filled(int stage) const { return barriers + 16 * stage; }
  INLINE u32 freed(int stage) const { return filled(stage) + 8; }
};

// A row's chunks are permuted, so that eight rows share no bank.
INLINE u32 code_offset(u32 row, u32 chunk) { return CODES + (row * CHUNKS + (chunk ^ row * CHUNKS / 8 % CHUNKS)) * 16; }

// A thread's share of the copies of the tile's weights. Past a row's end, it reads the last again, and they meet
// inputs of zero.
struct WeightCopies {
  static constexpr int OF_CODES = ROWS * CHUNKS / 128, OF_SCALES = (ROWS * WORDS + 127) / 128;
  u32 codes[OF_CODES], scales[OF_SCALES];  // where their rows start

  INLINE WeightCopies(const Arguments& in, const Block& block) {
    UNROLL for (int i = 0; i < OF_CODES; ++i)
      codes[i] = block.row(in, (128 * i + threadIdx.x) / CHUNKS) * in.blocks * 4;
    UNROLL for (int i = 0; i < OF_SCALES; ++i)
      scales[i] = block.row(in, (128 * i + threadIdx.x) / WORDS) * in.blocks * SCALE_WORDS;
    pin(codes), pin(scales);
  }
  INLINE void start(const Arguments& in, const Block& block, int step, int stage) const {
    u32 thread = threadIdx.x, to = address(block.buffer(stage));
    u32 chunk = min((block.first + step) * CHUNKS + thread % CHUNKS, 4 * in.blocks - 1);
    u32 word = min((block.first + step) * WORDS + thread % WORDS, SCALE_WORDS * in.blocks - 1);
    UNROLL for (int i = 0; i < OF_CODES; ++i)
      copy_codes(to + code_offset(thread / CHUNKS, thread % CHUNKS) + 2048 * i, in.codes + (codes[i] + chunk));
    UNROLL for (int i = 0; i < OF_SCALES; ++i)
      if (128 * i + thread < ROWS * WORDS)
        copy_word(to + SCALES + 4 * (128 * i + thread), in.scales + (scales[i] + word));
  }
};

// The first warpgroup runs one of these two. The copy engine takes tokens that lie together. It disturbs the tensor
// cores less than threads do, but is slower for the small boxes of several resident blocks.
INLINE void load_in_boxes(const Arguments& in, const Block& block) {
  WeightCopies weights(in, block);
  ROLLED for (int step = 0; step < min(in.stages, block.steps); ++step) {
    weights.start(in, block, step, step);
    barrier_arrive_after_copies(block.filled(step));
  }
  if (threadIdx.x == 0) prefetch_map(in.x_map);
  await_earlier_kernels();
  ROLLED for (int step = 0, stage = 0, round = 0; step < block.steps; ++step) {
    if (round) barrier_wait(block.freed(stage), round - 1);
    if (threadIdx.x == 0) {
      barrier_expect(block.filled(stage), CODES);
      UNROLL for (int input = 0; input < STEP; input += 64)
        copy_box(address(block.buffer(stage)) + 2 * TOKENS * input, in.x_map, block.token,
                 (block.first + step) * STEP + input, block.filled(stage), evict_normally());
    }
    if (round) weights.start(in, block, step, stage), barrier_arrive_after_copies(block.filled(stage));
    if (++stage == in.stages) stage = 0, ++round;
  }
}

INLINE void load_by_threads(const Arguments& in, const Block& block) {
  constexpr int DOWN = 1024 / STEP;  // tokens that are copied at once
  WeightCopies weights(in, block);
  // An expert's inputs are there already, so its first step must not wait for the weights of later ones.
  int early = in.counts ? 1 : min(in.stages, block.steps), token = threadIdx.x / (STEP / 8);
  ROLLED for (int step = 0; step < early; ++step) weights.start(in, block, step, step);
  u32 rows[TOKENS / DOWN], chunk = threadIdx.x % (STEP / 8);
  UNROLL for (int i = 0; i < TOKENS / DOWN; ++i) rows[i] = block.pair(in, min(i * DOWN + token, block.tokens - 1));
  float share = __frcp_rn(in.pairs_per_row);  // a division of integers takes 20 instructions
  UNROLL for (u32& each : rows) each = (u32)((each + 0.5f) * share) * (in.inputs / 8);
  pin(rows);
  await_earlier_kernels();
  ROLLED for (int step = 0, stage = 0, round = 0; step < block.steps; ++step) {
    if (round) barrier_wait(block.freed(stage), round - 1);
    if (step >= early) weights.start(in, block, step, stage);
    u32 from = (block.first + step) * (STEP / 8) + chunk;
    u32 to = address(block.buffer(stage)) + chunk_offset<TOKENS>(token, chunk);
    bool real = from < in.inputs / 8;
    UNROLL for (int i = 0; i < TOKENS / DOWN; ++i) {
      if (i * DOWN % (TOKENS / 4) == 0 && i * DOWN >= block.tokens) break;  // a quarter of the tile at a time
      copy_or_zero((to ^ i * DOWN % 8 * 16) + i * DOWN * 128, in.x + (rows[i] + real * from), real);
    }
    barrier_arrive_after_copies(block.filled(stage));
    if (++stage == in.stages) stage = 0, ++round;
  }
  if (!in.counts) return;
  ROLLED for (int own = threadIdx.x; own < block.tokens; own += 128) block.pairs()[own] = block.pair(in, own);
}

// Past the tile's last token, a warpgroup multiplies whatever lies there, and nothing reads those sums.
INLINE void multiply(const Arguments& in, const Block& block, float* staged) {
  u32 lane = threadIdx.x % 32, first = (threadIdx.x / 32 - 4) * 16;
  float d[TOKENS / 2] = {};
  pin(d);
  for (int step = 0, stage = 0, round = 0, before = 0; step < block.steps; ++step) {
    const char* buffer = block.buffer(stage);
    const u32* scales = (const u32*)(buffer + SCALES) + (first + lane / 4) * WORDS;
    u64 x = descriptor<TOKENS>(address(buffer));
    u32 codes[2][4], words[2][SCALE_WORDS];  // the codes are loaded 64 inputs ahead
    auto load_codes = [&](int panel) {
      load_operand(codes[panel % 2], address(buffer) + code_offset(first + lane % 16, 2 * panel + lane / 16));
    };
    barrier_wait(block.filled(stage), round);
    load_codes(0);
    UNROLL for (int start = 0; start < STEP / 16; start += BATCH) {
      if (start % 8 == 0)
        UNROLL for (int i = 0; i < 2 * SCALE_WORDS; ++i)
          words[i % 2][i / 2] = scales[i % 2 * 8 * WORDS + start / 8 * SCALE_WORDS + i / 2];
      if (start % 4 == 0 && start + 4 < STEP / 16) load_codes(start / 4 + 1);
      u32 a[4 * BATCH];
      UNROLL for (int i = 0; i < 4 * BATCH; ++i) {
        int k = start + i / 4, half = i % 2;
        Group group(words[half], k % 8 * 16 / GROUP);
        u32 word = codes[k / 4 % 2][k / 2 % 2 * 2 + half];
        a[i] = pair_times(group.values(word, k % 2 * 2 + i / 2 % 2), group.scale_pair());
      }
      pin(a);
      begin_products();
      UNROLL for (int i = 0, k = start; i < BATCH; ++i, ++k)
        UNROLL for (int token = 0; token < TOKENS; token += AT_ONCE)
          multiply_held<AT_ONCE, TRANSPOSED>(d + token / 2, a + 4 * i, x + 8 * (k / 4 * TOKENS + token) + k % 4 * 2, 1);
      commit_products();
      await_products<1>(d);
      if (start == 0 && step && lane == 0) barrier_arrive(block.freed(before));
    }
    before = stage;
    if (++stage == in.stages) stage = 0, ++round;
  }
  await_products<0>(d);
  sync_threads<1, 2 * ROWS>();  // no warpgroup reads the buffers any more
  float* own = staged + lane % 4 * 2 * PITCH + first + lane / 4;
  UNROLL for (int i = 0; i < TOKENS / 2; ++i) own[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = d[i];
}

// The tile's blocks take the tokens in turns, and a thread four outputs of some of those.
template <int HALVES>
INLINE void finish(const Arguments& in, const Block& block, const float* staged) {
  constexpr int ACROSS = ROWS / HALVES / 4, DOWN = 2 * ROWS / ACROSS;
  int thread = threadIdx.x - 128, row = thread % ACROSS * 4, output = block.output + row;
  if (output >= in.outputs) return;
  Outputs<HALVES> outputs(in, output, block.first_row);
  if (in.splits == 1) {  // a loop of its own, whose loads do not wait for each other
    _Pragma("unroll 4") for (int token = thread / ACROSS; token < block.tokens; token += DOWN) {
      float4 sums[HALVES];
      UNROLL for (int half = 0; half < HALVES; ++half)
        sums[half] = *(const float4*)(staged + token * PITCH + half * ROWS / 2 + row);
      outputs.store(in, block.out_row(in, token), sums);
    }
    return;
  }
  ROLLED for (int token = thread / ACROSS * in.splits + block.split; token < block.tokens; token += DOWN * in.splits) {
    float4 sums[HALVES] = {};
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const float* own = staged + token * PITCH + half * ROWS / 2 + row;
      float4 parts[MOST_SPLITS] = {};
      UNROLL for (int i = 0; i < MOST_SPLITS; ++i) if (i < in.splits) parts[i] = load_from_block(address(own), i);
      UNROLL for (float4 part : parts) sums[half] = sums[half] + part;
    }
    outputs.store(in, block.out_row(in, token), sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) w4a16_matmul(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  start_next_kernel();
  Block block(in, shared);
  if (!block.tokens) return;
  float* staged = (float*)block.buffers;  // replaces them
  if (threadIdx.x < in.stages) {
    barrier_init(block.filled(threadIdx.x), 128 + in.has_boxes());
    barrier_init(block.freed(threadIdx.x), ROWS / 16);
    fence_for_tensor_cores();
  }
  __syncthreads();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0)) {
    if constexpr (SHARES_REGISTERS) take_registers<RESIDENT == 1 ? 208 : 96>();
    multiply(in, block, staged);
    await_earlier_kernels();
    in.splits == 1 ? sync_threads<2, THREADS>() : sync_cluster();
    in.gated() ? finish<2>(in, block, staged) : finish<1>(in, block, staged);
  } else {
    if constexpr (SHARES_REGISTERS) give_up_registers<RESIDENT == 1 ? 88 : 48>();
    in.has_boxes() ? load_in_boxes(in, block) : load_by_threads(in, block);
    __syncwarp();
    in.splits == 1 ? sync_threads<2, THREADS>() : sync_cluster();
  }
  __syncwarp();
  if (in.splits > 1) outlast_cluster();
}
