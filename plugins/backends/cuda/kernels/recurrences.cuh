// Ops that carry state from token to token, a thread for each channel.
#pragma once
#include "batch.cuh"

// A span's recurrent pages: the first holds the state before the span and after its last certain
// token, and each further one the state after a speculative token.
struct History {
  Pages pages;
  const int *table;
  int first_row, count, certain;
  bool fresh;

  INLINE History(const Batch &batch, const Span &span, Pages pages)
      : pages(pages), table(pages.table(batch, span)), first_row(span.first_row), count(span.count),
        certain(span.count - span.speculative), fresh(span.start == 0) {}

  INLINE bool keeps(int token) const { return token + 1 >= certain; }
  INLINE const int *page_after(int token) const { return table + token + 1 - certain; }
  INLINE float *after(int token) const { return reinterpret_cast<float *>(pages[*page_after(token)]); }
  INLINE float *before() const { return after(certain - 1); }
};

// The state is the last TAPS - 1 inputs, oldest first. A block takes ROWS rows. The one that has a
// span's first token also takes the others that read the state, so that it alone may overwrite it.
template <int WIDTH, int TAPS, Function F, int ROWS>
INLINE void convolution(int block, const Batch &batch, Pages pages, const float *weights, const float *x, float *out) {
  constexpr int BLOCKS = ceil_div(WIDTH, THREADS), KEPT = TAPS - 1;
  const int first_row = block / BLOCKS * ROWS, rows = batch.rows, own = block % BLOCKS * THREADS + threadIdx.x, channel = least(own, WIDTH - 1);
  if (first_row >= rows) return wait_for_previous();
  float taps[TAPS];
  UNROLL for (int i = 0; i < TAPS; i++) taps[i] = weights[i * WIDTH + channel];
  const int first_span = batch.span_of(first_row), last_span = batch.span_of(least(first_row + ROWS, rows) - 1);
  const auto input = [&](int row) { return x[u64(row) * WIDTH + channel]; };
  const auto output = [&](int row, const float *recent) {
    float sum = 0;
    UNROLL for (int i = 0; i < TAPS; i++) sum += taps[i] * recent[i];
    out[u64(row) * WIDTH + channel] = apply<F>(sum);
  };

  for (int s = first_span; s <= last_span; s++) {
    const History history(batch, batch.spans[s], pages);
    const bool leads = history.first_row >= first_row;
    float head[2 * KEPT], recent[ROWS + KEPT];
    UNROLL for (int i = 0; i < KEPT; i++) head[i] = leads && !history.fresh ? history.before()[i * WIDTH + channel] : 0;
    if (s == first_span) wait_for_previous();
    if (own >= WIDTH) continue;
    const int end = history.first_row + history.count;
    if (history.count > KEPT) {
      UNROLL for (int i = 0; i < ROWS + KEPT; i++) recent[i] = input(most(history.first_row, least(first_row - KEPT + i, end - 1)));
      UNROLL for (int i = 0; i < ROWS; i++)
        if (first_row + i >= history.first_row + KEPT && first_row + i < end) output(first_row + i, recent + i);
    }
    if (!leads) continue;
    UNROLL for (int i = 0; i < KEPT; i++) head[KEPT + i] = input(least(history.first_row + i, end - 1));
    UNROLL for (int token = 0; token < KEPT; token++) {
      if (token >= history.count) break;
      output(history.first_row + token, head + token);
      if (history.keeps(token)) {
        UNROLL for (int i = 0; i < KEPT; i++) history.after(token)[i * WIDTH + channel] = head[token + 1 + i];
      }
    }
    for (int token = most(KEPT, history.certain - 1); token < history.count; token++) {
      UNROLL for (int i = 0; i < KEPT; i++) history.after(token)[i * WIDTH + channel] = input(history.first_row + token + 1 - KEPT + i);
    }
  }
}

template <int WIDTH, bool MAXIMUM, bool BEFORE>
INLINE void scan(int block, const Batch &batch, Pages pages, const float *a, const float *b, float *out) {
  constexpr int BLOCKS = ceil_div(WIDTH, THREADS), AHEAD = 8;
  const int channel = block % BLOCKS * THREADS + threadIdx.x;
  wait_for_previous();
  if (block / BLOCKS >= batch.span_count || channel >= WIDTH) return;
  const History history(batch, batch.spans[block / BLOCKS], pages);
  const auto at = [&](int token) { return u64(history.first_row + least(token, history.count - 1)) * WIDTH + channel; };
  float state = history.fresh ? 0 : history.before()[channel];
  for (int first = 0; first < history.count; first += AHEAD) {
    float as[AHEAD], bs[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; i++) as[i] = a[at(first + i)], bs[i] = b[at(first + i)];
    UNROLL for (int i = 0; i < AHEAD; i++) {
      if (first + i >= history.count) break;
      const float found = state;
      state = MAXIMUM ? maximum(as[i] + state, bs[i]) : as[i] * state + bs[i];
      out[at(first + i)] = BEFORE ? found : state;
      if (history.keeps(first + i)) history.after(first + i)[channel] = state;
    }
  }
}
