// `ops.Scan`. A thread walks one channel of one span.
#include "batch.glsl"

const int ACROSS = CEIL_DIV(WIDTH, THREADS);

void main() {
  const int index = BLOCK / ACROSS, channel = BLOCK % ACROSS * THREADS + THREAD;
  if (index >= batch.span_count || channel >= WIDTH) return;
  const Span span = batch.sequences[index].span;
  float state = span.start == 0 ? 0 : Floats(page_of(PAGES, index, 0)).at[channel];
  for (int token = 0; token < span.count; token++) {
    const int at = (span.first_row + token) * WIDTH + channel, page = token + 1 - (span.count - span.speculative);
    const float a = InFloats(FACTORS).at[at], b = InFloats(TERMS).at[at], found = state;
    state = MAXIMUM ? max(a + state, b) : a * state + b;
    OutWords(OUTPUT).at[at] = floatBitsToUint(BEFORE ? found : state);
    if (page >= 0) Floats(page_of(PAGES, index, page)).at[channel] = state;
  }
}
