// AVX-512 with VNNI. One instruction multiplies unsigned codes by signed bytes and accumulates.
#include <immintrin.h>

#define BYTE_ZERO 128

INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_f16(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph((__m512)v, 0)); }
INLINE vu look_up(const uint8_t *table, vu v) {
  return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)v);
}
INLINE int any_greater(vf a, vf b) { return _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_GT_OQ) != 0; }

typedef vi Dot;
INLINE Dot dot_start(int32_t from) { return splat_int(from); }
INLINE vi dot_total(Dot dot, int bits) { return dot; }

INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  return (vi)_mm512_dpbusd_epi32((__m512i)dot, (__m512i)codes, (__m512i)splat_four_bytes(x + 4 * step));
}
