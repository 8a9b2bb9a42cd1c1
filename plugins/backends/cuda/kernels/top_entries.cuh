// Chooses the COUNT entries with the highest sum of weight * max(query . key, 0).
//
// PARTS blocks share a token, and take its pages in turn. If there are several, each leaves its
// best as candidates, [token][part][candidate], and `join_entries` chooses among them.
#pragma once
#include "scores.cuh"
#include "select.cuh"

// `block` and `within` are those of `ops.TopEntries`. The `listed` blocks are searched as if they lay
// one after another in pages of their own. A slot is a place in the pages that are searched.
struct Search {
  int block = 1, within = 0, listed = 0;
};

template <Search S> INLINE int slots_of(int entries) {
  if constexpr (S.within > 0) return least(ceil_div(entries, S.within), S.listed) * S.within;
  else return entries;
}

// How many each part leaves. Zeros stand for those that it lacks.
template <Cache C, int COUNT, int PARTS, Search S> INLINE int candidates_each(int position) {
  const int pages = ceil_div(slots_of<S>(known<C>().visible_end(position)), PAGE_ENTRIES) - most(0, known<C>().visible_start(position)) / PAGE_ENTRIES;
  return least(ceil_div(pages, PARTS) * (PAGE_ENTRIES / S.block), COUNT);
}

// A warp has the scores of 16 entries from `first`: lanes 0 to 3 each hold two of the first eight,
// and two of the second. Only the newest block has entries beyond `end`, and its scores do not matter.
template <int SIZE> INLINE void offer_blocks(auto offer, const float (&sums)[4], int first, int end) {
  float best[2] = {fmaxf(sums[0], sums[1]), fmaxf(sums[2], sums[3])};
  if constexpr (SIZE == 16) best[0] = fmaxf(best[0], best[1]);
  UNROLL for (int half = 0; half < (SIZE == 16 ? 1 : 2); half++) {
    UNROLL for (int step = 1; 2 * step < least(SIZE, 8); step *= 2) best[half] = fmaxf(best[half], __shfl_xor_sync(ALL_LANES, best[half], step));
    const int entry = first + 8 * half + 2 * lane_index();
    if (lane_index() < 4 && entry % SIZE == 0 && entry < end) offer(rank_key(entry + SIZE < end ? best[half] : __uint_as_float(0x7f800000), entry / SIZE), entry);
  }
}

template <Cache C, int HEADS, int COUNT, int ROOM, int PARTS, Search S = Search{}>
INLINE void top_entries(int block, const Batch &batch, Pages pages, const u8 *queries, const float *weights, u64 *candidates, float *result,
                        const float *blocks = nullptr) {
  static_assert(16 * WARPS == PAGE_ENTRIES && PARTS > 0 && 16 % S.block == 0);
  using Layout = InOrder<C, PAGE_ENTRIES>;
  constexpr int QUERY_BYTES = round_up(HEADS, 16) * C.query_bytes(), STAGE_BYTES = Layout::BYTES;
  u8 *staged_queries = shared_memory(), *stages = staged_queries + QUERY_BYTES;
  auto &ranking = *reinterpret_cast<Ranking<COUNT, ROOM> *>(stages + 2 * STAGE_BYTES);
  const int row = block / PARTS, part = block % PARTS;
  wait_for_previous();
  let_next_start();
  if (row >= batch.rows) return;
  const int lane = lane_index(), position = batch.position(row), *table = pages.table(batch, batch.spans[batch.span_of(row)]);
  const int start = most(0, known<C>().visible_start(position)), end = known<C>().visible_end(position), slots = slots_of<S>(end);
  // A slot without an entry gives `end` or more.
  const auto entry_in = [&](int slot) {
    if constexpr (S.within > 0) {
      const float number = slot < slots ? blocks[u64(row) * S.listed + slot / S.within] : -1;
      return number >= 0 && number < end ? int(number) * S.within + slot % S.within : end;
    } else {
      return slot;
    }
  };

  spread<QUERY_BYTES / 16>([&](int i) {
    const bool exists = 16 * i < HEADS * C.query_bytes();
    start_copy<16>(staged_queries + 16 * i, queries + u64(row) * HEADS * C.query_bytes() + (exists ? 16 * i : 0), exists);
  });
  // A part with no more than COUNT leaves them all, unranked, each in a place that every run repeats.
  constexpr int PER_PAGE = PAGE_ENTRIES / S.block;
  const int left = candidates_each<C, COUNT, PARTS, S>(position), first_page = start / PAGE_ENTRIES;
  const bool leaves_all = PARTS > 1 && ceil_div(ceil_div(slots, PAGE_ENTRIES) - first_page, PARTS) * PER_PAGE <= COUNT;
  const auto offer = [&](u64 key, int slot) {
    if (leaves_all) ranking.keys[(slot / PAGE_ENTRIES - first_page) / PARTS * PER_PAGE + slot % PAGE_ENTRIES / S.block] = key;
    else ranking.offer(key);
  };
  if (leaves_all)
    for (int i = threadIdx.x; i < left; i += THREADS) ranking.keys[i] = 0;
  ranking.clear();
  const auto stage_of = [&](int page) { return stages + page / PARTS % 2 * STAGE_BYTES; };
  const auto fetch = [&](int page) {
    if (const int first = page * PAGE_ENTRIES; first < slots) {
      if constexpr (S.within > 0) {
        stage_entries<C, PAGE_ENTRIES, Layout>(stage_of(page), queries, [&](int i) {
          const int entry = entry_in(first + i);
          return Located{pages[table[least(entry, end - 1) / PAGE_ENTRIES]], u32(entry) % PAGE_ENTRIES, entry < end};
        });
      } else {
        const u8 *from = pages[table[page]];
        stage_entries<C, PAGE_ENTRIES, Layout>(stage_of(page), from, [&](int i) { return Located{from, u32(i), first + i < end}; });
      }
    }
    end_copy_group();
  };
  fetch(first_page + part);

  for (int page = first_page + part; page * PAGE_ENTRIES < slots; page += PARTS) {
    wait_for_copies<0>();
    ranking.template make_room<PAGE_ENTRIES>();
    fetch(page + PARTS);
    float sums[4] = {};
    for (int first = 0; first < HEADS; first += 16) {
      float scores[2][4];
      Queries<C>(staged_queries + first * C.query_bytes()).template score<Layout>(scores, stage_of(page), 2 * warp_index());
      UNROLL for (int i = 0; i < 8; i++)
        if (const int head = first + lane / 4 + i / 2 % 2 * 8; head < HEADS)
          sums[i / 4 * 2 + i % 2] += weights[u64(row) * HEADS + head] * fmaxf(scores[i / 4][i % 4], 0);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int step = 4; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
      const int slot = page * PAGE_ENTRIES + 16 * warp_index() + i / 2 * 8 + lane * 2 + i % 2, entry = entry_in(slot);
      if (S.block == 1 && lane < 4 && entry >= start && entry < end) offer(rank_key(sums[i], entry), slot);
    }
    if constexpr (S.block > 1) offer_blocks<S.block>(offer, sums, page * PAGE_ENTRIES + 16 * warp_index(), end);
  }
  wait_for_copies<0>();
  __syncthreads();
  if (!leaves_all) ranking.sort();
  if constexpr (PARTS == 1) {
    ranking.write_indices(result + u64(row) * COUNT);
  } else {
    for (int i = threadIdx.x; i < left; i += THREADS) candidates[u64(row) * COUNT * PARTS + part * left + i] = ranking.keys[i];
  }
}

template <Cache C, int COUNT, int PARTS, Search S = Search{}>
INLINE void join_entries(int row, const Batch &batch, const u64 *candidates, float *result) {
  const int count = row < batch.rows ? PARTS * candidates_each<C, COUNT, PARTS, S>(batch.position(row)) : -1;
  wait_for_previous();
  let_next_start();
  if (count >= 0) select_largest<COUNT>(candidates + u64(row) * COUNT * PARTS, count, result + u64(row) * COUNT);
}
