// The prologue and epilogue that are fused into a GEMV. lowering/gemv_fusion.py finds them.
#include "batch.glsl"
#include "functions.glsl"
#include "views.glsl"

#ifdef SCORES
// The index of a token's score of a given rank, the earliest of equals first. Each score counts
// those that beat it in its heat, and the best SLOTS of every heat then do so among themselves.
const int HEAT = 32, HEATS = CEIL_DIV(SCORE_COUNT, HEAT), FINALISTS = HEATS * SLOTS;
shared uint keys[HEATS * HEAT], finalist_keys[FINALISTS];
shared int finalists[FINALISTS], ranked[SLOTS];

int index_of_rank(int token, int rank) {
  for (int i = THREAD; i < HEATS * HEAT; i += THREADS) keys[i] = i < SCORE_COUNT ? max(sortable(InFloats(SCORES).at[token * SCORE_COUNT + i]), 2) : 1;
  barrier();
  for (int i = THREAD; i < HEATS * HEAT; i += THREADS) {
    const int own = i & HEAT - 1;
    const uint key = keys[i];
    int better = 0;
    UNROLL for (int j = 0; j < HEAT; j++) better += int(keys[(i & -HEAT) + j] > key - uint(j < own));
    if (better < SLOTS) finalist_keys[i / HEAT * SLOTS + better] = key, finalists[i / HEAT * SLOTS + better] = i;
  }
  barrier();
  for (int i = THREAD; i < FINALISTS; i += THREADS) {
    const uint key = finalist_keys[i];
    int better = 0;
    UNROLL for (int j = 0; j < FINALISTS; j++) better += int(finalist_keys[j] > key - uint(j < i));
    if (better < SLOTS) ranked[better] = finalists[i];
  }
  barrier();
  return ranked[rank];
}
#endif

#ifdef TAPS
// As convolution.glsl, in a step of one token. The history is asked for long before it is needed.
float history[TAPS], tap_weights[TAPS];

void read_history(int channel) {
  Floats state = Floats(page_of(PAGES, 0, 0));
  UNROLL for (int i = 0; i < TAPS - 1; i++) history[i] = batch.sequences[0].span.start == 0 ? 0 : state.at[i * HEIGHT + channel];
  UNROLL for (int i = 0; i < TAPS; i++) tap_weights[i] = InFloats(TAP_WEIGHTS).at[i * HEIGHT + channel];
}

float convolve(int channel, float x) {
  history[TAPS - 1] = x;
  Floats state = Floats(page_of(PAGES, 0, batch.sequences[0].span.speculative));
  UNROLL for (int i = 0; i < TAPS - 1; i++) state.at[i * HEIGHT + channel] = history[i + 1];
  float sum = 0;
  UNROLL for (int i = 0; i < TAPS; i++) sum += tap_weights[i] * history[i];
  return sum;
}
#endif

// `x` is value `at` of a token's output.
#define OTHER(address, stride, view) InFloats(address).at[token * (stride) + index_in(view, at)]
float elementwise(float x, int token, int at) { return ELEMENTWISE; }
