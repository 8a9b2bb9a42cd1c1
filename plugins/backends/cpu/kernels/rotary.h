// RoPE. angles.c works out each token's turns once a step, and every layer applies them.
#pragma once
#include <stdint.h>

// `turns` holds the cosines of `pairs` angles, then their sines. Values outside the pairs are copied.
static inline void rotate(float *restrict y, const float *restrict x, int64_t size, const float *restrict turns,
                          int64_t start, int64_t pairs, int adjacent) {
  for (int64_t i = 0; i < start; i++) y[i] = x[i];
  for (int64_t i = start + 2 * pairs; i < size; i++) y[i] = x[i];
  x += start, y += start;
  const float *cosines = turns, *sines = turns + pairs;
  if (adjacent) {
    for (int64_t i = 0; i < pairs; i++) {
      y[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sines[i];
      y[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sines[i];
    }
  } else {
    for (int64_t i = 0; i < pairs; i++) {
      y[i] = x[i] * cosines[i] - x[pairs + i] * sines[i];
      y[pairs + i] = x[pairs + i] * cosines[i] + x[i] * sines[i];
    }
  }
}
