// An online softmax over the 64 scores of a step that one thread holds: two rows, and two key blocks.
//
// E4M3's codes are close to 8 log2(x) plus a constant. So exponents are counted in eighths, and a weight is its
// exponent rounded to a byte: no exponential is computed. Each step's largest weight gets the top code, so that no
// step is flushed by an earlier peak, and the output is kept in the latest step's scale.
// fp32 resolves single codes for logits up to a million. Past that the top code can overflow into NaN.

#pragma once
#include "sm90.cuh"

// Score i is in key block i / 32.
struct Softmax {
  static constexpr float TOP_CODE = 126, NOTHING = -1e30f;
  static constexpr float RANGE = 8 * 40;  // how far a step's scale may lie under the peak: the output must stay finite

  float peak[2] = {NOTHING, NOTHING}, top[2] = {NOTHING, NOTHING};
  float keep[2];  // brings the output so far into this step's scale
  u32 weights[4][4];  // for each 32 keys, as an MMA takes them

  // `scales[row][block]` turns a score into an exponent.
  void weigh(const int (&scores)[64], const float (&scales)[2][2]) {
    float shift[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int largest[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int* s = scores + 32 * half + 2 * r;
        largest[half] = max(s[0], s[1]);
#pragma unroll
        for (int i = 4; i < 32; i += 4) largest[half] = max(max(largest[half], s[i]), s[i + 1]);
      }
      shift[r] = rebase(r, max_or_nan(largest[0] * scales[r][0], largest[1] * scales[r][1]));
    }
    pack_weights(weights, [&](int i) { return fmaf(scores[i], scales[row_of(i)][i / 32], shift[row_of(i)]); });
  }

  // `biases` is 128 base-2 exponents in fp16.
  void weigh(const int (&scores)[64], const float (&scales)[2][2], const u32* biases) {
    float exponents[64], shift[2] = {NOTHING, NOTHING};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      float2 bias = unpack_halves(biases[i / 4 * 4 + threadIdx.x % 4]);
      exponents[i] = fmaf(scores[i], scales[row_of(i)][i / 32], 8 * (i % 2 ? bias.y : bias.x));
      shift[row_of(i)] = max_or_nan(shift[row_of(i)], exponents[i]);
    }
    for (int r = 0; r < 2; ++r) shift[r] = rebase(r, shift[r]);
    pack_weights(weights, [&](int i) { return exponents[i] + shift[row_of(i)]; });
  }

 private:
  // Takes a row's largest exponent in this thread, and gives what turns an exponent into a code.
  float rebase(int r, float largest) {
    largest = max_or_nan(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max_or_nan(largest, __shfl_xor_sync(~0u, largest, 2));
    peak[r] = fmaxf(peak[r], largest);
    largest = max_or_nan(largest, peak[r] - RANGE);
    keep[r] = exp2_fast((top[r] - largest) / 8);
    top[r] = largest;
    return TOP_CODE - largest;
  }
};
