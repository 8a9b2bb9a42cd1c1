// A GEMM's sums by int8 instructions, which GeForce cards run four times as fast as those for 16-bit
// floats with 32-bit sums. Weights keep their exact levels. Inputs are rounded to int8 with a scale
// for each block of 32, so an outlier coarsens only 31 others.
//
// The work goes in rounds of half a tile: its even blocks, then its odd ones. Lane (g, t) turns
// block t of its two rows, and of token g of some eight, into bytes and factors. Both pass through
// shared memory, since an instruction needs all its lanes to hold the same block. Inputs are rounded
// here, and not by whatever wrote them, so that the tuner can choose for each kernel alone.
//
// On those cards an instruction takes 16 cycles, in which a scheduler issues 16 others. Scaling its
// four sums takes 8, and minima 4 more, so there is no room to convert them. Instead a sum starts
// from a bias that keeps it positive, and its bits are read as a subnormal float, sum * 2 ^ -149.
#pragma once
#include "matmul.cuh"

// A weight's scale and an input's share the factor of 2 ^ 149.
constexpr float WEIGHT_LIFT = 0x1p100f, INPUT_LIFT = 0x1p49f;

// A lane's share of one round: the first 8 steps of `main` and `rest`, and a whole tile's factors.
// Four bytes in a word are of columns 0, 2, 1 and 3, as a mask leaves them.
template <Format F> struct ByteUnpacker : Unpacker<F> {
  static constexpr bool HAS_MINIMUM = F.has_minimum() || F.excess;

  INLINE void load(const u8 *strip, u32 round) {
    const u8 *tile = strip + round / 2 * F.bytes();
    if (round % 2 == 0) this->load_factors(tile);
    load_plane<F.main>(this->main, tile, round % 2);
    load_plane<F.rest>(this->rest, tile + F.rest_at(), round % 2);
  }

  // Unsigned codes, or a table's bytes.
  INLINE u32 code_bytes(int step, int half) const {
    if constexpr (F.has_table()) return this->looked_up(this->main[step] >> 16 * half);
    else return plane<F.rest, F.main>(this->rest, step, half, plane<F.main, 0>(this->main, step, half, 0));
  }

  INLINE u32 levels(int step, int half) const {
    const u32 codes = code_bytes(step, half);
    if constexpr (F.has_table()) return codes ^ 0x80808080;
    if constexpr (F.step == 1 && F.zero + F.excess == 0) return codes;
    return (codes * F.step + u32(128 - F.zero - F.excess) * 0x01010101) ^ 0x80808080;
  }

  // The scale and the minimum at one of the lane's 64 columns.
  INLINE float2 factors(int column, int half) const {
    const float scale = this->template factor<F.scale>(this->raw_scales, column / F.group, half, 0, WEIGHT_LIFT);
    float minimum = 0;
    if constexpr (F.has_minimum()) minimum = this->template factor<F.minimum>(this->raw_minima, column / F.group, half, F.scale.bits, 1);
    return {scale, F.excess ? fmaf(scale, F.excess / WEIGHT_LIFT, minimum) : minimum};
  }

 private:
  template <int BITS, int WORDS> INLINE static void load_plane(u32 (&words)[WORDS], const u8 *plane, u32 second) {
    const uint4 *own = reinterpret_cast<const uint4 *>(plane) + second * (BITS / 2 * 32) + lane_index();
    if constexpr (BITS == 1) {
      UNROLL for (int w = 0; w < 2; w++) words[w] = load_once(&own->x + 2 * second + w);
    }
    UNROLL for (int i = 0; i < BITS / 2; i++) {
      const uint4 v = load_once(own + 32 * i);
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }

  // Adds a plane's bits to each byte of `codes`, from bit TO up.
  template <int BITS, int TO, int WORDS> INLINE static u32 plane(const u32 (&words)[WORDS], int step, int half, u32 codes) {
    if constexpr (BITS == 8) {
      return __byte_perm(words[2 * step], words[2 * step + 1], half ? 0x7351 : 0x6240);
    } else if constexpr (BITS == 4) {
      return words[step] >> 4 * half & 0x0F0F0F0F;
    } else if constexpr (BITS > 0) {
      UNROLL for (int i = 0; i < 2; i++) {
        const int bit = (4 * step + 2 * i + half) * BITS, from = bit % 16, to = 8 * i + TO;
        codes = masked(from > to ? words[bit / 16] >> (from - to) : words[bit / 16] << (to - from), (0x10001 << to) * ((1 << BITS) - 1), codes);
      }
    }
    return codes;
  }
};

// The sums of a warp's STRIPS strips, of formats A and then B, with TOKENS inputs.
template <Format A, Format B, int STRIPS, int TOKENS> struct Int8Sums {
  static constexpr int EIGHTS = TOKENS / 8, OWN_EIGHTS = ceil_div(EIGHTS, WARPS);
  static constexpr int PARTS = least(A.group, B.group) == 16 ? 2 : 1;  // of a block, each with its own factors
  static constexpr int MINIMA = ByteUnpacker<A>::HAS_MINIMUM || ByteUnpacker<B>::HAS_MINIMUM ? PARTS : 0;
  static constexpr int BIAS = 32 / PARTS * 128 * 128;

  template <int COUNT> struct alignas(COUNT % 4 ? 4 * COUNT : 16) Floats { float at[COUNT]; };
  using RowFactors = Floats<2 * (PARTS + MINIMA)>;  // for both rows: each part's scale, then its minimum
  static constexpr int TOKEN_FLOATS = 1 << MINIMA;  // the scale, then each part's sum

  // `int8_shared_bytes` in layout.py gives its size. The orders within it avoid bank conflicts.
  struct Shared {
    uint4 halves[TOKENS][16], bytes[TOKENS][8];
    Floats<TOKEN_FLOATS> token_factors[EIGHTS][4][8];
    struct {
      uint4 levels[4][32];
      RowFactors factors[32];
    } strips[WARPS][STRIPS];
    int vectors[TOKENS];
  };

  Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
  const u32 lane = lane_index(), g = lane / 4, t = lane % 4;
  float sums[STRIPS][EIGHTS][4] = {};

  // `input_of(vector)` is an operand, and the strips have TILES tiles.
  template <int TILES> INLINE void add(ByteUnpacker<A> &first, const u8 *first_tiles, ByteUnpacker<B> &second, const u8 *second_tiles, auto input_of) {
    const u16 *sources[OWN_EIGHTS];
    each_own_eight([&](int own, int n) {
      sources[own] = input_of(shared.vectors[8 * n + g]) + t * 8;
      fetch(n, sources[own]);
    });
    _Pragma("unroll 1") for (u32 round = 0; round < 2 * TILES; round++) {
      const bool has_next = round + 1 < 2 * TILES;
      end_copy_group();
      __syncwarp();
      unpack(first, 0, round);
      if (has_next) first.load(first_tiles, round + 1);
      if constexpr (STRIPS == 2) {
        unpack(second, 1, round);
        if (has_next) second.load(second_tiles, round + 1);
      }
      wait_for_copies<0>();
      __syncthreads();
      each_own_eight([&](int own, int n) {
        quantize(n);
        __syncwarp();
        if (has_next) fetch(n, sources[own] + (round + 1) * (TILE_COLUMNS / 2));
      });
      __syncthreads();
      _Pragma("unroll 1") for (int block = 0; block < 4; block++) multiply(block);
    }
  }

 private:
  INLINE static void each_own_eight(auto f) {
    UNROLL for (int own = 0; own < OWN_EIGHTS; own++)
      if (const int n = own * WARPS + warp_index(); EIGHTS % WARPS == 0 || n < EIGHTS) f(own, n);
  }

  INLINE uint4 *halves_at(int n, u32 token, u32 piece) const { return &shared.halves[8 * n + token][piece ^ (token % 2 * 4 + token / 2)]; }
  INLINE static u32 row_place(u32 row, u32 block) { return 8 * block + (row ^ 2 * block); }

  INLINE void fetch(int n, const u16 *source) const {
    UNROLL for (int i = 0; i < 4; i++) start_copy<16>(halves_at(n, g, 4 * i + t), source + 32 * i);
  }

  template <Format F> INLINE void unpack(const ByteUnpacker<F> &unpacker, int strip, u32 round) const {
    auto &own = shared.strips[warp_index()][strip];
    const auto write_factors = [&](int column) {
      RowFactors factors;
      UNROLL for (int i = 0; i < 2 * PARTS; i++) {
        const float2 both = unpacker.factors(column + 16 * (i / 2), i % 2);
        factors.at[i] = both.x;
        if constexpr (MINIMA > 0) factors.at[2 * PARTS + i] = both.y;
      }
      own.factors[row_place(g, t)] = factors;
    };
    if (round % 2) write_factors(32);
    else write_factors(0);
    UNROLL for (int i = 0; i < 4; i++) {
      const auto levels = [&](int step) { return unpacker.levels(i / 2 * 4 + step, i % 2); };
      own.levels[i][row_place(g, t)] = {levels(0), levels(1), levels(2), levels(3)};
    }
  }

  // Added to 1.5, a multiple of UNIT becomes the low byte of a 16-bit float. The scale is taken from
  // the multiplier as it was rounded, so that costs no accuracy. Infinity or NaN makes the scale so,
  // and a block of zeros gets the largest multiplier.
  INLINE void quantize(int n) const {
    constexpr float UNIT = 0x1p-10f, JUST_OVER_127 = 127.03f;
    constexpr u32 ONE_AND_A_HALF = 0x3E003E00;
    u32 pairs[4][4], peaks[4];
    UNROLL for (int i = 0; i < 4; i++) {
      load_matrices(pairs[i], halves_at(n, lane % 8, 4 * i + lane / 8));
      peaks[i] = peak_f16(peak_f16(pairs[i][0], pairs[i][1]), peak_f16(pairs[i][2], pairs[i][3]));
    }
    const u32 peak = peak_f16(peak_f16(peaks[0], peaks[1]), peak_f16(peaks[2], peaks[3]));
    const u16 multiplier = truncate_f16(JUST_OVER_127 * UNIT * fast_inverse(from_f16(peak_f16(peak, peak >> 16)) + 0x1p-60f));
    const float scale = UNIT * HEADROOM * fast_inverse(from_f16(multiplier));
    int totals[PARTS] = {};
    UNROLL for (int part = 0; part < 2; part++) {
      u32 words[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const auto rounded = [&](int pair) { return fma_f16(pairs[2 * part + i / 2][i % 2 * 2 + pair], twice(multiplier, false), ONE_AND_A_HALF); };
        words[i] = __byte_perm(rounded(0), rounded(1), 0x6240);
        if constexpr (MINIMA > 0) totals[part % PARTS] = __dp4a(int(words[i]), 0x01010101, totals[part % PARTS]);
      }
      shared.bytes[8 * n + g][(2 * t + part) ^ g] = {words[0], words[1], words[2], words[3]};
    }
    Floats<TOKEN_FLOATS> factors = {scale * INPUT_LIFT};
    UNROLL for (int part = 0; part < MINIMA; part++) factors.at[1 + part] = scale * totals[part];
    shared.token_factors[n][t][g] = factors;
  }

  INLINE void multiply(int block) {
    u32 a[STRIPS][4];
    RowFactors rows[STRIPS];
    float unbias[STRIPS][2];
    UNROLL for (int s = 0; s < STRIPS; s++) {
      const auto &own = shared.strips[warp_index()][s];
      load_matrices(a[s], &own.levels[lane / 8][row_place(lane % 8, block)]);
      rows[s] = own.factors[row_place(g, block)];
      UNROLL for (int half = 0; half < 2; half++)
        unbias[s][half] = -__int_as_float(BIAS) * (PARTS == 2 ? rows[s].at[half] + rows[s].at[2 * PARTS - 2 + half] : rows[s].at[half]);
    }
    const uint4 *bytes = &shared.bytes[lane / 16 * 8 + lane % 8][(2 * block + lane / 8 % 2) ^ lane % 8];
    const auto *token_pairs = reinterpret_cast<const Floats<2 * TOKEN_FLOATS> *>(shared.token_factors[0][block]) + t;
    UNROLL for (int pair = 0; pair < EIGHTS; pair += 2) {
      u32 b[4];
      load_matrices(b, bytes + 64 * pair);
      UNROLL for (int k = 0; k < 2; k++) {
        const auto tokens = token_pairs[16 * (pair + k)];
        UNROLL for (int s = 0; s < STRIPS; s++) {
          int whole[PARTS][4];
          UNROLL for (int part = 0; part < PARTS; part++) {
            if constexpr (PARTS == 1) fresh_mma_s8(whole[part], BIAS, a[s], b[2 * k], b[2 * k + 1]);
            else fresh_mma_s8(whole[part], BIAS, a[s][2 * part], a[s][2 * part + 1], b[2 * k + part]);
          }
          UNROLL for (int i = 0; i < 4; i++) {
            const float *token = tokens.at + i % 2 * TOKEN_FLOATS;
            float scaled = unbias[s][i / 2], &sum = sums[s][pair + k][i];
            UNROLL for (int part = 0; part < PARTS; part++) scaled = fmaf(__int_as_float(whole[part][i]), rows[s].at[2 * part + i / 2], scaled);
            sum = fmaf(scaled, token[0], sum);
            UNROLL for (int part = 0; part < MINIMA; part++) sum = fmaf(rows[s].at[2 * (PARTS + part) + i / 2], token[1 + part], sum);
          }
        }
      }
    }
  }
};
