// The products of QUERIES queries with all the keys of a page.
//
// Against a quantized page, queries are rounded to 8 bits, so that these are integer dot products.
//
// Parameters: those of page.h, QUERIES, and VECTORS (of tokens or of values, handled together).
#pragma once
#include "page.h"

#define PAGE_VECTORS (PAGE / LANES)

// A later page is fetched a little at a time, all through the work on this one. In bursts, memory
// and arithmetic would take turns.
typedef struct { const char *next, *end; int64_t step; } Fetch;

INLINE Fetch start_fetch(const HeadPage *page, int64_t calls) {
  return (Fetch){(const char *)page, (const char *)(page + 1), CEIL_DIV((int64_t)sizeof *page / CACHE_LINE, calls) * CACHE_LINE};
}

INLINE void fetch_some(Fetch *fetch) {
  const char *at = fetch->next, *stop = MIN(at + fetch->step, fetch->end);
  NO_UNROLL for (; at < stop; at += CACHE_LINE) prefetch(at);
  fetch->next = stop;
}

#define SCORE_FETCHES (KEY_SIZE / 16 * PAGE_VECTORS / VECTORS)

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

INLINE void score_part(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, Fetch *fetch, int first, int part) {
  Dot dots[QUERIES][VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_start(BYTE_ZERO ? queries[q].at_zero[part] : 0);
  NO_UNROLL for (int i = PART_START(part); i < PART_START(part + 1); i += 16) {
    fetch_some(fetch);
    UNROLL for (int step = 0; step < 4; step++) {
      vu keys[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) keys[v] = load_bits(page->keys[i / 4 + step][(first + v) * LANES]);
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_add(dots[q][v], keys[v], 8, queries[q].codes + i, step);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const vf scales = load_floats((part ? page->key_scales : page->value_scales) + (first + v) * LANES, BF16);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      const vf score = to_floats(dot_total(dots[q][v], 8)) * (scales * queries[q].scale[part]);
      scores[q][first + v] = PART_START(part) ? scores[q][first + v] + score : score;
    }
  }
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, Fetch *fetch) {
  NO_UNROLL for (int first = 0; first < PAGE_VECTORS; first += VECTORS)
    UNROLL for (int part = 0; part < 2; part++)
      if (PART_START(part) < PART_START(part + 1)) score_part(scores, queries, page, fetch, first, part);
}

#else
typedef struct { float values[KEY_SIZE]; } Query;

INLINE void set_query(Query *query, const float *x, float scale) {
  for (int i = 0; i < KEY_SIZE; i++) query->values[i] = x[i] * scale;
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, Fetch *fetch) {
  for (int first = 0; first < PAGE_VECTORS; first += VECTORS) {
    vf sums[QUERIES][VECTORS] = {{{0}}};
    for (int i = 0; i < KEY_SIZE; i++) {
      if (i % 16 == 0) fetch_some(fetch);
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const vf keys = load_f16(&page->keys[i][(first + v) * LANES]);
        UNROLL for (int q = 0; q < QUERIES; q++) sums[q][v] += keys * queries[q].values[i];
      }
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VECTORS; v++) scores[q][first + v] = sums[q][v];
  }
}
#endif
