// Small matmuls on 16-bit floats in shared memory, with 32-bit sums.
//
// A team of threads holds a fragment: a subgroup if the device has cooperative matrices, and
// otherwise one thread, with a fragment of 1 x 4. Kernels are written the same way for both.
// `room` is ROOM cells of 16 bytes, and places and strides count cells. Odd strides avoid conflicts.
#include "halves.glsl"

shared uvec4 room[ROOM];

#if COOPERATIVE
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

const int TEAM = SUBGROUP;
#define TEAM_INDEX SUBGROUP_INDEX
#define Left coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

#define load_left(x, at, stride, m, k) coopMatLoad(x, room, (at) + (m) * (stride) + (k) / 8, stride, BY_ROW)
#define load_right(x, at, stride, k, n) coopMatLoad(x, room, (at) + (k) * (stride) + (n) / 8, stride, BY_ROW)
#define load_transposed(x, at, stride, k, n) coopMatLoad(x, room, (at) + (n) * (stride) + (k) / 8, stride, BY_COLUMN)
#define load_sums(x, cells, at, stride) coopMatLoad(x, cells, at, stride, BY_ROW)
#define store_sums(x, cells, at, stride) coopMatStore(x, cells, at, stride, BY_ROW)
#define multiply_add(left, right, sums) coopMatMulAdd(left, right, sums)
#define team_barrier() subgroupBarrier()
#else
const int TEAM = 1;
#define TEAM_INDEX THREAD
#define Left vec4
#define Right mat4
#define Sums vec4

vec4 four_at(int row, int column) {
  const uvec4 cell = room[row + (column >> 3)];
  return floats_of((column & 4) == 0 ? cell.xy : cell.zw);
}

mat4 four_rows(int first, int stride, int column) {
  return mat4(four_at(first, column), four_at(first + stride, column), four_at(first + 2 * stride, column), four_at(first + 3 * stride, column));
}

#define load_left(x, at, stride, m, k) x = four_at((at) + (m) * (stride), k)
#define load_right(x, at, stride, k, n) x = four_rows((at) + (k) * (stride), stride, n)
#define load_transposed(x, at, stride, k, n) x = transpose(four_rows((at) + (n) * (stride), stride, k))
#define load_sums(x, cells, at, stride) x = uintBitsToFloat(cells[at])
#define store_sums(x, cells, at, stride) cells[at] = floatBitsToUint(x)
#define multiply_add(left, right, sums) ((sums) + (right) * (left))
#define team_barrier()
#endif

const int TEAMS = THREADS / TEAM;

// Unrolling would make the code of single threads huge.
#if COOPERATIVE
#define ALONG_K UNROLL
#else
#define ALONG_K [[dont_unroll]]
#endif

// sums[first + i * across + j] += fragment i of the left's rows from m, times fragment j of the
// right's columns from n, over `depth` values.
#define MULTIPLY(sums, first, down, across, depth, left_at, left_stride, m, load, right_at, right_stride, n) \
  ALONG_K for (int k = 0; k < (depth); k += FRAGMENT_K) {                                                     \
    Left lefts[down];                                                                                         \
    UNROLL for (int i = 0; i < (down); i++) load_left(lefts[i], left_at, left_stride, (m) + i * FRAGMENT_M, k); \
    UNROLL for (int j = 0; j < (across); j++) {                                                               \
      Right right;                                                                                            \
      load(right, right_at, right_stride, k, (n) + j * FRAGMENT_N);                                           \
      UNROLL for (int i = 0; i < (down); i++)                                                                 \
        sums[(first) + i * (across) + j] = multiply_add(lefts[i], right, sums[(first) + i * (across) + j]);   \
    }                                                                                                         \
  }
