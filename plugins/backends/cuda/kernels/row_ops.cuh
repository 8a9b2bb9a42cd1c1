// The ops that work within a row. A generated kernel runs a chain of them, one block for each of
// PARTS equal parts of a row, and keeps what passes between them in shared memory.
//
// Inputs and outputs are always indexed from the start of the row, even where only a part is held.
#pragma once
#include "matmul.cuh"

template <int PARTS> struct Part {
  int index;

  // Calls f(i) for this part's share of COUNT things, a thread for each.
  template <int COUNT, class F> INLINE void each(F f) const {
    spread<COUNT / PARTS>([&](int i) { f(index * (COUNT / PARTS) + i); });
  }

  // Sets this part's share of WIDTH outputs. A thread has several values before it writes any, since
  // the compiler would not move a read above a write.
  template <int WIDTH, class F> INLINE void fill(auto out, F value_at) const {
    constexpr int OWN = WIDTH / PARTS, TOGETHER = least(ceil_div(OWN, THREADS), 8);
    _Pragma("unroll 1") for (int done = 0; done < OWN; done += TOGETHER * THREADS) {
      float values[TOGETHER];
      const auto each_own = [&](auto f) {
        UNROLL for (int n = 0; n < TOGETHER; n++)
          if (const int i = done + n * THREADS + threadIdx.x % THREADS; OWN % (TOGETHER * THREADS) == 0 || i < OWN) f(values[n], index * OWN + i);
      };
      each_own([&](float &value, int i) { value = value_at(i); });
      each_own([&](float &value, int i) { out.set(i, value); });
    }
  }

  // As `each`, with a warp for each.
  template <int COUNT, class F> INLINE void each_by_warp(F f) const {
    for (int i = warp_index(); i < COUNT / PARTS; i += WARPS) f(index * (COUNT / PARTS) + i);
  }

  // Room for this part of a row, `offset` floats into shared memory.
  template <int WIDTH> INLINE float *room(int offset) const {
    return reinterpret_cast<float *>(shared_memory()) + offset - index * (WIDTH / PARTS);
  }
};

template <int WIDTH> INLINE float *row_of(float *buffer, int row) { return buffer + u64(row) * WIDTH; }

// A result is kept for later row ops, written out for later kernels, or both.
template <bool KEPT, bool WRITTEN> struct Out {
  float *kept, *written;
  INLINE void set(int i, float value) const {
    if constexpr (KEPT) kept[i] = value;
    if constexpr (WRITTEN) written[i] = value;
  }
};

// Starts copying an input into shared memory, so that a chain waits for memory only once.
template <int WIDTH, int PARTS> INLINE void fetch(Part<PARTS> part, float *to, const float *from) {
  constexpr int RUN = WIDTH / PARTS % 4 ? 1 : 4;
  part.template each<WIDTH / RUN>([&](int i) { start_copy<4 * RUN>(to + i * RUN, from + i * RUN); });
}

INLINE void finish_fetches() {
  end_copy_group();
  wait_for_copies<0>();
  __syncthreads();
}

// A negative token stands for one that the previous step sampled. A drafter's table may be too short.
INLINE int token_of(const Batch &batch, int row, const int *sampled, int table_rows) {
  const int token = batch.words(batch.tokens_at)[row];
  return least(token < 0 ? most(sampled[-1 - token], 0) : token, table_rows - 1);
}

template <int WIDTH> INLINE void previous(auto part, auto out, const float *rows, int row, int first_of_span) {
  part.template fill<WIDTH>(out, [&](int i) { return row > first_of_span ? rows[u64(row - 1) * WIDTH + i] : 0; });
}

template <int WIDTH, Format F> INLINE void look_up(auto part, auto out, const u8 *tiles, int index) {
  const u8 *strip = tiles + u64(index / TILE_ROWS) * ceil_div(WIDTH, TILE_COLUMNS) * F.bytes();
  part.template fill<WIDTH>(out, [&](int i) { return tile_value<F>(strip + i / TILE_COLUMNS * F.bytes(), index % TILE_ROWS, i % TILE_COLUMNS); });
}

template <int WIDTH, Kind K> INLINE void look_up_floats(auto part, auto out, const u8 *table, int index) {
  constexpr int BYTES = bytes_of(K);
  part.template fill<WIDTH>(out, [&](int i) { return as_float<K>(read_bytes<BYTES>(table + (u64(index) * WIDTH + i) * BYTES)); });
}

INLINE void scalar(auto, auto out, float value) {
  if (threadIdx.x == 0) out.set(0, value);
}

template <int WIDTH, int RUN, int PARTS>
INLINE void rms_norm(Part<PARTS> part, auto out, const float *x, const float *gain, float epsilon, float *scratch) {
  constexpr int RUNS = WIDTH / RUN / PARTS;
  if constexpr (RUN > 512 && RUNS < WARPS) {
    for (int first = part.index * RUNS * RUN; first < (part.index + 1) * RUNS * RUN; first += RUN) {
      float squares = 0;
      spread<RUN>([&](int i) { squares += x[first + i] * x[first + i]; });
      const float scale = rsqrtf(block_sum(squares, scratch) / RUN + epsilon);
      Part<RUNS * PARTS>{first / RUN}.template fill<WIDTH>(out, [&](int i) { return x[i] * scale * gain[i - first]; });
    }
  } else {
    part.template each_by_warp<WIDTH / RUN>([&](int run) {
      float squares = 0;
      spread_over_warp<RUN>([&](int i) { squares += x[run * RUN + i] * x[run * RUN + i]; });
      const float scale = rsqrtf(warp_sum(squares) / RUN + epsilon);
      spread_over_warp<RUN>([&](int i) { out.set(run * RUN + i, x[run * RUN + i] * scale * gain[i]); });
    });
  }
}

// Makes VECTORS operands (matmul.cuh) of COLUMNS values each. For a GEMV it goes in the order of the
// input, so that any part of that will do. For a GEMM it goes in that of the output, to write whole sectors.
template <int VECTORS, int COLUMNS, bool GEMV> INLINE void prepare(auto part, u32 *operands, int row, const float *x) {
  constexpr int PADDED = round_up(COLUMNS, TILE_COLUMNS), PAIRS = PADDED / 2;
  operands += u64(row) * VECTORS * PAIRS;
  if constexpr (GEMV) {
    const auto set = [&](u32 vector, u32 column, float value) { reinterpret_cast<u16 *>(operands)[vector * PADDED + operand_place<true>(column)] = pair_f16(value / HEADROOM, 0); };
    part.template each<VECTORS * COLUMNS>([&](u32 i) { set(i / COLUMNS, i % COLUMNS, x[i]); });
    if (PADDED > COLUMNS && part.index == 0) spread<VECTORS * (PADDED - COLUMNS)>([&](u32 i) { set(i % VECTORS, COLUMNS + i / VECTORS, 0); });
  } else {
    part.template each<VECTORS * PAIRS>([&](int pair) {
      const int column = operand_column<false>(pair % PAIRS * 2), i = pair / PAIRS * COLUMNS + column;
      operands[pair] = pair_f16(column < COLUMNS ? x[i] / HEADROOM : 0, column + 1 < COLUMNS ? x[i + 1] / HEADROOM : 0);
    });
  }
}
