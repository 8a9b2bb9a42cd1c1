// Stands in for kernels/amx.h, so that matmul_amx.h runs without a matrix unit.
#pragma once

static _Thread_local int claimed;
static _Thread_local int32_t registers[2][BAND][16];

INLINE void claim_registers(void) { claimed = 1; }
INLINE void release_registers(void) { claimed = 0; }

static void start_dots(int set, const int8_t codes[BAND][PART], const vu levels[PART / 4]) {
  if (!claimed) __builtin_trap();
  const uint8_t(*bytes)[16][4] = (const void *)levels;
  memset(registers[set], 0, sizeof registers[set]);
  for (int token = 0; token < BAND; token++)
    for (int lane = 0; lane < 16; lane++)
      for (int i = 0; i < PART; i++) registers[set][token][lane] += codes[token][i] * bytes[i / 4][lane][i % 4];
}

static void store_dots(int set, vi dots[BAND]) { memcpy(dots, registers[set], sizeof registers[set]); }
