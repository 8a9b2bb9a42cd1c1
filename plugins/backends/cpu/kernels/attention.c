// Causal flash attention over the paged cache.
//
// A task takes up to ROWS tokens of one sequence and one cache head, and reads each page once for
// all SHARE query heads of that cache head. When that makes too few tasks for the threads, the pages
// are split as well, and whichever task finishes last merges the parts, always in the same order.
//
// Parameters: those of attend_page.h, SHARE, ROWS.
#include <stdatomic.h>

#include "attend_page.h"

#define MAX_QUERIES ROUND_UP(ROWS * SHARE, QUERIES)
#define MIN_PART_PAGES 4

typedef struct {
  const float *queries;
  const float *turns;
  float *output;
  void *merges;  // Merge[wanted_tasks], zeroed
  double scale;
  int64_t window;
  int64_t group;
  int64_t offset;        // of this layer in a page
  int64_t wanted_tasks;  // pages are split to reach this many
  int64_t prefetch;      // pages ahead
} Args;

typedef struct { Softmax parts[ROWS * SHARE]; _Atomic int64_t finished; } Merge;

EXPORT int64_t scratch_bytes(void) { return MAX_QUERIES * sizeof(Query); }

static int64_t part_count(const Args *a, const Batch *batch, int64_t pieces) {
  int64_t longest = 0;
  for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
    longest = MAX(longest, MIN(span->start + span->count, a->window));
  return MAX(1, MIN(a->wanted_tasks / (pieces * HEADS), longest / (PAGE * MIN_PART_PAGES)));
}

static void start_queries(const Args *a, Query *queries, Piece piece, int64_t head) {
  const int64_t count = piece.count * SHARE;
  for (int64_t i = 0; i < count; i++) {
    const int64_t row = piece.row + i / SHARE, position = piece.start + i / SHARE;
    float x[KEY_SIZE];
    read_rotated(x, a->queries + ((row * HEADS + head) * SHARE + i % SHARE) * KEY_DIM, a->turns, row);
    set_query(&queries[i], x, a->scale * LOG2_E);
    queries[i].softmax = (Softmax){.peak = splat(-1e30f)};
    queries[i].first = MAX(0, position - a->window + 1), queries[i].last = position;
  }
  for (int64_t i = count; i % QUERIES; i++) queries[i] = queries[count - 1];
}

static void add_part(Softmax *whole, Softmax *part) {
  const vf peak = larger(whole->peak, part->peak);
  rescale(whole, peak), rescale(part, peak);
  for (int v = 0; v < VALUE_SIZE / LANES; v++) whole->mixed[v] += part->mixed[v];
  whole->total += part->total, whole->weights += part->weights;
}

// Hands in one part. Returns whether it was the last, in which case `queries` holds the whole.
static int merge_parts(Merge *merges, int64_t part, int64_t parts, Query *queries, int64_t count) {
  for (int64_t i = 0; i < count; i++) merges[part].parts[i] = queries[i].softmax;
  if (atomic_fetch_add(&merges->finished, 1) + 1 < parts) return 0;
  merges->finished = 0;
  for (int64_t i = 0; i < count; i++) {
    queries[i].softmax = merges->parts[i];
    for (int64_t p = 1; p < parts; p++) add_part(&queries[i].softmax, &merges[p].parts[i]);
  }
  return 1;
}

static void write_output(float *output, const Softmax *s) {
  const vf at_zero = VALUE_ZERO * sum_across(s->weights), inverse = 1 / sum_across(s->total);
  float y[VALUE_SIZE];
  for (int v = 0; v < VALUE_SIZE / LANES; v++) store(y + v * LANES, (s->mixed[v] - at_zero) * inverse);
  if (QUANTIZED) hadamard(y, VALUE_DIM);
  memcpy(output, y, VALUE_DIM * sizeof *y);
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) {
  const int64_t pieces = piece_count(batch, ROWS, 0);
  return HEADS * pieces * part_count(a, batch, pieces);
}

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t pieces = piece_count(batch, ROWS, 0), parts = part_count(a, batch, pieces);
  const int64_t part = task % parts, head = task / parts / pieces;
  const Piece piece = find_piece(batch, task / parts % pieces, ROWS, 0);
  const int64_t count = piece.count * SHARE;
  Query *queries = scratch;
  start_queries(a, queries, piece, head);

  const int64_t first = queries[0].first / PAGE, pages = queries[count - 1].last / PAGE + 1 - first;
  const int64_t end = first + pages * (part + 1) / parts;
  for (int64_t p = first + pages * part / parts; p < end; p++) {
    const char *page = page_address(batch, piece.span, a->group, p);
    const intptr_t ahead = (intptr_t)page_address(batch, piece.span, a->group, MIN(p + a->prefetch, first + pages - 1)) - (intptr_t)page;
    for (Query *some = queries; some < queries + count; some += QUERIES)
      if (some[0].first < (p + 1) * PAGE && some[QUERIES - 1].last >= p * PAGE)
        attend_page(some, (const HeadPage *)(page + a->offset) + head, p * PAGE, ahead);
  }

  if (parts > 1 && !merge_parts((Merge *)a->merges + task - part, part, parts, queries, count)) return;
  for (int64_t i = 0; i < count; i++)
    write_output(a->output + (((piece.row + i / SHARE) * HEADS + head) * SHARE + i % SHARE) * VALUE_DIM, &queries[i].softmax);
}
