// Attention of QUERIES queries over one page, with a running softmax, in base 2.
//
// A quantized page is never expanded: attention weights are rounded to 7 bits, with a scale for each
// page, so that mixing the values is an integer dot product too.
//
// Parameters: those of scores.h.
#pragma once
#include "scores.h"

#define VALUE_VECTORS MIN(VECTORS, (VALUE_SIZE & -VALUE_SIZE) / LANES)
#define PAGE_FETCHES (SCORE_FETCHES + (QUANTIZED ? 2 * QUERIES : 0) + VALUE_SIZE / LANES / VALUE_VECTORS * PAGE / 16)

// output = (mixed - VALUE_ZERO * sum(weights)) / sum(total), with all three relative to 2^peak.
typedef struct { vf mixed[VALUE_SIZE / LANES], total, weights, peak; } Softmax;

INLINE void rescale(Softmax *s, vf peak) {
  const vf decay = power_of_two(s->peak - peak);
  for (int v = 0; v < VALUE_SIZE / LANES; v++) s->mixed[v] *= decay;
  s->total *= decay, s->weights *= decay, s->peak = peak;
}

INLINE vi is_visible(Range seen, int64_t page_start, int vector) {
  const vi slot = LANE_NUMBERS + vector * LANES;
  return (slot >= (int32_t)(seen.first - page_start)) & (slot <= (int32_t)(seen.last - page_start));
}

// Turns scores into attention weights. At an `edge`, hidden slots may hold anything, even NaN.
INLINE void weigh(vf scores[PAGE_VECTORS], Softmax *s, Range seen, int64_t page_start, int edge) {
  vf peak = s->peak;
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    if (edge) scores[v] = pick(is_visible(seen, page_start, v), scores[v], splat(-1e30f));
    peak = larger(scores[v], peak);
  }
  if (__builtin_expect(any_greater(peak, s->peak), 0)) rescale(s, max_across(peak));
  peak = s->peak;
  vf total = s->total;
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    scores[v] = power_of_two(scores[v] - peak);
    if (edge) scores[v] = pick(is_visible(seen, page_start, v), scores[v], splat(0));
    total += scores[v];
  }
  s->total = total;
}

#if QUANTIZED
// Folds the values' scales into the weights and rounds them. Returns the scale of the codes.
INLINE float round_weights(int8_t codes[PAGE], vf weights[PAGE_VECTORS], Softmax *s, const HeadPage *page, int edge) {
  vf peak = splat(1e-30f), sum = {0};
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
    const vf scaled = weights[v] * load_floats(page->value_scales + v * LANES, BF16);
    weights[v] = edge ? pick(weights[v] == 0, splat(0), scaled) : scaled;
    peak = larger(weights[v], peak);
  }
  const float largest = max_across(peak)[0], inverse = 127 / largest, scale = largest * (1.0f / 127);
  UNROLL for (int v = 0; v < PAGE_VECTORS; v++) sum += store_rounded(codes + v * LANES, weights[v] * inverse);
  s->weights += sum * scale;
  return scale;
}

INLINE void mix(const int8_t codes[QUERIES][PAGE], const float *scales, Softmax *sums, const Values values, Fetch *fetch) {
  NO_UNROLL for (int first = 0; first < VALUE_SIZE / LANES; first += VALUE_VECTORS) {
    Dot dots[QUERIES][VALUE_VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) dots[q][v] = dot_start(0);
    UNROLL for (int step = 0; step < PAGE / 4; step++) {
      if (step % 4 == 0) fetch_some(fetch);
      vu some[VALUE_VECTORS];
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) {
        const vu bytes = load_bits(values[step * VALUE_BITS / 8][(first + v) * LANES]);
        some[v] = VALUE_BITS == 8 ? bytes : bytes >> step % 2 * 4 & 0x0f0f0f0f;
      }
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VALUE_VECTORS; v++) dots[q][v] = dot_add(dots[q][v], some[v], VALUE_BITS, codes[q], step);
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) sums[q].mixed[first + v] += to_floats(dot_total(dots[q][v], VALUE_BITS)) * scales[q];
  }
}

INLINE void attend_page(const Query *queries, Softmax *sums, const Range *seen, const HeadPage *page, const Values values,
                        int64_t page_start, Fetch *fetch) {
  vf scores[QUERIES][PAGE_VECTORS];
  int8_t codes[QUERIES][PAGE];
  float scales[QUERIES];
  score(scores, queries, page, fetch);
  if (seen[QUERIES - 1].first > page_start || seen[0].last < page_start + PAGE - 1) {
    NO_UNROLL for (int q = 0; q < QUERIES; q++) {
      weigh(scores[q], &sums[q], seen[q], page_start, 1);
      scales[q] = round_weights(codes[q], scores[q], &sums[q], page, 1);
    }
  } else {
    UNROLL for (int q = 0; q < QUERIES; q++) fetch_some(fetch), weigh(scores[q], &sums[q], seen[q], page_start, 0);
    UNROLL for (int q = 0; q < QUERIES; q++) fetch_some(fetch), scales[q] = round_weights(codes[q], scores[q], &sums[q], page, 0);
  }
  __asm__("" : : "r"(codes) : "memory");  // broadcasting from memory is cheaper than shuffling registers
  mix(codes, scales, sums, values, fetch);
}

#else
INLINE void mix(const float weights[QUERIES][PAGE], int written, Softmax *sums, const Values values, Fetch *fetch) {
  for (int first = 0; first < VALUE_SIZE / LANES; first += VALUE_VECTORS) {
    vf mixed[QUERIES][VALUE_VECTORS] = {{{0}}};
    for (int slot = 0; slot < written; slot++) {
      if (slot % 16 == 0) fetch_some(fetch);
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) {
        const vf some = load_f16(&values[slot][(first + v) * LANES]);
        UNROLL for (int q = 0; q < QUERIES; q++) mixed[q][v] += some * weights[q][slot];
      }
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
      UNROLL for (int v = 0; v < VALUE_VECTORS; v++) sums[q].mixed[first + v] += mixed[q][v];
  }
}

INLINE void attend_page(const Query *queries, Softmax *sums, const Range *seen, const HeadPage *page, const Values values,
                        int64_t page_start, Fetch *fetch) {
  union { vf vectors[QUERIES][PAGE_VECTORS]; float values[QUERIES][PAGE]; } scores;
  score(scores.vectors, queries, page, fetch);
  for (int q = 0; q < QUERIES; q++) weigh(scores.vectors[q], &sums[q], seen[q], page_start, 1);
  mix(scores.values, MIN(PAGE, seen[QUERIES - 1].last - page_start + 1), sums, values, fetch);
}
#endif
