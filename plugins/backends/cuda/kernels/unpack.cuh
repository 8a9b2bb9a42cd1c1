// Turns tiles (tile.cuh) into fragments of 16-bit floats, in registers.
#pragma once
#include "tile.cuh"

template <int BITS, int WORDS> INLINE u32 bit_field(const u32 (&words)[WORDS], int bit) {
  if constexpr (BITS == 0) return 0;
  u32 value = words[bit / 32] >> bit % 32;
  if (bit % 32 + BITS > 32) value |= words[least(bit / 32 + 1, WORDS - 1)] << (32 - bit % 32) % 32;
  return BITS == 32 ? value : value & ((1u << BITS % 32) - 1);
}

// Two 16-bit floats that equal `value`, a whole number below 2,048 in size.
constexpr u32 whole_pair(int value) {
  const int size = value < 0 ? -value : value;
  int exponent = 0;
  while (size >> (exponent + 1)) exponent++;
  return size ? ((value < 0) << 15 | (exponent + 15) << 10 | (size << (10 - exponent) & 1023)) * 0x10001u : 0;
}

// A lane's share of one tile. Registers are refilled from a later tile as soon as they are used.
template <Format F> struct Unpacker {
  static constexpr int GROUPS = F.lane_groups(), BLOCKS = F.lane_blocks(), HALVES = F.group_halves();
  static constexpr int SCALE = bytes_of(F.scale.kind), MINIMUM = bytes_of(F.minimum.kind);

  u32 main[4 * F.main], rest[most(1, 4 * F.rest)];
  u32 integers[most(1, ceil_div(HALVES, 2))];
  u32 raw_scales[most(1, BLOCKS * SCALE / 2)], raw_minima[most(1, BLOCKS * MINIMUM / 2)];
  u32 scales[GROUPS], minima[GROUPS];  // of rows g and g + 8, in the lane's own columns
  u32 scale, minimum;                  // of the current step

  INLINE void load(const u8 *tile) {
    load_factors(tile);
    UNROLL for (int step = 0; step < 16; step++) refill(step, tile);
  }

  // Steps must come in order, from 0. `next` may be null.
  INLINE void fragment(u32 (&a)[4], int step, const u8 *next) {
    if constexpr (F.floats()) {
      UNROLL for (int i = 0; i < 4; i++) a[i] = multiply_f16(main[4 * step + i], whole_pair(1));  // a real copy, so that `main` can be refilled
    } else {
      if (step == 0) {
        decode_factors();
        if (next) load_factors(next);
      }
      if (step * 16 % F.group == 0) {
        scale = __shfl_sync(ALL_LANES, scales[step % 4 * 16 / F.group], step / 4, 4);
        if (F.has_minimum()) minimum = __shfl_sync(ALL_LANES, minima[step % 4 * 16 / F.group], step / 4, 4);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 level = levels(4 * step + i), by = twice(scale, i % 2);
        a[i] = F.has_minimum() ? fma_f16(level, by, twice(minimum, i % 2)) : multiply_f16(level, by);
      }
    }
    if (next) refill(step, next);
  }

 private:
  // A code in the mantissa of a power of two makes a float without a conversion.
  INLINE u32 levels(int pair) const {
    if constexpr (F.has_table()) {
      const u32 codes = main[pair / 4] >> (pair & 2) * 8, low_three = codes & 0x7777;
      const u32 lower = __byte_perm(u32(F.table_low), u32(F.table_low >> 32), low_three);
      const u32 upper = __byte_perm(u32(F.table_high), u32(F.table_high >> 32), low_three);
      const u32 bytes = __byte_perm(lower, upper, masked(codes >> 1, 0x4444, 0x3210));
      return subtract_f16(__byte_perm(bytes, 0x64, pair % 2 ? 0x4342 : 0x4140), whole_pair(1024 + 128));
    } else {
      const int bit = pair * F.main % 16, at = bit % 8, power = 1024 >> at;
      u32 biased = masked(main[pair * F.main / 16] >> (bit - at), (0x10001 << at) * ((1 << F.main) - 1), whole_pair(power));
      if constexpr (F.rest > 0) {
        const u32 word = rest[pair * F.rest / 16];
        const int from = pair * F.rest % 16, to = at + F.main;
        biased = masked(from > to ? word >> (from - to) : word << (to - from), (0x10001 << to) * ((1 << F.rest) - 1), biased);
      }
      if constexpr (F.step == 1) return subtract_f16(biased, whole_pair(power + F.zero));
      return fma_f16(subtract_f16(biased, whole_pair(power)), whole_pair(F.step), whole_pair(-F.zero));
    }
  }

  template <int BITS, int WORDS> INLINE static void refill_plane(u32 (&words)[WORDS], int step, const u8 *plane) {
    if constexpr (BITS > 0) {
      if ((step + 1) * BITS % 16) return;
      const int vector = step * BITS / 16;
      const uint4 v = stream(reinterpret_cast<const uint4 *>(plane) + vector * 32 + lane_index());
      words[4 * vector] = v.x, words[4 * vector + 1] = v.y, words[4 * vector + 2] = v.z, words[4 * vector + 3] = v.w;
    }
  }

  INLINE void refill(int step, const u8 *tile) {
    refill_plane<F.main>(main, step, tile);
    refill_plane<F.rest>(rest, step, tile + F.rest_at());
  }

  template <int BYTES, int WORDS> INLINE static void load_floats(u32 (&words)[WORDS], const u8 *floats) {
    const u8 *own = floats + lane_index() * 64 / F.block * 2 * BYTES;
    if constexpr (BLOCKS * BYTES == 1) words[0] = stream(reinterpret_cast<const u16 *>(own));
    UNROLL for (int w = 0; w < BLOCKS * BYTES / 2; w++) words[w] = stream(reinterpret_cast<const u32 *>(own) + w);
  }

  INLINE void load_factors(const u8 *tile) {
    const u8 *groups = tile + F.groups_at();
    UNROLL for (int w = 0; w < HALVES / 2; w++) integers[w] = stream(reinterpret_cast<const u32 *>(groups) + 32 * w + lane_index());
    if constexpr (HALVES % 2) integers[HALVES / 2] = stream(reinterpret_cast<const u16 *>(groups) + HALVES / 2 * 64 + lane_index());
    load_floats<SCALE>(raw_scales, tile + F.scales_at());
    load_floats<MINIMUM>(raw_minima, tile + F.minima_at());
  }

  template <Factor X, int WORDS> INLINE u32 factor_pair(const u32 (&floats)[WORDS], int group, int skipped_bits) const {
    constexpr int BITS = 8 * bytes_of(X.kind);
    float both[2];
    UNROLL for (int half = 0; half < 2; half++)
      both[half] = HEADROOM * factor_value<X>(bit_field<BITS>(floats, (group * BLOCKS / GROUPS * 2 + half) * BITS),
                                              bit_field<X.bits>(integers, F.group_bit(group, half) + skipped_bits));
    return pair_f16(both[0], both[1]);
  }

  INLINE void decode_factors() {
    UNROLL for (int group = 0; group < GROUPS; group++) {
      scales[group] = factor_pair<F.scale>(raw_scales, group, 0);
      if constexpr (F.has_minimum()) minima[group] = factor_pair<F.minimum>(raw_minima, group, F.scale.bits);
    }
  }
};
