// Chooses the COUNT entries with the highest sum of weight * max(query . key, 0).
//
// PARTS blocks share a token, and take its pages in turn. If there are several, each leaves its
// best as candidates, [token][candidate][part], and `join_entries` chooses among them.
#pragma once
#include "scores.cuh"
#include "wide.cuh"

// How many each part leaves. Zeros stand for those that it lacks.
template <Cache C, int COUNT, int PARTS> INLINE int candidates_each(int position) {
  const int pages = ceil_div(known<C>().visible_end(position), PAGE_ENTRIES) - most(0, known<C>().visible_start(position)) / PAGE_ENTRIES;
  return least(ceil_div(pages, PARTS) * PAGE_ENTRIES, COUNT);
}

template <Cache C, int HEADS, int COUNT, int ROOM, int PARTS>
INLINE void top_entries(int block, const Batch &batch, Pages pages, const u8 *queries, const float *weights, u64 *candidates, float *result) {
  static_assert(16 * WARPS == PAGE_ENTRIES && PARTS > 0);
  constexpr int QUERY_BYTES = round_up(HEADS, 16) * C.query_bytes(), STAGE_BYTES = PAGE_ENTRIES * STAGED_BYTES<C>;
  u8 *staged_queries = shared_memory(), *stages = staged_queries + QUERY_BYTES;
  auto &ranking = *reinterpret_cast<Ranking<COUNT, ROOM> *>(stages + 2 * STAGE_BYTES);
  const int row = block / PARTS, part = block % PARTS;
  wait_for_previous();
  let_next_start();
  if (row >= batch.rows) return;
  const int lane = lane_index(), position = batch.position(row), *table = pages.table(batch, batch.spans[batch.span_of(row)]);
  const int start = most(0, known<C>().visible_start(position)), end = known<C>().visible_end(position);

  spread<QUERY_BYTES / 16>([&](int i) {
    const bool exists = 16 * i < HEADS * C.query_bytes();
    start_copy<16>(staged_queries + 16 * i, queries + u64(row) * HEADS * C.query_bytes() + (exists ? 16 * i : 0), exists);
  });
  ranking.clear();
  const auto stage_of = [&](int page) { return stages + page / PARTS % 2 * STAGE_BYTES; };
  const auto fetch = [&](int page) {
    if (const int first = page * PAGE_ENTRIES; first < end) {
      const u8 *from = pages[table[page]];
      stage_entries<C, PAGE_ENTRIES>(stage_of(page), from, [&](int i) { return first + i < end ? from : nullptr; }, [](int i) { return i; });
    }
    end_copy_group();
  };
  fetch(start / PAGE_ENTRIES + part);

  for (int page = start / PAGE_ENTRIES + part; page * PAGE_ENTRIES < end; page += PARTS) {
    wait_for_copies<0>();
    ranking.template make_room<PAGE_ENTRIES>();
    fetch(page + PARTS);
    float sums[4] = {};
    for (int first = 0; first < HEADS; first += 16) {
      float scores[2][4];
      Queries<C>(staged_queries + first * C.query_bytes()).score(scores, stage_of(page) + 16 * warp_index() * STAGED_BYTES<C>);
      UNROLL for (int i = 0; i < 8; i++)
        if (const int head = first + lane / 4 + i / 2 % 2 * 8; head < HEADS)
          sums[i / 4 * 2 + i % 2] += weights[u64(row) * HEADS + head] * fmaxf(scores[i / 4][i % 4], 0);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int step = 4; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
      const int entry = page * PAGE_ENTRIES + 16 * warp_index() + i / 2 * 8 + lane * 2 + i % 2;
      if (lane < 4 && entry >= start && entry < end) ranking.offer(rank_key(sums[i], entry));
    }
  }
  wait_for_copies<0>();
  __syncthreads();
  if (PARTS == 1 || ranking.held > COUNT) ranking.sort();
  if constexpr (PARTS == 1) {
    ranking.write_indices(result + u64(row) * COUNT);
  } else {
    for (int i = threadIdx.x; i < candidates_each<C, COUNT, PARTS>(position); i += THREADS)
      candidates[(u64(row) * COUNT + i) * PARTS + part] = i < ranking.held ? ranking.keys[i] : 0;
  }
}

template <Cache C, int COUNT, int ROOM, int PARTS> INLINE void join_entries(int row, const Batch &batch, const u64 *candidates, float *result) {
  auto &ranking = *reinterpret_cast<Ranking<COUNT, ROOM> *>(shared_memory());
  ranking.clear();
  wait_for_previous();
  let_next_start();
  if (row >= batch.rows) return;
  ranking.rank(PARTS * candidates_each<C, COUNT, PARTS>(batch.position(row)), [&](int i) { return candidates[u64(row) * COUNT * PARTS + i]; });
  ranking.write_indices(result + u64(row) * COUNT);
}
