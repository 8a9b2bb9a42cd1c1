// Products of 16 queries with entries, both in shared memory in the forms of entry.cuh. There, an
// entry is followed by 16 bytes: its scales, and whether a sparse query chose it. That also puts
// neighbouring rows in different banks.
#pragma once
#include "entry.cuh"

template <Cache C> constexpr int STAGED_BYTES = C.entry_bytes() + 16;

template <Cache C> INLINE uint2 tail_of(const u8 *entries, int entry) {
  return *reinterpret_cast<const uint2 *>(entries + entry * STAGED_BYTES<C> + C.entry_bytes());
}

// Starts copying COUNT entries. `page_of(i)` is the head's page that holds entry i, or null for
// zeros, and `place_of(i)` its place there. `anywhere` is any valid address.
template <Cache C, int COUNT> INLINE void stage_entries(u8 *to, const u8 *anywhere, auto page_of, auto place_of) {
  constexpr int PIECES = C.entry_bytes() / 16, LANES = least(PIECES & -PIECES, 8);
  spread<COUNT * LANES>([&](unsigned i) {
    const int entry = i / LANES, at = i % LANES * 16;
    const u8 *page = page_of(entry), *from = page ? page + place_of(entry) * C.entry_bytes() + at : anywhere;
    UNROLL for (int more = 0; more < C.entry_bytes(); more += 16 * LANES)
      start_copy<16>(to + entry * STAGED_BYTES<C> + at + more, page ? from + more : from, page);
  });
  if constexpr (C.quantized())
    spread<COUNT>([&](int entry) {
      const u8 *page = page_of(entry);
      start_copy<4>(to + entry * STAGED_BYTES<C> + C.entry_bytes(), page ? page + C.scales_at() + 4 * place_of(entry) : anywhere, page);
    });
}

template <Cache C> struct Queries {
  static constexpr int STEPS = C.scored_bytes() / 32, VALUE_STEPS = STEPS - C.key_bytes() / 32;
  static constexpr bool IN_REGISTERS = STEPS <= 8;
  const u8 *own_row;
  u32 fragments[IN_REGISTERS ? STEPS : 1][4];
  float2 scales[2];  // of queries g and g + 8

  INLINE explicit Queries(const u8 *queries) : own_row(queries + lane_index() % 16 * C.query_bytes() + lane_index() / 16 * 16) {
    if constexpr (IN_REGISTERS) {
      UNROLL for (int step = 0; step < STEPS; step++) load_matrices(fragments[step], own_row + 32 * step);
    }
    UNROLL for (int half = 0; half < 2; half++)
      scales[half] = *reinterpret_cast<const float2 *>(queries + (lane_index() / 4 + 8 * half) * C.query_bytes() + C.scored_bytes());
  }

  // scores[n] is the `c` fragment for entries 8n to 8n + 7.
  template <int EIGHTS> INLINE void score(float (&scores)[EIGHTS][4], const u8 *entries) {
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) scores[i / 4][i % 4] = 0;
    add<0, VALUE_STEPS, true>(scores, entries);
    add<VALUE_STEPS, STEPS, false>(scores, entries);
  }

 private:
  template <int BEGIN, int END, bool VALUE, int EIGHTS> INLINE void add(float (&scores)[EIGHTS][4], const u8 *entries) {
    if constexpr (BEGIN < END) {
      const int lane = lane_index();
      const u8 *own_entry = entries + (lane % 8 + lane / 16 * 8) * STAGED_BYTES<C> + C.entry_bytes() - C.scored_bytes() + lane / 8 % 2 * 16;
      int whole[EIGHTS][4] = {};
      float sums[EIGHTS][4] = {};
      UNROLL for (int step = BEGIN; step < END; step++) {
        u32(&a)[4] = fragments[IN_REGISTERS ? step : 0];
        if constexpr (!IN_REGISTERS) load_matrices(a, own_row + 32 * step);
        UNROLL for (int n = 0; n < EIGHTS; n += 2) {
          u32 b[4];
          load_matrices(b, own_entry + 8 * n * STAGED_BYTES<C> + 32 * step);
          UNROLL for (int k = 0; k < 2; k++) {
            if constexpr (C.quantized()) mma_s8(whole[n + k], a, b[2 * k], b[2 * k + 1]);
            else mma_f16(sums[n + k], a, b[2 * k], b[2 * k + 1]);
          }
        }
      }
      UNROLL for (int n = 0; n < EIGHTS; n++)
        UNROLL for (int i = 0; i < 4; i++) {
          const float query_scale = VALUE ? scales[i / 2].y : scales[i / 2].x;
          if constexpr (C.quantized()) {
            const u32 both = tail_of<C>(entries, 8 * n + lane % 4 * 2 + i % 2).x;
            scores[n][i] += whole[n][i] * from_bf16(VALUE ? both >> 16 : both) * query_scale;
          } else {
            scores[n][i] += sums[n][i] * query_scale;
          }
        }
    }
  }
};
