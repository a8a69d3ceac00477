// The attention loop for NVIDIA GPUs from Ampere on, with INT8 `mma.sync` for both products: GeForce cards halve the
// rate of every MMA that sums in fp32. Its twin is `twin.block_attention` with `Int8Rounding`.
//
// A program takes GROUP query blocks: one if sparse, and if dense two, which share their loads. Each warp holds STRIPS
// strips of 16 queries, and tiles of k and v take turns in a ring of SLOTS tiles, filled by `cp.async`.
//
// No integer result is converted to a float:
// - Scores are summed onto the bits of 1.5 x 2^23, so they are that float plus the score.
// - Values are stored plus 128, so their weighted sums are positive. As floats those are subnormal: the sum x 2^-149.
//   FMAs take subnormals at full speed, and 128 times the sum of the weights is taken off at the end.

#include "common.cuh"

constexpr int THREADS = GROUP * BLOCK / (16 * STRIPS) * 32;
constexpr u32 RUNS = TILE / 16;
constexpr int SCORE_ZERO_BITS = 0x4B400000, MINUS_INFINITY_BITS = 0xFF800000;
constexpr float SCORE_ZERO = 12582912.0f, VALUE_ZERO = 128, LOG2_TOP_WEIGHT = 7.99435344f;  // of 255
constexpr float NOTHING = -1e30f;
constexpr float LEAST_SCALE = 1e-18f;  // of q or k, so that their product has a reciprocal
// log2 of what a block's subnormal sums are multiplied by: after the unit has moved, and at most.
constexpr float USUAL_SHARE = 80, MOST_SHARE = 120;

#define UNROLL _Pragma("unroll")

// d = a @ b.T + c over 32 bytes of depth. Of 8 columns, a thread holds two, in two rows.
#define MMA(types, d, a, b, c0, c1, c2, c3)                                                                       \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
      "{%10, %11, %12, %13};"                                                                                     \
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c0), "r"(c1), "r"(c2), "r"(c3))

template <bool SIGNED>
inline void mma(int* d, const u32* a, const u32* b, bool first, int start) {
  auto c = [&](int i) { return first ? start : d[i]; };
  if constexpr (SIGNED) MMA("s8.s8", d, a, b, c(0), c(1), c(2), c(3));
  else MMA("u8.u8", d, a, b, c(0), c(1), c(2), c(3));
}

// Four matrices of 8 rows of 16 bytes. Each thread names one row.
inline void load_matrices(u32 (&x)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
}

// Where a run of 16 bytes lies in a tile whose rows are WIDTH bytes: `prepare._places`.
template <int WIDTH>
inline u32 swizzled(u32 row, u32 run) { return row * WIDTH + (run ^ (row * WIDTH / 128 % (WIDTH / 16))) * 16; }

// `place` counts runs of 16 bytes.
inline void copy_tile(u32 to, const u8* tiles, u32 place) {
  const u8* from = tiles + u64(place + threadIdx.x) * 16;
  UNROLL for (int n = 0; n < TILE; n += THREADS * 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + threadIdx.x * 16 + n), "l"(from + n) : "memory");
}

inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

inline float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename Number, typename Combine>
inline Number across_quad(Number x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// The online softmax of 16 queries. Each key block's largest weight becomes 255, so that no block is flushed by an
// earlier peak. Its sums are then added in units of 2^`unit`, which fp32's range seldom lets move.
struct Strip {
  float out[SIZE / 2] = {};
  float total[2] = {}, zeros[2] = {};  // this thread's sums of weights, without and with the values' scales
  float q_scale[2], unit[2] = {NOTHING, NOTHING};

  // Of the block in hand:
  int scores[32];
  float scale[2], largest[2], share[2];
  u32 weights[2][4];

  void hide_keys_from(int length) {
    UNROLL for (int i = 0; i < 32; ++i)
      if (i / 4 * 8 + i % 2 >= length) scores[i] = MINUS_INFINITY_BITS;
  }

  // `biases` holds base-2 exponents in fp16, none of them negative and finite: scores are compared as integers.
  void add_biases(const u32* biases) {
    UNROLL for (int i = 0; i < 32; ++i) {
      float2 bias = unpack_halves(biases[i / 4 * 4]);
      float to_score = reciprocal_fast(scale[row_of(i)]);
      scores[i] = __float_as_int(fmaf(i % 2 ? bias.y : bias.x, to_score, __int_as_float(scores[i])));
    }
  }

  void find_largest() {
    UNROLL for (int r = 0; r < 2; ++r) {
      int most = max(scores[2 * r], scores[2 * r + 1]);
      UNROLL for (int i = 4 + 2 * r; i < 32; i += 4) most = max(max(most, scores[i]), scores[i + 1]);
      largest[r] = __int_as_float(across_quad(most, [](int a, int b) { return max(a, b); }));
    }
  }

  float top(int r) const { return __fmul_rn(largest[r] - SCORE_ZERO, scale[r]); }

  bool overflows() const { return top(0) - unit[0] > MOST_SHARE || top(1) - unit[1] > MOST_SHARE; }

  void move_unit() {
    float keep[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float moved = fmaxf(unit[r], top(r) - USUAL_SHARE);
      keep[r] = exp2_fast(unit[r] - moved);
      unit[r] = moved, total[r] *= keep[r], zeros[r] *= keep[r];
    }
    UNROLL for (int i = 0; i < SIZE / 2; ++i) out[i] *= keep[row_of(i)];
  }

  void weigh(float v_scale) {
    pack_weights(weights, [&](int i) {
      int r = row_of(i);
      return exp2_fast(fmaf(__int_as_float(scores[i]), scale[r], fmaf(largest[r], -scale[r], LOG2_TOP_WEIGHT)));
    });
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 sum = 0;
      UNROLL for (int n = 0; n < 4; ++n)
        asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(weights[n / 2][n % 2 * 2 + r]));
      share[r] = exp2_fast(top(r) - unit[r]);
      total[r] = fmaf(__uint_as_float(sum), share[r], total[r]);
      share[r] *= v_scale;
      zeros[r] = fmaf(__uint_as_float(sum), share[r], zeros[r]);
    }
  }

  // Adds the 8 channels from 8n on, given as two runs of 32 keys.
  void mix(int n, const u32 (&values)[4]) {
    int sums[4];
    mma<false>(sums, weights[0], values, true, 0);
    mma<false>(sums, weights[1], values + 2, false, 0);
    UNROLL for (int i = 0; i < 4; ++i) out[4 * n + i] = fmaf(__int_as_float(sums[i]), share[row_of(i)], out[4 * n + i]);
  }

  void store(int r, Output* to, const float* tops, bool live) {
    auto add = [](float a, float b) { return a + b; };
    float zero = VALUE_ZERO * across_quad(zeros[r], add), scale = __fdividef(1, across_quad(total[r], add));
    if (!live) return;
    UNROLL for (int n = 0; n < SIZE / 8; ++n) {
      float2 top = __ldg(reinterpret_cast<const float2*>(tops + 8 * n));
      const float* sums = out + 4 * n + 2 * r;
      store_two(to + 8 * n, (sums[0] - zero) * scale * top.x, (sums[1] - zero) * scale * top.y);
    }
  }
};

// A program's key tiles in order: the tail's, then the listed blocks. Each thread of a warp looks one of the next 32
// up, so that the lookups wait for memory together.
struct Steps {
  const Operands& p;
  int lane, block, in_tail, count;
  u32 place_and_length;  // the length lies in the low bits
  float k_scale, v_scale;

  Steps(const Operands& p, int lane, int block) : p(p), lane(lane), block(block) {
    count = SPARSE ? __shfl_sync(~0u, p.counts[lane * p.blocks + block], 0) : p.blocks;
    in_tail = SPARSE && count < p.blocks ? tail_tiles() : 0;
    count += in_tail;
  }

  int tail_tiles() const { return (p.blocks + BLOCK - 1) / BLOCK; }
  u64 line() const { return u64(lane * p.blocks + block) * tail_tiles() * BLOCK; }
  const Keys& keys(int n) const { return SPARSE && n < in_tail ? p.tail : p.exact; }
  u32 place(int n) const { return __shfl_sync(~0u, place_and_length, n) / RUNS * RUNS; }
  int length(int n) const { return __shfl_sync(~0u, place_and_length, n) % RUNS; }

  void look_up(int first) {
    int n = min(first + int(threadIdx.x % 32), count - 1), tile = lane * tail_tiles() + n, length = 0;
    if (n >= in_tail) {
      int j = SPARSE ? p.lists[line() + (n - in_tail)] : n;
      tile = lane * p.blocks + j, length = p.starts[j + 1] - p.starts[j];
    }
    place_and_length = tile * RUNS + length;
    k_scale = max_or_nan((n < in_tail ? p.tail.scales : p.exact.scales)[tile], LEAST_SCALE);
    v_scale = (n < in_tail ? p.tail.value_scales : p.exact.value_scales)[tile];
  }
};

struct Warp {
  u32 queries, keys = queries + GROUP * TILE, values = keys + TILE;  // in shared memory
  u32 thread = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16 * STRIPS;
  Strip strips[STRIPS];
#if HOLD
  u32 held[STRIPS][SIZE / 32][4];
#endif

  void load_queries(u32 (&q)[4], int s, int k) const {
    load_matrices(q, queries + (swizzled<SIZE>(first_row + thread % 16, thread / 16) ^ 32 * k) + 16 * s * SIZE);
  }

  void score() {
    UNROLL for (int k = 0; k < SIZE / 32; ++k) {
#if HOLD
      auto q = [&](int s) { return held[s][k]; };
#else
      u32 loaded[STRIPS][4];
      UNROLL for (int s = 0; s < STRIPS; ++s) load_queries(loaded[s], s, k);
      auto q = [&](int s) { return loaded[s]; };
#endif
      UNROLL for (int n = 0; n < BLOCK / 8; n += 2) {
        u32 b[4];
        load_matrices(b, keys + (swizzled<SIZE>(thread / 16 * 8 + thread % 8, thread / 8 % 2) ^ 32 * k) + 8 * n * SIZE);
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i)
          mma<true>(strips[i / 2].scores + 4 * (n + i % 2), q(i / 2), b + i % 2 * 2, k == 0, SCORE_ZERO_BITS);
      }
    }
  }

  void weigh(const Steps& steps, int n) {
    float k_scale = __shfl_sync(~0u, steps.k_scale, n), v_scale = __shfl_sync(~0u, steps.v_scale, n);
    UNROLL for (Strip& strip : strips) UNROLL for (int r = 0; r < 2; ++r) strip.scale[r] = strip.q_scale[r] * k_scale;
    if (int length = steps.length(n); uniform(length < BLOCK)) {
      int column = thread % 4 * 2;
      asm volatile("" : "+r"(column));  // keeps this a branch
      if (SPARSE && n < steps.in_tail) {
        const float16* biases = steps.p.tail_bias + steps.line() + (n * BLOCK + column);
        UNROLL for (Strip& strip : strips) strip.add_biases(reinterpret_cast<const u32*>(biases));
      } else {
        UNROLL for (Strip& strip : strips) strip.hide_keys_from(length - column);
      }
    }
    bool overflows = false;
    UNROLL for (Strip& strip : strips) strip.find_largest(), overflows |= strip.overflows();
    if (uniform(overflows)) {
      UNROLL for (Strip& strip : strips) strip.move_unit();
    }
#if EARLY
  }
  void weigh2(const Steps& steps, float v_scale) {
#endif
    UNROLL for (Strip& strip : strips) strip.weigh(v_scale);
  }

  void mix() {
    UNROLL for (int n = 0; n < SIZE / 8; ++n) {
      u32 b[4];
      load_matrices(b, values + swizzled<BLOCK>(thread % 8, thread / 8) + 8 * n * BLOCK);
      UNROLL for (Strip& strip : strips) strip.mix(n, b);
    }
  }

  // Each tile is copied while the other is in use.
  void attend(Steps& steps) {
    steps.look_up(0);
    copy_tile(keys, steps.keys(0).keys, steps.place(0));
#pragma unroll 1
    for (int n = 0; n < steps.count;) {
      u32 place = steps.place(n);
      await_copies();
      copy_tile(values, steps.keys(n).values, place);
      score();
      weigh(steps, n);
#if EARLY
      float v_scale = __shfl_sync(~0u, steps.v_scale, n);
#endif
      if (++n % 32 == 0) steps.look_up(n);
      place = steps.place(n);
      await_copies();
      copy_tile(keys, steps.keys(n).keys, place);  // after the last step, that step's again
#if EARLY
      weigh2(steps, v_scale);
#endif
      mix();
    }
    await_copies();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, PROGRAMS) void attend_mma_sync(const __grid_constant__ Operands p) {
  extern __shared__ __align__(128) u8 memory[];
  Warp warp{shared_address(memory)};
  int lane, block, column = threadIdx.x % 4 * 2, row = warp.first_row % BLOCK + warp.thread / 4;
  find_job<GROUP>(p, blockIdx.x, lane, block);
  int first = lane * p.blocks;
  // An odd last block is done twice.
  for (int n = 0; n < GROUP; ++n) copy_tile(warp.queries + n * TILE, p.queries, (first + min(block + n, p.blocks - 1)) * RUNS);
  if (GROUP > 1) block = min(block + int(warp.first_row / BLOCK), p.blocks - 1);
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i)
    warp.strips[i / 2].q_scale[i % 2] = max_or_nan(p.scale * p.q_scales[u64(first + block) * BLOCK + row + 8 * i], LEAST_SCALE);
#if HOLD
  await_copies();
  UNROLL for (int i = 0; i < STRIPS * SIZE / 32; ++i) warp.load_queries(warp.held[i % STRIPS][i / STRIPS], i % STRIPS, i / STRIPS);
#endif
  Steps steps(p, lane, block);
  if (SPARSE && threadIdx.x < steps.in_tail)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.tail_bias + steps.line() + threadIdx.x * BLOCK));
  warp.attend(steps);

  int start = p.starts[block] + row, end = p.starts[block + 1];
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    int place = start + 8 * i;
    warp.strips[i / 2].store(i % 2, output_row(p, lane, place) + column, p.tops + lane * SIZE + column, place < end);
  }
}
