// Turns tiles (tile.cuh) into fragments of 16-bit floats, in registers.
//
// Unpacking is most of the arithmetic of decoding, so a pair takes two instructions. A mask leaves
// its codes as subnormal floats, code * 2 ^ -24, and one multiply-add applies scale and minimum.
// For that, each row is multiplied by the power of two that takes its peak scale to about 2 ^ -10.
#pragma once
#include "tile.cuh"

template <int BITS, int WORDS> INLINE u32 bit_field(const u32 (&words)[WORDS], int bit) {
  if constexpr (BITS == 0) return 0;
  u32 value = words[bit / 32] >> bit % 32;
  if (bit % 32 + BITS > 32) value |= words[least(bit / 32 + 1, WORDS - 1)] << (32 - bit % 32) % 32;
  return BITS == 32 ? value : value & ((1u << BITS % 32) - 1);
}

constexpr u32 power_pair(int exponent) { return (exponent + 15) * 0x04000400; }

// A tile that has been copied into shared memory.
struct Staged {
  const u8 *tile;
};

template <class T> INLINE auto read_tile(const u8 *tile, int at) { return load_once(reinterpret_cast<const T *>(tile + at)); }
template <class T> INLINE T read_tile(Staged staged, int at) { return *reinterpret_cast<const T *>(staged.tile + at); }

// A lane's share of one tile. Registers are refilled from a later tile as soon as they are used.
template <Format F> struct Unpacker {
  static constexpr int GROUPS = F.lane_groups(), BLOCKS = F.lane_blocks(), HALVES = F.group_halves();
  static constexpr int SCALE = bytes_of(F.scale.kind), MINIMUM = bytes_of(F.minimum.kind);

  u32 main[4 * F.main], rest[most(1, 4 * F.rest)];
  u32 integers[most(1, ceil_div(HALVES, 2))];
  u32 raw_scales[most(1, BLOCKS * SCALE / 2)], raw_minima[most(1, BLOCKS * MINIMUM / 2)];
  u32 scales[GROUPS], minima[GROUPS];  // each for both rows
  float boost[2] = {HEADROOM, HEADROOM};

  // `peaks` are the strip's.
  INLINE void begin_strip(const float *peaks) {
    if constexpr (!F.floats()) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int exponent = int(load_once(reinterpret_cast<const u32 *>(peaks) + lane_index() / 4 + 8 * half) >> 23) - 127;
        boost[half] = __int_as_float((127 - 10 - most(least(exponent, 90), -90)) << 23);
      }
    }
  }

  // What turns a row's sum of products into its result.
  INLINE float to_result(int half) const { return HEADROOM * __int_as_float((254 << 23) - __float_as_uint(boost[half])); }

  INLINE void load(auto tile) {
    load_factors(tile);
    UNROLL for (int step = 0; step < 16; step++) refill(step, tile);
  }

  // Steps must come in order, from 0.
  INLINE void fragment(u32 (&a)[4], int step, const u8 *next, bool has_next = true) {
    if constexpr (F.floats()) {
      UNROLL for (int i = 0; i < 4; i++) a[i] = multiply_f16(main[4 * step + i], power_pair(0));  // a real copy, so that `main` can be refilled
    } else {
      if (step == 0) {
        decode_factors();
        if (has_next) load_factors(next);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        const int pair = 4 * step + i, group = 4 * step / F.group, higher = place(pair) - place(i % 2);
        const u32 scale = higher ? multiply_f16(scales[group], power_pair(-higher)) : scales[group];
        a[i] = fma_f16(codes(pair), twice(scale, i % 2), twice(minima[group], i % 2));
      }
    }
    if (has_next) refill(step, next);
  }

 protected:
  // Codes stay where they are within their byte, and so are 2 ^ place times too large.
  static constexpr int place(int pair) { return F.has_table() ? 0 : pair * F.main % 8; }

  // The table's bytes for the four lowest nibbles.
  INLINE static u32 looked_up(u32 indices) {
    // In a table such as FP4's, the highest bit is a sign. It makes a permutation give zero instead.
    constexpr u64 MIDDLE = 0x8080808080808080, SIZES = F.table_low ^ MIDDLE;
    if constexpr (!(SIZES & MIDDLE) && F.table_high == MIDDLE - SIZES)
      return u32(MIDDLE) + permute(u32(SIZES), u32(SIZES >> 32), indices) - permute(u32(SIZES), u32(SIZES >> 32), indices ^ 0x8888);
    const u32 low_three = indices & 0x7777;
    const u32 lower = permute(u32(F.table_low), u32(F.table_low >> 32), low_three);
    const u32 upper = permute(u32(F.table_high), u32(F.table_high >> 32), low_three);
    return permute(lower, upper, masked(indices >> 1, 0x4444, 0x3210));
  }

  INLINE u32 codes(int pair) const {
    if constexpr (F.has_table()) {
      return __byte_perm(looked_up(main[pair / 4] >> pair % 2 * 16), 0, pair & 2 ? 0x4341 : 0x4240);
    } else {
      const int at = place(pair);
      const u32 low = main[pair * F.main / 16] >> (pair * F.main % 16 - at) & (0x10001 << at) * ((1 << F.main) - 1);
      if constexpr (F.rest == 0) return low;
      const u32 word = rest[pair * F.rest / 16];
      const int from = pair * F.rest % 16, to = at + F.main;
      return masked(from > to ? word >> (from - to) : word << (to - from), (0x10001 << to) * ((1 << F.rest) - 1), low);
    }
  }

  template <int BITS, int WORDS> INLINE static void refill_plane(u32 (&words)[WORDS], int step, auto tile, int plane) {
    if constexpr (BITS > 0) {
      if ((step + 1) * BITS % 16) return;
      const int vector = step * BITS / 16;
      const uint4 v = read_tile<uint4>(tile, plane + 16 * (vector * 32 + lane_index()));
      words[4 * vector] = v.x, words[4 * vector + 1] = v.y, words[4 * vector + 2] = v.z, words[4 * vector + 3] = v.w;
    }
  }

  INLINE void refill(int step, auto tile) {
    refill_plane<F.main>(main, step, tile, 0);
    refill_plane<F.rest>(rest, step, tile, F.rest_at());
  }

  template <int BYTES, int WORDS> INLINE static void load_floats(u32 (&words)[WORDS], auto tile, int floats) {
    const int own = floats + u32(lane_index()) * 64 / F.block * 2 * BYTES;
    if constexpr (BLOCKS * BYTES == 1) words[0] = read_tile<u16>(tile, own);
    UNROLL for (int w = 0; w < BLOCKS * BYTES / 2; w++) words[w] = read_tile<u32>(tile, own + 4 * w);
  }

  INLINE void load_factors(auto tile) {
    UNROLL for (int w = 0; w < HALVES / 2; w++) integers[w] = read_tile<u32>(tile, F.groups_at() + 4 * (32 * w + lane_index()));
    if constexpr (HALVES % 2) integers[HALVES / 2] = read_tile<u16>(tile, F.groups_at() + 2 * (HALVES / 2 * 64 + lane_index()));
    load_floats<SCALE>(raw_scales, tile, F.scales_at());
    load_floats<MINIMUM>(raw_minima, tile, F.minima_at());
  }

  template <Factor X, int WORDS> INLINE float factor(const u32 (&floats)[WORDS], int group, int half, int skipped_bits, float times) const {
    constexpr int BITS = 8 * bytes_of(X.kind);
    return factor_value<X>(bit_field<BITS>(floats, (group * BLOCKS / GROUPS * 2 + half) * BITS),
                           bit_field<X.bits>(integers, known<F>().group_bit(group, half) + skipped_bits), times);
  }

  INLINE void decode_factors() {
    constexpr int ZERO = F.has_table() ? 128 : F.zero;
    UNROLL for (int group = 0; group < GROUPS; group++) {
      float scale[2], minimum[2] = {};
      UNROLL for (int half = 0; half < 2; half++) {
        const float undo_place = F.step * float(1 << (24 - place(half)));
        scale[half] = factor<F.scale>(raw_scales, group, half, 0, boost[half] * undo_place);
        if constexpr (F.has_minimum()) minimum[half] = factor<F.minimum>(raw_minima, group, half, F.scale.bits, boost[half]);
        if constexpr (ZERO != 0) minimum[half] = fmaf(scale[half], -ZERO / undo_place, minimum[half]);
      }
      scales[group] = pair_f16(scale[0], scale[1]), minima[group] = pair_f16(minimum[0], minimum[1]);
    }
  }
};
