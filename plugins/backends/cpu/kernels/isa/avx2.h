// AVX2, with or without AVX-VNNI.
#include <immintrin.h>

INLINE vf load_f16(const void *p) { return (vf)_mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_f16(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph((__m256)v, 0)); }
INLINE vu look_up(const uint8_t *table, vu v) {
  return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)v);
}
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
#define BYTE_ZERO 0

// Products are summed in 16-bit pairs for as many steps as cannot overflow, then widened.
typedef struct { __m256i pairs; vi total; } Dot;
#define STEPS_IN_16_BITS(bits) ((bits) <= 4 ? 8 : (bits) == 5 ? 4 : (bits) == 6 ? 2 : 1)

INLINE vi widen(__m256i pairs) { return (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
INLINE Dot dot_start(int32_t from) { return (Dot){_mm256_setzero_si256(), splat_int(from)}; }
INLINE vi dot_total(Dot dot, int bits) { return bits == 8 ? dot.total : dot.total + widen(dot.pairs); }

// The empty asm statements stop the compiler from reordering the sums, which spills registers.
INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  const __m256i w = (__m256i)codes, shared = (__m256i)splat_four_bytes(x + 4 * step);
  if (bits == 8) {  // full-range unsigned bytes would saturate, so the signs move over to x
    dot.total += widen(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(shared, w)));
    __asm__("" : "+x"(dot.total));
    return dot;
  }
  const __m256i products = _mm256_maddubs_epi16(w, shared);
  if (step % STEPS_IN_16_BITS(bits)) {
    dot.pairs = _mm256_add_epi16(dot.pairs, products);
  } else {
    if (step) dot.total += widen(dot.pairs);
    dot.pairs = products;
  }
  __asm__("" : "+x"(dot.pairs));
  return dot;
}
#endif
