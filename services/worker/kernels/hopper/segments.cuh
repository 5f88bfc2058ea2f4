// The order in which attention adds up a context. attention_variant.py defines the names in capitals.
//
// A context is cut into *segments* at fixed positions. Each gets an online softmax of its own, and the results are
// folded from the first to the last. So one block of threads or many may compute them, and the bits are the same.

#include "instructions.cuh"

// Without a window segments grow: PER_OCTAVE of them lie between a position and its double.
INLINE int segment_of(int position) {
  u32 n = (u32)position / SEGMENT, octave = WINDOW ? 0 : 31 - __clz(n / PER_OCTAVE | 1);
  return octave * PER_OCTAVE + (n >> octave);
}

INLINE int segment_start(int segment) {
  int octave = WINDOW ? 0 : max(segment / PER_OCTAVE - 1, 0);
  return (segment - octave * PER_OCTAVE << octave) * SEGMENT;
}

// One query's softmax over the segments so far. A segment that it sees nothing of changes no bit. Products are explicit
// here, since the compiler may fuse a plain one into an addition in one kernel and not in another.
struct Fold {
  float highest = -1e30f, total = 0, kept, added;

  INLINE void add(float its_highest, float its_total, float scale) {
    float most = fmaxf(highest, its_highest);
    kept = exp2_fast((highest - most) * scale), added = exp2_fast((its_highest - most) * scale);
    highest = most, total = folded(total, its_total);
  }
  // A sum of the earlier segments, with that of the one that was added last.
  INLINE float folded(float sum, float its) const { return fmaf(sum, kept, __fmul_rn(its, added)); }

  // What the sums are multiplied by in the end.
  INLINE float share(const float* sink, float scale) const {
    float sunk = SINKS ? exp2_fast(fmaf(*sink, LOG2_E, __fmul_rn(-highest, scale))) : 0;
    return __frcp_rn(__fadd_rn(total, sunk));
  }
};
