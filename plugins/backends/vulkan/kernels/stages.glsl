// What stages have in common. A stage works on one row, or on a part of one, and chains.py calls
// those that feed each other in turn, with their values in `room`, ROOM floats of shared memory.
#include "batch.glsl"
#include "reductions.glsl"

shared float room[ROOM];

struct Part {
  int index, count;
};

// A value is SPILLED if it is used in its own chain, and shared memory has no room for it.
const int SHARED = 1, MEMORY = 2, SPILLED = 4;

struct Row {
  int kept;
  Address address;
  int at;  // where value 0 would be in `room`
};

float get(Row x, int i) {
  if ((x.kept & SHARED) != 0) return room[x.at + i];
  return x.kept == SPILLED ? BlockFloats(x.address).at[i] : InFloats(x.address).at[i];
}

void set(Row y, int i, float value) {
  if ((y.kept & SHARED) != 0) room[y.at + i] = value;
  if ((y.kept & MEMORY) != 0) OutWords(y.address).at[i] = floatBitsToUint(value);
  if (y.kept == SPILLED) BlockFloats(y.address).at[i] = value;
}

// This part's share of n things, by `count` workers of which this is number `worker`.
#define SPREAD(i, n, worker, workers) \
  for (int i##_own = worker, i = part.index * ((n) / part.count) + i##_own; i##_own < (n) / part.count; i##_own += workers, i += workers)
#define BY_THREAD(i, n) SPREAD(i, n, THREAD, THREADS)
#define BY_SUBGROUP(i, n) SPREAD(i, n, SUBGROUP_INDEX, SUBGROUPS)
#define BY_BLOCK(i, n) SPREAD(i, n, 0, 1)
