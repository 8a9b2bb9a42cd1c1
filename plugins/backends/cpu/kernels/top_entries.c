// For each token, the COUNT visible cache entries with the highest sum of weight * relu(query . key).
//
// Parameters: those of scores.h, SHARE (queries a token), COUNT.
#include "scores.h"

typedef struct {
  const float *queries;
  const float *weights;
  float *output;
  int64_t window;
  int64_t group;
  int64_t offset;
} Args;

typedef struct { float score; int32_t entry; } Candidate;
typedef struct { Query queries[ROUND_UP(SHARE, QUERIES)]; Candidate heap[COUNT]; } Scratch;

EXPORT int64_t scratch_bytes(void) { return sizeof(Scratch); }

INLINE int worse(Candidate a, Candidate b) { return a.score < b.score || (a.score == b.score && a.entry > b.entry); }

// The heap's root is the worst candidate kept. Returns its new size.
static int64_t offer(Candidate *heap, int64_t size, Candidate candidate) {
  int64_t at = 0;
  if (size < COUNT) {
    for (at = size++; at && worse(candidate, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  } else if (worse(heap[0], candidate)) {
    for (int64_t child; (child = 2 * at + 1) < COUNT; at = child) {
      if (child + 1 < COUNT && worse(heap[child + 1], heap[child])) child++;
      if (!worse(heap[child], candidate)) break;
      heap[at] = heap[child];
    }
  } else {
    return size;
  }
  heap[at] = candidate;
  return size;
}

static void score_page(float totals[PAGE], const Query *queries, const float *weights, const HeadPage *page, intptr_t ahead) {
  vf sums[PAGE_VECTORS] = {{0}};
  for (int first = 0; first < SHARE; first += QUERIES) {
    vf scores[QUERIES][PAGE_VECTORS];
    score(scores, queries + first, page, ahead);
    for (int q = 0; q < MIN(QUERIES, SHARE - first); q++)
      for (int v = 0; v < PAGE_VECTORS; v++) sums[v] += weights[first + q] * larger(scores[q][v], splat(0));
  }
  memcpy(totals, sums, sizeof sums);
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[0]; }

EXPORT void run(const Args *a, const Batch *batch, int64_t row, void *memory) {
  Scratch *scratch = memory;
  for (int i = 0; i < ROUND_UP(SHARE, QUERIES); i++) {
    float x[KEY_SIZE];
    read_rotated(x, a->queries + (row * SHARE + MIN(i, SHARE - 1)) * KEY_DIM, 0, row);
    set_query(&scratch->queries[i], x, 1);
  }
  const int64_t span = find_piece(batch, row, 1, 0).span;
  const Range seen = visible_entries(batch->positions[row], a->window);
  int64_t size = 0;
  for (int64_t p = seen.first / PAGE; p * PAGE <= seen.last; p++) {
    const char *page = page_address(batch, span, a->group, p);
    const char *next = page_address(batch, span, a->group, MIN(p + 1, seen.last / PAGE));
    float totals[PAGE];
    score_page(totals, scratch->queries, a->weights + row * SHARE, (const HeadPage *)(page + a->offset), (intptr_t)next - (intptr_t)page);
    for (int64_t entry = MAX(seen.first, p * PAGE); entry <= MIN(seen.last, p * PAGE + PAGE - 1); entry++)
      size = offer(scratch->heap, size, (Candidate){totals[entry % PAGE], entry});
  }
  for (int64_t i = 0; i < COUNT; i++) a->output[row * COUNT + i] = i < size ? scratch->heap[i].entry : -1;
}
