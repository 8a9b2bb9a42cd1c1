// Chooses the COUNT entries with the highest sum of weight * max(query . key, 0). A block takes
// one token, and a page at a time. It keeps the entries that beat the worst of the best so far,
// and sorts them whenever they fill ROOM places.
#pragma once
#include "scores.cuh"

// Largest first.
template <int ROOM> INLINE void sort(u64 *keys) {
  for (int size = 2; size <= ROOM; size *= 2)
    for (int apart = size / 2; apart; apart /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < ROOM / 2; pair += THREADS) {
        const int i = pair / apart * 2 * apart + pair % apart;
        const u64 x = keys[i], y = keys[i + apart];
        if ((x < y) == !(i & size)) keys[i] = y, keys[i + apart] = x;
      }
    }
  __syncthreads();
}

template <Cache C, int HEADS, int COUNT, int ROOM>
INLINE void top_entries(int row, const Batch &batch, Pages pages, const u8 *queries, const float *weights, float *result) {
  static_assert(16 * WARPS == PAGE_ENTRIES && ROOM >= COUNT + PAGE_ENTRIES);
  constexpr int QUERY_BYTES = round_up(HEADS, 16) * C.query_bytes(), STAGE_BYTES = PAGE_ENTRIES * STAGED_BYTES<C>;
  u8 *staged_queries = shared_memory(), *stages = staged_queries + QUERY_BYTES;
  u64 *keys = reinterpret_cast<u64 *>(stages + 2 * STAGE_BYTES);
  int *held = reinterpret_cast<int *>(keys + ROOM);
  wait_for_previous();
  let_next_start();
  if (row >= batch.rows) return;
  const int lane = lane_index(), position = batch.position(row), *table = pages.table(batch, batch.spans[batch.span_of(row)]);
  const int start = most(0, C.visible_start(position)), end = C.visible_end(position);

  spread<QUERY_BYTES / 16>([&](int i) {
    const bool exists = 16 * i < HEADS * C.query_bytes();
    start_copy<16>(staged_queries + 16 * i, queries + u64(row) * HEADS * C.query_bytes() + (exists ? 16 * i : 0), exists);
  });
  spread<ROOM>([&](int i) { keys[i] = 0; });
  if (threadIdx.x == 0) *held = 0;
  const auto fetch = [&](int page) {
    if (const int first = page * PAGE_ENTRIES; first < end) {
      const u8 *from = pages[table[page]];
      stage_entries<C, PAGE_ENTRIES>(stages + page % 2 * STAGE_BYTES, from, [&](int i) { return first + i < end ? from : nullptr; }, [](int i) { return i; });
    }
    end_copy_group();
  };
  fetch(start / PAGE_ENTRIES);

  u64 bar = 0;
  for (int page = start / PAGE_ENTRIES; page * PAGE_ENTRIES < end; page++) {
    wait_for_copies<0>();
    __syncthreads();
    fetch(page + 1);
    const bool full = *held + PAGE_ENTRIES > ROOM;
    __syncthreads();
    if (full) {
      sort<ROOM>(keys);
      bar = keys[COUNT - 1];
      if (threadIdx.x == 0) *held = COUNT;
      __syncthreads();
    }
    float sums[4] = {};
    for (int first = 0; first < HEADS; first += 16) {
      float scores[2][4];
      Queries<C>(staged_queries + first * C.query_bytes()).score(scores, stages + page % 2 * STAGE_BYTES + 16 * warp_index() * STAGED_BYTES<C>);
      UNROLL for (int i = 0; i < 8; i++)
        if (const int head = first + lane / 4 + i / 2 % 2 * 8; head < HEADS)
          sums[i / 4 * 2 + i % 2] += weights[u64(row) * HEADS + head] * fmaxf(scores[i / 4][i % 4], 0);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int step = 4; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
      const int entry = page * PAGE_ENTRIES + 16 * warp_index() + i / 2 * 8 + lane * 2 + i % 2;
      const u64 key = u64(sortable(sums[i])) << 32 | ~u32(entry);
      if (lane < 4 && entry >= start && entry < end && key > bar) keys[atomicAdd(held, 1)] = key;
    }
  }
  wait_for_copies<0>();
  sort<ROOM>(keys);
  spread<COUNT>([&](int i) { result[u64(row) * COUNT + i] = keys[i] ? float(~u32(keys[i])) : -1; });
}
