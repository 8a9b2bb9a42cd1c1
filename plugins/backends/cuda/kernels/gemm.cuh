// GEMM: a matmul with many tokens, which takes as long as the tensor cores need.
//
// A block multiplies `tokens` inputs by one or two strips for each warp. Weights go from memory
// straight to the warp's registers and are unpacked there. Inputs pass through shared memory, 64
// columns to a stage: a row of 128 bytes a token, in which 16-byte piece p is at p ^ token % 8.
//
// Experts get unequal numbers of tokens, so their kernel holds the loop once for every multiple of 32.
// They gain little from loading weights earlier, or from leaving out the fence that wgmma needs.
#pragma once
#include "int8_sums.cuh"
#include "route.cuh"

struct GemmConfig {
  int tokens;
  int strips;  // for each warp; a gated matmul has one of each matrix
  bool wgmma;  // use Hopper's asynchronous matmuls
  bool int8;   // round the inputs to int8 (int8_sums.cuh)
};

constexpr int STAGES = 5, STAGES_AHEAD = 3;  // one is being read, and one may still be by wgmma

// Eight lanes have neighbouring rows of a token, which fill a sector of memory, so results are
// written straight from the accumulators. The residuals of 32 tokens are all asked for first.
template <Matmul P, int SUMS, int EIGHTS>
INLINE void finish_tokens(const Operands<P> &o, int first_row, const float (&sums)[SUMS][EIGHTS][4], const float (&factors)[2][2], const int *vectors, int count) {
  constexpr int ROWS = P.gated() ? 2 : 2 * SUMS;
  const int lane = lane_index();
  UNROLL for (int done = 0; done < EIGHTS; done += 4) {
    if (8 * done >= count) break;
    const auto each = [&](auto f) {
      UNROLL for (int i = 0; i < 8; i++) {
        const int n = done + i / 2, token = 8 * n + lane % 4 * 2 + i % 2, vector = vectors[token];
        UNROLL for (int r = 0; r < ROWS; r++) f(i, r, n, vector, first_row + lane / 4 + 8 * r, token < count);
      }
    };
    float starts[8][ROWS];
    each([&](int i, int r, int, int vector, int row, bool) { starts[i][r] = o.up_start(vector, least(row, P.rows - 1)); });
    each([&](int i, int r, int n, int vector, int row, bool wanted) {
      const auto result = [&](int s) { return sums[s][n][r % 2 * 2 + i % 2] * factors[s][r % 2]; };
      if (wanted && row < P.rows) o.template write<false>(vector, row, o.gated(starts[i][r] + result(r / 2), P.gated() ? o.gate_start(row) + result(SUMS - 1) : 0));
    });
  }
}

template <Matmul P, GemmConfig T> constexpr int OWN_STRIPS = P.gated() ? 1 : T.strips;

// The bundle has up to TOKENS vectors. Without an `order`, it is of rows, and `matrix` is their slot.
template <Matmul P, int TOKENS> INLINE void list_vectors(int *vectors, Bundle bundle, const int *order) {
  spread<TOKENS>([&](int token) {
    const int place = bundle.first + least(token, bundle.count - 1);
    vectors[token] = P.routed ? order[place] : place * P.slots + bundle.matrix;
  });
}

template <Matmul P, GemmConfig T, int TOKENS> requires(T.int8)
INLINE void multiply_bundle(const Operands<P> &o, Bundle bundle, int first_strip, const int *order) {
  constexpr int SUMS = P.gated() ? 2 : T.strips;
  Int8Sums<P.up, P.gate, SUMS, TOKENS> product;
  list_vectors<P, TOKENS>(product.shared.vectors, bundle, order);
  ByteUnpacker<P.up> first;
  ByteUnpacker<P.gate> second;
  const u8 *first_tiles = o.open_strip(first, o.up, bundle.matrix, first_strip);
  const u8 *second_tiles = o.open_strip(second, P.gated() ? o.gate : o.up, bundle.matrix, first_strip + OWN_STRIPS<P, T> - 1);
  first.load(first_tiles, 0);
  if constexpr (SUMS == 2) second.load(second_tiles, 0);
  __syncthreads();
  product.template add<P.tiles()>(first, first_tiles, second, second_tiles, [&](int vector) { return o.input_of(vector); });
  finish_tokens<P>(o, first_strip * TILE_ROWS, product.sums, {{1, 1}, {1, 1}}, product.shared.vectors, bundle.count);
}

template <Matmul P, GemmConfig T, int TOKENS> requires(!T.int8)
INLINE void multiply_bundle(const Operands<P> &o, Bundle bundle, int first_strip, const int *order) {
  constexpr int OWN = OWN_STRIPS<P, T>, SUMS = P.gated() ? 2 : T.strips;
  constexpr int STAGE_BYTES = T.tokens * 128, COPIES = TOKENS * 8 / THREADS, QUARTERS = 4 * P.tiles();
  const int lane = lane_index();
  u8 *stages = shared_memory();
  int *vectors = reinterpret_cast<int *>(stages + STAGES * STAGE_BYTES);
  list_vectors<P, TOKENS>(vectors, bundle, order);

  constexpr Format SECOND = P.gated() ? P.gate : P.up;
  Unpacker<P.up> first;
  Unpacker<SECOND> second;
  const u8 *first_tiles = o.open_strip(first, o.up, bundle.matrix, first_strip);
  const u8 *second_tiles = o.open_strip(second, P.gated() ? o.gate : o.up, bundle.matrix, first_strip + OWN - 1);
  first.load(first_tiles);
  if constexpr (SUMS == 2) second.load(second_tiles);
  __syncthreads();

  const u16 *sources[COPIES];
  UNROLL for (int c = 0; c < COPIES; c++) sources[c] = o.input_of(vectors[(c * THREADS + threadIdx.x) / 8]) + threadIdx.x % 8 * 8;
  const int own_piece = (threadIdx.x ^ threadIdx.x / 8 % 8) * 16;
  const auto fetch = [&](int quarter, int stage) {
    UNROLL for (int c = 0; c < COPIES; c++)
      if (quarter < QUARTERS) start_copy<16>(stages + stage * STAGE_BYTES + c * THREADS * 16 + own_piece, sources[c] + quarter * 64);
    end_copy_group();
  };
  UNROLL for (int quarter = 0; quarter < STAGES_AHEAD; quarter++) fetch(quarter, quarter);

  float sums[SUMS][TOKENS / 8][4] = {};
  int stage = 0;
  _Pragma("unroll 1") for (int tile = 0; tile < P.tiles(); tile++) {
    const int next = least(tile + 1, P.tiles() - 1);
    UNROLL for (int step = 0; step < 16; step += 2) {
      u32 a[2][SUMS][4];
      UNROLL for (int k = 0; k < 2; k++) {
        first.fragment(a[k][0], step + k, first_tiles + next * P.up.bytes());
        if constexpr (SUMS == 2) second.fragment(a[k][1], step + k, second_tiles + next * SECOND.bytes());
      }
      if (step % 4 == 0) {
        wait_for_copies<STAGES_AHEAD - 1>();
#if HAS_WGMMA
        if constexpr (T.wgmma) publish_shared();
#endif
        __syncthreads();
        fetch(4 * tile + step / 4 + STAGES_AHEAD, (stage + STAGES_AHEAD) % STAGES);
      }
      const u8 *inputs = stages + stage * STAGE_BYTES;
      if constexpr (T.wgmma) {
#if HAS_WGMMA
        UNROLL for (int i = 0; i < 8 * SUMS; i++) pin(a[i / 4 % 2][i / 8][i % 4]);
        begin_wide_group();
        UNROLL for (int k = 0; k < 2; k++)
          UNROLL for (int s = 0; s < SUMS; s++) {
            const u8 *columns = inputs + (step + k) % 4 * 32;
            UNROLL for (int n = 0; n < TOKENS / 64; n++) start_wide_mma<64>(&sums[s][8 * n], a[k][s], columns + n * 64 * 128);
            if constexpr (TOKENS % 64) start_wide_mma<32>(&sums[s][TOKENS / 64 * 8], a[k][s], columns + TOKENS / 64 * 64 * 128);
          }
        end_wide_group();
        wait_for_wide<1>();
#endif
      } else {
        UNROLL for (int n = 0; n < TOKENS / 8; n++) {
          u32 b[4];
          load_matrices(b, inputs + (8 * n + lane % 8) * 128 + ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16);
          UNROLL for (int k = 0; k < 2; k++)
            UNROLL for (int s = 0; s < SUMS; s++) mma_f16(sums[s][n], a[k][s], b[2 * k], b[2 * k + 1]);
        }
      }
      if (step % 4 == 2) stage = (stage + 1) % STAGES;
    }
  }
#if HAS_WGMMA
  if constexpr (T.wgmma) {
    wait_for_wide<0>();
    UNROLL for (int i = 0; i < SUMS * TOKENS / 2; i++) pin(sums[i / (TOKENS / 2)][i / 4 % (TOKENS / 8)][i % 4]);
  }
#endif

  const float factors[2][2] = {{first.to_result(0), first.to_result(1)}, {second.to_result(0), second.to_result(1)}};
  finish_tokens<P>(o, first_strip * TILE_ROWS, sums, factors, vectors, bundle.count);
}

template <Matmul P, GemmConfig T, int TOKENS = 32>
INLINE void multiply_fitted(const Operands<P> &o, Bundle bundle, int first_strip, const int *order) {
  if constexpr (TOKENS < T.tokens)
    if (bundle.count > TOKENS) return multiply_fitted<P, T, TOKENS + 32>(o, bundle, first_strip, order);
  multiply_bundle<P, T, TOKENS>(o, bundle, first_strip, order);
}

// Neighbouring blocks share what is larger: an expert's inputs, or else the weights.
template <Matmul P, GemmConfig T>
INLINE void gemm_block(int block, int rows, Operands<P> o, const int *order, const Bundle *bundles) {
  constexpr int BLOCKS = ceil_div(P.strips(), WARPS * OWN_STRIPS<P, T>);
  const auto first_strip = [](int across) { return (across % BLOCKS * WARPS + warp_index()) * OWN_STRIPS<P, T>; };
  wait_for_previous();
  let_next_start();
  if constexpr (P.routed) {
    const Bundle bundle = bundles[block / BLOCKS];
    _Pragma("unroll 1") for (int done = 0; done < bundle.count; done += T.tokens) {
      if (done) __syncthreads();
      multiply_fitted<P, T>(o, {bundle.matrix, bundle.first + done, least(bundle.count - done, T.tokens)}, first_strip(block), order);
    }
  } else {
    const int token_blocks = ceil_div(rows, T.tokens), rest = block / token_blocks, first_row = block % token_blocks * T.tokens;
    if (rest / BLOCKS < P.matrices) multiply_bundle<P, T, T.tokens>(o, {rest / BLOCKS, first_row, least(rows - first_row, T.tokens)}, first_strip(rest), order);
  }
}
