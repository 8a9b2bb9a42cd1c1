// Reads memory as fast as it can be read: the limit that decoding is measured against.
//
// Parameters: STREAMS, NEAR (prefetch into the first-level cache).
#include "kernel.h"
#include "vector.h"

#define TASK_BYTES (1 << 20)

typedef struct {
  const char *data;
  int64_t bytes;
  int64_t prefetch;
} Args;

EXPORT int64_t scratch_bytes(void) { return sizeof(vu); }
EXPORT int64_t tasks(const Args *a, const Batch *batch) { return a->bytes / TASK_BYTES; }

// Each stream has instructions of its own, or the CPU would prefetch along their spacing.
EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t length = TASK_BYTES / STREAMS;
  vu seen = {0};
  for (int64_t at = 0; at < length; at += 4 * CACHE_LINE)
    UNROLL for (int s = 0; s < STREAMS; s++) {
      const char *p = a->data + s * (a->bytes / STREAMS) + task * length + at;
      UNROLL for (int i = 0; i < 4 * CACHE_LINE; i += sizeof seen) {
        if (i % CACHE_LINE == 0) (NEAR ? prefetch_near : prefetch)(p + i + a->prefetch);
        seen |= load_bits(p + i);
      }
    }
  store(scratch, (vf)seen);
}
