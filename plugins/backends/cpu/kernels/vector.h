// SIMD for every kernel, written with the vector extensions of clang and gcc.
//
// An instruction set supplies what those cannot say:
//   LANES            32-bit lanes in a vector
//   BYTE_ZERO        the byte that stands for 0 in 8-bit codes: 128 if they are unsigned, else 0
//   load_f16, store_f16
//                    LANES halves as floats
//   look_up          each byte, from 0 to 15, replaced by that entry of a table
//   joined           LANES / 4 quads as one vector
//   any_greater      whether any lane of a exceeds that of b
//   Dot, dot_start, dot_add, dot_total
//                    a running integer dot product in each lane. dot_add multiplies a lane's four
//                    code bytes by x[4 * step] to x[4 * step + 3], which all lanes share. Codes of
//                    fewer than 8 bits are unsigned, and x is within -127 to 127.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define CACHE_LINE 64

#ifdef ISA_amx  // which adds only matmul_amx.h
#define ISA_avx512
#endif

#if defined(ISA_avx512) || defined(ISA_avx512bw)
#define LANES 16
#define EACH_LANE(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a), \
                        f(8, a), f(9, a), f(10, a), f(11, a), f(12, a), f(13, a), f(14, a), f(15, a)
#elif defined(ISA_avx2) || defined(ISA_avxvnni)
#define LANES 8
#define EACH_LANE(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a)
#else
#define LANES 4
#define EACH_LANE(f, a) f(0, a), f(1, a), f(2, a), f(3, a)
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef int8_t vb __attribute__((vector_size(LANES)));
typedef long long Quad __attribute__((vector_size(16)));
typedef Quad UnalignedQuad __attribute__((aligned(1), may_alias));

#define LANE_XOR(lane, distance) ((lane) ^ ((distance) & (LANES - 1)))
#define LANE_VALUE(lane, value) (value)
#define LANE_NUMBERS ((vi){EACH_LANE(LANE_XOR, 0)})
#define SWAP_LANES(v, distance) __builtin_shufflevector(v, v, EACH_LANE(LANE_XOR, distance))

INLINE vf splat(float x) { return (vf){EACH_LANE(LANE_VALUE, x)}; }
INLINE vi splat_int(int32_t x) { return (vi){EACH_LANE(LANE_VALUE, x)}; }
INLINE vf load(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE vu load_bits(const void *p) { vu v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vu load_u16(const void *p) { vh v; memcpy(&v, p, sizeof v); return __builtin_convertvector(v, vu); }
INLINE vu load_u8(const void *p) { vb v; memcpy(&v, p, sizeof v); return __builtin_convertvector(v, vu) & 255; }
INLINE vi splat_four_bytes(const int8_t *p) { int32_t x; memcpy(&x, p, 4); return splat_int(x); }

// Into the second-level cache, which on some CPUs has more reads in flight than the first.
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
INLINE void prefetch_near(const void *p) { __builtin_prefetch(p, 0, 3); }

INLINE void prefetch_bytes(const void *p, int64_t size) {
  for (int64_t at = 0; at < size; at += CACHE_LINE) prefetch((const char *)p + at);
}

#if defined(ISA_avx512) || defined(ISA_avx512bw)
#include "isa/avx512.h"
#elif defined(ISA_avx2) || defined(ISA_avxvnni)
#include "isa/avx2.h"
#elif defined(ISA_neon)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

enum { F32, F16, BF16, E8M0 };
#define FLOAT_BYTES(kind) ((kind) == F32 ? 4 : (kind) == E8M0 ? 1 : 2)

INLINE vf load_floats(const void *p, int kind) {
  if (kind == E8M0) return (vf)(load_u8(p) << 23);
  return kind == F32 ? load(p) : kind == F16 ? load_f16(p) : (vf)(load_u16(p) << 16);
}

// Partial vectors, for the ends of rows. Missing lanes read as 0.
INLINE vf load_some(const float *p, int64_t count) {
  if (count >= LANES) return load(p);
  vf v = {0};
  for (int i = 0; i < count; i++) v[i] = p[i];
  return v;
}

INLINE void store_some(float *p, vf v, int64_t count) {
  if (count >= LANES) store(p, v);
  else for (int i = 0; i < count; i++) p[i] = v[i];
}

// Indices are floats, and may be anything when weights are damaged.
INLINE int64_t to_index(float x, int64_t size) { return x >= size ? size - 1 : x > 0 ? (int64_t)x : 0; }

INLINE vf pick(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf larger(vf a, vf b) { return pick(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return pick(a < b, a, b); }
INLINE vf absolute(vf v) { return (vf)((vi)v & 0x7fffffff); }

// These leave their result in every lane.
INLINE vf max_across(vf v) {
  if (LANES > 8) v = larger(v, SWAP_LANES(v, 8));
  if (LANES > 4) v = larger(v, SWAP_LANES(v, 4));
  v = larger(v, SWAP_LANES(v, 2));
  return larger(v, SWAP_LANES(v, 1));
}

INLINE vf sum_across(vf v) {
  if (LANES > 8) v += SWAP_LANES(v, 8);
  if (LANES > 4) v += SWAP_LANES(v, 4);
  v += SWAP_LANES(v, 2);
  return v + SWAP_LANES(v, 1);
}

// Adding this rounds a small float to an integer, which is then in the low bits of the sum.
#define ROUNDER 12582912.0f

INLINE vf nearest(vf v) { return (v + ROUNDER) - ROUNDER; }

// Stores the nearest integers as bytes, and returns them.
INLINE vf store_rounded(int8_t *p, vf v) {
  const vf shifted = v + ROUNDER;
  const vb bytes = __builtin_convertvector((vi)shifted, vb);
  memcpy(p, &bytes, sizeof bytes);
  return shifted - ROUNDER;
}

#define LOG2_E 1.44269504f

// 2^x within 3e-6, for x up to 64. It stops falling at 2^-64, which keeps slow denormals away.
INLINE vf power_of_two(vf x) {
  x = larger(splat(-64), x);
  const vf shifted = x + ROUNDER, f = x - (shifted - ROUNDER);
  const vf series =
      1 + f * (0.693147181f + f * (0.240226507f + f * (0.0555041087f + f * (0.00961812911f + f * 0.00133335581f))));
  return (vf)((vu)series + ((vu)shifted << 23));
}

enum { IDENTITY, SILU, GELU_TANH, SIGMOID };

INLINE vf activate(vf x, int64_t function) {
  if (function == IDENTITY) return x;
  const vf logit = function == GELU_TANH ? x * (1.59576912f + 0.0713548163f * x * x) : x;
  const vf share = 1 / (1 + power_of_two(smaller(splat(64), -LOG2_E * logit)));
  return function == SIGMOID ? share : x * share;
}

INLINE float inverse_rms(const float *x, int64_t count, float epsilon) {
  vf squares = {0};
  for (int64_t i = 0; i < count; i += LANES) {
    const vf v = load_some(x + i, count - i);
    squares += v * v;
  }
  return 1 / __builtin_sqrtf(sum_across(squares)[0] / count + epsilon);
}
