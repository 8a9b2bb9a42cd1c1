// A step's slots (row * slots in a row + i), sorted by the matrix that each chose.
#pragma once
#include <stdint.h>

// One chosen matrix, and its part of the sorted slots. Unused routes, which come last, are empty.
typedef struct { int32_t matrix, first, count; } Route;
