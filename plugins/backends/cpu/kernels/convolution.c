// A causal, depthwise convolution over tokens. The state is the last TAPS - 1 inputs, oldest first.
//
// Parameters: TAPS.
#include "recurrent.h"
#include "vector.h"

#define TASK_CHANNELS 512
#define ROWS_AHEAD 4

typedef struct {
  const float *input;
  const float *taps;  // [TAPS][width]
  float *output;
  int64_t width;
  int64_t group;
  int64_t offset;
} Args;

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->span_count * CEIL_DIV(a->width, TASK_CHANNELS); }

// One token's work is too short to hide the fetching of its taps and state, so they are fetched
// at once, with those of the next task.
static void prefetch_task(const Args *a, const float *state, int64_t first, int64_t channels) {
  for (int tap = 0; tap < TAPS; tap++) prefetch_bytes(a->taps + tap * a->width + first, channels * sizeof(float));
  for (int tap = 0; tap < TAPS - 1; tap++) prefetch_bytes(state + tap * a->width + first, channels * sizeof(float));
}

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t width = a->width, across = CEIL_DIV(width, TASK_CHANNELS), index = task / across;
  const int64_t first = task % across * TASK_CHANNELS, channels = MIN(TASK_CHANNELS, width - first);
  const Span *span = &batch->spans[index];
  const float *before = state_after(batch, index, a->group, a->offset, -1);
  prefetch_task(a, before, first, MIN(2 * TASK_CHANNELS, width - first));
  float earlier[TAPS - 1][TASK_CHANNELS];
  const float *recent[TAPS];
  for (int tap = 0; tap < TAPS - 1; tap++) {
    if (span->start) memcpy(earlier[tap], before + tap * width + first, channels * sizeof(float));
    else memset(earlier[tap], 0, channels * sizeof(float));
    recent[tap] = earlier[tap];
  }
  for (int64_t token = 0; token < span->count; token++) {
    const int64_t at = (span->row + token) * width + first;
    recent[TAPS - 1] = a->input + at;
    for (int64_t c = 0; c < channels; c += LANES) {
      if (token + ROWS_AHEAD < span->count)
        prefetch(a->input + at + ROWS_AHEAD * width + c), prefetch(a->output + at + ROWS_AHEAD * width + c);
      vf sum = {0};
      UNROLL for (int tap = 0; tap < TAPS; tap++)
        sum += load_some(recent[tap] + c, channels - c) * load_some(a->taps + tap * width + first + c, channels - c);
      store_some(a->output + at + c, sum, channels - c);
    }
    UNROLL for (int tap = 0; tap < TAPS - 1; tap++) recent[tap] = recent[tap + 1];
    if (!is_kept(span, token)) continue;
    float *state = state_after(batch, index, a->group, a->offset, token) + first;
    for (int tap = 0; tap < TAPS - 1; tap++) memcpy(state + tap * width, recent[tap], channels * sizeof(float));
  }
}
