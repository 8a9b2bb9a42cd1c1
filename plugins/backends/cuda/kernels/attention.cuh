// Attention of one tile of queries to one item's entries (entry.cuh), read in their stored form.
//
// A warp takes 16 queries, a part of each stage of entries and, for wide heads, a part of the
// values. Decoding has few queries, so its warps divide the entries; prompts divide the queries.
// Scores are in units of log2. The `merge` of heads.cuh joins the items.
#pragma once
#include "attention_item.cuh"

template <Cache C, SplitKV D, Attending A>
INLINE void attention(int block, const Batch &batch, int list, Pages pages, const u8 *queries, const float *chosen, float *partials) {
  constexpr int STAGE = A.entry_warps * A.entries, EIGHTS = A.entries / 8;
  using Layout = InRuns<C, STAGE>;
  constexpr int STAGE_BYTES = Layout::BYTES;
  constexpr int FIELDS = 16 / C.value_bits, COLUMNS = C.value_bytes() / 32, OWN_COLUMNS = ceil_div(COLUMNS, A.value_warps);
  static_assert(PAGE_ENTRIES % STAGE == 0 && D.tile == 16 * WARPS / A.entry_warps / A.value_warps);
  const int lane = lane_index(), g = lane / 4, t = lane % 4;
  const int entry_warp = warp_index() % A.entry_warps, first_column = warp_index() / A.entry_warps % A.value_warps * OWN_COLUMNS;
  const int first_query = warp_index() / A.entry_warps / A.value_warps * 16;
  u8 *staged_queries = shared_memory(), *stages = staged_queries + D.tile * C.query_bytes();
  const auto stage_of = [&](u32 round) { return stages + round % A.stages * STAGE_BYTES; };

  AttentionItem<C, D, A, Layout> item;
  if (!item.open(block, batch, list, pages, first_query)) return wait_for_previous();
  Arrivals *arrivals = reinterpret_cast<Arrivals *>(stages + A.stages * STAGE_BYTES);
  if constexpr (A.bulk) {
    if (threadIdx.x < A.stages) arrivals[threadIdx.x].open();
    __syncthreads();
  }
  const auto fetch = [&](u32 round) { item.fetch(round, stage_of(round), arrivals + round % A.stages); };
  // Entries from earlier steps can be on their way while the previous kernel writes the new ones.
  const bool old = !A.chosen && item.begin + (A.stages - 1) * STAGE <= item.start / C.every;
  if (!old) wait_for_previous();
  item.locate(chosen, stages + A.stages * STAGE_BYTES);
  _Pragma("unroll 1") for (int round = 0; round < A.stages - 1; round++) fetch(round);
  if (old) wait_for_previous();

  item.fetch_queries(queries, [&](int query, int piece) { return staged_queries + query * C.query_bytes() + 16 * piece; });
  wait_for_copies<0>();
  __syncthreads();
  Queries<C> own(staged_queries + first_query * C.query_bytes());

  float mixed[2 * OWN_COLUMNS][FIELDS][4] = {};
  Softmax softmax;
  _Pragma("unroll 1") for (int round = 0; round < item.rounds; round++) {
    wait_for_copies<A.stages - 2>();
    __syncthreads();
    fetch(round + A.stages - 1);
    if constexpr (A.bulk) arrivals[u32(round) % A.stages].wait(u32(round) / A.stages);
    const u8 *stage = stage_of(round);
    const int first = entry_warp * EIGHTS;
    float scores[EIGHTS][4];
    own.template score<Layout>(scores, stage, first);
    item.mask(scores, round, first);
    if (softmax.weigh(scores, {1, 1}) && round) {
      UNROLL for (int i = 0; i < 8 * OWN_COLUMNS * FIELDS; i++) mixed[i / 4 / FIELDS][i / 4 % FIELDS][i % 4] *= softmax.kept[i / 2 % 2];
    }

    UNROLL for (int n = 0; n < EIGHTS; n += 2) {
      if constexpr (C.quantized()) {
        UNROLL for (int i = 0; i < 8; i++) scores[n + i / 4][i % 4] *= entry_scale<Layout>(stage, first + n + i / 4, i, true);
      }
      u32 weights[4];
      pack_weights<C>(weights, scores + n);
      UNROLL for (int column = 0; column < OWN_COLUMNS; column++) {
        if (COLUMNS % A.value_warps && first_column + column >= COLUMNS) break;
        u32 packed[4];
        load_transposed(packed, stage + Layout::row(first + n + lane / 8 % 2, lane % 8) + 32 * (first_column + column) + lane / 16 * 16);
        UNROLL for (int i = 0; i < 2 * FIELDS; i++) {
          const u32 b0 = value_levels<C.value_bits>(packed[i / FIELDS * 2], i % FIELDS), b1 = value_levels<C.value_bits>(packed[i / FIELDS * 2 + 1], i % FIELDS);
          if constexpr (C.quantized()) mma_bf16(mixed[2 * column + i / FIELDS][i % FIELDS], weights, b0, b1);
          else mma_f16(mixed[2 * column + i / FIELDS][i % FIELDS], weights, b0, b1);
        }
      }
    }
  }

  // Any earlier, the weights that later kernels ask for would hold up this one's reads.
  let_next_start();

  // Each warp's result, as a partial: in its final place, or in shared memory to be joined.
  constexpr int FLOATS = C.partial_floats();
  static_assert(A.entry_warps == 1 || D.tile == 16);
  float *results = item.results(partials);
  const auto part = [](int warp, int query) { return reinterpret_cast<float *>(shared_memory()) + (8 * warp + query % 8) * FLOATS; };
  UNROLL for (int half = 0; half < 2; half++) {
    if (!item.exists(first_query + 8 * half)) return;
    if constexpr (A.entry_warps > 1) __syncthreads();
    const float2 ends = softmax.finish(half);
    if (const int query = first_query + g + 8 * half; item.exists(query)) {
      float *to = A.entry_warps > 1 ? part(entry_warp, query) : results + query * FLOATS;
      if (t == 0 && first_column == 0) to[C.padded_dim()] = ends.y;
      UNROLL for (int piece = 0; piece < 2 * OWN_COLUMNS; piece++) {
        if (COLUMNS % A.value_warps && first_column + piece / 2 >= COLUMNS) break;
        const auto at = [&](int i) { return mixed[piece][i % FIELDS][2 * half + i / FIELDS] * ends.x; };
        float *run = to + ((2 * first_column + piece) * 8 + 2 * t) * FIELDS;
        if constexpr (FIELDS == 1) *reinterpret_cast<float2 *>(run) = {at(0), at(1)};
        UNROLL for (int i = 0; i + 4 <= 2 * FIELDS; i += 4) *reinterpret_cast<float4 *>(run + i) = {at(i), at(i + 1), at(i + 2), at(i + 3)};
      }
    }
    if constexpr (A.entry_warps > 1) {
      __syncthreads();
      for (int query = 8 * half + warp_index(); query < 8 * half + 8 && item.exists(query); query += WARPS) {
        float weights[A.entry_warps], highest = NOTHING, joined_sum = 0;
        UNROLL for (int w = 0; w < A.entry_warps; w++) highest = fmaxf(highest, part(w, query)[C.padded_dim()]);
        UNROLL for (int w = 0; w < A.entry_warps; w++) joined_sum += weights[w] = fast_exp2(part(w, query)[C.padded_dim()] - highest);
        if (lane == 0) results[query * FLOATS + C.padded_dim()] = highest + __log2f(joined_sum);
        const float inverse = fast_inverse(joined_sum);
        spread_over_warp<C.padded_dim() / 4>([&](int i) {
          float4 joined = {};
          UNROLL for (int w = 0; w < A.entry_warps; w++) add_scaled(joined, weights[w] * inverse, reinterpret_cast<const float4 *>(part(w, query))[i]);
          reinterpret_cast<float4 *>(results + query * FLOATS)[i] = joined;
        });
      }
    }
  }
}
