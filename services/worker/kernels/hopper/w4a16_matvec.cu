// The matmul of 4-bit weights for a few tokens, with the norm before it fused in. Its time is that of reading them.
//
// A block of threads takes some tiles of 16 rows, and its warps take their pieces of 256 inputs in turns. Each warp
// keeps DEPTH pieces on their way to a ring of its own. A block takes half a multiprocessor, so that the next
// kernel's rings fill while this one runs.

#include "w4a16.cuh"

constexpr int THREADS = 32 * WARPS, PIECE_BYTES = 2048 + 128 * SCALE_WORDS;

struct Arguments : Product {
  const uint4* gain;  // of the norm, or null
  float eps, offset;
  // Each pair of a token and an expert is a product of its own, with an equal share of the blocks.
  const int* experts;  // as in `Routes`, or null for a dense layer
  int first_expert, own_experts, pairs, pairs_per_row;

  INLINE int width() const { return gated() ? 8 : 16; }  // a tile's outputs. Gated, eight gates precede their ups.
  INLINE int across() const { return (blocks + 1) / 2; }  // a tile's pieces
  INLINE int pitch() const { return 32 * across() + 1; }  // of a token in shared memory, in 16 bytes
};

struct Block {
  int first, tiles;
  int pair, first_row = 0;  // of its expert
  char* rings;
  float *squares, *sums;  // [token][warp], and [tile][token][warp][row]
  uint4 *x, *gain;

  INLINE Block(const Arguments& in, char* shared) : rings(shared) {
    u32 all = in.outputs / in.width(), parts = gridDim.x / in.pairs, part = blockIdx.x % parts;
    pair = blockIdx.x / parts, first = all * part / parts, tiles = all * (part + 1) / parts - first;
    if (in.experts) {
      await_earlier_kernels();
      u32 expert = __ldcg(in.experts + pair) - in.first_expert;
      if (expert < in.own_experts) first_row = expert * in.outputs * (1 + in.gated());
      else tiles = 0;
    }
    squares = (float*)(shared + WARPS * DEPTH * PIECE_BYTES), sums = squares + 8 * WARPS;
    x = (uint4*)(sums + tiles * in.tokens * WARPS * 16), gain = x + in.tokens * in.pitch();
  }
};

// A warp's place among the block's pieces.
struct Cursor {
  int tile = 0, piece = 0, slot = 0;

  INLINE Cursor(const Arguments& in) { skip(in, __shfl_sync(~0u, threadIdx.x / 32, 0)); }
  INLINE void skip(const Arguments& in, int pieces) {
    piece += pieces;
    ROLLED while (piece >= in.across()) piece -= in.across(), ++tile;
  }
  INLINE void advance(const Arguments& in) { skip(in, WARPS), slot = slot == DEPTH - 1 ? 0 : slot + 1; }
  INLINE char* buffer(const Block& block) const {
    return block.rings + (threadIdx.x / 32 * DEPTH + slot) * PIECE_BYTES;
  }
};

// A row may end in the middle of its last piece. The first half is then read twice, and meets inputs of zero.
INLINE void fetch(const Arguments& in, const Block& block, Cursor& at) {
  if (at.tile < block.tiles) {
    u32 lane = threadIdx.x % 32, to = address(at.buffer(block)), ups = (in.gated() ? in.outputs : 8) * in.blocks;
    u32 start = (block.first_row + (block.first + at.tile) * in.width()) * in.blocks + 2 * at.piece;  // in blocks
    bool whole = 2 * at.piece + 1 < in.blocks;
    u32 from = 4 * (start + lane / 8 * in.blocks) + (lane & (whole ? 7 : 3));
    u32 own = to + chunk_offset<16>(lane / 8, lane % 8);
    UNROLL for (int i = 0; i < 4; ++i)  // four rows on, the chunks are permuted by four more
      copy_codes((own ^ i % 2 * 64) + 512 * i, in.codes + (from + i % 2 * 16 * in.blocks + i / 2 * 4 * ups));
    UNROLL for (int i = 0; i < SCALE_WORDS; ++i) {
      u32 word = 32 * i + lane, row = word / (2 * SCALE_WORDS), first = start + row % 8 * in.blocks + row / 8 * ups;
      copy_word(to + 2048 + 4 * word, in.scales + (SCALE_WORDS * first + (word & (whole + 1) * SCALE_WORDS - 1)));
    }
  }
  commit_copies();
  at.advance(in);
}

INLINE void to_floats(uint4 pairs, float (&x)[8]) {
  UNROLL for (int i = 0; i < 4; ++i) UNPACK(OPERAND, (&pairs.x)[i], x[2 * i], x[2 * i + 1]);
}

// Puts the tokens in shared memory, normed, and with zeros after their inputs.
INLINE void stage_tokens(const Arguments& in, const Block& block, const uint4* from) {
  int chunks = in.inputs / 8;
  float x[8], gain[8];
  ROLLED for (int token = 0; token < in.tokens; ++token) {
    float squares = 0;
    ROLLED for (int start = threadIdx.x; start < in.pitch() - 1; start += 4 * THREADS) {
      uint4 loaded[4];
      UNROLL for (int i = 0, at = start; i < 4; ++i, at += THREADS)
        loaded[i] = at < chunks ? __ldcg(from + token * chunks + at) : uint4{};
      UNROLL for (int i = 0, at = start; i < 4; ++i, at += THREADS) {
        if (at >= in.pitch() - 1) break;
        block.x[token * in.pitch() + at] = loaded[i];
        to_floats(loaded[i], x);
        if (in.gain) UNROLL for (float each : x) squares += each * each;
      }
    }
    if (!in.gain) continue;
    UNROLL for (int apart = 16; apart; apart /= 2) squares += __shfl_xor_sync(~0u, squares, apart);
    if (threadIdx.x % 32 == 0) block.squares[token * WARPS + threadIdx.x / 32] = squares;
  }
  __syncthreads();
  if (!in.gain) return;
  await_copies<DEPTH>();  // this thread's gains
  ROLLED for (int token = 0; token < in.tokens; ++token) {
    float squares = 0;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) squares += block.squares[token * WARPS + warp];
    float scale = rsqrtf(__fdividef(squares, in.inputs) + in.eps);
    ROLLED for (int at = threadIdx.x; at < chunks; at += THREADS) {
      uint4 normed, &own = block.x[token * in.pitch() + at];
      to_floats(own, x), to_floats(block.gain[at], gain);
      UNROLL for (int i = 0; i < 8; ++i) x[i] *= scale * (gain[i] + in.offset);
      UNROLL for (int i = 0; i < 4; ++i) PACK(OPERAND, (&normed.x)[i], x[2 * i], x[2 * i + 1]);
      own = normed;
    }
  }
  __syncthreads();
}

// Adds one piece to the warp's sums. With so few tokens, it is cheaper to scale a group's sums than its weights.
INLINE void multiply(const Arguments& in, const Block& block, const Cursor& at, Cursor& ahead) {
  int lane = threadIdx.x % 32;
  const char* buffer = at.buffer(block);
  u32 codes[16], scales[2][2 * SCALE_WORDS], x[4];
  await_copies<DEPTH - 1>();
  __syncwarp();
  UNROLL for (int i = 0; i < 4; ++i)
    load_operand(codes + 4 * i, address(buffer) + chunk_offset<16>(lane % 16, lane / 16) ^ 32 * i);
  UNROLL for (int half = 0; half < 2; ++half)
    UNROLL for (int i = 0; i < SCALE_WORDS; ++i) {
      uint2 two = ((const uint2*)(buffer + 2048))[(lane / 4 + 8 * half) * SCALE_WORDS + i];
      scales[half][2 * i] = two.x, scales[half][2 * i + 1] = two.y;
    }
  __syncwarp();
  fetch(in, block, ahead);

  u32 inputs = address(block.x + min(lane % 8, in.tokens - 1) * in.pitch() + 32 * at.piece + lane / 8);
  float total[4] = {};
  UNROLL for (int group = 0; group < 256 / GROUP; ++group) {
    Group upper(scales[0], group), lower(scales[1], group);
    float d[4] = {};
    UNROLL for (int i = 0; i < GROUP / 16; ++i) {
      int step = group * GROUP / 16 + i, run = step / 2, j = step % 2 * 2;
      if (j == 0) load_operand(x, inputs + 64 * run);
      u32 a = codes[2 * run], b = codes[2 * run + 1];
      multiply_in_warp(d, upper.values(a, j), lower.values(b, j), upper.values(a, j + 1), lower.values(b, j + 1),
                       x[j], x[j + 1]);
    }
    UNROLL for (int i = 0; i < 4; ++i) total[i] += d[i] * (i < 2 ? upper : lower).scale();
  }
  UNROLL for (int i = 0; i < 2; ++i)
    if (int token = lane % 4 * 2 + i; token < in.tokens) {
      float* own = block.sums + ((at.tile * in.tokens + token) * WARPS + threadIdx.x / 32) * 16 + lane / 4;
      own[0] += total[i] * (1 << Group::SHORTFALL), own[8] += total[2 + i] * (1 << Group::SHORTFALL);
    }
}

template <int HALVES>
INLINE void finish(const Arguments& in, const Block& block) {
  constexpr int FOURS = 4 / HALVES;
  ROLLED for (int item = threadIdx.x; item < block.tiles * in.tokens * FOURS; item += THREADS) {
    int tile = block.first + item / FOURS / in.tokens;
    Outputs<HALVES> outputs(in, (tile * FOURS + item % FOURS) * 4, block.first_row);
    const float4* own = (const float4*)block.sums + item / FOURS * WARPS * 4 + item % FOURS;
    float4 sums[HALVES] = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp)
      UNROLL for (int half = 0; half < HALVES; ++half) sums[half] = sums[half] + own[4 * warp + 2 * half];
    outputs.store(in, block.pair + item / FOURS % in.tokens, sums);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS) w4a16_matvec(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) char shared[];
  start_next_kernel();
  Block block(in, shared);
  if (in.gain)
    ROLLED for (int at = threadIdx.x; at < in.inputs / 8; at += THREADS)
      copy_or_zero(address(block.gain + at), in.gain + at, true);
  commit_copies();
  Cursor at(in), ahead(in);
  ROLLED for (int i = 0; i < DEPTH; ++i) fetch(in, block, ahead);
  ROLLED for (int i = threadIdx.x; i < block.tiles * in.tokens * WARPS * 4; i += THREADS) ((float4*)block.sums)[i] = {};
  u32 from[] = {(u32)block.pair / in.pairs_per_row * (in.inputs / 8)};
  pin(from);
  await_earlier_kernels();
  stage_tokens(in, block, in.x + *from);
  for (; at.tile < block.tiles; at.advance(in)) multiply(in, block, at, ahead);
  __syncthreads();
  in.gated() ? finish<2>(in, block) : finish<1>(in, block);
}
