// Over tokens, in each channel: s <- a * s + b, or s <- max(a + s, b).
#include "recurrent.h"
#include "vector.h"

#define TASK_CHANNELS 256

typedef struct {
  const float *a;
  const float *b;
  float *output;
  int64_t width;
  int64_t maximum;
  int64_t before;  // output s as each token finds it
  int64_t group;
  int64_t offset;
} Args;

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->span_count * CEIL_DIV(a->width, TASK_CHANNELS); }

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t across = CEIL_DIV(a->width, TASK_CHANNELS), index = task / across, first = task % across * TASK_CHANNELS;
  const int64_t channels = MIN(TASK_CHANNELS, a->width - first);
  const Span *span = &batch->spans[index];
  float s[TASK_CHANNELS] = {0};
  if (span->start) memcpy(s, state_after(batch, index, a->group, a->offset, -1) + first, channels * sizeof *s);
  for (int64_t token = 0; token < span->count; token++) {
    const int64_t at = (span->row + token) * a->width + first;
    for (int64_t c = 0; c < channels; c++) {
      const float next = a->maximum ? MAX(a->a[at + c] + s[c], a->b[at + c]) : a->a[at + c] * s[c] + a->b[at + c];
      a->output[at + c] = a->before ? s[c] : next;
      s[c] = next;
    }
    if (is_kept(span, token)) memcpy(state_after(batch, index, a->group, a->offset, token) + first, s, channels * sizeof *s);
  }
}
