// AVX2, with or without AVX-VNNI.
#include <immintrin.h>

INLINE vf load_f16(const void *p) { return (vf)_mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_f16(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph((__m256)v, 0)); }
INLINE vu look_up(const uint8_t *table, vu v) {
  return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)v);
}
INLINE vu joined(const Quad *q) { return (vu)_mm256_inserti128_si256(_mm256_castsi128_si256(q[0]), q[1], 1); }
INLINE int any_greater(vf a, vf b) { return _mm256_movemask_ps((__m256)(a > b)); }

#ifdef ISA_avxvnni
#define BYTE_ZERO 128

typedef vi Dot;
INLINE Dot dot_start(int32_t from) { return splat_int(from); }
INLINE vi dot_total(Dot dot, int bits) { return dot; }

INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  return (vi)_mm256_dpbusd_epi32((__m256i)dot, (__m256i)codes, (__m256i)splat_four_bytes(x + 4 * step));
}

#else
typedef int16_t Pairs __attribute__((vector_size(32)));
INLINE vi widen(Pairs pairs) { return (vi)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
INLINE Pairs multiply_pairs(vu w, vi x) { return (Pairs)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE Pairs multiply_signed(vu w, vi x) {
  return multiply_pairs((vu)_mm256_abs_epi8((__m256i)w), (vi)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}
#include "pairs.h"
#endif
