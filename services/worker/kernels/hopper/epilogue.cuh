// What our matmuls do with their sums: the bias, the gate, and the addition to the residual.

#include "copies.cuh"

enum Epilogue { STORED, ADDED, SILU, GELU };

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// `biases` may be null.
INLINE float4 bias_at(const unsigned short* biases, int row) {
  uint2 pairs = biases ? *(const uint2*)(biases + row) : uint2{};
  float4 bias;
  UNPACK(OPERAND, pairs.x, bias.x, bias.y);
  UNPACK(OPERAND, pairs.y, bias.z, bias.w);
  return bias;
}

// As `gated` in elementwise.py.
INLINE float activated(float x, bool gelu) {
  return __fdividef(x, 1 + exp2_fast(x * (gelu ? -2.3022081981f - 0.1029432396f * x * x : -1.4426950409f)));
}

// Writes four outputs. Of two halves, the first gates the second. A single one is multiplied by `scale`.
template <int HALVES>
INLINE void store_four(unsigned short* out, const float4 (&sums)[HALVES], Epilogue epilogue, float scale) {
  float4 gate = sums[0], by = {scale, scale, scale, scale};
  if (bool gelu = epilogue == GELU; HALVES > 1)
    by = {activated(gate.x, gelu), activated(gate.y, gelu), activated(gate.z, gelu), activated(gate.w, gelu)};
  float4 x = sums[HALVES - 1] * by;
  uint2 pairs;
  PACK(OPERAND, pairs.x, x.x, x.y);
  PACK(OPERAND, pairs.y, x.z, x.w);
  if (epilogue == ADDED) add_in_memory(out, pairs);
  else *(uint2*)out = pairs;
}
