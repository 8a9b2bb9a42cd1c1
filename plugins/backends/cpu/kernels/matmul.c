// output = activation(input x weights + bias) * factor + residual
//
// A *panel* is STRIPS strips (tile.h) multiplied together, by TOKENS tokens at a time, with all
// sums in registers. A panel's strips lie far apart, evenly spread over the matrix, so that
// consecutive panels read STRIPS unbroken streams: memory serves several streams faster than one.
//
// Weights may be a stack of matrices. Each row then has `slots` matmuls, by each matrix in turn or,
// with `routes`, by those that it chose; a plain matrix is a stack of one.
//
// Parameters: those of tile.h, COLUMNS, STRIPS, TOKENS, NEAR (prefetch into the first-level cache),
// and AMX_TOKENS: how many tokens matmul_amx.h takes at a time, or 0 to do without it.
// With FILE_ROW_BYTES and the parameters of pack.h, the weights are as their file has them, and a
// panel, of one strip, is packed as its first tokens are multiplied, unless there is only one token.
#include "activations.h"
#include "kernel.h"
#include "routes.h"
#include "tile.h"
#ifdef FILE_ROW_BYTES
#include "pack.h"
#ifndef FLOAT_KIND
#define UNPACKED
#endif
#endif

#define TILES CEIL_DIV(COLUMNS, BLOCK)
#define CHUNKS CEIL_DIV(COLUMNS, CHUNK)
#define STRIP_BYTES ((int64_t)sizeof(Tile) * TILES)
#define CHUNK_BYTES ((int)sizeof(Tile) / (BLOCK / CHUNK))

typedef struct {
  const Tile *weights;
  const Activations *input;
  const float *bias;
  const float *factor;
  const float *residual;
  float *output;
  const Route *routes;
  const int32_t *sorted;
  const int32_t *slot_of;  // for offloaded experts: each one's place in `weights`, or -1
  const Tile *overflow;    // where those with -1 are, each at its own place
  const int64_t *route_count;  // if it is known before the step
  const int64_t *addresses;    // of each stored expert, in place of `weights`
  int64_t matrix_offset;       // in a stored expert
  int64_t matrices;
  int64_t slots;
  int64_t slots_an_input;  // 1, or `slots` when they share the row's input
  int64_t width;           // rows of one matrix
  int64_t activation;
  int64_t selected;
  int64_t task_panels;
  int64_t task_tokens;  // few enough that their activations stay in the second-level cache
  int64_t prefetch;     // bytes ahead, when a panel is read only once
} Args;

typedef struct {
  const Tile *strips[STRIPS];
  int64_t ahead, advance;  // the offset in each strip to prefetch, and its growth with each chunk
#ifdef FILE_ROW_BYTES
  const uint8_t *rows;  // until they are packed
  int lanes;
  Extent next;  // what is prefetched, in place of the strips
#endif
#ifdef UNPACKED
  const Codes *codes;  // if given, in place of the tile's
#endif
} Panel;

#ifdef FILE_ROW_BYTES
typedef struct { Extent next; _Alignas(CACHE_LINE) Tile strip[TILES]; } Scratch;
EXPORT int64_t scratch_bytes(void) { return sizeof(Scratch); }

static __attribute__((noinline)) void pack_one(const Tile *strip, const uint8_t *rows, int lanes, int tile) {
  pack_tile((Tile *)strip + tile, rows + tile * FILE_BLOCK_BYTES, FILE_ROW_BYTES, lanes, COLUMNS - tile * BLOCK);
}
#endif

typedef const Activations *Inputs[TOKENS];

INLINE void prefetch_chunk(Panel *panel) {
#ifdef FILE_ROW_BYTES
  const int64_t from = (panel->ahead + CACHE_LINE - 1) & -CACHE_LINE;
  panel->ahead += panel->advance;
  NO_UNROLL for (int64_t at = from; at < panel->ahead; at += CACHE_LINE) prefetch_extent(panel->next, at);
#else
  if (TOKENS == 1) {
    UNROLL for (int s = 0; s < STRIPS; s++)
      UNROLL for (int at = 0; at < CHUNK_BYTES; at += CACHE_LINE)
        (NEAR ? prefetch_near : prefetch)((const char *)panel->strips[s] + panel->ahead + at);
    panel->ahead += CHUNK_BYTES;
    return;
  }
  NO_UNROLL for (int64_t at = 0; at < panel->advance; at += CACHE_LINE)
    UNROLL for (int s = 0; s < STRIPS; s++) prefetch((const char *)panel->strips[s] + panel->ahead + at);
  panel->ahead += panel->advance;
#endif
}

#ifdef FLOAT_KIND
INLINE void multiply_tiles(vf sums[TOKENS][STRIPS], Panel *panel, int tile, const Inputs x, int tokens) {
  prefetch_chunk(panel);
  _Pragma("GCC unroll 4") for (int c = 0; c < BLOCK; c++)
    UNROLL for (int s = 0; s < STRIPS; s++) {
      const vf w = load_floats(panel->strips[s][tile].columns[c], FLOAT_KIND);
      UNROLL for (int t = 0; t < tokens; t++) sums[t][s] += w * x[t][tile].values[c];
    }
}

#else
// A *part* is the columns that share both a weight scale and an activation scale.
#define PART MIN(GROUP, CHUNK)

INLINE vu levels_at(const Panel *panel, int s, int tile, int chunk, int step) {
#ifdef UNPACKED
  if (panel->codes) return levels_of(read_step(panel->codes, chunk, step));
#endif
  return step_levels(panel->strips[s][tile].codes[chunk], step);
}

INLINE void multiply_part(vf sums[TOKENS][STRIPS], const Panel *panel, int tile, int chunk, int part,
                          const vf *scales, const vf *minimums, const Inputs x, int tokens) {
  const int at = tile * (BLOCK / CHUNK) + chunk;
  Dot dots[TOKENS][STRIPS];
  UNROLL for (int t = 0; t < tokens; t++)
    UNROLL for (int s = 0; s < STRIPS; s++) dots[t][s] = dot_start(0);
  UNROLL for (int step = 0; step < PART / 4; step++) {
    vu codes[STRIPS];
    UNROLL for (int s = 0; s < STRIPS; s++) codes[s] = levels_at(panel, s, tile, chunk, part * PART / 4 + step);
    UNROLL for (int t = 0; t < tokens; t++)
      UNROLL for (int s = 0; s < STRIPS; s++)
        dots[t][s] = dot_add(dots[t][s], codes[s], DOT_BITS, x[t][at].codes + part * PART, step);
  }
  UNROLL for (int t = 0; t < tokens; t++) {
    const Activations *in = &x[t][at];
    const vf sum = splat(PART == CHUNK ? in->sum : in->half_sums[part]), at_zero = sum * (float)-DOT_ZERO;
    UNROLL for (int s = 0; s < STRIPS; s++) {
      const vf dot = to_floats(dot_total(dots[t][s], DOT_BITS));
      sums[t][s] += scales[s] * (DOT_ZERO ? dot * in->scale + at_zero : dot * in->scale);
      if (MINIMUM_SIGN) sums[t][s] += minimums[s] * sum;
    }
  }
}

INLINE void multiply_chunk(vf sums[TOKENS][STRIPS], Panel *panel, int tile, int chunk, const vf scales[GROUPS][STRIPS],
                           const vf minimums[GROUPS][STRIPS], const Inputs x, int tokens) {
  prefetch_chunk(panel);
  UNROLL for (int part = 0; part < CHUNK / PART; part++) {
    const int g = (chunk * CHUNK + part * PART) / GROUP;
    multiply_part(sums, panel, tile, chunk, part, scales[g], minimums[g], x, tokens);
  }
}

INLINE void multiply_tiles(vf sums[TOKENS][STRIPS], Panel *panel, int tile, const Inputs x, int tokens) {
  vf scales[GROUPS][STRIPS], minimums[GROUPS][STRIPS];
  UNROLL for (int s = 0; s < STRIPS; s++)
    UNROLL for (int g = 0; g < GROUPS; g++) {
      scales[g][s] = group_scale(&panel->strips[s][tile], g);
      minimums[g][s] = group_minimum(&panel->strips[s][tile], g);
    }
  // Unrolled, this is slower even for one token: the compiler bunches up the loads and prefetches.
  NO_UNROLL for (int chunk = 0; chunk < BLOCK / CHUNK; chunk++) multiply_chunk(sums, panel, tile, chunk, scales, minimums, x, tokens);
}
#endif

INLINE void multiply(vf results[TOKENS][STRIPS], Panel panel, const Inputs x, int tokens) {
  vf sums[TOKENS][STRIPS];
  UNROLL for (int t = 0; t < tokens; t++)
    UNROLL for (int s = 0; s < STRIPS; s++) sums[t][s] = splat(0);
  NO_UNROLL for (int tile = 0; tile < TILES; tile++) {
#ifdef FILE_ROW_BYTES
    if (panel.rows) pack_one(panel.strips[0], panel.rows, panel.lanes, tile);
#endif
    multiply_tiles(sums, &panel, tile, x, tokens);
  }
  UNROLL for (int t = 0; t < tokens; t++)
    UNROLL for (int s = 0; s < STRIPS; s++) results[t][s] = sums[t][s];
}

#ifdef UNPACKED
// One token reads each code once, so packing them would not pay.
static __attribute__((noinline)) void multiply_unpacked(vf results[TOKENS][STRIPS], Panel panel, const Inputs x) {
  vf sums[TOKENS][STRIPS] = {{splat(0)}};
  NO_UNROLL for (int tile = 0; tile < TILES; tile++) {
    Tile factors;
    Codes codes = {0};
    vf scales[GROUPS][STRIPS], minimums[GROUPS][STRIPS];
    pack_scales(&factors, &codes, panel.rows + tile * FILE_BLOCK_BYTES, FILE_ROW_BYTES);
    UNROLL for (int g = 0; g < GROUPS; g++) scales[g][0] = group_scale(&factors, g), minimums[g][0] = group_minimum(&factors, g);
    panel.codes = &codes;
    UNROLL for (int chunk = 0; chunk < BLOCK / CHUNK; chunk++) multiply_chunk(sums, &panel, tile, chunk, scales, minimums, x, 1);
  }
  results[0][0] = sums[0][0];
}
#endif

// Each size up to 6 is compiled. More are rounded up to TOKENS; the surplus is never stored.
static __attribute__((noinline)) void multiply_some(vf results[TOKENS][STRIPS], const Panel *panel, const Inputs x, int64_t tokens) {
  if (TOKENS > 1 && tokens == 1) multiply(results, *panel, x, 1);
  else if (TOKENS > 2 && tokens == 2) multiply(results, *panel, x, MIN(2, TOKENS));
  else if (TOKENS > 3 && tokens == 3) multiply(results, *panel, x, MIN(3, TOKENS));
  else if (TOKENS > 4 && tokens == 4) multiply(results, *panel, x, MIN(4, TOKENS));
  else if (TOKENS > 5 && tokens == 5) multiply(results, *panel, x, MIN(5, TOKENS));
  else if (TOKENS > 6 && tokens == 6) multiply(results, *panel, x, MIN(6, TOKENS));
  else multiply(results, *panel, x, TOKENS);
}

INLINE void prefetch_finish(const Args *a, int64_t at) {
  prefetch(a->output + at);
  if (a->residual) prefetch(a->residual + at);
}

INLINE void finish(const Args *a, vf y, int64_t slot, int64_t column) {
  const int64_t left = a->width - column, at = slot * a->width + column;
  if (a->bias) y += load_some(a->bias + column, left);
  y = activate(y, a->activation);
  if (a->factor) y *= load_some(a->factor + at, left);
  if (a->residual) y += load_some(a->residual + at, left);
  store_some(a->output + at, y, left);
}

INLINE int64_t panel_count(const Args *a) { return CEIL_DIV(a->width, LANES * STRIPS); }

// A route's slots are listed in `sorted`; without routes, `first` and `count` are in rows.
INLINE int64_t slot_of(const Args *a, Route route, int64_t i) {
  return a->routes ? a->sorted[route.first + i] : (route.first + i) * a->slots + route.matrix;
}

INLINE const Activations *input_of(const Args *a, uint32_t slot) {
  return a->input + (int64_t)(a->slots_an_input == 1 ? slot : slot / (uint32_t)a->slots_an_input) * CHUNKS;
}

INLINE int64_t strip_at(const Args *a, int64_t panel, int s) { return panel + s * panel_count(a); }

INLINE Panel panel_at(const Args *a, Route route, int64_t index) {
  const int64_t strips = CEIL_DIV(a->width, LANES), place = a->slot_of ? a->slot_of[route.matrix] : route.matrix;
  const Tile *matrix = place < 0 ? a->overflow + route.matrix * strips * TILES : a->weights + place * strips * TILES;
  Panel panel = {0};
  UNROLL for (int s = 0; s < STRIPS; s++) panel.strips[s] = matrix + MIN(strip_at(a, index, s), strips - 1) * TILES;
  return panel;
}

#ifdef FILE_ROW_BYTES
INLINE Extent stored_panels(const Args *a, Route route, int64_t first, int64_t end) {
  const char *matrix = (const char *)(intptr_t)a->addresses[route.matrix] + a->matrix_offset;
  return (Extent){matrix + first * LANES * FILE_ROW_BYTES, (MIN(end * LANES, a->width) - first * LANES) * FILE_ROW_BYTES};
}
#endif

static void run_panel(const Args *a, Route route, int64_t index, int64_t first_panel, int64_t end, void *scratch) {
  const int64_t passes = CEIL_DIV(route.count, TOKENS);
  Panel panel = panel_at(a, route, index);
  // Several passes share out the prefetching of the next panel, so that memory never idles.
  panel.ahead = passes == 1 ? a->prefetch : STRIP_BYTES, panel.advance = CEIL_DIV(CHUNK_BYTES, (int)passes);
#ifdef FILE_ROW_BYTES
  // A tile has a part of every row, so each panel prefetches its part of the whole next task.
  Scratch *own = scratch;
  panel.rows = (const uint8_t *)stored_panels(a, route, index, end).start;
  panel.strips[0] = own->strip, panel.lanes = MIN(LANES, a->width - index * LANES);
  panel.next = own->next, panel.advance = CEIL_DIV(own->next.bytes / EXTENT_STREAMS, (end - first_panel) * passes * CHUNKS);
  panel.ahead = (index - first_panel) * passes * CHUNKS * panel.advance;
#endif
  for (int64_t first = 0; first < route.count; first += TOKENS) {
    const int64_t tokens = MIN(TOKENS, route.count - first);
    uint32_t slots[TOKENS];
    Inputs x;
    for (int t = 0; t < TOKENS; t++) {
      slots[t] = slot_of(a, route, first + MIN(t, tokens - 1));
      x[t] = input_of(a, slots[t]);
    }
    for (int64_t t = 0; t < tokens; t++)
      UNROLL for (int s = 0; s < STRIPS; s++) prefetch_finish(a, slots[t] * a->width + strip_at(a, index, s) * LANES);
    vf results[TOKENS][STRIPS];
#ifdef UNPACKED
    if (route.count == 1 && panel.lanes == LANES) multiply_unpacked(results, panel, x);
    else
#endif
    multiply_some(results, &panel, x, tokens);
    panel.ahead += panel.advance * CHUNKS;
#ifdef FILE_ROW_BYTES
    panel.rows = 0;
#endif
    for (int64_t t = 0; t < tokens; t++)
      for (int s = 0; s < STRIPS && strip_at(a, index, s) * LANES < a->width; s++)
        finish(a, results[t][s], slots[t], strip_at(a, index, s) * LANES);
  }
}

#if AMX_TOKENS
#include "matmul_amx.h"
#define PASS_TOKENS BAND
#else
#define PASS_TOKENS TOKENS
#endif

// Without routes, rows are cut into equal blocks of whole passes.
static Route block_of_rows(const Args *a, int64_t rows, int64_t index) {
  const int64_t blocks = CEIL_DIV(rows, a->task_tokens), block = index % blocks, passes = CEIL_DIV(rows, PASS_TOKENS);
  const int64_t first = passes * block / blocks * PASS_TOKENS, end = MIN(passes * (block + 1) / blocks * PASS_TOKENS, rows);
  return (Route){index / blocks, first, end - first};
}

typedef struct { Route route; int64_t first, end; } Task;  // a range of panels, for one route

INLINE Task task_at(const Args *a, const Batch *batch, int64_t task) {
  const int64_t panels = panel_count(a), down = CEIL_DIV(panels, a->task_panels), first = task % down * a->task_panels;
  return (Task){a->routes ? a->routes[task / down] : block_of_rows(a, batch->rows[a->selected], task / down), first, MIN(first + a->task_panels, panels)};
}

#ifdef FILE_ROW_BYTES
EXPORT Extent weights(const Args *a, const Batch *batch, int64_t task) {
  const Task own = task_at(a, batch, task);
  return stored_panels(a, own.route, own.first, own.end);
}

EXPORT int64_t looks_ahead(void) { return 1; }
#else
// Of its panels' first strips. Routes are not ready in time, but an expert's second matmul has those of its first.
EXPORT Extent weights(const Args *a, const Batch *batch, int64_t task) {
  if (a->slot_of || (a->routes && a->slots_an_input > 1)) return (Extent){0};
  const Task own = task_at(a, batch, task);
  return (Extent){(const char *)panel_at(a, own.route, own.first).strips[0], own.route.count ? (own.end - own.first) * STRIP_BYTES : 0};
}
#endif

EXPORT int64_t tasks(const Args *a, const Batch *batch) {
  const int64_t rows = batch->rows[a->selected];
  const int64_t routes = a->routes ? MIN(a->matrices, rows * a->slots) : a->matrices * CEIL_DIV(rows, a->task_tokens);
  return (a->route_count ? *a->route_count : routes) * CEIL_DIV(panel_count(a), a->task_panels);
}

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const Task own = task_at(a, batch, task);
  if (!own.route.count) return;
#if AMX_TOKENS
  if (own.route.count >= AMX_LEAST_TOKENS) return run_on_bands(a, own.route, own.first, own.end, scratch);
#endif
  for (int64_t index = own.first; index < own.end; index++) run_panel(a, own.route, index, own.first, own.end, scratch);
}
