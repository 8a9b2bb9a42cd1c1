// What offloaded experts exchange with the host (gpu/offloading/exchange.py), through its memory.
// Given SENT_INDICES, a block sends a row. Otherwise it merges a slot.
#include "batch.glsl"

void copy_vector(Address from, Address to) {
  from = advanced(from, BLOCK, 4 * WIDTH), to = advanced(to, BLOCK, 4 * WIDTH);
  if (WIDTH % 4 == 0) for (int i = THREAD; i < WIDTH / 4; i += THREADS) OutCells(to).at[i] = InCells(from).at[i];
  else for (int i = THREAD; i < WIDTH; i += THREADS) OutWords(to).at[i] = InWords(from).at[i];
}

void main() {
#ifdef SENT_INDICES
  if (BLOCK >= ROW_COUNT) return;
  for (int slot = BLOCK * SLOTS + THREAD; slot < (BLOCK + 1) * SLOTS; slot += THREADS)
    OutWords(SENT_INDICES).at[slot] = uint(as_index(InFloats(INDICES).at[slot], EXPERTS));
  if (ROW_COUNT <= HOST_ROWS) copy_vector(SOURCE, SENT_SOURCE);
#else
  if (ROW_COUNT <= HOST_ROWS && BLOCK < ROW_COUNT * SLOTS && InFloats(HOST_INDICES).at[BLOCK] >= 0) copy_vector(HOST_OUTPUT, OUTPUT);
#endif
}
