// The gated delta rule, token by token, with the state in registers.
//
// The state is [value head][value][key]. Its values are independent, so a block takes a few of one
// head of one span: eight lanes share the keys of COLUMNS values. Tokens' inputs pass through
// shared memory, STAGED at a time, and are normalized on the way.
#pragma once
#include "recurrences.cuh"

struct Delta {
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled;
  bool additive;  // Mamba-2: nothing is normalized, and no value is corrected by what its key recalls

  constexpr int width() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  constexpr int key_head(int head) const { return tiled ? head % key_heads : head / (value_heads / key_heads); }
};

constexpr int DELTA_CHUNK = 16;

// What chunked_delta.cuh takes. It leaves the last certain token, so it keeps no state but its last.
INLINE int chunked_tokens(const Span &span) { return (span.count - span.speculative - 1) / DELTA_CHUNK * DELTA_CHUNK; }

template <Delta D, int COLUMNS, int STAGED, bool AFTER_CHUNKS>
INLINE void gated_delta(int block, const Batch &batch, Pages pages, const float *qkv, const float *log_decay, const float *strength, float *out) {
  constexpr int VALUES = THREADS / 8 * COLUMNS, SLICES = ceil_div(D.value_dim, VALUES), RUNS = ceil_div(D.key_dim, 32);
  constexpr int KEYS = D.key_heads * D.key_dim, WIDTH = D.width();
  struct alignas(16) Token {
    float query[32 * RUNS], key[32 * RUNS], value[VALUES], decay, strength;
    int page;  // of the state after it, if that is kept
  };
  Token *tokens = reinterpret_cast<Token *>(shared_memory());
  const int lane = lane_index(), span = block / SLICES / D.value_heads, head = block / SLICES % D.value_heads;
  if (span >= batch.span_count) return wait_for_previous();
  const int key_head = known<D>().key_head(head), done = AFTER_CHUNKS ? chunked_tokens(batch.spans[span]) : 0;
  const int first_value = block % SLICES * VALUES, own = threadIdx.x / 8 * COLUMNS;
  const History history(batch, batch.spans[span], pages);

  alignas(16) float state[COLUMNS][RUNS][4] = {};
  const auto each_run = [&](float *stored, auto whole, auto single) {
    UNROLL for (int c = 0; c < COLUMNS; c++)
      UNROLL for (int r = 0; r < RUNS; r++) {
        const int value = first_value + own + c, key = 32 * r + lane % 8 * 4;
        float *run = stored + (head * D.value_dim + value) * D.key_dim + key;
        if (value >= D.value_dim || key >= D.key_dim) continue;
        if constexpr (D.key_dim % 4 == 0) whole(state[c][r], *reinterpret_cast<float4 *>(run));
        else {
          UNROLL for (int i = 0; i < 4; i++)
            if (key + i < D.key_dim) single(state[c][r][i], run[i]);
        }
      }
  };
  if (AFTER_CHUNKS) wait_for_previous();
  if (done || !history.fresh)
    each_run(history.before(), [](float (&s)[4], float4 v) { s[0] = v.x, s[1] = v.y, s[2] = v.z, s[3] = v.w; }, [](float &s, float v) { s = v; });
  wait_for_previous();
  let_next_start();

  for (int first = done; first < history.count; first += STAGED) {
    const int count = least(STAGED, history.count - first);
    __syncthreads();
    for (int i = warp_index(); i < count; i += WARPS) {
      const u64 row = history.first_row + first + i;
      const float *x = qkv + row * WIDTH;
      UNROLL for (int k = lane; k < 32 * RUNS; k += 32) {
        const float *query = x + key_head * D.key_dim + least(k, D.key_dim - 1);
        start_copy<4>(&tokens[i].query[k], query, k < D.key_dim);
        start_copy<4>(&tokens[i].key[k], query + KEYS, k < D.key_dim);
      }
      for (int v = lane; v < VALUES; v += 32) start_copy<4>(&tokens[i].value[v], x + 2 * KEYS + head * D.value_dim + least(first_value + v, D.value_dim - 1));
      if (lane == 0) {
        start_copy<4>(&tokens[i].decay, log_decay + row * D.value_heads + head);
        if (history.keeps(first + i)) start_copy<4>(&tokens[i].page, history.page_after(first + i));
        start_copy<4>(&tokens[i].strength, strength + row * D.value_heads + head);
      }
    }
    end_copy_group();
    wait_for_copies<0>();
    _Pragma("unroll 2") for (int i = warp_index(); i < count; i += WARPS) {
      Token &token = tokens[i];
      if constexpr (!D.additive) {
        float queries = 0, keys = 0;
        UNROLL for (int r = 0; r < RUNS; r++) {
          const float q = token.query[32 * r + lane], k = token.key[32 * r + lane];
          queries += q * q, keys += k * k;
        }
        queries = rsqrtf(warp_sum(queries) + 1e-6f) * rsqrtf(D.key_dim), keys = rsqrtf(warp_sum(keys) + 1e-6f);
        UNROLL for (int r = 0; r < RUNS; r++) token.query[32 * r + lane] *= queries, token.key[32 * r + lane] *= keys;
      }
      if (lane == 0) token.decay = expf(token.decay);
    }
    __syncthreads();

    _Pragma("unroll 2") for (int i = 0; i < count; i++) {
      const Token &token = tokens[i];
      float q[RUNS][4], k[RUNS][4];
      UNROLL for (int r = 0; r < RUNS; r++) {
        const float4 query = reinterpret_cast<const float4 *>(token.query)[8 * r + lane % 8], key = reinterpret_cast<const float4 *>(token.key)[8 * r + lane % 8];
        q[r][0] = query.x, q[r][1] = query.y, q[r][2] = query.z, q[r][3] = query.w;
        k[r][0] = key.x, k[r][1] = key.y, k[r][2] = key.z, k[r][3] = key.w;
      }
      const auto recall = [&](int c, const float (&by)[RUNS][4]) {
        float sums[2] = {};
        UNROLL for (int j = 0; j < 4 * RUNS; j++) sums[j % 2] += state[c][j / 4][j % 4] * by[j / 4][j % 4];
        return warp_sum<8>(sums[0] + sums[1]);
      };
      const float decay = token.decay;
      float change[COLUMNS], results[COLUMNS];
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        if constexpr (D.additive) change[c] = token.strength * token.value[own + c];
        else change[c] = token.strength * (token.value[own + c] - decay * recall(c, k));
      }
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        UNROLL for (int j = 0; j < 4 * RUNS; j++) state[c][j / 4][j % 4] = state[c][j / 4][j % 4] * decay + k[j / 4][j % 4] * change[c];
        results[c] = recall(c, q);
      }
      UNROLL for (int c = 0; c < COLUMNS; c++)
        if (const int value = first_value + own + c; lane % 8 == c && value < D.value_dim)
          out[(u64(history.first_row + first + i) * D.value_heads + head) * D.value_dim + value] = results[c];
      if (history.keeps(first + i))
        each_run(reinterpret_cast<float *>(pages[token.page]), [](float (&s)[4], float4 &v) { v = {s[0], s[1], s[2], s[3]}; }, [](float s, float &v) { v = s; });
    }
  }
}
