// The matmuls of matmul.c for many tokens, on Intel's matrix unit.
//
// One instruction takes the integer dot products of a part (matmul.c) of a strip with a *band* of
// 16 tokens. The vector unit then scales and adds them in matmul.c's order, and is the bottleneck.
//
// A task first gathers its tokens into bands. Each panel is then unpacked a *span* of parts at a
// time, few enough to stay in the first-level cache while every band passes over them.
#pragma once

#define BAND 16
#include "amx.h"

#define SPAN 16
// Parts are taken in pairs, so an odd count gains one of zeros.
#define REAL_PARTS (CHUNKS * (CHUNK / PART))
#define PARTS ROUND_UP(REAL_PARTS, 2)
#define BANDS (AMX_TOKENS / BAND)
// With fewer tokens, unpacking costs more than the matrix unit saves.
#define AMX_LEAST_TOKENS 12

typedef struct {
  _Alignas(CACHE_LINE) int8_t codes[BAND][PART];
  float scales[BAND], at_zero[DOT_ZERO ? BAND : 0], sums[MINIMUM_SIGN ? BAND : 0];
} BandPart;

typedef struct { vu levels[PART / 4]; vf scale, minimum; } StripPart;

typedef struct {
  vi dots[2][BAND];
  StripPart span[STRIPS][SPAN];
  vf sums[BANDS][STRIPS][BAND];
  BandPart bands[BANDS][PARTS];
  uint32_t slots[AMX_TOKENS];
} Work;

EXPORT int64_t scratch_bytes(void) { return sizeof(Work); }

// A last band that is not full repeats its last token.
static void gather_bands(const Args *a, Route route, Work *work) {
  for (int64_t i = 0; i < ROUND_UP(route.count, BAND); i++) {
    const Activations *row = input_of(a, work->slots[i] = slot_of(a, route, MIN(i, route.count - 1)));
    BandPart *to = work->bands[i / BAND];
    const int t = i % BAND;
    for (const Activations *in = row; in < row + CHUNKS; in++)
      UNROLL for (int part = 0; part < CHUNK / PART; part++, to++) {
        const float sum = PART == CHUNK ? in->sum : in->half_sums[part];
        memcpy(to->codes[t], in->codes + part * PART, PART);
        to->scales[t] = in->scale;
        if (DOT_ZERO) to->at_zero[t] = sum * (float)-DOT_ZERO;
        if (MINIMUM_SIGN) to->sums[t] = sum;
      }
    if (PARTS > REAL_PARTS && !t) memset(to, 0, sizeof *to);
  }
}

#define TILE_PARTS (BLOCK / PART)
_Static_assert(SPAN % TILE_PARTS == 0, "a span holds whole tiles");

INLINE void unpack_span(StripPart *to, const Tile *strip, int first) {
  const int count = MIN(SPAN, REAL_PARTS - first);
  const Tile *tile = strip + first / TILE_PARTS;
  NO_UNROLL for (int done = 0; done < count; done += TILE_PARTS, tile++)
    UNROLL for (int part = 0; part < TILE_PARTS; part++, to++) {
      const int column = part * PART;
      UNROLL for (int step = 0; step < PART / 4; step++)
        to->levels[step] = step_levels(tile->codes[column / CHUNK], column % CHUNK / 4 + step);
      to->scale = group_scale(tile, column / GROUP);
      to->minimum = group_minimum(tile, column / GROUP);
    }
  if (count % 2) memset(to, 0, sizeof *to);
}

INLINE void add_dots(vf sums[BAND], const vi dots[BAND], const BandPart *x, const StripPart *w) {
  UNROLL for (int t = 0; t < BAND; t++) {
    const vf dot = to_floats(dots[t]);
    sums[t] += w->scale * (DOT_ZERO ? dot * x->scales[t] + x->at_zero[t] : dot * x->scales[t]);
    if (MINIMUM_SIGN) sums[t] += w->minimum * x->sums[t];
  }
}

INLINE void start_part(const int set, const BandPart *x, const StripPart *w) { start_dots(set, x->codes, w->levels); }

// Each part is started two turns before it is added, and stored one turn before, even across bands
// and strips: the matrix unit takes that long. Meanwhile the strips' next span is prefetched, and
// in the first span the outputs are.
INLINE void multiply_span(const Args *a, int64_t index, Work *work, const Panel *panel, int bands, int first) {
  const int count = MIN(SPAN, PARTS - first);
  const int64_t share = CEIL_DIV(CEIL_DIV(2 * (int)sizeof(Tile), TILE_PARTS), bands);
  start_part(0, &work->bands[0][first], &work->span[0][0]);
  start_part(1, &work->bands[0][first + 1], &work->span[0][1]);
  store_dots(0, work->dots[0]);
  for (int band = 0; band < bands; band++)
    NO_UNROLL for (int s = 0; s < STRIPS; s++) {
      const BandPart *x = &work->bands[band][first], *next_x = s + 1 < STRIPS || band + 1 == bands ? x : x + PARTS;
      const StripPart *w = work->span[s], *next_w = work->span[(s + 1) % STRIPS];
      const char *ahead = (const char *)(panel->strips[s] + (first + count) / TILE_PARTS) + band * share * (SPAN / 2);
      const uint32_t *slot = work->slots + band * BAND;
      const int64_t column = strip_at(a, index, s) * LANES;
      vf sums[BAND];
      UNROLL for (int t = 0; t < BAND; t++) sums[t] = work->sums[band][s][t];
      NO_UNROLL for (int left = count; left; left -= 2, x += 2, w += 2, ahead += share) {
        NO_UNROLL for (int64_t at = 0; at < share; at += CACHE_LINE) prefetch(ahead + at);
        UNROLL for (int set = 0; set < 2; set++) {
          if (!first) prefetch_finish(a, *slot++ * a->width + column);
          store_dots(!set, work->dots[!set]);
          start_part(set, (left > 2 ? x + 2 : next_x) + set, (left > 2 ? w + 2 : next_w) + set);
          add_dots(sums, work->dots[set], x + set, w + set);
        }
      }
      UNROLL for (int t = 0; t < BAND; t++) work->sums[band][s][t] = sums[t];
    }
}

static void run_panel_on_bands(const Args *a, Route route, int64_t index, Work *work) {
  const int bands = CEIL_DIV(route.count, BAND);
  const Panel panel = panel_at(a, route, index);
  memset(work->sums, 0, bands * sizeof work->sums[0]);
  NO_UNROLL for (int first = 0; first < PARTS; first += SPAN) {
    NO_UNROLL for (int s = 0; s < STRIPS; s++) unpack_span(work->span[s], panel.strips[s], first);
    multiply_span(a, index, work, &panel, bands, first);
  }
  for (int64_t i = 0; i < route.count; i++)
    for (int s = 0; s < STRIPS && strip_at(a, index, s) * LANES < a->width; s++)
      finish(a, work->sums[i / BAND][s][i % BAND], work->slots[i], strip_at(a, index, s) * LANES);
}

static void run_on_bands(const Args *a, Route route, int64_t first_panel, int64_t end_panel, Work *work) {
  claim_registers();
  for (int64_t done = 0; done < route.count; done += AMX_TOKENS) {
    const Route some = {route.matrix, route.first + done, MIN(AMX_TOKENS, route.count - done)};
    gather_bands(a, some, work);
    for (int64_t index = first_panel; index < end_panel; index++) run_panel_on_bands(a, some, index, work);
  }
  release_registers();
}
