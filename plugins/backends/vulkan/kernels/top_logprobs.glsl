// Reports a row's log-probabilities, from its raw summaries. Each round takes the best logit that is left.
#include "sampling.glsl"
#include "reductions.glsl"

shared uint keys[CHUNKS], tokens[CHUNKS];

float logit_of(int token) { return InFloats(advanced(LOGITS, BLOCK, 4 * WIDTH)).at[token]; }
uvec4 summary_of(int chunk) { return InCells(SUMMARIES).at[BLOCK * CHUNKS + chunk]; }

// The best key that any thread has, and its first token.
uvec2 best_in_block(uvec2 own) {
  const uint key = block_max(own.x);
  return uvec2(key, block_min(own.x == key ? own.y : ~0u));
}

uvec2 best_left() {
  uvec2 own = uvec2(0);
  EACH(c, CHUNKS) if (keys[c] > own.x) own = uvec2(keys[c], tokens[c]);
  return best_in_block(own);
}

void main() {
  if (BLOCK >= sampling.outputs) return;
  const int wanted = sampling.rows[BLOCK].logprobs, sampled = report.tokens[BLOCK];
  if (wanted < 0 || sampled < 0) return;
  EACH(c, CHUNKS) keys[c] = sortable(summary_of(c).x), tokens[c] = summary_of(c).y;
  const float best = from_key(best_left().x);
  float total = 0;
  EACH(c, CHUNKS) if (keys[c] > sortable(NOTHING)) total += uintBitsToFloat(summary_of(c).z) * exp(from_key(keys[c]) - best);
  const float log_total = log(block_sum(total));
  if (THREAD == 0) report.logprobs[BLOCK] = logit_of(sampled) - best - log_total;
  for (int rank = 0; rank < wanted; rank++) {
    const uvec2 top = best_left();
    const bool found = top.x > sortable(MINUS_INFINITY);
    if (THREAD == 0) {
      report.top_tokens[BLOCK][rank] = found ? int(top.y) : -1;
      report.top_logprobs[BLOCK][rank] = from_key(top.x) - best - log_total;
    }
    if (!found) continue;
    const int chunk = int(top.y) / CHUNK;
    uvec2 own = uvec2(0);
    EACH(i, min(CHUNK, WIDTH - chunk * CHUNK)) {
      const uint token = uint(chunk * CHUNK + i), key = sortable(logit_of(int(token)));
      if ((key < top.x || (key == top.x && token > top.y)) && key > own.x) own = uvec2(key, token);
    }
    const uvec2 next = best_in_block(own);
    if (THREAD == 0) keys[chunk] = next.x, tokens[chunk] = next.y;
    barrier();
  }
}
