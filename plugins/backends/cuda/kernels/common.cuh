// What every kernel uses. The generated source defines THREADS, the size of a block, before this.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr int WARPS = THREADS / 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr float NOTHING = -1e30f;  // the score of what cannot be seen

constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }
constexpr int round_up(int x, int y) { return ceil_div(x, y) * y; }
constexpr int least(int x, int y) { return x < y ? x : y; }
constexpr int most(int x, int y) { return x > y ? x : y; }

// For calling a template parameter's method with a variable. Without the copy, NVRTC 13.5 reads the
// parameter's fields from memory as the kernel runs.
template <auto X> consteval auto known() { return X; }

// An argument of a kernel, which becomes whatever pointer it is passed as.
struct Address {
  u64 value;
  template <class T> INLINE operator T *() const { return reinterpret_cast<T *>(value); }
};

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }

// Calls f(i) for i < COUNT, from `first` in steps of STRIDE. Short loops are unrolled by name,
// since NVRTC 13.0 does not unroll one that is shorter than the factor asked for.
template <int COUNT, int STRIDE, class F> INLINE void strided_loop(int first, F f) {
  constexpr int FULL = COUNT / STRIDE;
  if constexpr (FULL <= 16) {
    UNROLL for (int n = 0; n < FULL; n++) f(n * STRIDE + first);
  } else {
    _Pragma("unroll 8") for (int n = 0; n < FULL; n++) f(n * STRIDE + first);
  }
  if (COUNT % STRIDE && first < COUNT % STRIDE) f(FULL * STRIDE + first);
}

template <int COUNT, class F> INLINE void repeat(F f) { strided_loop<COUNT, 1>(0, f); }
template <int COUNT, class F> INLINE void spread(F f) { strided_loop<COUNT, THREADS>(threadIdx.x, f); }
template <int COUNT, class F> INLINE void spread_over_warp(F f) { strided_loop<COUNT, 32>(lane_index(), f); }

// Over runs of LANES lanes; each of them gets the result.
template <int LANES = 32> INLINE float warp_sum(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = 32> INLINE float warp_max(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// `scratch` is WARPS floats of shared memory.
INLINE float block_sum(float x, float *scratch) {
  x = warp_sum(x);
  __syncthreads();
  if (lane_index() == 0) scratch[warp_index()] = x;
  __syncthreads();
  float total = 0;
  UNROLL for (int w = 0; w < WARPS; w++) total += scratch[w];
  return total;
}

// Unlike fmaxf, it does not hide a NaN.
INLINE float maximum(float x, float y) { return x > y || x != x ? x : y; }

INLINE void add_scaled(float4 &sum, float by, float4 v) { sum.x += by * v.x, sum.y += by * v.y, sum.z += by * v.z, sum.w += by * v.w; }

INLINE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

// Integers that sort as their floats do.
INLINE u32 sortable(float x) {
  const u32 bits = __float_as_uint(x + 0.f);  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE int as_index(float x, int size) { return x >= size ? size - 1 : x > 0 ? int(x) : 0; }

enum class Function { none, silu, gelu_tanh, sigmoid, gelu, tanh, softplus, exp, log, sqrt, floor, relu2 };

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80))); }

template <Function F> INLINE float apply(float x) {
  if constexpr (F == Function::silu) return x * sigmoid(x);
  if constexpr (F == Function::gelu_tanh) return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
  if constexpr (F == Function::sigmoid) return x == x ? sigmoid(x) : x;
  if constexpr (F == Function::gelu) return 0.5f * x * erfcf(-0.7071067812f * x);
  if constexpr (F == Function::tanh) return tanhf(x);
  if constexpr (F == Function::softplus) return x > 20 ? x : log1pf(expf(x));
  if constexpr (F == Function::exp) return expf(x);
  if constexpr (F == Function::log) return logf(x);
  if constexpr (F == Function::sqrt) return sqrtf(x);
  if constexpr (F == Function::floor) return floorf(x);
  if constexpr (F == Function::relu2) return x < 0 ? 0 : x * x;
  return x;
}
