// The input of a matmul: each token's row, in chunks of 32 values padded with zeros.
#pragma once
#include <stdint.h>

#ifdef FLOAT_KIND
typedef struct { float values[32]; } Activations;
#else
// value = scale * code. The sums of values let a matmul apply the weights' zero points and
// minimums once for a group, not once for each weight.
typedef struct { int8_t codes[32]; float scale, sum, half_sums[2]; } Activations;
#endif
