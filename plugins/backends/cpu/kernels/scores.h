// The products of QUERIES queries with all the keys of a page.
//
// Against a quantized page, queries are rounded to 8 bits, so that these are integer dot products.
//
// Parameters: those of page.h, QUERIES, and VECTORS (of tokens or of values, handled together).
#pragma once
#include "page.h"

#define PAGE_VECTORS (PAGE / LANES)

#if QUANTIZED
typedef struct {
  int8_t codes[KEY_SIZE];
  int32_t at_zero[2];  // for each part of the key; cancels the keys' BYTE_ZERO
  float scale[2];
} Query;

INLINE void set_query(Query *query, const float *x, float scale) {
  UNROLL for (int part = 0; part < 2; part++) {
    const int from = PART_START(part), to = PART_START(part + 1);
    const float peak = peak_of(x + from, to - from);
    vf sum = {0};
    for (int i = from; i < to; i += LANES) sum += store_rounded(query->codes + i, load(x + i) * (127 / peak));
    query->at_zero[part] = -BYTE_ZERO * (int32_t)larger(sum_across(sum), splat(-1e6f))[0];
    query->scale[part] = scale * peak / 127;
  }
}

// Fetches a later page while this one is read: the same bytes, `ahead` further on.
INLINE vu load_and_prefetch(const void *p, intptr_t ahead, int vector) {
  if (vector * sizeof(vu) % CACHE_LINE == 0) prefetch((const char *)p + ahead);
  return load_bits(p);
}

INLINE void score_part(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, intptr_t ahead, int first, int part) {
  Dot dots[QUERIES][VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_start(BYTE_ZERO ? queries[q].at_zero[part] : 0);
  NO_UNROLL for (int i = PART_START(part); i < PART_START(part + 1); i += 16)
    UNROLL for (int step = 0; step < 4; step++) {
      vu keys[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) keys[v] = load_and_prefetch(page->keys[i / 4 + step][(first + v) * LANES], ahead, v);
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_add(dots[q][v], keys[v], 8, queries[q].codes + i, step);
    }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const vf scales = load_floats((part ? page->key_scales : page->value_scales) + (first + v) * LANES, BF16);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      const vf score = to_floats(dot_total(dots[q][v], 8)) * (scales * queries[q].scale[part]);
      scores[q][first + v] = PART_START(part) ? scores[q][first + v] + score : score;
    }
  }
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, intptr_t ahead) {
  for (size_t at = 0; at < 2 * sizeof page->key_scales; at += CACHE_LINE) prefetch((const char *)page + ahead + at);
  NO_UNROLL for (int first = 0; first < PAGE_VECTORS; first += VECTORS)
    UNROLL for (int part = 0; part < 2; part++)
      if (PART_START(part) < PART_START(part + 1)) score_part(scores, queries, page, ahead, first, part);
}

#else
typedef struct { float values[KEY_SIZE]; } Query;

INLINE void set_query(Query *query, const float *x, float scale) {
  for (int i = 0; i < KEY_SIZE; i++) query->values[i] = x[i] * scale;
}

INLINE vf load_and_prefetch(const uint16_t *p, intptr_t ahead, int vector) {
  if (vector * sizeof(vh) % CACHE_LINE == 0) prefetch((const char *)p + ahead);
  return load_f16(p);
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, intptr_t ahead) {
  for (int first = 0; first < PAGE_VECTORS; first += VECTORS) {
    vf sums[QUERIES][VECTORS] = {{{0}}};
    for (int i = 0; i < KEY_SIZE; i++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const vf keys = load_and_prefetch(&page->keys[i][(first + v) * LANES], ahead, v);
        UNROLL for (int q = 0; q < QUERIES; q++) sums[q][v] += keys * queries[q].values[i];
      }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VECTORS; v++) scores[q][first + v] = sums[q][v];
  }
}
#endif
