// What row ops have in common. A row op works on one row, or on a part of one, and chains.py calls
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

// This part's share of n things, by `workers` of which this is number `worker`. All make as many
// turns, which lets the driver unroll them.
#define SPREAD(i, n, worker, workers)                                                                                                         \
  for (int i##_done = 0, i = part.index * ((n) / part.count) + (worker); i##_done < (n) / part.count; i##_done += workers, i += workers) \
    if ((n) / part.count % (workers) == 0 || i##_done + (worker) < (n) / part.count)
#define BY_THREAD(i, n) SPREAD(i, n, THREAD, THREADS)
#define BY_BLOCK(i, n) SPREAD(i, n, 0, 1)

// A team of threads walks over `count` things in turns, with several loads of each on their way
// together. Past the end, `i` repeats the last thing, and `wanted` is false.
const int TOGETHER = 8;
#ifdef ROLLED
#define TURNS_LOOP [[dont_unroll]]
#else
#define TURNS_LOOP
#endif
#define IN_TURNS(count, threads) TURNS_LOOP for (int turn = 0; turn < (count); turn += TOGETHER * (threads))
#define OF_TURN(i, count, threads, statement)                                       \
  UNROLL for (int nth = 0; nth < TOGETHER; nth++) if (nth * (threads) < (count)) {  \
    const int place = turn + nth * (threads) + THREAD % (threads);                  \
    const bool wanted = (count) % (TOGETHER * (threads)) == 0 || place < (count);   \
    const int i = wanted ? place : (count) - 1;                                     \
    statement;                                                                      \
  }
#define WALK(i, count, threads, statement) IN_TURNS(count, threads) OF_TURN(i, count, threads, statement)

// Sets `count` values from number `first` on. The expression `value` is of their number, `i`.
#define SET_BY_TEAM(y, i, first, count, threads, value)                                \
  IN_TURNS(count, threads) {                                                           \
    float results[TOGETHER];                                                           \
    OF_TURN(own, count, threads, const int i = (first) + own; results[nth] = (value))  \
    OF_TURN(own, count, threads, if (wanted) set(y, (first) + own, results[nth]))      \
  }
#define SET_EACH(y, i, n, value) SET_BY_TEAM(y, i, part.index * ((n) / part.count), (n) / part.count, THREADS, value)

// How many threads should share each of `count` walks over `length` values.
int sharing(int count, int length) { return length < SUBGROUP || count >= THREADS ? 1 : length >= 2 * THREADS && count < SUBGROUPS ? THREADS : SUBGROUP; }

#define BY_TEAM(i, n, threads) SPREAD(i, n, (threads == THREADS ? 0 : threads == 1 ? THREAD : SUBGROUP_INDEX), THREADS / threads)
