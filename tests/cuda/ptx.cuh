// Stands in for the kernels' ptx.cuh, so that a C++ compiler can build them for an x86-64 CPU.
//
// Blocks run one after another, and a block's threads are coroutines that switch only where they
// must meet. Shared memory starts as NaN, and copies into it land as late as they are allowed to.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define INLINE inline
#define KERNEL(threads, blocks) static void
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using std::max, std::min;

struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
static struct { u32 x; } threadIdx, blockIdx;

namespace emulator {
constexpr int STACK_BYTES = 64 << 10;
struct Copy { void *to; const void *from; int bytes, group; };
struct Wide { std::function<void()> run; int group; };
struct Thread { void *stack; bool done, waited; int groups, wide_groups, meetings; std::vector<Copy> copies; std::vector<Wide> wides; };
struct Barrier { int expected, arrived; volatile int round; };
static Thread threads[THREADS];
static Barrier block_barrier, warp_barriers[THREADS / 32];
static u64 offers[THREADS / 32][2][32][4];
static void *scheduler;
static long progress;
static u8 *shared;

extern "C" void switch_stack(void **save, void *load);
asm(".text\n.hidden switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

[[noreturn]] static void fail(const char *why) {
  fprintf(stderr, "emulated block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, why);
  abort();
}
static Thread &self() { return threads[threadIdx.x]; }
static void release_if_full(Barrier &b) {
  progress++;
  if (b.arrived == b.expected) b.arrived = 0, b.round = b.round + 1;
}
static void meet(Barrier &b) {
  const int round = b.round;
  b.arrived++, release_if_full(b);
  while (b.round == round) switch_stack(&self().stack, scheduler);
}
// Every lane's offer, once all have made theirs.
template <class T> __attribute__((noinline)) static auto exchange(const T &offer) {
  auto &all = offers[threadIdx.x / 32][self().meetings++ % 2];
  memcpy(all[threadIdx.x % 32], &offer, sizeof offer);
  meet(warp_barriers[threadIdx.x / 32]);
  return [&all](int lane) { T value; memcpy((void *)&value, all[lane], sizeof value); return value; };
}
static void aligned(const void *p, int bytes) {
  if (u64(p) % bytes) fail("a misaligned access");
}

static void (*body)();
static void start() {
  body();
  self().done = true, block_barrier.expected--, release_if_full(block_barrier);
  switch_stack(&self().stack, scheduler);
}

// `must_wait`: whether a block that ends without `wait_for_previous` is a fault.
static void run(void (*kernel)(), int blocks, int shared_bytes, bool must_wait) {
  constexpr int GUARD = 4096;
  static u8 *stacks = (u8 *)aligned_alloc(16, THREADS * STACK_BYTES);
  alignas(1024) static u8 memory[(256 << 10) + GUARD];
  body = kernel, shared = memory;
  for (blockIdx.x = 0; blockIdx.x < u32(blocks); blockIdx.x++) {
    memset(shared, 0xFF, shared_bytes + GUARD);
    block_barrier = {THREADS};
    for (int i = 0; i < THREADS; i++) {
      void **top = (void **)(stacks + (i + 1) * STACK_BYTES - i % 61 * 64) - 8;
      top[6] = (void *)start;
      threads[i] = {top}, warp_barriers[i / 32] = {32};
    }
    while (block_barrier.expected) {
      const long before = progress;
      // A warp runs as far as it can, and the order differs by block, to expose missing barriers.
      for (int w = 0; w < THREADS / 32; w++)
        for (long seen = -1; seen != progress;) {
          seen = progress;
          for (int lane = 0; lane < 32; lane++) {
            threadIdx.x = blockIdx.x % 2 ? THREADS - 1 - 32 * w - lane : 32 * w + lane;
            if (!self().done) switch_stack(&scheduler, self().stack);
          }
        }
      if (progress == before) fail("threads wait for each other for ever");
    }
    if (must_wait && !threads[0].waited) fail("ended without waiting for the previous kernel");
    if (std::count(shared + shared_bytes, shared + shared_bytes + GUARD, 0xFF) != GUARD) fail("wrote past shared memory");
  }
}
}  // namespace emulator

#define EMULATE(kernel, must_wait)                                                    \
  static Arguments given;                                                             \
  extern "C" void launch(const Arguments *arguments, int blocks, int shared_bytes) {  \
    given = *arguments;                                                               \
    emulator::run([] { kernel(given); }, blocks, shared_bytes, must_wait);            \
  }

INLINE void __syncthreads() { emulator::meet(emulator::block_barrier); }
INLINE void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
INLINE void __syncwarp() { emulator::exchange(0); }
template <class T> T __shfl_sync(u32, T x, int lane, int width = 32) { return emulator::exchange(x)((threadIdx.x % 32 & -width) | (lane & (width - 1))); }
template <class T> T __shfl_xor_sync(u32, T x, int step) { return emulator::exchange(x)(threadIdx.x % 32 ^ step); }
template <class T> T __shfl_up_sync(u32, T x, int step) { return emulator::exchange(x)(threadIdx.x % 32 - (threadIdx.x % 32 >= step) * step); }
template <class F> u32 fold_lanes(u32 x, F f) {
  const auto of = emulator::exchange(x);
  for (int lane = 0; lane < 32; lane++) x = f(x, of(lane));
  return x;
}
INLINE u32 __ballot_sync(u32, bool x) { return fold_lanes(u32(x) << threadIdx.x % 32, [](u32 a, u32 b) { return a | b; }); }
INLINE bool __any_sync(u32, bool x) { return __ballot_sync(0, x); }
INLINE u32 __reduce_max_sync(u32, u32 x) { return fold_lanes(x, [](u32 a, u32 b) { return max(a, b); }); }
INLINE u32 __reduce_min_sync(u32, u32 x) { return fold_lanes(x, [](u32 a, u32 b) { return min(a, b); }); }
INLINE void atomicMax(u32 *to, u32 x) { *to = max(*to, x); }
template <class T> T atomicAdd(T *to, T x) { return (*to += x) - x; }

INLINE float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
INLINE float __int_as_float(int x) { return std::bit_cast<float>(x); }
INLINE u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
INLINE u32 __byte_perm(u32 x, u32 y, u32 which) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32((u64(y) << 32 | x) >> (which >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
INLINE u32 permute(u32 x, u32 y, u32 which) {
  u32 result = __byte_perm(x, y, which);
  for (int i = 0; i < 4; i++)
    if (which >> 4 * i & 8) result = result >> 8 * i & 128 ? result | 255u << 8 * i : result & ~(255u << 8 * i);
  return result;
}
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __expf expf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define fast_exp2 exp2f
INLINE float __fdividef(float x, float y) { return x / y; }
INLINE float fast_inverse(float x) { return 1 / x; }
INLINE float __fmul_rn(float x, float y) { return x * y; }
INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }

INLINE u8 *shared_memory() { return emulator::shared; }
INLINE void let_next_start() {}
INLINE void wait_for_previous() { emulator::self().waited = true; }
template <class T> T load_once(const T *from) { return emulator::aligned(from, sizeof(T)), *from; }

template <int BYTES, bool CACHED = false> void start_copy(void *to, const void *from, bool wanted = true) {
  emulator::aligned(to, BYTES), emulator::aligned(from, BYTES);
  memset(to, 0xFF, BYTES);
  emulator::self().copies.push_back({to, wanted ? from : nullptr, BYTES, emulator::self().groups});
}
INLINE void end_copy_group() { emulator::self().groups++; }
template <int PENDING> void wait_for_copies() {
  std::erase_if(emulator::self().copies, [](const emulator::Copy &c) {
    if (c.group >= emulator::self().groups - PENDING) return false;
    return c.from ? memcpy(c.to, c.from, c.bytes) : memset(c.to, 0, c.bytes), true;
  });
}

struct alignas(8) Arrivals {
  volatile int rounds, expected;
  static inline std::vector<std::pair<Arrivals *, emulator::Copy>> started;

  void open() { rounds = 0, expected = -1; }
  void expect(u32 bytes) {
    if (expected != -1 || rounds < 0) emulator::fail("an mbarrier is not ready");
    expected = bytes, emulator::progress++;
  }
  void start_copy(void *to, const void *from, u32 bytes) {
    emulator::aligned((void *)(u64(to) | u64(from) | bytes), 16);
    memset(to, 0xFF, bytes), started.push_back({this, {to, from, int(bytes)}}), emulator::progress++;
  }
  void wait(u32 round) {
    while (rounds % 2 == round % 2) {
      int bytes = 0;
      for (const auto &[barrier, copy] : started) bytes += (barrier == this) * copy.bytes;
      if (bytes != expected) {
        emulator::switch_stack(&emulator::self().stack, emulator::scheduler);
        continue;
      }
      std::erase_if(started, [&](const auto &each) { return each.first == this && memcpy(each.second.to, each.second.from, each.second.bytes); });
      rounds = rounds + 1, expected = -1, emulator::progress++;
    }
  }
};

INLINE void load_matrices(u32 (&m)[4], const void *row) {
  emulator::aligned(row, 16);
  const auto row_of = emulator::exchange(*(const uint4 *)row);
  for (int i = 0; i < 4; i++) {
    const uint4 words = row_of(8 * i + threadIdx.x % 32 / 4);
    memcpy(&m[i], (const u8 *)&words + threadIdx.x % 4 * 4, 4);
  }
}

INLINE void load_transposed(u32 (&m)[4], const void *row) {
  emulator::aligned(row, 16);
  const auto row_of = emulator::exchange(*(const uint4 *)row);
  for (int i = 0; i < 8; i++) {
    const uint4 words = row_of(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    memcpy((u8 *)m + 2 * i, (const u8 *)&words + threadIdx.x % 32 / 4 * 2, 2);
  }
}

INLINE float from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
INLINE u32 pair_f16(float x, float y) { return std::bit_cast<u16>(_Float16(x)) | std::bit_cast<u16>(_Float16(y)) << 16; }
INLINE u32 pair_bf16(float x, float y) {
  const auto round = [](float v) { const u32 b = __float_as_uint(v); return v != v ? 0x7FFF : (b + 0x7FFF + (b >> 16 & 1)) >> 16; };
  return round(x) | round(y) << 16;
}
INLINE float f16_at(u32 pair, int i) { return from_f16(pair >> 16 * i); }
INLINE float bf16_at(u32 pair, int i) { return __uint_as_float(pair >> 16 * i << 16); }
INLINE int s8_at(u32 four, int i) { return (signed char)(four >> 8 * i); }
INLINE int u8_at(u32 four, int i) { return u8(four >> 8 * i); }
INLINE u32 fma_f16(u32 x, u32 y, u32 z) { return pair_f16(f16_at(x, 0) * f16_at(y, 0) + f16_at(z, 0), f16_at(x, 1) * f16_at(y, 1) + f16_at(z, 1)); }
INLINE u32 multiply_f16(u32 x, u32 y) { return fma_f16(x, y, 0); }
INLINE u32 peak_f16(u32 x, u32 y) { return max(x & 0x7FFF, y & 0x7FFF) | max(x & 0x7FFF0000, y & 0x7FFF0000); }
INLINE u16 truncate_f16(float x) {
  const u16 nearest = pair_f16(x, 0);
  return nearest - (fabsf(from_f16(nearest)) > fabsf(x));
}
INLINE int __dp4a(int x, int y, int sum) {
  for (int i = 0; i < 4; i++) sum += s8_at(x, i) * s8_at(y, i);
  return sum;
}
INLINE u32 subtract_bf16(u32 x, u32 y) { return pair_bf16(bf16_at(x, 0) - bf16_at(y, 0), bf16_at(x, 1) - bf16_at(y, 1)); }
INLINE u32 masked(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
INLINE u32 twice(u32 pair, bool high) { return (high ? pair >> 16 : pair & 0xFFFF) * 0x10001; }

template <int COUNT, auto AT, auto B_AT = AT, class T> __attribute__((noinline)) void emulated_mma(T (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Offer { u32 a[4], b[2]; };
  const auto of = emulator::exchange(Offer{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int quarter = 0; quarter < 4; quarter++) {
    const Offer rows = of(4 * g + quarter), columns[2] = {of(8 * t + quarter), of(8 * t + 4 + quarter)};
    for (int k = 0; k < 2 * COUNT; k++)
      for (int i = 0; i < 4; i++) c[i] += AT(rows.a[k / COUNT * 2 + i / 2], k % COUNT) * B_AT(columns[i % 2].b[k / COUNT], k % COUNT);
  }
}
#define mma_f16 emulated_mma<2, f16_at>
#define mma_bf16 emulated_mma<2, bf16_at>
#define mma_s8 emulated_mma<4, s8_at>
#define mma_u8_s8 emulated_mma<4, u8_at, s8_at>
INLINE void fresh_mma_s8(int (&c)[4], int start, const u32 (&a)[4], u32 b0, u32 b1) { std::fill_n(c, 4, start), mma_s8(c, a, b0, b1); }
INLINE void fresh_mma_s8(int (&c)[4], int start, u32 a0, u32 a1, u32 b) { fresh_mma_s8(c, start, {a0, a1, 0, 0}, b, 0); }

// Hopper's matmuls read shared memory and write their sums as late as they are allowed to.
#define HAS_WGMMA 1
INLINE void publish_shared() {}
INLINE void begin_wide_group() {}
INLINE void end_wide_group() { emulator::self().wide_groups++; }
template <class T> void pin(T &) {}
template <int PENDING> void wait_for_wide() {
  std::erase_if(emulator::self().wides, [](const emulator::Wide &w) { return w.group < emulator::self().wide_groups - PENDING && (w.run(), true); });
}
INLINE u64 describe(const void *start, u32 apart) { return u64(apart) << 20 | (const u8 *)start - emulator::shared; }
INLINE u64 advanced(u64 description, u32 bytes) { return description + bytes; }

namespace emulator {
template <class T> T described(u64 matrix, int row, int byte) {
  const u8 *start = shared + (matrix & 0xFFFFF), *at = start + byte / 32 * (matrix >> 20) + 32 * row + byte % 32;
  aligned(start, 256);
  return *(const T *)(u64(at) ^ u64(at) >> 3 & 16);
}
static u32 word_of(u64 matrix, int row, int word) { return described<u32>(matrix, row, 4 * word); }

// a(half, word) and b(column, word) give the operands' rows of 32 bytes.
template <int COUNT, auto AT, class T> void start_wide(T (*c)[4], int columns, bool adds, auto a, auto b) {
  const int t = threadIdx.x % 4;
  self().wides.push_back({[=] {
    for (int i = 0; i < columns / 2; i++) {
      T sum = adds ? c[i / 4][i % 4] : 0;
      for (int word = 0; word < 8; word++)
        for (u32 k = 0, x = a(i / 2 % 2, word), y = b(i / 4 * 8 + 2 * t + i % 2, word); k < COUNT; k++) sum += AT(x, k) * AT(y, k);
      c[i / 4][i % 4] = sum;
    }
  }, self().wide_groups});
}

static auto rows_of(const u32 (&a)[4]) {
  const auto of = exchange(uint4{a[0], a[1], a[2], a[3]});
  struct alignas(16) { u32 quarters[4][4]; } own;
  for (int quarter = 0; quarter < 4; quarter++) *(uint4 *)own.quarters[quarter] = of(threadIdx.x % 32 / 4 * 4 + quarter);
  return [own](int half, int word) { return own.quarters[word % 4][word / 4 * 2 + half]; };
}
}  // namespace emulator

template <int ROWS> void start_wide_mma(float (*c)[4], const u32 (&a)[4], const void *b) {
  emulator::start_wide<2, f16_at>(c, ROWS, true, emulator::rows_of(a), [b](int row, int word) { return *(const u32 *)(u64(b) + 128 * row + 4 * word ^ row % 8 * 16); });
}
template <class T> __attribute__((noinline)) void start_wide_product(T (&c)[8][4], u64 a, u64 b, bool adds) {
  const auto rows = [a, first = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4](int half, int word) { return emulator::word_of(a, first + 8 * half, word); };
  const auto columns = [b](int row, int word) { return emulator::word_of(b, row, word); };
  if constexpr (std::is_same_v<T, int>) emulator::start_wide<4, s8_at>(c, 64, adds, rows, columns);
  else emulator::start_wide<2, f16_at>(c, 64, adds, rows, columns);
}
template <bool BF16, int VALUES> __attribute__((noinline)) void start_wide_transposed(float (*c)[4], const u32 (&a)[4], u64 b) {
  emulator::start_wide<2, BF16 ? bf16_at : f16_at>(c, VALUES, true, emulator::rows_of(a), [b](int column, int word) {
    const auto at = [&](int k) { return emulator::described<u16>(b, k, 2 * column); };
    return at(2 * word) | u32(at(2 * word + 1)) << 16;
  });
}
