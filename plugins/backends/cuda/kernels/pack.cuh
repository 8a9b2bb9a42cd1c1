// Repacks rows from a file's format into tiles (tile.cuh). A warp makes one tile.
#pragma once
#include "tile.cuh"

// Where a file keeps a field of small integers: for each, `count` pieces of
// byte << 16 | shift << 8 | width << 4 | into, as in the `Run` of weights/formats.py.
struct Field {
  int first, count, flip;
  bool by_fours;  // each four integers have the same bits of four consecutive bytes
};

struct FileFormat {
  Kind floats;  // or none, for codes
  int block, group, block_bytes, scale_byte, minimum_byte;
  Field codes, scale, minimum;
};

template <Field X> INLINE u32 read_field(const u32 *pieces, const u8 *block, int index) {
  u32 value = 0;
  UNROLL for (int i = 0; i < X.count; i++) {
    const u32 piece = pieces[X.first + index * X.count + i];
    value |= (block[piece >> 16] >> (piece >> 8 & 7) & ((1 << (piece >> 4 & 15)) - 1)) << (piece & 15);
  }
  return value ^ X.flip;
}

// Four integers from `index`, a byte each.
template <Field X> INLINE u32 read_four(const u32 *pieces, const u8 *block, int index) {
  u32 four = 0;
  if constexpr (X.by_fours) {
    UNROLL for (int i = 0; i < X.count; i++) {
      const u32 piece = pieces[X.first + index * X.count + i];
      four |= (read_bytes<4>(block + (piece >> 16)) >> (piece >> 8 & 7) & 0x01010101u * ((1 << (piece >> 4 & 15)) - 1)) << (piece & 15);
    }
    four ^= 0x01010101u * X.flip;
  } else {
    UNROLL for (int i = 0; i < 4; i++) four |= read_field<X>(pieces, block, index + i) << 8 * i;
  }
  return four;
}

// Puts the codes of a lane's `quad`-th four columns of a row into its words of a plane.
template <Format F, int BITS, int BELOW> INLINE void add_four(u32 *words, u32 four, int quad, int half) {
  UNROLL for (int i = 0; BITS && i < 4; i++) {
    const int bit = known<F>().code_bit(BITS, (2 * quad + i / 2) * 2 + half, i % 2);
    words[bit / 32] |= (four >> (8 * i + BELOW) & ((1 << BITS) - 1)) << bit % 32;
  }
}

// `file` holds whole matrices of `rows` rows, or a part of one that starts a strip. `peaks` start at 0.
template <Format F, FileFormat S>
INLINE void pack_tile(int index, u8 *tiles, u32 *peaks, const u8 *file, const u32 *pieces, int rows, int columns) {
  const int lane = lane_index(), g = lane / 4, t = lane % 4;
  const int across = ceil_div(columns, TILE_COLUMNS), strips = ceil_div(rows, TILE_ROWS);
  const int matrix = index / across / strips, first_row = index / across % strips * TILE_ROWS, first_column = index % across * TILE_COLUMNS;
  u8 *tile = tiles + u64(index) * F.bytes();

  const auto block_of = [&](int half, int column) -> const u8 * {
    const int row = first_row + g + 8 * half;
    if (row >= rows || first_column + column >= columns) return nullptr;
    return file + ((u64(matrix) * rows + row) * (columns / S.block) + (first_column + column) / S.block) * S.block_bytes;
  };
  if constexpr (F.floats()) {
    for (int pair = 0; pair < 64; pair++) {
      float both[2];
      UNROLL for (int i = 0; i < 2; i++) {
        const u8 *value = block_of(pair % 2, 64 * t + pair / 2 * 2 + i);
        both[i] = value ? HEADROOM * as_float<S.floats>(read_bytes<S.block_bytes>(value)) : 0;
      }
      reinterpret_cast<u32 *>(tile)[lane_word(pair, lane)] = pair_f16(both[0], both[1]);
    }
  } else {
    constexpr int RUN = least(S.block, 64);
    u32 main[4 * F.main] = {}, rest[4 * F.rest + 1] = {};
    UNROLL for (int half = 0; half < 2; half++)
      UNROLL for (int first = 0; first < 64; first += RUN)
        if (const u8 *block = block_of(half, 64 * t + first)) {
          const int index = (first_column + 64 * t + first) % S.block;
          UNROLL for (int i = 0; i < RUN; i += 4) {
            const u32 four = read_four<S.codes>(pieces, block, index + i);
            add_four<F, F.main, 0>(main, four, (first + i) / 4, half);
            add_four<F, F.rest, F.main>(rest, four, (first + i) / 4, half);
          }
        }
    UNROLL for (int w = 0; w < 4 * F.main; w++) reinterpret_cast<u32 *>(tile)[lane_word(w, lane)] = main[w];
    UNROLL for (int w = 0; w < 4 * F.rest; w++) reinterpret_cast<u32 *>(tile + F.rest_at())[lane_word(w, lane)] = rest[w];

    constexpr int SCALE = bytes_of(F.scale.kind), MINIMUM = bytes_of(F.minimum.kind);
    u16 halves[F.group_halves() + 1] = {};
    for (int group = 0; group < F.lane_groups(); group++)
      for (int half = 0; half < 2; half++) {
        const int column = 64 * t + group * F.group, within = (first_column + column) % S.block / S.group;
        const u8 *block = block_of(half, column);
        if (column % F.block == 0) {
          const int place = (g * TILE_COLUMNS + column) / F.block * 2 + half;
          for (int i = 0; i < SCALE; i++) tile[F.scales_at() + place * SCALE + i] = block ? block[S.scale_byte + i] : 0;
          for (int i = 0; i < MINIMUM; i++) tile[F.minima_at() + place * MINIMUM + i] = block ? block[S.minimum_byte + i] : 0;
        }
        if (!block) continue;
        const u32 scale = read_field<S.scale>(pieces, block, within), minimum = read_field<S.minimum>(pieces, block, within);
        float peak = fabsf(F.step * factor_value<F.scale>(read_bytes<SCALE>(block + S.scale_byte), scale));
        if constexpr (F.has_minimum())
          peak = fmaxf(peak, fabsf(factor_value<F.minimum>(read_bytes<MINIMUM>(block + S.minimum_byte), minimum)) / 256);
        atomicMax(&peaks[index / across * TILE_ROWS + g + 8 * half], __float_as_uint(peak));
        if (!F.group_halves()) continue;
        const u32 both = scale | minimum << F.scale.bits;
        const int bit = known<F>().group_bit(group, half);
        halves[bit / 16] |= both << bit % 16;
        halves[bit / 16 + 1] |= both << bit % 16 >> 16;
      }
    for (int i = 0; i < F.group_halves(); i++)
      reinterpret_cast<u16 *>(tile + F.groups_at())[group_half(F.group_halves(), i, lane)] = halves[i];
  }
}

template <Format F, FileFormat S>
INLINE void pack(u8 *tiles, u32 *peaks, const u8 *file, const u32 *pieces, int tile_count, int rows, int columns) {
  if (const int index = blockIdx.x * WARPS + warp_index(); index < tile_count) pack_tile<F, S>(index, tiles, peaks, file, pieces, rows, columns);
}

// An offloaded expert on its way to a slot or the overflow.
struct Move {
  u64 expert, target;
};

// Where one of an expert's matrices is, in a stored expert and in a packed one.
struct ExpertMatrix {
  int rows, columns;
  u64 stored_at, stored_bytes, packed_at;
};

// A block makes whole strips, so that it can clear their peaks first.
template <Format F, FileFormat S, ExpertMatrix P>
INLINE void pack_experts(int block, const Move *moves, const u8 *stored, const u32 *pieces, u64 *table) {
  constexpr int ACROSS = ceil_div(P.columns, TILE_COLUMNS), STRIPS = ceil_div(P.rows, TILE_ROWS);
  constexpr int OWN = most(WARPS / ACROSS, 1), BLOCKS = ceil_div(STRIPS, OWN);
  const int first = block % BLOCKS * OWN, end = least(first + OWN, STRIPS);
  Move &move = *reinterpret_cast<Move *>(shared_memory());
  if (threadIdx.x == 0) move = moves[block / BLOCKS];  // It comes across the bus.
  __syncthreads();
  u8 *tiles = reinterpret_cast<u8 *>(move.target + P.packed_at);
  u32 *peaks = reinterpret_cast<u32 *>(tiles + u64(STRIPS) * ACROSS * F.bytes());
  for (int row = first * TILE_ROWS + threadIdx.x; row < end * TILE_ROWS; row += THREADS) peaks[row] = 0;
  if (first == 0 && threadIdx.x == 0) table[move.expert] = move.target + P.packed_at;
  __syncthreads();
  const u8 *file = stored + block / BLOCKS * P.stored_bytes + P.stored_at;
  for (int index = first * ACROSS + warp_index(); index < end * ACROSS; index += WARPS)
    pack_tile<F, S>(index, tiles, peaks, file, pieces, P.rows, P.columns);
}
