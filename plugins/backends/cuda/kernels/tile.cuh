// How weights lie in memory. A matrix is strips of 16 rows, and a strip is tiles of 256 columns,
// padded with zeros. A tile takes as many bytes as its values do in their file.
//
// Lane (g, t) owns rows g and g + 8 of columns 64t to 64t + 63, so it needs no other lane's scales.
// That is 64 pairs of neighbouring values. Step s of 16 makes one `a` fragment (ptx.cuh) from pairs
// 4s to 4s + 3: the first two columns of both rows, then the next two. Inputs are reordered to match.
//
//   main     [vector][lane]  the low 1, 2, 4, 8 or 16 bits of each code. A pair has the same bits of
//                            the two halves of a word, so that one mask makes two 16-bit floats.
//   rest     [vector][lane]  the other 1 or 2 bits, likewise
//   groups   [word][lane]    the small integers of scales and minima
//   scales   [g][block][2]   the floats of rows g and g + 8
//   minima   [g][block][2]
//
// Codes that index a table have one row in each half of a word instead, as columns 0, 2, 1 and 3. After a tensor's
// tiles comes a float for each row, its *peak*: about its largest scale. Matrices of floats are 16-bit floats, times HEADROOM.
#pragma once
#include "common.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;

// Inputs are divided by this to become 16-bit floats, so they may reach a million.
constexpr float HEADROOM = 16;

enum class Kind { none, f32, f16, bf16, e8m0 };

constexpr int bytes_of(Kind kind) { return kind == Kind::none ? 0 : kind == Kind::f32 ? 4 : kind == Kind::e8m0 ? 1 : 2; }

template <Kind K> INLINE float as_float(u32 bits) {
  if constexpr (K == Kind::f32) return __uint_as_float(bits);
  if constexpr (K == Kind::f16) return from_f16(bits);
  if constexpr (K == Kind::bf16) return from_bf16(bits);
  return __uint_as_float(bits ? bits << 23 : 1 << 22);
}

// A scale or a minimum: a float for each block, times an integer for each group if it has bits.
struct Factor {
  Kind kind;
  int bits, zero;
  bool e4m3;
  int sign, exponent;
};

template <Factor X> INLINE float factor_value(u32 block, u32 group, float times = 1) {
  const float value = as_float<X.kind>(block) * (times * X.sign * __int_as_float((127 + X.exponent) << 23));
  if constexpr (X.e4m3) return value * (from_f16(group << 7) * 256);
  return X.bits ? value * (int(group) - X.zero) : value;
}

struct Format {
  int main, rest;   // bits
  int zero, step;   // a code stands for code * step - zero
  u64 table_low, table_high;  // or, if either is set, for its byte of these - 128
  int excess;                 // taken from every level, so that all fit a signed byte
  int block, group;           // in a tile: at most 256 and 64
  Factor scale, minimum;

  constexpr bool floats() const { return main == 16; }
  constexpr bool has_table() const { return table_low || table_high; }
  constexpr bool has_minimum() const { return minimum.kind != Kind::none; }
  constexpr int lane_groups() const { return 64 / group; }
  constexpr int lane_blocks() const { return most(1, 64 / block); }
  constexpr int group_halves() const { return ceil_div(2 * lane_groups() * (scale.bits + minimum.bits), 16); }
  // Where a lane's integers for group `index` of its `half`-th row begin. The scale's comes first.
  constexpr int group_bit(int index, int half) const { return (2 * index + half) * (scale.bits + minimum.bits); }

  constexpr int rest_at() const { return main * 512; }
  constexpr int groups_at() const { return rest_at() + rest * 512; }
  constexpr int scales_at() const { return groups_at() + group_halves() * 64; }
  constexpr int minima_at() const { return scales_at() + TILE_ROWS * TILE_COLUMNS / block * bytes_of(scale.kind); }
  constexpr int bytes() const { return minima_at() + TILE_ROWS * TILE_COLUMNS / block * bytes_of(minimum.kind); }

  // Where value `second` of a pair begins, counting bits through a lane's words of one plane.
  constexpr int code_bit(int bits, int pair, int second) const {
    return has_table() ? pair / 4 * 32 + pair % 2 * 16 + pair / 2 % 2 * 4 + 8 * second : pair * bits / 16 * 32 + pair * bits % 16 + 16 * second;
  }
};

INLINE int lane_word(int word, int lane) { return (word / 4 * 32 + lane) * 4 + word % 4; }

// Where a lane's `index`-th 16 bits of `groups` are. They pair up in words; an odd one stands alone.
constexpr int group_half(int halves, int index, int lane) {
  return index / 2 * 64 + (index / 2 < halves / 2 ? 2 * lane + index % 2 : lane);
}

template <int BYTES> INLINE u32 read_bytes(const u8 *from) {
  u32 bits = 0;
  UNROLL for (int i = 0; i < BYTES; i++) bits |= u32(from[i]) << 8 * i;
  return bits;
}

// One value, for lookups.
template <Format F> INLINE float tile_value(const u8 *tile, int row, int column) {
  const int g = row % 8, half = row / 8, lane = 4 * g + column / 64, pair = column % 64 / 2 * 2 + half;
  const auto plane = [&](int at, int bits) {
    const int bit = known<F>().code_bit(bits, pair, column % 2);
    return reinterpret_cast<const u32 *>(tile + at)[lane_word(bit / 32, lane)] >> bit % 32 & ((1 << bits) - 1);
  };
  const u32 code = plane(0, F.main) | (F.rest ? plane(F.rest_at(), F.rest) << F.main : 0);
  if constexpr (F.floats()) return from_f16(code) / HEADROOM;

  const auto integer = [&](int bit, int bits) {
    const u16 *halves = reinterpret_cast<const u16 *>(tile + F.groups_at());
    u32 both = 0;
    for (int i = 0; bits && i < 2 && bit / 16 + i < F.group_halves(); i++)
      both |= u32(halves[group_half(F.group_halves(), bit / 16 + i, lane)]) << 16 * i;
    return both >> bit % 16 & ((1 << bits) - 1);
  };
  const int bit = known<F>().group_bit(column % 64 / F.group, half), index = (g * TILE_COLUMNS + column) / F.block * 2 + half;
  constexpr int SCALE = bytes_of(F.scale.kind), MINIMUM = bytes_of(F.minimum.kind);
  const int level = F.has_table() ? int((code < 8 ? F.table_low : F.table_high) >> code % 8 * 8 & 255) - 128 : code * F.step - F.zero;
  const float value = level * factor_value<F.scale>(read_bytes<SCALE>(tile + F.scales_at() + index * SCALE), integer(bit, F.scale.bits));
  if constexpr (!F.has_minimum()) return value;
  return value + factor_value<F.minimum>(read_bytes<MINIMUM>(tile + F.minima_at() + index * MINIMUM), integer(bit + F.scale.bits, F.minimum.bits));
}
