// AVX-512, with or without VNNI.
#include <immintrin.h>

INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_f16(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph((__m512)v, 0)); }
INLINE vu look_up(const uint8_t *table, vu v) {
  return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)v);
}
INLINE vu joined(const Quad *q) {
  return (vu)_mm512_inserti32x4(_mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi128_si512(q[0]), q[1], 1), q[2], 2), q[3], 3);
}
INLINE int any_greater(vf a, vf b) { return _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_GT_OQ) != 0; }

#ifdef ISA_avx512
// One instruction multiplies unsigned codes by signed bytes and accumulates.
#define BYTE_ZERO 128

typedef vi Dot;
INLINE Dot dot_start(int32_t from) { return splat_int(from); }
INLINE vi dot_total(Dot dot, int bits) { return dot; }

INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  return (vi)_mm512_dpbusd_epi32((__m512i)dot, (__m512i)codes, (__m512i)splat_four_bytes(x + 4 * step));
}

#else
typedef int16_t Pairs __attribute__((vector_size(64)));
INLINE vi widen(Pairs pairs) { return (vi)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
INLINE Pairs multiply_pairs(vu w, vi x) { return (Pairs)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE Pairs multiply_signed(vu w, vi x) {
  const __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), _mm512_setzero_si512(), (__m512i)x);
  return multiply_pairs((vu)_mm512_abs_epi8((__m512i)w), (vi)flipped);
}
#include "pairs.h"
#endif
