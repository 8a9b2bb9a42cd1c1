// Products of 16 queries with entries, both in shared memory in the forms of entry.cuh.
#pragma once
#include "entry.cuh"

// How COUNT entries lie in shared memory: in eight runs, 16 bytes apart, and then their scales. Tensor
// cores read one entry of each run at once, from different banks. So their n-th eight is not
// neighbouring entries, but a run can come by one bulk copy.
template <Cache C, int COUNT> struct InRuns {
  static constexpr int RUN = COUNT / 8, RUN_BYTES = RUN * C.entry_bytes() + 16, BYTES = 8 * RUN_BYTES + 4 * COUNT;
  static constexpr int COPYING_LANES = 8;
  static constexpr int entry(int eight, int member) { return member * RUN + eight; }
  static constexpr int piece(u32 entry, int index) { return entry * C.entry_bytes() + entry / RUN * 16 + 16 * index; }
  static constexpr int row(int eight, int member) { return member * RUN_BYTES + eight * C.entry_bytes(); }
  static constexpr int scales(int entry) { return 8 * RUN_BYTES + 4 * entry; }
};

// Or each entry is followed by 16 bytes that start with its scales.
template <Cache C, int COUNT> struct InOrder {
  static constexpr int ENTRY_BYTES = C.entry_bytes() + 16, BYTES = COUNT * ENTRY_BYTES;
  static constexpr int COPYING_LANES = 8;
  static constexpr int entry(int eight, int member) { return 8 * eight + member; }
  static constexpr int piece(int entry, int index) { return entry * ENTRY_BYTES + 16 * index; }
  static constexpr int row(int eight, int member) { return piece(entry(eight, member), 0); }
  static constexpr int scales(int entry) { return entry * ENTRY_BYTES + C.entry_bytes(); }
};

// The scale of the entry that element `i` of the `c` fragment for an eight is of.
template <class Layout> INLINE float entry_scale(const u8 *stage, int eight, int i, bool of_value) {
  const u32 both = *reinterpret_cast<const u32 *>(stage + Layout::scales(Layout::entry(eight, lane_index() % 4 * 2 + i % 2)));
  return __uint_as_float(of_value ? both & 0xFFFF0000 : both << 16);
}

// What the tensor cores add a score up in.
template <Cache C> INLINE auto score_type() {
  if constexpr (C.quantized()) return 0;
  else return 0.f;
}

// Where an entry is: a head's page, and a place in it. One that is not `wanted` becomes zeros.
// A null page would say as much, but NVRTC 13.0 can test such a pointer before it is cleared.
struct Located {
  const u8 *page;
  u32 place;
  bool wanted;
};

// Starts copying COUNT entries. `anywhere` is any valid address. An entry has COPYING_LANES lanes.
template <Cache C, int COUNT, class Layout> INLINE void stage_entries(u8 *to, const u8 *anywhere, auto locate) {
  constexpr int PIECES = C.entry_bytes() / 16, LANES = Layout::COPYING_LANES;
  spread<COUNT * LANES>([&](u32 i) {
    const int entry = i / LANES, own = i % LANES;
    const Located at = locate(entry);
    const u8 *from = at.page + at.place * C.entry_bytes() + 16 * own;
    UNROLL for (int done = 0; done < PIECES; done += LANES)
      if (done + LANES <= PIECES || done + own < PIECES) start_copy<16>(to + Layout::piece(entry, own + done), at.wanted ? from + 16 * done : anywhere, at.wanted);
  });
  if constexpr (C.quantized())
    spread<COUNT>([&](int entry) {
      const Located at = locate(entry);
      start_copy<4>(to + Layout::scales(entry), at.wanted ? at.page + C.scales_at() + 4 * at.place : anywhere, at.wanted);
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

  // scores[n] is the `c` fragment for the stage's eight `first` + n.
  template <class Layout, int EIGHTS> INLINE void score(float (&scores)[EIGHTS][4], const u8 *stage, int first) {
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) scores[i / 4][i % 4] = 0;
    add<Layout, 0, VALUE_STEPS, true>(scores, stage, first);
    add<Layout, VALUE_STEPS, STEPS, false>(scores, stage, first);
  }

 private:
  template <class Layout, int BEGIN, int END, bool VALUE, int EIGHTS> INLINE void add(float (&scores)[EIGHTS][4], const u8 *stage, int first) {
    if constexpr (BEGIN < END) {
      const int lane = lane_index();
      const u8 *own_entry = stage + Layout::row(first + lane / 16, lane % 8) + C.entry_bytes() - C.scored_bytes() + lane / 8 % 2 * 16;
      int whole[EIGHTS][4] = {};
      float sums[EIGHTS][4] = {};
      UNROLL for (int step = BEGIN; step < END; step++) {
        u32(&a)[4] = fragments[IN_REGISTERS ? step : 0];
        if constexpr (!IN_REGISTERS) load_matrices(a, own_row + 32 * step);
        UNROLL for (int n = 0; n < EIGHTS; n += 2) {
          u32 b[4];
          load_matrices(b, own_entry + Layout::row(n, 0) + 32 * step);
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
            scores[n][i] += whole[n][i] * entry_scale<Layout>(stage, first + n, i, VALUE) * query_scale;
          } else {
            scores[n][i] += sums[n][i] * query_scale;
          }
        }
    }
  }
};
