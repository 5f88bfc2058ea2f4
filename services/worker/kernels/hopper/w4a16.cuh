// What the kernels for 4-bit weights share. w4a16_ref.py describes the layout, and w4a16.py defines the names in
// capitals that are not defined here.

#include "epilogue.cuh"

enum Kind { INT4, MXFP4, NVFP4 };

constexpr int MANTISSA = NAME(OPERAND)[0] == 'b' ? 7 : 10, BIAS = (1 << 14 - MANTISSA) - 1;  // of an OPERAND
constexpr u32 SIGNS = 0x80008000;
constexpr int SCALE_WORDS = 128 / GROUP * (KIND == INT4 ? 2 + 2 * ZEROS : 1) / 4;  // of a row, for 128 inputs

// out = epilogue(x @ weights). The rows of several experts lie one after another.
struct Product {
  const uint4* codes;
  const u32* scales;
  const float* row_scales;     // of NVFP4
  const unsigned short* bias;  // or null
  const uint4* x;
  unsigned short* out;
  int tokens, outputs, inputs;
  int blocks;  // of 128 inputs, which a row of weights is padded to
  Epilogue epilogue;
  float scale;  // of what is ADDED

  INLINE bool gated() const { return epilogue >= SILU; }
};

// Four neighbouring outputs: what their sums, and those of their ups, are yet to be multiplied by and added to.
template <int HALVES>
struct Outputs {
  float4 scales[HALVES], biases[HALVES];
  int first;

  // `expert` is the number of the weight's first row.
  INLINE Outputs(const Product& in, int first, int expert = 0) : first(first) {
    UNROLL for (int half = 0, row = expert + first; half < HALVES; ++half, row += in.outputs) {
      if (KIND == NVFP4) scales[half] = *(const float4*)(in.row_scales + row);
      biases[half] = bias_at(in.bias, row);
    }
  }
  INLINE void store(const Product& in, int token, float4 (&sums)[HALVES]) const {
    UNROLL for (int half = 0; half < HALVES; ++half)
      sums[half] = (KIND == NVFP4 ? sums[half] * scales[half] : sums[half]) + biases[half];
    store_four(in.out + (u64)token * in.outputs + first, sums, in.epilogue, in.scale);
  }
};

// Copies 16 bytes of codes in the background. The L2 cache fetches their neighbours too.
INLINE void copy_codes(u32 to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

INLINE u32 pair_times(u32 a, u32 b) {
  asm("mul.rn." NAME(OPERAND) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 pair_times_plus(u32 a, u32 b, u32 c) {
  asm("fma.rn." NAME(OPERAND) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A pair of twos to this power.
INLINE constexpr u32 power(int exponent) { return 0x00010001u * (BIAS + exponent << MANTISSA); }

// (x & mask) | rest, which the compiler would make two instructions of.
INLINE u32 masked_or(u32 x, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(rest));
  return x;
}

// The scale and the zero of one group of a row.
//
// Small numbers need no conversion. In the last bits of an OPERAND, an integer is that many of the least subnormal
// number. A small float with its bits in their places lacks only the difference of the exponents' biases.
struct Group {
  // Even the largest power of two makes an integer only 2 ** -SHORTFALL of itself. The scale makes up for that.
  static constexpr int SHORTFALL = KIND == INT4 ? MANTISSA - 1 : 0;
  u32 word, offset;
  int part;  // which of the word's scales is this group's

  // `words` are the row's, from some multiple of 128 inputs on.
  INLINE Group(const u32* words, int index) {
    constexpr int PER_WORD = 128 / GROUP / SCALE_WORDS;
    word = words[index / PER_WORD], part = index % PER_WORD;
    offset = ZEROS ? pair_times(__byte_perm(word, 0, 0x3232), SIGNS | power(-SHORTFALL)) : SIGNS | power(3 - SHORTFALL);
  }

  // Nibbles j and j + 4 of `codes`, as a pair of exact numbers that are yet to be scaled.
  INLINE u32 values(u32 codes, int j) const {
    if (KIND == INT4)
      return pair_times_plus(codes >> j / 2 * 8 & 0x000f000f << j % 2 * 4, power(BIAS - j % 2 * 4), offset);
    constexpr int PLACE = MANTISSA - 1;
    u32 moved = PLACE > 4 * j ? codes << PLACE - 4 * j : codes >> 4 * j - PLACE;
    return pair_times(masked_or(moved, 0x00070007 << PLACE, codes << 12 - 4 * j & SIGNS), power(BIAS - 1));
  }

  // Without the SHORTFALL.
  INLINE float scale() const {
    float low, high;
    if (KIND == MXFP4) return __uint_as_float(__byte_perm(word, 0, 0x4440 + part) << 23);
    if (KIND == INT4) UNPACK(OPERAND, word, low, high);
    else UNPACK(f16, halves_from_fp8(word >> part / 2 * 16), low, high);
    return part % 2 ? high : low;
  }

  // What `values` are multiplied by.
  INLINE u32 scale_pair() const {
    if (KIND == INT4) return pair_times(__byte_perm(word, 0, part ? 0x3232 : 0x1010), power(SHORTFALL));
    u32 pair = __byte_perm(word, 0, 0x4040 + 0x0101 * part);
    if (KIND == NVFP4) return pair_times(pair << MANTISSA - 3, power(BIAS - 7));
    if (BIAS == 127) return pair << MANTISSA;
    PACK(OPERAND, pair, scale(), scale());
    return pair;
  }
};
