// The attention loop for NVIDIA GPUs from Ampere on, with INT8 `mma.sync` for both products: GeForce cards halve the
// rate of every MMA that sums in fp32. Its reference is `reference.block_attention` with `Int8Rounding`.
//
// Each warp holds two strips of 16 queries, so that a load of k or v from shared memory feeds two MMAs. A SPARSE
// program takes one query block, and four fit a processor with 100 KB. A dense one takes two, which share their tiles.
//
// No result of an MMA is converted to a float:
// - Scores are summed onto the bits of 1.5 x 2^23, so they are that float plus the score.
// - Values are stored plus 128, so their weighted sums are positive. As floats those are subnormal: the sum x 2^-149.
//   FMAs take subnormals at full speed, and 128 times the sum of the weights is taken off at the end.

#include "common.cuh"

#define UNROLL _Pragma("unroll")

constexpr int GROUP = SPARSE ? 1 : 2, STRIPS = 2, ROWS = 2 * STRIPS;
constexpr int THREADS = GROUP * BLOCK / (16 * STRIPS) * 32;
constexpr u32 RUNS = TILE / 16;  // of 16 bytes
constexpr int SCORE_ZERO_BITS = 0x4B400000, MINUS_INFINITY_BITS = 0xFF800000;
constexpr float SCORE_ZERO = 12582912.0f, VALUE_ZERO = 128, LOG2_TOP_WEIGHT = 7.99435344f;  // of 255
constexpr float NOTHING = -1e30f;
constexpr float LEAST_SCALE = 1e-18f;  // of q or k, so that their product has a reciprocal
// log2 of what a block's subnormal sums are multiplied by: when the unit has just moved, and at most.
constexpr float USUAL_SHARE = 80, MOST_SHARE = 120;

#define MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%10, %11, %12, %13};"                                                                              \
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c(0)), "r"(c(1)), "r"(c(2)), "r"(c(3)))

// Adds a @ b.T, over 32 bytes of depth, to d, or if this is the `first` term, to `start`.
template <bool SIGNED>
inline void mma(int* d, const u32* a, const u32* b, bool first, int start) {
  auto c = [&](int i) { return first ? start : d[i]; };
  if constexpr (SIGNED) MMA("s8.s8");
  else MMA("u8.u8");
}

// Four matrices of 8 rows of 16 bytes. Each thread names one row.
inline void load_matrices(u32 (&x)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
}

// Where a run of 16 bytes lies in a tile whose rows are WIDTH bytes: `prepare._places`.
template <int WIDTH>
inline u32 swizzled(u32 row, u32 run) { return row * WIDTH + (run ^ (row * WIDTH / 128 % (WIDTH / 16))) * 16; }

// Starts to copy the tile whose first run is `place`.
inline void copy_tile(u32 to, const u8* tiles, u32 place) {
  const u8* from = tiles + u64(place + threadIdx.x) * 16;
  to += threadIdx.x * 16;
  UNROLL for (int n = 0; n < TILE; n += THREADS * 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + n), "l"(from + n) : "memory");
}

inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

inline float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The online softmax of a warp's queries. Each key block's largest weight becomes 255, so that no block is flushed by
// an earlier peak. Its sums are then added in units of 2^`unit`, which fp32's range lets stay put for long.
//
// Four threads hold the same four rows, two in each strip. To save registers, each keeps the accounts of one.
struct Softmax {
  float out[STRIPS][SIZE / 2] = {};
  float q_scale, unit = NOTHING;
  float total = 0, zeros = 0;  // the sums of weights, without and with the values' scales

  // Of the key block in hand:
  int scores[STRIPS][32];
  float scales[ROWS], shifts[ROWS], shares[ROWS], top;
  u32 weights[STRIPS][2][4];

  static float of_row(float own, int row) { return __shfl_sync(~0u, own, row, ROWS); }

  void hide_keys_from(int length) {
    UNROLL for (auto& strip : scores) UNROLL for (int i = 0; i < 32; ++i)
      if (i / 4 * 8 + i % 2 >= length) strip[i] = MINUS_INFINITY_BITS;
  }

  // `biases` are base-2 exponents in fp16: 0 or more, or minus infinity, since scores are compared as integers.
  void add_biases(const u32* biases, float k_scale) {
    float to_score[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) to_score[r] = of_row(reciprocal_fast(q_scale * k_scale), r);
    UNROLL for (int i = 0; i < 32; ++i) UNROLL for (int s = 0; s < STRIPS; ++s) {
      float2 bias = unpack_halves(biases[i / 4 * 4]);
      float score = __int_as_float(scores[s][i]);
      scores[s][i] = __float_as_int(fmaf(i % 2 ? bias.y : bias.x, to_score[2 * s + row_of(i)], score));
    }
  }

  // Combines each row's four parts, and gives this thread's own row.
  template <typename Combine>
  static int gather(const int (&parts)[ROWS], Combine combine) {
    auto trade = [&](int a, int b, int bit) {
      bool second = threadIdx.x & bit;
      return combine(second ? b : a, __shfl_xor_sync(~0u, second ? a : b, bit));
    };
    return trade(trade(parts[0], parts[1], 1), trade(parts[2], parts[3], 1), 2);
  }

  void find_shifts(float k_scale) {
    int most[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const int* own = scores[r / 2] + r % 2 * 2;
      most[r] = max(own[0], own[1]);
      UNROLL for (int i = 4; i < 32; i += 4) most[r] = max(max(most[r], own[i]), own[i + 1]);
    }
    float largest = __int_as_float(gather(most, [](int a, int b) { return max(a, b); })), scale = q_scale * k_scale;
    top = __fmul_rn(largest - SCORE_ZERO, scale);
    UNROLL for (int r = 0; r < ROWS; ++r)
      scales[r] = of_row(scale, r), shifts[r] = of_row(fmaf(largest, -scale, LOG2_TOP_WEIGHT), r);
  }

  void move_unit() {
    float moved = fmaxf(unit, top - USUAL_SHARE), keep = exp2_fast(unit - moved);
    unit = moved, total *= keep, zeros *= keep;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float kept = of_row(keep, r);
      UNROLL for (int i = r % 2 * 2; i < SIZE / 2; i += 4) out[r / 2][i] *= kept, out[r / 2][i + 1] *= kept;
    }
  }

  // A row with no key left has NaN weights, which round to 0.
  void weigh() {
    UNROLL for (int s = 0; s < STRIPS; ++s) pack_weights(weights[s], [&](int i) {
      return exp2_fast(fmaf(__int_as_float(scores[s][i]), scales[2 * s + row_of(i)], shifts[2 * s + row_of(i)]));
    });
    UNROLL for (auto& strip : weights) UNROLL for (auto& run : strip) pin(run);
  }

  // Finds what this block's sums are multiplied by, and adds its weights to the accounts.
  void share_out(float v_scale) {
    float share = exp2_fast(top - unit);
    int sums[ROWS] = {};
    UNROLL for (int r = 0; r < ROWS; ++r) {
      shares[r] = of_row(share * v_scale, r);
      UNROLL for (int n = 0; n < 4; ++n)
        asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sums[r]) : "r"(weights[r / 2][n / 2][n % 2 * 2 + r % 2]));
    }
    float sum = __int_as_float(gather(sums, [](int a, int b) { return a + b; }));
    total = fmaf(sum, share, total), zeros = fmaf(sum, share * v_scale, zeros);
  }

  void store(const Operands& p, int lane, int block, int row) const {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float zero = of_row(VALUE_ZERO * zeros, r), mean = of_row(reciprocal_fast(total), r);
      store_row(p, lane, block, row + 8 * r, [&](int i) { return (out[r / 2][i + r % 2 * 2] - zero) * mean; });
    }
  }
};

// The queries of one warp.
struct Job {
  int lane, first_block, block, row;  // `row` is this thread's first in an MMA's result

  Job(const Operands& p, int number) {
    u32 thread = threadIdx.x, warp_row = thread / 32 * 16 * STRIPS;
    find_job<GROUP>(p, number, lane, first_block);
    block = GROUP == 1 ? first_block : min(first_block + int(warp_row / BLOCK), p.blocks - 1);  // an odd one goes twice
    row = warp_row % BLOCK + thread % 32 / 4;
  }
};

// A program's key tiles in order: the tail's, then the listed blocks. Each thread of a warp looks one of the next 32
// up, so that the lookups wait for memory together. The step in hand is in `slot`, and the next must be there too.
struct Steps {
  const Operands& p;
  u32 own;  // the query block, counted over all lanes
  int in_tail, count, slot;
  u32 place_and_length;  // the length lies in the low bits, and is 0 in the tail
  float k_scale, v_scale;

  Steps(const Operands& p, u32 own) : p(p), own(own) {
    count = SPARSE ? p.counts[own] : p.blocks;
    in_tail = SPARSE && p.tail.keys && count < p.blocks ? tail_tiles() : 0;
    count += in_tail;
  }

  u32 tail_tiles() const { return (u32(p.blocks) + BLOCK - 1) / BLOCK; }
  u64 line() const { return u64(own) * tail_tiles() * BLOCK; }
  const Keys& keys(int n) const { return SPARSE && n < in_tail ? p.tail : p.exact; }
  template <typename Number>
  Number get(Number own, int ahead = 0) const { return __shfl_sync(~0u, own, slot + ahead); }
  u32 place(int ahead) const { return get(place_and_length, ahead) / RUNS * RUNS; }
  int length() const { return get(place_and_length) % RUNS; }

  void look_up(int first) {
    int n = min(first + int(threadIdx.x % 32), count - 1), length = 0;
    u32 lane = own / p.blocks, tile = lane * tail_tiles() + n;
    if (!SPARSE || n >= in_tail) {
      int j = SPARSE ? p.lists[line() + (n - in_tail)] : n;
      tile = lane * p.blocks + j, length = p.starts[j + 1] - p.starts[j];
    }
    slot = 0, place_and_length = tile * RUNS + length;
    k_scale = max_or_nan((length ? p.exact.scales : p.tail.scales)[tile], LEAST_SCALE);
    v_scale = (length ? p.exact.value_scales : p.tail.value_scales)[tile];
  }
};

struct Warp : Softmax {
  u32 queries, keys = queries + GROUP * TILE, values = keys + TILE;  // in shared memory
  u32 thread = threadIdx.x % 32;

  explicit Warp(u32 memory) : queries(memory) {}

  void score() {
    u32 q_place = swizzled<SIZE>(threadIdx.x / 32 * 16 * STRIPS + thread % 16, thread / 16);
    u32 k_place = swizzled<SIZE>(thread / 16 * 8 + thread % 8, thread / 8 % 2);
    UNROLL for (int k = 0; k < SIZE; k += 32) {
      u32 a[STRIPS][4], b[4];
      UNROLL for (int s = 0; s < STRIPS; ++s) load_matrices(a[s], queries + (q_place ^ k) + 16 * s * SIZE);
      UNROLL for (int n = 0; n < BLOCK / 8; n += 2) {
        load_matrices(b, keys + (k_place ^ k) + 8 * n * SIZE);
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i)
          mma<true>(scores[i / 2] + 4 * (n + i % 2), a[i / 2], b + i % 2 * 2, k == 0, SCORE_ZERO_BITS);
      }
    }
  }

  void mask(const Steps& steps, int n, float k_scale) {
    int length = steps.length();
    if (!uniform(length < BLOCK)) return;
    int column = threadIdx.x % 4 * 2;
    asm volatile("" : "+r"(column));  // keeps this a branch
    if (SPARSE && length == 0)
      add_biases(reinterpret_cast<const u32*>(steps.p.tail_bias + steps.line() + (n * BLOCK + column)), k_scale);
    else hide_keys_from(length - column);
  }

  // Adds the weighted values of these channels to the output.
  template <int FIRST, int END>
  void mix() {
    UNROLL for (int n = FIRST / 8; n < END / 8; ++n) {
      u32 b[4];
      load_matrices(b, values + swizzled<BLOCK>(thread % 8, thread / 8) + 8 * n * BLOCK);
      UNROLL for (int s = 0; s < STRIPS; ++s) {
        int sums[4];
        mma<false>(sums, weights[s][0], b, true, 0);
        mma<false>(sums, weights[s][1], b + 2, false, 0);
        float* own = out[s] + 4 * n;
        UNROLL for (int i = 0; i < 4; ++i) own[i] = fmaf(__int_as_float(sums[i]), shares[2 * s + row_of(i)], own[i]);
      }
    }
    UNROLL for (auto& strip : out) pin(strip);
  }

  // The tile of values is copied while the keys are in use, and the next of keys while the values are.
  void attend(Steps& steps) {
    steps.look_up(0);
    copy_tile(keys, steps.keys(0).keys, steps.place(0));
#pragma unroll 1
    for (int n = 0; uniform(n < steps.count); ++n) {
      u32 place = steps.place(0);
      await_copies();
      copy_tile(values, steps.keys(n).values, place);
      score();
      float k_scale = steps.get(steps.k_scale), v_scale = steps.get(steps.v_scale);
      mask(steps, n, k_scale);
      find_shifts(k_scale);
      place = steps.place(1);
      await_copies();
      copy_tile(keys, steps.keys(n + 1).keys, place);  // after the last step, that step's again
      weigh();
      if (uniform(top - unit > MOST_SHARE)) move_unit();
      share_out(v_scale);
      // This branch parts the MMAs. Without it ptxas starts so many of them at once that their results spill.
      mix<0, SIZE * 5 / 8>();
      if (++steps.slot == 31) steps.look_up(n + 1);
      mix<SIZE * 5 / 8, SIZE>();
    }
    await_copies();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 256 / THREADS)
void attend_mma_sync(const __grid_constant__ Operands p) {
  extern __shared__ __align__(128) u8 memory[];
  Warp warp(shared_address(memory));
  int number = blockIdx.x;
  Job job(p, number);
  u32 first = job.lane * p.blocks;
  UNROLL for (int n = 0; n < GROUP; ++n)
    copy_tile(warp.queries + n * TILE, p.queries, (first + min(job.first_block + n, p.blocks - 1)) * RUNS);
  float q_scale = p.q_scales[u64(first + job.block) * BLOCK + job.row + threadIdx.x % ROWS * 8];
  warp.q_scale = max_or_nan(p.scale * q_scale, LEAST_SCALE);
  Steps steps(p, first + job.block);
  if (threadIdx.x < steps.in_tail)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.tail_bias + steps.line() + threadIdx.x * BLOCK));
  if constexpr (GATED) prefetch_gates<THREADS>(p, job.lane, job.block);

  warp.attend(steps);
  if constexpr (!SPARSE) {  // found again, because the loop has no register to hold it
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(number));
    job = Job(p, number);
  }
  warp.store(p, job.lane, job.block, job.row);
}
