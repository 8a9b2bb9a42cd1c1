// Recurrent state in a span's pages: page 0 before the span and after its last certain token, and
// one more page after each speculative token.
#pragma once
#include "kernel.h"

// Where the state after `token` (counted within the span) goes; -1 gives the state before it.
static inline float *state_after(const Batch *batch, int64_t span, int64_t group, int64_t offset, int64_t token) {
  const int64_t page = token + 1 - (batch->spans[span].count - batch->spans[span].speculative);
  return (float *)(page_address(batch, span, group, page > 0 ? page : 0) + offset);
}

// Whether the state after `token` can be needed again after this step.
static inline int is_kept(const Span *span, int64_t token) { return token + 1 >= span->count - span->speculative; }
