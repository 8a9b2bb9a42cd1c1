// `ops.Convolution`, and the function after it. A thread has one channel of one row, except that a
// span's first row also does all else that touches the state: the last TAPS - 1 inputs.
#include "batch.glsl"
#include "functions.glsl"

const int ACROSS = CEIL_DIV(WIDTH, THREADS), KEPT = TAPS - 1;

Span span;
int channel;
float before[KEPT];

float input_at(int token) {
  if (token >= 0) return InFloats(advanced(INPUT, span.first_row + token, 4 * WIDTH)).at[channel];
  float x = 0;
  UNROLL for (int i = 0; i < KEPT; i++) x = token == i - KEPT ? before[i] : x;
  return x;
}

void convolve(int token) {
  float sum = 0;
  UNROLL for (int tap = 0; tap < TAPS; tap++) sum += InFloats(WEIGHTS).at[tap * WIDTH + channel] * input_at(token + tap - KEPT);
  OutWords(advanced(OUTPUT, span.first_row + token, 4 * WIDTH)).at[channel] = floatBitsToUint(unary(ACTIVATION, sum));
}

void main() {
  const int row = BLOCK / ACROSS;
  channel = BLOCK % ACROSS * THREADS + THREAD;
  if (row >= batch.rows || channel >= WIDTH) return;
  const int index = span_of(row);
  span = batch.sequences[index].span;
  const int token = row - span.first_row;
  if (token > 0 && token < KEPT) return;
  UNROLL for (int i = 0; i < KEPT; i++) before[i] = token > 0 || span.start == 0 ? 0 : Floats(page_of(PAGES, index, 0)).at[i * WIDTH + channel];
  for (int t = token; t < min(max(token + 1, KEPT), span.count); t++) convolve(t);
  for (int page = 0; token == 0 && page <= span.speculative; page++) {
    Floats state = Floats(page_of(PAGES, index, page));
    UNROLL for (int i = 0; i < KEPT; i++) state.at[i * WIDTH + channel] = input_at(span.count - span.speculative + page + i - KEPT);
  }
}
