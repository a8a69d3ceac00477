// Hopper's instructions, one function each.

#pragma once
#include "common.cuh"

// True in one thread of the warp, in a way that lets ptxas keep the copy engine's operands in uniform registers.
inline bool elect() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A phase ends when all its arrivals, and all the bytes that they announced, are in.
struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// By the copy engine, from global to shared memory.
inline void copy(void* to, const void* from, int bytes, Barrier& counting) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&counting)) : "memory");
}

// Puts ordinary accesses to shared memory before later ones by the copy engine and the tensor cores.
inline void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int COUNT>
inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Names a swizzled matrix in shared memory whose rows are WIDTH (64 or 128) bytes.
template <int WIDTH>
inline u64 describe(u32 address_over_16) {
  return u64((WIDTH == 128 ? 1u : 2u) << 30 | 8 * WIDTH / 16) << 32 | (address_over_16 + (1 << 16));
}

#define FOUR(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define SIXTEEN(kind, i) FOUR(kind, i), FOUR(kind, i + 4), FOUR(kind, i + 8), FOUR(kind, i + 12)

// d = a @ b.T, plus d if ADD, over 32 bytes of depth. Of each 8 columns of d, a thread holds two, in two rows.
template <bool ADD>
inline void mma(int (&d)[64], const u32 (&a)[4], u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
      "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
      "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, {%64, %65, %66, "
      "%67}, %68, %69;"
      : SIXTEEN("+r", 0), SIXTEEN("+r", 16), SIXTEEN("+r", 32), SIXTEEN("+r", 48)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

template <bool ADD>
inline void mma(float (&d)[68], const u32 (&a)[4], u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
      "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
      "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67}, "
      "{%68, %69, %70, %71}, %72, %73, 1, 1;"
      : SIXTEEN("+f", 0), SIXTEEN("+f", 16), SIXTEEN("+f", 32), SIXTEEN("+f", 48), FOUR("+f", 64)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

template <bool ADD>
inline void mma(float (&d)[36], const u32 (&a)[4], u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
      "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, %41, 1, 1;"
      : SIXTEEN("+f", 0), SIXTEEN("+f", 16), FOUR("+f", 32)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

inline void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <typename Result>
inline void mma_finish(Result& result) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(result);
}
