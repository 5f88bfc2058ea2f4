// The Hopper instructions that our CUDA kernels use, as functions. NVIDIA's PTX manual defines each.
// OPERAND, which the including kernel's launcher defines, is the type that the tensor cores multiply: bf16 or f16.

#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define QUOTED(x) #x
#define NAME(x) QUOTED(x)
#define MINUS_INFINITY __int_as_float(0xff800000)
constexpr float LOG2_E = 1.4426950408889634f;

// The two halves of `await_inputs` in launch.py.
INLINE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
INLINE void await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Each of a block's three warpgroups starts with 168 registers for a thread, and they may share them out anew.
template <int COUNT>
INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// As __syncthreads, which has number 0, for some of the block's threads.
template <int NUMBER, int THREADS>
INLINE void sync_threads() { asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }

// The same, and returns whether `holds` is true for any of them.
template <int NUMBER, int THREADS>
INLINE bool any_of_threads(bool holds) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any) : "r"((int)holds), "n"(NUMBER), "n"(THREADS) : "memory");
  return any;
}

INLINE int ceil_div(int x, int y) { return (u32)(x + y - 1) / y; }

// Over a warp's lanes up to this one.
template <typename T>
INLINE T running_sum(T x) {
  UNROLL for (int apart = 1; apart < 32; apart *= 2) x += __shfl_up_sync(~0u, x, apart) * (threadIdx.x % 32 >= apart);
  return x;
}

// Over the four lanes of a quad.
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Returns how many came before, and sees what they wrote. The last of `all` leaves the counter at 0.
INLINE u32 count_up(u32* counter, u32 all) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(all - 1) : "memory");
  return before;
}

// Policies for a read: whether its data should leave the L2 cache before other data does.
INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
INLINE u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Reads 16 bytes past the L1 cache.
INLINE void load_once(u32* to, const void* from) {
  asm volatile("ld.global.cg.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from), "l"(evict_first()) : "memory");
}

INLINE void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two floats as a pair of a 16-bit type, with `low` in the low half.
#define PACK(type, pair, low, high) asm("cvt.rn." NAME(type) "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high))

#define UNPACK(type, pair, low, high) \
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32." NAME(type) " %0, l; cvt.f32." NAME(type) " %1, h; }" \
      : "=f"(low), "=f"(high) : "r"(pair))

INLINE unsigned short fp8_from_floats(float low, float high) {
  unsigned short two;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(two) : "f"(low), "f"(high));
  return two;
}

INLINE u32 halves_from_fp8(unsigned short two) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
  return pair;
}

INLINE u32 halves_from_bf16(u32 pair) {
  PACK(f16, pair, __uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  return pair;
}

// A warp adds [16, 16] times [16, 8] to d. With g = lane / 4 and t = lane % 4, a thread has columns 2t and 2t + 1 of:
// row g of `a` in a0, row g + 8 in a1, and the same eight columns on in a2 and a3; row g of d in d[0] and d[1], and
// row g + 8 in the others. b0 has rows 2t and 2t + 1 of column g, and b1 the same eight rows on.
INLINE void multiply_in_warp(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME(OPERAND) "." NAME(OPERAND) ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Adds four or eight values to global memory, without waiting for what is there.
INLINE void add_in_memory(void* to, uint2 pairs) {
  asm volatile("red.global.add.noftz.v2." NAME(OPERAND) "x2 [%0], {%1, %2};" ::"l"(to), "r"(pairs.x), "r"(pairs.y));
}
INLINE void add_in_memory(void* to, uint4 pairs) {
  asm volatile("red.global.add.noftz.v4." NAME(OPERAND) "x2 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w));
}

// Shared memory is addressed by 32-bit offsets. A barrier there counts arrivals, and starts again when all are in.

INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's asynchronous copies have landed.
INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Keeps the barrier's round open until they have landed, and does not arrive.
INLINE void barrier_expect_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the barrier's round with this number. Round -1 has always ended.
INLINE void barrier_wait(u32 barrier, int round) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
      ::"r"(barrier), "r"(round & 1) : "memory");
}

// Copies 16 bytes in the background, or else writes zeros and reads nothing.
INLINE void copy_or_zero(u32 to, const void* from, bool real) {
  asm volatile("{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zeros; }"
               ::"r"(to), "l"(from), "r"((int)real) : "memory");
}

INLINE void copy_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a batch of this thread's copies, and waits until only the latest PENDING batches are unfinished.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE uint4 load_shared(u32 from) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(from) : "memory");
  return x;
}

INLINE void store_shared(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// Lets the tensor cores see what threads have written to shared memory.
INLINE void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A matrix of 16-bit values lies in shared memory as panels of 64 columns, one after another. In a panel, a row
// takes 128 bytes, and its eight 16-byte chunks are permuted by the row's number so that no reads share a bank.
template <int HEIGHT>
INLINE u32 chunk_offset(int row, int chunk) {
  return chunk / 8 * HEIGHT * 128 + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// How a tensor-core instruction finds its part of such a matrix, which starts at `address`.
template <int HEIGHT>
INLINE u64 descriptor(u32 address) {
  constexpr u64 PANEL = HEIGHT * 128, EIGHT_ROWS = 1024, PERMUTED = 1;
  return address >> 4 | PANEL >> 4 << 16 | EIGHT_ROWS >> 4 << 32 | PERMUTED << 62;
}

// The same two for a matrix of 16 columns, which lies as blocks of eight rows by one chunk.
INLINE u32 narrow_offset(int row, int chunk) { return row / 8 * 256 + chunk * 128 + row % 8 * 16; }
INLINE u64 narrow_descriptor(u32 address) { return address >> 4 | 128ull >> 4 << 16 | 256ull >> 4 << 32; }

// A warpgroup (four warps) multiplies [64, 16] by [16, N] in the background. A thread holds N / 2 of the sums:
// sums[4 * j + 2 * half + i] is row 16 * warp + lane / 4 + 8 * half, column 8 * j + 2 * (lane % 4) + i.

#define SUMS8(at) "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), \
                  "+f"(d[at + 4]), "+f"(d[at + 5]), "+f"(d[at + 6]), "+f"(d[at + 7])
#define SUMS32(at) SUMS8(at), SUMS8(at + 8), SUMS8(at + 16), SUMS8(at + 24)
#define FIRST8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST16 FIRST8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST24 FIRST16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST32 FIRST24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST64 FIRST32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(type, n, adds) "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; " \
                                "wgmma.mma_async.sync.aligned.m64n" NAME(n) "k16.f32." NAME(type) "." NAME(type)
#define WGMMA(n, adds) WGMMA_OF(OPERAND, n, adds)

enum Second { TRANSPOSED, PLAIN };  // whether `b` lies in shared memory as [N, 16] or as [16, N]

// d = a @ b, plus d if `adds`. Both are in shared memory.
template <int N, Second B>
INLINE void multiply_shared(float* d, u64 a, u64 b, int adds) {
  if constexpr (N == 32)
    asm volatile(WGMMA(32, "%18") " {" FIRST16 "}, %16, %17, adds, 1, 1, 0, %19; }"
                 : SUMS8(0), SUMS8(8) : "l"(a), "l"(b), "r"(adds), "n"((int)B));
  else if constexpr (N == 64)
    asm volatile(WGMMA(64, "%34") " {" FIRST32 "}, %32, %33, adds, 1, 1, 0, %35; }"
                 : SUMS32(0) : "l"(a), "l"(b), "r"(adds), "n"((int)B));
  else
    asm volatile(WGMMA(128, "%66") " {" FIRST64 "}, %64, %65, adds, 1, 1, 0, %67; }"
                 : SUMS32(0), SUMS32(32) : "l"(a), "l"(b), "r"(adds), "n"((int)B));
}

// The same with `a` as four pairs in registers, which are laid out as eight sums are.
template <int N, Second B>
INLINE void multiply_held(float* d, const u32* a, u64 b, int adds) {
  if constexpr (N == 16)
    asm volatile(WGMMA(16, "%13") " {" FIRST8 "}, {%8, %9, %10, %11}, %12, adds, 1, 1, %14; }"
                 : SUMS8(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"((int)B));
  else if constexpr (N == 32)
    asm volatile(WGMMA(32, "%21") " {" FIRST16 "}, {%16, %17, %18, %19}, %20, adds, 1, 1, %22; }"
                 : SUMS8(0), SUMS8(8) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"((int)B));
  else if constexpr (N == 64)
    asm volatile(WGMMA(64, "%37") " {" FIRST32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"
                 : SUMS32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"((int)B));
  else
    asm volatile(WGMMA(128, "%69") " {" FIRST64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70; }"
                 : SUMS32(0), SUMS32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"((int)B));
}

// The same for 64 columns in f16, whatever OPERAND is.
template <Second B>
INLINE void multiply_halves(float (&d)[32], const u32* a, u64 b, int adds) {
  asm volatile(WGMMA_OF(f16, 64, "%37") " {" FIRST32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"
               : SUMS32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"((int)B));
}

// The first two in FP8: [64, 32] by a transposed [32, N]. The operands take the same bytes, in the same places.
#define WGMMA_FP8(n, adds) "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; " \
                           "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3"

INLINE void multiply_fp8(float (&d)[32], u64 a, u64 b, int adds) {
  asm volatile(WGMMA_FP8(64, "%34") " {" FIRST32 "}, %32, %33, adds, 1, 1; }" : SUMS32(0) : "l"(a), "l"(b), "r"(adds));
}

template <int SUMS>
INLINE void multiply_fp8(float (&d)[SUMS], const u32* a, u64 b, int adds) {
  if constexpr (SUMS == 8)
    asm volatile(WGMMA_FP8(16, "%13") " {" FIRST8 "}, {%8, %9, %10, %11}, %12, adds, 1, 1; }"
                 : SUMS8(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
  else if constexpr (SUMS == 16)
    asm volatile(WGMMA_FP8(32, "%21") " {" FIRST16 "}, {%16, %17, %18, %19}, %20, adds, 1, 1; }"
                 : SUMS8(0), SUMS8(8) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
  else if constexpr (SUMS == 32)
    asm volatile(WGMMA_FP8(64, "%37") " {" FIRST32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1; }"
                 : SUMS32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
  else
    asm volatile(WGMMA_FP8(128, "%69") " {" FIRST64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1; }"
                 : SUMS32(0), SUMS32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
}

// Load and store an `a` to hold. Each lane gives the address of chunk lane / 16 of its warp's row lane % 16. If `a`
// lies transposed, it gives that of chunk lane / 8 % 2 of line lane / 16 * 8 + lane % 8.
#define OPERAND_COPIES(load, store, layout) \
  INLINE void load(u32* a, u32 from) { \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(from) : "memory"); \
  } \
  INLINE void store(u32 to, const u32* a) { \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 [%0], {%1, %2, %3, %4};" \
                 ::"r"(to), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory"); \
  }
OPERAND_COPIES(load_operand, store_operand, "")
OPERAND_COPIES(load_transposed, store_transposed, ".trans")

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int COUNT>
INLINE void pin(u32 (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Waits until only the latest PENDING commits are unfinished, and so `sums` are ready.
template <int PENDING, int COUNT>
INLINE void await_products(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(sums);
}
