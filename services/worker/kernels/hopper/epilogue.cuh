// What our matmuls do with their sums: the bias, the gate, and the addition to the residual.

#include "copies.cuh"

enum Epilogue { STORED, ADDED, SILU, GELU };

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

INLINE float4 four_floats(uint2 pairs) {
  float4 x;
  UNPACK(OPERAND, pairs.x, x.x, x.y);
  UNPACK(OPERAND, pairs.y, x.z, x.w);
  return x;
}

// `biases` may be null.
INLINE float4 bias_at(const unsigned short* biases, int row) {
  return four_floats(biases ? *(const uint2*)(biases + row) : uint2{});
}

// As `gated` in elementwise.py, bit for bit.
INLINE float gated(float gate, float up, bool gelu) {
  u32 pair;
  PACK(OPERAND, pair, gate, up);
  UNPACK(OPERAND, pair, gate, up);
  float steepness = gelu ? fmaf(gate * gate, -0.1029432396f, -2.3022081981f) : -1.4426950409f;
  asm("div.full.f32 %0, %0, %1;" : "+f"(gate) : "f"(1 + exp2_fast(gate * steepness)));
  return gate * up;
}

// Writes four outputs. Of two halves, the first gates the second. A single one is multiplied by `scale`.
template <int HALVES>
INLINE void store_four(unsigned short* out, const float4 (&sums)[HALVES], Epilogue epilogue, float scale) {
  float4 x = sums[0], up = sums[HALVES - 1];
  if (bool gelu = epilogue == GELU; HALVES > 1)
    x = {gated(x.x, up.x, gelu), gated(x.y, up.y, gelu), gated(x.z, up.z, gelu), gated(x.w, up.w, gelu)};
  else x = x * float4{scale, scale, scale, scale};
  uint2 pairs;
  PACK(OPERAND, pairs.x, x.x, x.y);
  PACK(OPERAND, pairs.y, x.z, x.w);
  if (epilogue == ADDED) add_in_memory(out, pairs);
  else *(uint2*)out = pairs;
}
