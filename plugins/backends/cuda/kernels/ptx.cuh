// Every instruction that plain C++ cannot express. The tests' emulator replaces this file.
// compiler.py defines HAS_PDL and HAS_WGMMA.
//
// Matrix fragments: with g = lane / 4 and t = lane % 4, and rows of 32 bytes,
//   a[0..3]  bytes 4t to 4t + 3 of rows g and g + 8, then bytes 4t + 16 to 4t + 19 of both
//   b0, b1   bytes 4t to 4t + 3, and 4t + 16 to 4t + 19, of the other operand's row g
//   c[0..3]  a's row g with b's rows 2t and 2t + 1, then a's row g + 8 with the same
#pragma once

#define INLINE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

INLINE u8 *shared_memory() {
  extern __shared__ __align__(1024) u8 shared[];
  return shared;
}

// A kernel may start while the one before it still runs. Until it has waited, it may read only
// what no kernel of the step writes, and must write nothing. Every block waits before it ends.
INLINE void let_next_start() {
#if HAS_PDL
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous() {
#if HAS_PDL
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Loads of data that is used once, and so should be the first to leave the caches.
INLINE uint4 load_once(const uint4 *from) {
  uint4 v;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

INLINE u32 load_once(const u32 *from) {
  u32 v;
  asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(v) : "l"(from));
  return v;
}

INLINE u32 load_once(const u16 *from) {
  u32 v;
  asm volatile("ld.global.cs.u16 %0, [%1];" : "=r"(v) : "l"(from));
  return v;
}

INLINE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 4 or 16 bytes into shared memory, or of zeros if not `wanted`.
// A CACHED copy leaves its source in the L1 cache.
template <int BYTES, bool CACHED = BYTES == 4> INLINE void start_copy(void *to, const void *from, bool wanted = true) {
  if constexpr (!CACHED)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(wanted ? BYTES : 0) : "memory");
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Bulk copies (TMA) into shared memory, which chips with dependent launch have. They pass by the L1
// cache, where other loads would queue behind them. Each round of an mbarrier has one `expect`, and
// ends when so many bytes have come.
struct Arrivals {
  u64 word;

  INLINE void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // A multiple of 16 bytes, which are used once. With `shared::cluster`, sm_120 would call the driver.
  INLINE void start_copy(void *to, const void *from, u32 bytes) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(policy) : "memory");
  }

  INLINE void wait(u32 round) {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(shared_address(this)), "r"(round % 2) : "memory");
  }
};

// Four matrices of 8 rows of 16 bytes. Lane i points at row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&m)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// The same, but a lane gets 16-bit element g of rows 2t and 2t + 1.
INLINE void load_transposed(u32 (&m)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

#define MMA(shape, kind)                                                                       \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
INLINE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f"); }
INLINE void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f"); }
INLINE void mma_s8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r"); }
INLINE void mma_u8_s8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r"); }

// Sums that all begin at `start`, for rows of 32 bytes and of 16.
INLINE void fresh_mma_s8(int (&c)[4], int start, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
      : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(start));
}

INLINE void fresh_mma_s8(int (&c)[4], int start, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
      : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3]) : "r"(a0), "r"(a1), "r"(b), "r"(start));
}

// Hopper's asynchronous matmuls, issued by four warps together. `b` is ROWS rows of 128 bytes in
// shared memory, swizzled, and points at the 32 bytes to use in the first of them.
#if HAS_WGMMA
#define FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
template <int ROWS> INLINE void start_wide_mma(float (*c)[4], const u32 (&a)[4], const void *b) {
  static_assert(ROWS == 32 || ROWS == 64);
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024 / 16;
  const u64 description = SWIZZLED | EIGHT_ROWS << 32 | 1 << 16 | (shared_address(b) & 0x3FFFF) >> 4;
  if constexpr (ROWS == 32)
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(description));
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
                 "{%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(description));
}

// A matrix in shared memory, as slabs that are `apart` and have 32 bytes of each row. It has the 32-byte
// swizzle: the last four of every eight rows swap their halves. `start` is aligned to eight rows.
INLINE u64 describe(const void *start, u32 apart) {
  constexpr u64 SWIZZLED = 3ull << 62, EIGHT_ROWS = 256 / 16;
  return SWIZZLED | EIGHT_ROWS << 32 | apart / 16 << 16 | (shared_address(start) & 0x3FFFF) >> 4;
}
INLINE u64 advanced(u64 description, u32 bytes) { return description >> 32 << 32 | u32(description) + bytes / 16; }

#define SUMS_64 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
#define OF_KIND(kind, i) kind(c[i][0]), kind(c[i][1]), kind(c[i][2]), kind(c[i][3])
#define ALL_64(kind) OF_KIND(kind, 0), OF_KIND(kind, 1), OF_KIND(kind, 2), OF_KIND(kind, 3), OF_KIND(kind, 4), OF_KIND(kind, 5), OF_KIND(kind, 6), OF_KIND(kind, 7)
// Multiplies 64 rows of 32 bytes by 64 others: signed bytes into integers, or 16-bit floats into floats.
INLINE void start_wide_product(int (&c)[8][4], u64 a, u64 b, bool adds) {
  if (adds) asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 " SUMS_64 "%32, %33, 1;" : ALL_64("+r") : "l"(a), "l"(b));
  else asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 " SUMS_64 "%32, %33, 0;" : ALL_64("=r") : "l"(a), "l"(b));
}
INLINE void start_wide_product(float (&c)[8][4], u64 a, u64 b, bool adds) {
  if (adds) asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " SUMS_64 "%32, %33, 1, 1, 1, 0, 0;" : ALL_64("+f") : "l"(a), "l"(b));
  else asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " SUMS_64 "%32, %33, 0, 1, 1, 0, 0;" : ALL_64("=f") : "l"(a), "l"(b));
}

// Here `b` is 16 rows of 64 or 16 values, and its rows are summed over.
template <bool BF16, int VALUES> INLINE void start_wide_transposed(float (*c)[4], const u32 (&a)[4], u64 b) {
  static_assert(VALUES == 64 || VALUES == 16);
#define TRANSPOSED(type)                                                                                                               \
  if constexpr (VALUES == 64)                                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " " SUMS_64 "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;"         \
                 : ALL_64("+f") : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                                 \
  else                                                                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32." type "." type " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 1, 1, 1, 1;" \
                 : FOUR(0), FOUR(1) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (BF16) { TRANSPOSED("bf16"); }
  else { TRANSPOSED("f16"); }
}

INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_wide_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_wide_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_wide() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Keeps the compiler from moving a register's computation or use across this point.
INLINE void pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(int &x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void pin(u32 &x) { asm volatile("" : "+r"(x)::"memory"); }
#endif

// (x & mask) ^ bits in one instruction, which the compiler would make two.
INLINE u32 masked(u32 x, u32 mask, u32 bits) {
  u32 v;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(v) : "r"(x), "r"(mask), "r"(bits));
  return v;
}

// As __byte_perm, but a nibble with its highest bit set fills its byte with the chosen byte's sign.
INLINE u32 permute(u32 x, u32 y, u32 which) {
  u32 v;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(v) : "r"(x), "r"(y), "r"(which));
  return v;
}

// Pairs of 16-bit floats, the first in the low half.
#define PAIR(name, code, kind, ...)                                     \
  INLINE u32 name(__VA_ARGS__) {                                        \
    u32 v;                                                              \
    asm(code : "=r"(v) : kind(x), kind(y));                             \
    return v;                                                           \
  }
PAIR(pair_f16, "cvt.rn.f16x2.f32 %0, %2, %1;", "f", float x, float y)
PAIR(pair_bf16, "cvt.rn.bf16x2.f32 %0, %2, %1;", "f", float x, float y)
PAIR(multiply_f16, "mul.f16x2 %0, %1, %2;", "r", u32 x, u32 y)
PAIR(peak_f16, "{.reg .b32 a, b; abs.f16x2 a, %1; abs.f16x2 b, %2; max.NaN.f16x2 %0, a, b;}", "r", u32 x, u32 y)
PAIR(subtract_bf16, "{.reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 %0, %2, m, %1;}", "r", u32 x, u32 y)

INLINE u32 fma_f16(u32 x, u32 y, u32 z) {
  u32 v;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(v) : "r"(x), "r"(y), "r"(z));
  return v;
}

INLINE u32 twice(u32 pair, bool high) {
  u32 v;
  if (high) asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(v) : "r"(pair));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(v) : "r"(pair));
  return v;
}

INLINE float from_f16(u16 bits) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
  return v;
}

// Rounds towards zero, so a finite value stays finite.
INLINE u16 truncate_f16(float x) {
  u16 v;
  asm("cvt.rz.f16.f32 %0, %1;" : "=h"(v) : "f"(x));
  return v;
}

INLINE float fast_inverse(float x) {
  float v;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(v) : "f"(x));
  return v;
}

INLINE float fast_exp2(float x) {
  float v;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(v) : "f"(x));
  return v;
}
