// Attention of QUERIES queries over one page, with a running softmax, in base 2.
//
// A quantized page is never expanded: queries are rounded to 8 bits and attention weights to 7, with
// a scale for each page, so that both products are integer dot products.
//
// Parameters: those of page.h, QUERIES, and VECTORS (of tokens or of values, handled together).
#pragma once
#include "page.h"

#define PAGE_VECTORS (PAGE / LANES)
#define VALUE_VECTORS MIN(VECTORS, (VALUE_SIZE & -VALUE_SIZE) / LANES)

// output = (mixed - VALUE_ZERO * sum(weights)) / sum(total), with all three relative to 2^peak.
typedef struct { vf mixed[VALUE_SIZE / LANES], total, weights, peak; } Softmax;

typedef struct {
  Softmax softmax;
#if QUANTIZED
  int8_t codes[KEY_SIZE];
  int32_t at_zero;  // cancels the keys' BYTE_ZERO
  float scale;
#else
  float values[KEY_SIZE];
#endif
  int64_t first, last;  // the positions that it sees
} Query;

INLINE void rescale(Softmax *s, vf peak) {
  const vf decay = power_of_two(s->peak - peak);
  for (int v = 0; v < VALUE_SIZE / LANES; v++) s->mixed[v] *= decay;
  s->total *= decay, s->weights *= decay, s->peak = peak;
}

INLINE vi visible(const Query *query, int64_t page_start, int vector) {
  const vi slot = LANE_NUMBERS + vector * LANES;
  return (slot >= (int32_t)(query->first - page_start)) & (slot <= (int32_t)(query->last - page_start));
}

// Turns scores into attention weights. At an `edge`, hidden slots may hold anything, even NaN.
INLINE void weigh(vf scores[PAGE_VECTORS], Query *query, int64_t page_start, int edge) {
  Softmax *s = &query->softmax;
  vf peak = s->peak;
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    if (edge) scores[v] = pick(visible(query, page_start, v), scores[v], splat(-1e30f));
    peak = larger(scores[v], peak);
  }
  if (__builtin_expect(any_greater(peak, s->peak), 0)) rescale(s, max_across(peak));
  peak = s->peak;
  vf total = s->total;
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    scores[v] = power_of_two(scores[v] - peak);
    if (edge) scores[v] = pick(visible(query, page_start, v), scores[v], splat(0));
    total += scores[v];
  }
  s->total = total;
}

// Fetches a later page while this one is read: the same bytes, `ahead` further on.
INLINE vu load_and_prefetch(const void *p, intptr_t ahead, int vector) {
  if (vector * sizeof(vu) % CACHE_LINE == 0) prefetch((const char *)p + ahead);
  return load_bits(p);
}

#if QUANTIZED
INLINE void set_query(Query *query, const float *x, float scale) {
  const float peak = peak_of(x, KEY_SIZE);
  vf sum = {0};
  for (int i = 0; i < KEY_SIZE; i += LANES) sum += store_rounded(query->codes + i, load(x + i) * (127 / peak));
  query->at_zero = -BYTE_ZERO * (int32_t)sum_across(sum)[0];
  query->scale = scale * peak / 127;
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, intptr_t ahead) {
  for (size_t at = 0; at < 2 * sizeof page->key_scales; at += CACHE_LINE) prefetch((const char *)page + ahead + at);
  NO_UNROLL for (int first = 0; first < PAGE_VECTORS; first += VECTORS) {
    Dot dots[QUERIES][VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_start(BYTE_ZERO ? queries[q].at_zero : 0);
    NO_UNROLL for (int i = 0; i < KEY_SIZE; i += 16)
      UNROLL for (int step = 0; step < 4; step++) {
        vu keys[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) keys[v] = load_and_prefetch(page->keys[i / 4 + step][(first + v) * LANES], ahead, v);
        UNROLL for (int q = 0; q < QUERIES; q++)
          UNROLL for (int v = 0; v < VECTORS; v++) dots[q][v] = dot_add(dots[q][v], keys[v], 8, queries[q].codes + i, step);
      }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const vf scales = load_floats(page->key_scales + (first + v) * LANES, BF16);
      UNROLL for (int q = 0; q < QUERIES; q++) scores[q][first + v] = to_floats(dot_total(dots[q][v], 8)) * (scales * queries[q].scale);
    }
  }
}

// Folds the values' scales into the weights and rounds them. Returns the scale of the codes.
INLINE float round_weights(int8_t codes[PAGE], vf weights[PAGE_VECTORS], Query *query, const HeadPage *page, int edge) {
  vf peak = splat(1e-30f), sum = {0};
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    const vf scaled = weights[v] * load_floats(page->value_scales + v * LANES, BF16);
    weights[v] = edge ? pick(weights[v] == 0, splat(0), scaled) : scaled;
    peak = larger(weights[v], peak);
  }
  const float largest = max_across(peak)[0], inverse = 127 / largest, scale = largest * (1.0f / 127);
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) sum += store_rounded(codes + v * LANES, weights[v] * inverse);
  query->softmax.weights += sum * scale;
  return scale;
}

INLINE void mix(const int8_t codes[QUERIES][PAGE], const float *scales, Query *queries, const HeadPage *page, intptr_t ahead) {
  NO_UNROLL for (int first = 0; first < VALUE_SIZE / LANES; first += VALUE_VECTORS) {
    Dot dots[QUERIES][VALUE_VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) dots[q][v] = dot_start(0);
    UNROLL for (int step = 0; step < PAGE / 4; step++) {
      vu values[VALUE_VECTORS];
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) {
        const uint8_t *lanes = page->values[step * VALUE_BITS / 8][(first + v) * LANES];
        if (VALUE_BITS == 8) values[v] = load_and_prefetch(lanes, ahead, v);
        else values[v] = (step % 2 ? load_bits(lanes) >> 4 : load_and_prefetch(lanes, ahead, v)) & 0x0f0f0f0f;
      }
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VALUE_VECTORS; v++) dots[q][v] = dot_add(dots[q][v], values[v], VALUE_BITS, codes[q], step);
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++)
        queries[q].softmax.mixed[first + v] += to_floats(dot_total(dots[q][v], VALUE_BITS)) * scales[q];
  }
}

static void attend_page(Query *queries, const HeadPage *page, int64_t page_start, intptr_t ahead) {
  vf scores[QUERIES][PAGE_VECTORS];
  int8_t codes[QUERIES][PAGE];
  float scales[QUERIES];
  score(scores, queries, page, ahead);
  if (queries[QUERIES - 1].first > page_start || queries[0].last < page_start + PAGE - 1) {
    NO_UNROLL for (int q = 0; q < QUERIES; q++) {
      weigh(scores[q], &queries[q], page_start, 1);
      scales[q] = round_weights(codes[q], scores[q], &queries[q], page, 1);
    }
  } else {
    UNROLL for (int q = 0; q < QUERIES; q++) weigh(scores[q], &queries[q], page_start, 0);
    UNROLL for (int q = 0; q < QUERIES; q++) scales[q] = round_weights(codes[q], scores[q], &queries[q], page, 0);
  }
  __asm__("" : : "r"(codes) : "memory");  // broadcasting from memory is cheaper than shuffling registers
  mix(codes, scales, queries, page, ahead);
}

#else
#define VALUE_ZERO 0

INLINE void set_query(Query *query, const float *x, float scale) {
  for (int i = 0; i < KEY_SIZE; i++) query->values[i] = x[i] * scale;
}

INLINE vf load_halves(const uint16_t *p, intptr_t ahead, int vector) {
  if (vector * sizeof(vh) % CACHE_LINE == 0) prefetch((const char *)p + ahead);
  return load_f16(p);
}

INLINE void score(vf scores[QUERIES][PAGE_VECTORS], const Query *queries, const HeadPage *page, intptr_t ahead) {
  for (int first = 0; first < PAGE_VECTORS; first += VECTORS) {
    vf sums[QUERIES][VECTORS] = {{{0}}};
    for (int i = 0; i < KEY_DIM; i++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const vf keys = load_halves(&page->keys[i][(first + v) * LANES], ahead, v);
        UNROLL for (int q = 0; q < QUERIES; q++) sums[q][v] += keys * queries[q].values[i];
      }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VECTORS; v++) scores[q][first + v] = sums[q][v];
  }
}

INLINE void mix(const float weights[QUERIES][PAGE], int written, Query *queries, const HeadPage *page, intptr_t ahead) {
  for (int first = 0; first < VALUE_SIZE / LANES; first += VALUE_VECTORS) {
    vf sums[QUERIES][VALUE_VECTORS] = {{{0}}};
    for (int slot = 0; slot < written; slot++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) {
        const vf values = load_halves(&page->values[slot][(first + v) * LANES], ahead, v);
        UNROLL for (int q = 0; q < QUERIES; q++) sums[q][v] += values * weights[q][slot];
      }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) queries[q].softmax.mixed[first + v] += sums[q][v];
  }
}

static void attend_page(Query *queries, const HeadPage *page, int64_t page_start, intptr_t ahead) {
  union { vf vectors[QUERIES][PAGE_VECTORS]; float values[QUERIES][PAGE]; } scores;
  score(scores.vectors, queries, page, ahead);
  for (int q = 0; q < QUERIES; q++) weigh(scores.vectors[q], &queries[q], page_start, 1);
  mix(scores.values, MIN(PAGE, queries[QUERIES - 1].last - page_start + 1), queries, page, ahead);
}
#endif
