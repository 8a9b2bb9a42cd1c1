// One token's products with a tile by int8 instructions, which takes under half of the instructions
// that unpack.cuh does, since codes need no scale before they are multiplied.
//
// The token becomes 16-bit integers, with a scale for each lane's 64 columns. That loses less than
// 16-bit floats do. An instruction has columns for eight tokens, so 2t and 2t + 1 hold the high and
// low bytes of lane t's columns, and zeros elsewhere. Each lane then gets the sums of its own groups.
#pragma once
#include "int8_sums.cuh"

// A tile's inputs.
struct FixedPoint {
  uint4 bytes[4][4][2];  // [sixteen columns][t][high, low]
  float4 sums[4];        // [t], of each GROUP columns, in steps of the scale
  float scales[4];

  // A warp converts a tile. Its lanes bring the operand's pieces (matmul.cuh), in order.
  template <int GROUP> INLINE void convert(uint4 piece) {
    // Added to this, an integer and 128 are a float's lowest 16 bits. So the low byte is signed too.
    constexpr float SHIFTED = 12582912.f + 128, LARGEST = 32600;
    const int eight = lane_index() / 4, t = lane_index() % 4;
    const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
    u32 peak = peak_f16(peak_f16(piece.x, piece.y), peak_f16(piece.z, piece.w));
    UNROLL for (int step = 4; step < 32; step *= 2) peak = peak_f16(peak, __shfl_xor_sync(ALL_LANES, peak, step));
    const float scale = (from_f16(peak_f16(peak, peak >> 16)) + 0x1p-60f) * (1 / LARGEST), inverse = fast_inverse(scale);
    u32 high[2], low[2];
    int sum = 0;
    UNROLL for (int w = 0; w < 2; w++) {
      const auto rounded = [&](int i) { return __float_as_uint(fmaf(from_f16(pairs[2 * w + i / 2] >> i % 2 * 16), inverse, SHIFTED)); };
      const u32 evens = __byte_perm(rounded(0), rounded(2), 0x5140), odds = __byte_perm(rounded(1), rounded(3), 0x5140);
      high[w] = __byte_perm(evens, odds, 0x7632), low[w] = __byte_perm(evens, odds, 0x5410) ^ 0x80808080;
      sum += 256 * __dp4a(int(high[w]), 0x01010101, 0) + __dp4a(int(low[w]), 0x01010101, 0);
    }
    UNROLL for (int step = 4; step < GROUP / 2; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    reinterpret_cast<uint2 *>(&bytes[eight / 2][t][0])[eight % 2] = {high[0], high[1]};
    reinterpret_cast<uint2 *>(&bytes[eight / 2][t][1])[eight % 2] = {low[0], low[1]};
    if (8 * eight % GROUP == 0) reinterpret_cast<float *>(sums + t)[8 * eight / GROUP] = sum;
    if (eight == 0) scales[t] = scale * HEADROOM;
  }
};

// What a lane holds of those. Most lanes' bytes stay zero.
struct OwnInputs {
  uint4 bytes[4] = {};
  float4 sums;
  float scale;

  INLINE void read(const FixedPoint &tile) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    UNROLL for (int i = 0; i < 4; i++)
      if (g / 2 == t) bytes[i] = tile.bytes[i][t][g % 2];
    sums = tile.sums[t], scale = tile.scales[t];
  }
};

template <Format F> struct FixedPointProduct : ByteUnpacker<F> {
  // Adds the lane's part of rows g and g + 8. The inputs have sums of GROUP columns.
  template <int GROUP> INLINE void add(float (&rows)[2], Staged tile, const OwnInputs &x) {
    // The other row's nibbles stay where they are, and so are 16 times too large.
    constexpr bool IN_PLACE = F.main == 4 && !F.rest && !F.has_table();
    const auto codes = [&](int step, int half) { return IN_PLACE ? this->main[step] & 0x0F0F0F0F << 4 * half : this->code_bytes(step, half); };
    const float sums[4] = {x.sums.x, x.sums.y, x.sums.z, x.sums.w};
    Unpacker<F>::load(tile);
    float own[2] = {};
    UNROLL for (int group = 0; group < 64 / F.group; group++) {
      int whole[4];
      UNROLL for (int i = 0; i < F.group / 8; i++) {
        const int eight = group * F.group / 8 + i;
        const uint4 &b = x.bytes[eight / 2];
        if (i == 0) whole[0] = whole[1] = whole[2] = whole[3] = 0;
        mma_u8_s8(whole, {codes(2 * eight, 0), codes(2 * eight, 1), codes(2 * eight + 1, 0), codes(2 * eight + 1, 1)}, eight % 2 ? b.z : b.x, eight % 2 ? b.w : b.y);
      }
      float inputs = sums[group * F.group / GROUP];
      UNROLL for (int i = 1; i < F.group / GROUP; i++) inputs += sums[group * F.group / GROUP + i];
      UNROLL for (int half = 0; half < 2; half++) {
        constexpr int ZERO = F.has_table() ? 128 : F.zero;
        const float step = F.step / (IN_PLACE && half ? 16.f : 1.f), products = 256 * whole[2 * half] + whole[2 * half + 1];
        const float levels = ZERO ? fmaf(inputs, -ZERO / step, products) : products;
        own[half] += levels * this->template factor<F.scale>(this->raw_scales, group, half, 0, step);
        if constexpr (F.has_minimum()) own[half] += inputs * this->template factor<F.minimum>(this->raw_minima, group, half, F.scale.bits, 1);
      }
    }
    UNROLL for (int half = 0; half < 2; half++) rows[half] += own[half] * x.scale;
  }
};
