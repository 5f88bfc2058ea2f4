// The softmax of the attention kernels, over scores that a warpgroup has multiplied.

#include "instructions.cuh"

// The online softmax of a thread's two queries. The four threads of a quad share them, and each has a quarter of a row.
// With one of the HALVES, the second query is left alone.
template <int WIDTH, int HALVES = 2>
struct Softmax {
  float highest[2], total[2] = {}, rescale[2];

  // A query may see nothing of a block, and -inf as its highest score would give NaN.
  INLINE Softmax(float least = -1e30f) : highest{least, least} {}

  // Turns scores into weights. All earlier sums must then be multiplied by `rescale`.
  INLINE void weigh(float (&scores)[WIDTH / 2], float scale) {
    UNROLL for (int half = 0; half < HALVES; ++half) {
      float most = highest[half], sum = 0;
      UNROLL for (int i = 2 * half; i < WIDTH / 2; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      most = quad_max(most);
      rescale[half] = exp2_fast((highest[half] - most) * scale);
      highest[half] = most;
      float shift = -most * scale;
      UNROLL for (int i = 2 * half; i < WIDTH / 2; i += 4) UNROLL for (int j = i; j < i + 2; ++j)
        sum += scores[j] = exp2_fast(fmaf(scores[j], scale, shift));
      total[half] = fmaf(total[half], rescale[half], sum);
    }
    // The assembler would wait for each product whose results are not all used in this way.
    if (HALVES == 1) UNROLL for (int i = 2; i < WIDTH / 2; i += 4) scores[i] *= rescale[0], scores[i + 1] *= rescale[0];
  }
};
