// A prompt's attention by Hopper's asynchronous matmuls. Two warpgroups each take 64 queries or, for
// wide heads, half of the values.
//
// The block turns a stage's quantized values into bfloat16 once, where each warp of attention.cuh does
// so for itself. Values lag one round behind scores: they are converted while the next scores are
// multiplied, and mixed during those scores' softmax.
#pragma once
#include "attention_item.cuh"

// The layout of `describe` (ptx.cuh). Unswizzled, wgmma would want the halves of a 32-byte sector far
// apart, and cp.async would then read each sector twice.
template <Cache C, int ROWS = PAGE_ENTRIES> struct InSlabs {
  static constexpr int SLAB_BYTES = 32 * ROWS, COPYING_LANES = 4;
  static constexpr int entry(int eight, int member) { return 8 * eight + member; }
  static constexpr int piece(u32 entry, u32 index) { return index / 2 * SLAB_BYTES + 32 * entry + 16 * ((index ^ entry / 4) % 2); }
  static constexpr int scales(int entry) { return C.scales_at() + 4 * entry; }
};

template <Cache C, SplitKV D, Attending A>
INLINE void wgmma_attention(int block, const Batch &batch, int list, Pages pages, const u8 *queries, const float *chosen, float *partials) {
  using Layout = InSlabs<C>;
  using QueryLayout = InSlabs<C, D.tile>;
  constexpr int SLAB = Layout::SLAB_BYTES, QUERY_SLAB = QueryLayout::SLAB_BYTES, FIELDS = 16 / C.value_bits;
  constexpr int STEPS = C.scored_bytes() / 32, VALUE_STEPS = STEPS - C.key_bytes() / 32, FIRST_SCORED = (C.entry_bytes() - C.scored_bytes()) / 32;
  constexpr int EIGHTS = ceil_div(C.padded_dim(), 16 * A.value_warps) * 2, AHEAD = A.stages - (C.quantized() ? 1 : 2);
  static_assert(THREADS == 256 && A.entry_warps * A.entries == PAGE_ENTRIES && D.tile * A.value_warps == 128 && AHEAD > 0);
  const int g = lane_index() / 4, t = lane_index() % 4, group = __shfl_sync(ALL_LANES, warp_index() / 4, 0);
  const int groups_query = group / A.value_warps * 64, first_query = groups_query + warp_index() % 4 * 16, first_eight = group % A.value_warps * EIGHTS;
  u8 *staged_queries = shared_memory(), *stages = staged_queries + D.tile * C.query_bytes(), *converted = stages + A.stages * C.head_bytes();
  const auto stage_of = [&](u32 round) { return stages + round % A.stages * C.head_bytes(); };

  wait_for_previous();
  AttentionItem<C, D, A, Layout> item;
  if (!item.open(block, batch, list, pages, first_query)) return;
  item.locate(chosen, converted + A.value_warps * EIGHTS / 2 * SLAB * C.quantized());
  const auto scales_of = [&](int query) { return staged_queries + STEPS * QUERY_SLAB + 16 * query; };
  item.fetch_queries(queries, [&](int query, int piece) { return piece == 2 * STEPS ? scales_of(query) : staged_queries + QueryLayout::piece(query, piece); });
  _Pragma("unroll 1") for (int round = 0; round < AHEAD; round++) item.fetch(round, stage_of(round));
  wait_for_copies<AHEAD>();
  __syncthreads();
  float2 scales[2];
  UNROLL for (int half = 0; half < 2; half++)
    scales[half] = *reinterpret_cast<const float2 *>(scales_of(first_query + g + 8 * half));

  // Each word becomes FIELDS pairs, which leaves the values in another order.
  const auto convert = [&](const u8 *stage) {
    if constexpr (C.quantized()) {
      spread<C.value_bytes() / 16 * PAGE_ENTRIES>([&](u32 i) {
        const uint4 piece = *reinterpret_cast<const uint4 *>(stage + Layout::piece(i % PAGE_ENTRIES, i / PAGE_ENTRIES));
        const u32 words[4] = {piece.x, piece.y, piece.z, piece.w};
        UNROLL for (int f = 0; f < FIELDS; f++) {
          const auto pair = [&](int n) { return value_levels<C.value_bits>(words[(4 * f + n) / FIELDS], n % FIELDS); };
          *reinterpret_cast<uint4 *>(converted + Layout::piece(i % PAGE_ENTRIES, i / PAGE_ENTRIES * FIELDS + f)) = {pair(0), pair(1), pair(2), pair(3)};
        }
      });
      publish_shared();
      __syncthreads();
    }
  };

  float mixed[EIGHTS][4] = {};
  u32 weights[4][4] = {};
  const auto pin_mixing = [&] {
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) pin(mixed[i / 4][i % 4]);
    UNROLL for (int i = 0; i < 16; i++) pin(weights[i / 4][i % 4]);
  };
  const auto start_mixing = [&](const u8 *stage) {
    const u64 values = describe((C.quantized() ? converted : stage) + first_eight / 2 * SLAB, SLAB);
    begin_wide_group();
    UNROLL for (int k = 0; k < 4; k++) {
      const auto at = [&](int eight) { return advanced(values, Layout::piece(16 * k, eight)); };
      UNROLL for (int n = 0; n + 8 <= EIGHTS; n += 8) start_wide_transposed<C.quantized(), 64>(mixed + n, weights[k], at(n));
      UNROLL for (int n = EIGHTS / 8 * 8; n < EIGHTS; n += 2) start_wide_transposed<C.quantized(), 16>(mixed + n, weights[k], at(n));
    }
    end_wide_group();
  };

  Softmax softmax;
  _Pragma("unroll 1") for (int round = 0; round < item.rounds; round++) {
    const u8 *stage = stage_of(round), *earlier = stage_of(most(round - 1, 0));
    wait_for_copies<AHEAD - 1>();
    publish_shared();
    __syncthreads();

    // A latent's value and the rest of its key have their own scales, unless they are floats.
    constexpr bool TWO = C.quantized() && 0 < VALUE_STEPS && VALUE_STEPS < STEPS, BY_VALUE = VALUE_STEPS > 0;
    decltype(score_type<C>()) products[1 + TWO][8][4];
    const u64 rows = describe(staged_queries + 32 * groups_query, QUERY_SLAB), keys = describe(stage + FIRST_SCORED * SLAB, SLAB);
    pin_mixing();
    begin_wide_group();
    UNROLL for (int step = 0; step < STEPS; step++)
      start_wide_product(products[TWO && step >= VALUE_STEPS], advanced(rows, step * QUERY_SLAB), advanced(keys, step * SLAB), step > 0 && !(TWO && step == VALUE_STEPS));
    end_wide_group();
    convert(earlier);
    start_mixing(earlier);
    item.fetch(round + AHEAD, stage_of(round + AHEAD));
    wait_for_wide<1>();
    UNROLL for (int i = 0; i < 32 * (1 + TWO); i++) pin(products[i / 32][i / 4 % 8][i % 4]);

    float scores[8][4];
    const auto scale_of = [&](int i, bool of_value) { return entry_scale<Layout>(stage, i / 4, i, of_value); };
    UNROLL for (int i = 0; i < 32; i++) {
      float &score = scores[i / 4][i % 4] = products[0][i / 4][i % 4];
      if constexpr (C.quantized()) score *= scale_of(i, BY_VALUE);
      if constexpr (TWO) score = score * scales[i / 2 % 2].y + products[1][i / 4][i % 4] * scale_of(i, false) * scales[i / 2 % 2].x;
    }
    item.mask(scores, round, 0);
    const bool rises = softmax.weigh(scores, {TWO ? 1 : BY_VALUE ? scales[0].y : scales[0].x, TWO ? 1 : BY_VALUE ? scales[1].y : scales[1].x});
    if constexpr (C.quantized()) {
      UNROLL for (int i = 0; i < 32; i++) scores[i / 4][i % 4] *= scale_of(i, true);
    }
    UNROLL for (int i = 0; i < 32; i++) pin(scores[i / 4][i % 4]);

    wait_for_wide<0>();
    pin_mixing();
    if (rises) {
      UNROLL for (int i = 0; i < 4 * EIGHTS; i++) mixed[i / 4][i % 4] *= softmax.kept[i / 2 % 2];
    }
    UNROLL for (int k = 0; k < 4; k++) pack_weights<C>(weights[k], scores + 2 * k);
  }
  if (item.rounds) {
    __syncthreads();
    convert(stage_of(item.rounds - 1));
    pin_mixing();
    start_mixing(stage_of(item.rounds - 1));
    wait_for_wide<0>();
    pin_mixing();
  }

  UNROLL for (int half = 0; half < 2; half++) {
    const auto [inverse, log_total] = softmax.finish(half);
    const int query = first_query + g + 8 * half;
    if (!item.exists(query)) continue;
    float *to = item.results(partials) + query * C.partial_floats();
    if (t == 0 && first_eight == 0) to[C.padded_dim()] = log_total;
    UNROLL for (int i = 0; i < 2 * EIGHTS; i++) {
      const int value = 8 * first_eight + i / 2 * 8 + t / FIELDS * 2 * FIELDS + t % FIELDS + i % 2 * FIELDS;
      if (C.padded_dim() % (16 * A.value_warps) == 0 || value < C.padded_dim()) to[value] = mixed[i / 2][2 * half + i % 2] * inverse;
    }
  }
}
