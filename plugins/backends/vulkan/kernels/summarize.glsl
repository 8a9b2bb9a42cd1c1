// The first half of sampling tokens: applies the biases and mask to one CHUNK of a row of logits, and notes its
// best logit, that logit's token, and the chunk's weight if that logit weighs 1.
#include "batch.glsl"
#include "reductions.glsl"

const int CHUNKS = CEIL_DIV(WIDTH, CHUNK);

void main() {
  const int row = BLOCK / CHUNKS, first = BLOCK % CHUNKS * CHUNK, end = min(first + CHUNK, WIDTH);
  if (row >= batch.outputs) return;
  const RowSampling rules = batch.sampling[row];
  BlockFloats logits = BlockFloats(advanced(LOGITS, row, 4 * WIDTH));
  for (int i = THREAD; i < rules.biases; i += THREADS) {
    const int token = batch_word(rules.biases_at + 2 * i);
    if (token >= first && token < end) logits.at[token] += intBitsToFloat(batch_word(rules.biases_at + 2 * i + 1));
  }
  buffer_barrier();
  float own[CHUNK / THREADS], best = -INFINITY, weight = 0;
  UNROLL for (int j = 0; j < CHUNK / THREADS; j++) {
    const int token = first + j * THREADS + THREAD;
    if (rules.mask_at != 0 && token < end && (batch_word(rules.mask_at + token / 32) >> token % 32 & 1) == 0) logits.at[token] = -INFINITY;
    own[j] = token < end ? logits.at[token] : -INFINITY;
    best = magnitude_bits(own[j]) > 0x7F800000u ? INFINITY : max(best, own[j]);
  }
  best = block_max(best);
  uint token = ~0u;
  UNROLL for (int j = CHUNK / THREADS - 1; j >= 0; j--) {
    if (own[j] == best) token = uint(first + j * THREADS + THREAD);
    if (own[j] > NOTHING) weight += exp((own[j] - best) * rules.inverse_temperature);
  }
  const uvec4 summary = uvec4(floatBitsToUint(best), block_min(token), floatBitsToUint(block_sum(weight)), 0);
  if (THREAD == 0) OutCells(SUMMARIES).at[BLOCK] = summary;
}
