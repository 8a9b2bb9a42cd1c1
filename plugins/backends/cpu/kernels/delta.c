// The gated delta rule. For each token, with q and k of unit length and decay d:
//   u = strength * (v - d S'k),   output = (d S'q + (q . k) u) / sqrt(KEY_DIM),   S <- d S + k u'
//
// The columns of S are independent, so a head's state is stored in bands, [band][KEY_DIM][BAND], and
// a band stays in the first-level cache while all of a span's tokens pass through it.
//
// Parameters: KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, TILED.
#include <math.h>

#include "recurrent.h"
#include "vector.h"

#define BAND 32
#define BAND_VECTORS (BAND / LANES)
#define INPUT_WIDTH (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)

typedef struct {
  const float *qkv;
  const float *log_decay;
  const float *strength;
  float *output;
  int64_t group;
  int64_t offset;
} Args;

// What all bands need of one token. The scales bring q and k to their lengths.
typedef struct { const float *q, *k, *v; float q_scale, k_scale, q_dot_k, decay, strength; } Token;

INLINE float dot(const float *x, const float *y) {
  vf sum = {0};
  for (int i = 0; i < KEY_DIM; i += LANES) sum += load_some(x + i, KEY_DIM - i) * load_some(y + i, KEY_DIM - i);
  return sum_across(sum)[0];
}

static Token read_token(const Args *a, int64_t row, int64_t head) {
  const int64_t key_head = TILED ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
  const float *x = a->qkv + row * INPUT_WIDTH, *q = x + key_head * KEY_DIM, *k = q + KEY_HEADS * KEY_DIM;
  return (Token){
      .q = q, .k = k, .v = x + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM,
      .q_scale = 1 / sqrtf((dot(q, q) + 1e-6f) * KEY_DIM), .k_scale = 1 / sqrtf(dot(k, k) + 1e-6f), .q_dot_k = dot(q, k),
      .decay = expf(a->log_decay[row * VALUE_HEADS + head]), .strength = a->strength[row * VALUE_HEADS + head]};
}

INLINE void advance(float *next, const float *state, const Token *t, float *output, int first, int columns, int fetch) {
  vf along_k[BAND_VECTORS] = {{0}}, along_q[BAND_VECTORS] = {{0}}, update[BAND_VECTORS];
  for (int i = 0; i < KEY_DIM; i++) {
    if (fetch) for (int c = 0; c < BAND; c += CACHE_LINE / 4) prefetch(state + (KEY_DIM / 8 + i) * BAND + c);
    UNROLL for (int v = 0; v * LANES < columns; v++) {
      const vf s = load_some(state + i * columns + v * LANES, columns - v * LANES);
      along_k[v] += s * t->k[i], along_q[v] += s * t->q[i];
    }
  }
  UNROLL for (int v = 0; v * LANES < columns; v++) {
    const vf value = load_some(t->v + first + v * LANES, columns - v * LANES);
    update[v] = (value - along_k[v] * (t->decay * t->k_scale)) * (t->strength * t->k_scale);
    store_some(output + first + v * LANES, (along_q[v] * t->decay + update[v] * t->q_dot_k) * t->q_scale, columns - v * LANES);
  }
  const float decay = t->decay, *k = t->k;
  for (int i = 0; i < KEY_DIM; i++) {
    if (fetch) for (int c = 0; c < BAND; c += CACHE_LINE / 4) prefetch(state + (KEY_DIM + i) * BAND + c);
    const float key = k[i];
    UNROLL for (int v = 0; v * LANES < columns; v++) {
      const int at = i * columns + v * LANES, left = columns - v * LANES;
      store_some(next + at, load_some(state + at, left) * decay + update[v] * key, left);
    }
  }
}

// Tokens are taken in runs, whose queries and keys stay in the cache from one band to the next.
#define RUN 16

INLINE void advance_band(const Args *a, const Batch *batch, int64_t index, int64_t head, const Token *tokens,
                         int64_t from, int64_t to, int first, int columns) {
  const Span *span = &batch->spans[index];
  const int64_t band = (head * VALUE_DIM + first) * KEY_DIM;
  float *state = state_after(batch, index, a->group, a->offset, from - 1) + band;
  if (span->start + from == 0) memset(state, 0, KEY_DIM * columns * sizeof *state);
  for (int64_t token = from; token < to; token++) {
    float *next = state_after(batch, index, a->group, a->offset, token) + band;
    float *output = a->output + ((span->row + token) * VALUE_HEADS + head) * VALUE_DIM;
    if (token == 0) advance(next, state, &tokens[0], output, first, columns, 1);
    else advance(next, state, &tokens[token - from], output, first, columns, 0);
    state = next;
  }
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->span_count * VALUE_HEADS; }

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t index = task % batch->span_count, head = task / batch->span_count;
  const Span *span = &batch->spans[index];
  for (int64_t from = 0; from < span->count; from += RUN) {
    const int64_t to = MIN(from + RUN, span->count);
    Token tokens[RUN];
    for (int64_t token = from; token < to; token++) tokens[token - from] = read_token(a, span->row + token, head);
    NO_UNROLL for (int first = 0; first + BAND <= VALUE_DIM; first += BAND) advance_band(a, batch, index, head, tokens, from, to, first, BAND);
    if (VALUE_DIM % BAND) advance_band(a, batch, index, head, tokens, from, to, VALUE_DIM / BAND * BAND, VALUE_DIM % BAND);
  }
}
