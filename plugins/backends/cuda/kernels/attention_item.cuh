// One block's share of attention: a tile of queries, and the entries of one item (entry.cuh).
#pragma once
#include "scores.cuh"

struct Attending {
  int entry_warps, value_warps;  // the other warps divide the queries
  int entries;                   // for each warp in a stage: 16, 32 or 64
  int stages;
  int chosen;  // how many entries each token chose, or 0 if it sees all
  bool causal;  // otherwise all tokens see as far as their item goes
  bool bidirectional;  // and so do those of a span that is
  int first;    // entries before it are hidden
  bool bulk;    // whole stages come by bulk copies
};

// Field `field` of each 16-bit element of `packed`, as the levels that it stands for.
template <int BITS> INLINE u32 value_levels(u32 packed, int field) {
  if constexpr (BITS == 16) return packed;
  // In bfloat16, 128 + the low bits, less 128 or, for a negative byte, 256.
  if constexpr (BITS == 8) return subtract_bf16(masked(packed >> 8 * field, 0x007F007F, 0x43004300), masked(packed >> 8 * field, 0x00800080, 0x43004300));
  // 16 + the nibble, less 23.5.
  return subtract_bf16(masked(field ? packed >> (4 * field - 3) : packed << 3, 0x00780078, 0x41804180), 0x41BC41BC);
}

// A lane works for two queries: `half` 0 is its warp's query g, and 1 is g + 8.
template <Cache C, SplitKV D, Attending A, class Layout> struct AttentionItem : Item {
  static constexpr int STAGE = A.entry_warps * A.entries;
  Pages pages;
  const int *table;
  int *places;  // in shared memory: page * PAGE_ENTRIES + place of each chosen entry, or -1
  int head, index, start, count, first_row, rounds, next_page, visible_start[2], visible_end[2];

  // False if the block has no item. The last tiles of a prompt see the most, so they go first.
  INLINE bool open(int block, const Batch &batch, int list, Pages of_layer, int warps_first_query) {
    const Work &work = Work::of(batch, list);
    head = block % C.heads, index = work.item_count - 1 - block / C.heads;
    if (index < 0) return false;
    static_cast<Item &>(*this) = reinterpret_cast<const Item *>(batch.words(work.items_at))[index];
    const Span &own = batch.spans[span];
    pages = of_layer, table = pages.table(batch, own), start = own.start, count = own.count, first_row = own.first_row;
    rounds = ceil_div(end - begin, STAGE), next_page = !A.chosen && rounds ? table[begin / PAGE_ENTRIES] : 0;
    const bool causal = A.causal && !(A.bidirectional && batch.bidirectional >> span & 1);
    UNROLL for (int half = 0; half < 2; half++) {
      const int position = start + (first_query + warps_first_query + lane_index() / 4 + 8 * half) / D.stride;
      visible_start[half] = most(known<C>().visible_start(position), A.first);
      visible_end[half] = causal ? least(known<C>().visible_end(position), end) : end;
    }
    return true;
  }

  // Queries are counted from the tile's first.
  INLINE bool exists(int query) const { return (first_query + query) / D.stride < count && (first_query + query) % D.stride < D.share; }

  // Looks up all chosen entries at once, so that no round waits for memory before it can ask for more.
  INLINE void locate(const float *chosen, void *room) {
    if constexpr (A.chosen > 0) {
      const int token = first_query / D.stride, from = most(0, known<C>().visible_start(start + token)), to = known<C>().visible_end(start + token);
      places = static_cast<int *>(room);
      _Pragma("unroll 4") for (int i = threadIdx.x; i < rounds * STAGE; i += THREADS) {
        const float entry = begin + i < end ? chosen[u64(first_row + token) * A.chosen + begin + i] : -1;
        places[i] = entry >= from && entry < to ? table[int(entry) / PAGE_ENTRIES] * PAGE_ENTRIES + int(entry) % PAGE_ENTRIES : -1;
      }
      __syncthreads();
    }
  }

  // Starts a group of copies. Rounds must come in order.
  INLINE void fetch(int round, u8 *to, Arrivals *arrivals = nullptr) {
    const int first = begin + round * STAGE;
    const auto head_page = [&](int page) { return pages[page] + head * C.head_bytes(); };
    if (round >= rounds) return end_copy_group();
    if constexpr (A.chosen > 0) {
      const int *own = places + round * STAGE;
      const u8 *anywhere = reinterpret_cast<const u8 *>(u64(table) & ~15ull);
      stage_entries<C, STAGE, Layout>(to, anywhere, [&](int i) { return Located{head_page(own[i] / PAGE_ENTRIES), u32(own[i]) % PAGE_ENTRIES, own[i] >= 0}; });
    } else {
      const u8 *page = head_page(next_page);
      const auto place_of = [&](int i) { return u32(first) % PAGE_ENTRIES + i; };
      if (round + 1 < rounds) next_page = table[u32(first + STAGE) / PAGE_ENTRIES];
      if constexpr (A.bulk) {
        const bool whole = first + STAGE <= end;
        if (threadIdx.x == 0) arrivals->expect(whole ? STAGE * (C.entry_bytes() + 4 * C.quantized()) : 0);
        if (whole) {
          const int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
          if (lane_index() == 0) {
            strided_loop<8, WARPS>(warp, [&](int run) { arrivals->start_copy(to + Layout::row(0, run), page + place_of(run * Layout::RUN) * C.entry_bytes(), Layout::RUN * C.entry_bytes()); });
            if (C.quantized() && warp == WARPS - 1) arrivals->start_copy(to + Layout::scales(0), page + C.scales_at() + 4 * place_of(0), 4 * STAGE);
          }
          return end_copy_group();
        }
      }
      if (!A.bulk && first + STAGE <= end) stage_entries<C, STAGE, Layout>(to, page, [&](int i) { return Located{page, place_of(i), true}; });
      else stage_entries<C, STAGE, Layout>(to, page, [&](int i) { return Located{page, place_of(i), first + i < end}; });
    }
    end_copy_group();
  }

  // `place(query, piece)` is where 16 bytes of a query go.
  INLINE void fetch_queries(const u8 *queries, auto place) const {
    constexpr u32 PIECES = C.query_bytes() / 16;
    spread<D.tile * PIECES>([&](u32 i) {
      const u32 query = first_query + i / PIECES;
      const u64 stored = (u64(first_row + query / D.stride) * C.heads + head) * D.share + query % D.stride;
      const bool wanted = exists(i / PIECES);
      start_copy<16>(place(i / PIECES, i % PIECES), wanted ? queries + stored * C.query_bytes() + 16 * (i % PIECES) : queries, wanted);
    });
    end_copy_group();
  }

  // `scores` are of a round's eights from `first` on.
  template <int EIGHTS> INLINE void mask(float (&scores)[EIGHTS][4], int round, int first) const {
    const bool at_edge = A.chosen || begin + round * STAGE < visible_start[1] || begin + (round + 1) * STAGE > visible_end[0];
    if (!__any_sync(ALL_LANES, at_edge)) return;
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) {
      const int own = round * STAGE + Layout::entry(first + i / 4, lane_index() % 4 * 2 + i % 2), half = i / 2 % 2;
      const bool visible = A.chosen ? places[own] >= 0 : begin + own >= visible_start[half] && begin + own < visible_end[half];
      if (!visible) scores[i / 4][i % 4] = __uint_as_float(0xFF800000);
    }
  }

  INLINE float *results(float *partials) const { return partials + (u64(index) * C.heads + head) * D.tile * C.partial_floats(); }
};

// The online softmax of a lane's two queries, in units of log2.
struct Softmax {
  float peak[2] = {NOTHING, NOTHING}, total[2] = {}, kept[2];

  // Turns scores, each still to be multiplied by its query's scale, into weights. If it returns true,
  // the values mixed so far must be multiplied by `kept`. Weights may exceed 1 a little, which makes that rare.
  template <int EIGHTS> INLINE bool weigh(float (&scores)[EIGHTS][4], const float (&scales)[2]) {
    float highest[2] = {scores[0][0], scores[0][2]};
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i / 4][i % 4]);
    const bool rises = __any_sync(ALL_LANES, highest[0] * scales[0] > peak[0] + 4 || highest[1] * scales[1] > peak[1] + 4);
    if (rises) {
      UNROLL for (int half = 0; half < 2; half++) {
        const float higher = fmaxf(warp_max<4>(highest[half]) * scales[half], peak[half]);
        kept[half] = fast_exp2(peak[half] - higher), peak[half] = higher, total[half] *= kept[half];
      }
    }
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) {
      float &score = scores[i / 4][i % 4];
      total[i / 2 % 2] += score = fast_exp2(score * scales[i / 2 % 2] - peak[i / 2 % 2]);
    }
    return rises;
  }

  // What normalizes the mixed values, and the log of their total weight. The whole warp must ask.
  INLINE float2 finish(int half) const {
    const float sum = warp_sum<4>(total[half]);
    return {sum > 0 ? fast_inverse(sum) : sum, sum > 0 ? peak[half] + __log2f(sum) : NOTHING};
  }
};

// The `a` fragment for 16 entries, from the weights of their two eights.
template <Cache C> INLINE void pack_weights(u32 (&a)[4], const float (*weights)[4]) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float *pair = weights[i / 2] + i % 2 * 2;
    a[i] = C.quantized() ? pair_bf16(pair[0], pair[1]) : pair_f16(pair[0], pair[1]);
  }
}
