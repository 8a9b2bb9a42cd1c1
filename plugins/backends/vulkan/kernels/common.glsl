// What every kernel starts with. source.py defines SUBGROUP, THREADS and the kernel's own constants.
//
// Kernels use no descriptors: they reach all memory through addresses. A function that takes a
// shape as an argument is always given a constant, which the driver folds once it has inlined it.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#if HALF_ARITHMETIC
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

layout(local_size_x_id = 0) in;

#define Address uint64_t
#define UNROLL [[unroll]]
#define CEIL_DIV(x, y) (((x) + (y) - 1) / (y))
#define LEAST(x, y) ((x) < (y) ? (x) : (y))
#define MOST(x, y) ((x) > (y) ? (x) : (y))

// The last address is of a table that holds any further ones.
layout(push_constant, std430) uniform Arguments {
  int first_block, unused;
  Address at[15];
} arguments;

#define POINTER(ALIGNMENT) layout(buffer_reference, std430, buffer_reference_align = ALIGNMENT)
POINTER(8) restrict readonly buffer InAddresses { Address at[]; };
POINTER(4) restrict readonly buffer InInts { int at[]; };
POINTER(4) restrict readonly buffer InWords { uint at[]; };
POINTER(8) restrict readonly buffer InPairs { uvec2 at[]; };
POINTER(16) restrict readonly buffer InCells { uvec4 at[]; };
POINTER(4) restrict readonly buffer InFloats { float at[]; };
POINTER(16) restrict readonly buffer InVectors { vec4 at[]; };
POINTER(4) restrict writeonly buffer OutWords { uint at[]; };
POINTER(16) restrict buffer OutCells { uvec4 at[]; };
POINTER(4) buffer Floats { float at[]; };
// For what other threads of the block write in the same kernel.
POINTER(4) coherent buffer BlockFloats { float at[]; };

#define BLOCK (arguments.first_block + int(gl_WorkGroupID.x))
#define LANE int(gl_SubgroupInvocationID)
#define SUBGROUP_INDEX int(gl_SubgroupID)
// Numbered by subgroup, so that neighbouring threads can exchange values.
#define THREAD (SUBGROUP_INDEX * SUBGROUP + LANE)
const int SUBGROUPS = THREADS / SUBGROUP;

const float NOTHING = -1e30;
#define INFINITY uintBitsToFloat(0x7F800000u)

Address advanced(Address address, int count, int bytes) { return address + Address(uint(count)) * Address(uint(bytes)); }

void buffer_barrier() {
  memoryBarrierBuffer();
  barrier();
}

int as_index(float x, int size) { return clamp(int(clamp(x, 0.0, float(size))), 0, size - 1); }

// Unlike max, these keep a NaN. They work on the bits of a magnitude.
uint magnitude_bits(float x) { return floatBitsToUint(x) & 0x7FFFFFFFu; }
float nonzero_magnitude(uint bits) { return uintBitsToFloat(max(bits, floatBitsToUint(1e-30))); }

// Keys compare as their floats do.
uint sortable(uint bits) { return bits > 0x80000000u ? ~bits : bits | 0x80000000u; }
uint sortable(float x) { return sortable(floatBitsToUint(x)); }

// NVIDIA's driver 580 makes wrong code of subgroupMax on integers in some kernels, so integers are
// reduced by shuffles.
uint greatest_of_lanes(uint x) {
  UNROLL for (int step = 1; step < SUBGROUP; step *= 2) x = max(x, subgroupShuffleXor(x, step));
  return x;
}

int sum_of_lanes(int x) {
  UNROLL for (int step = 1; step < SUBGROUP; step *= 2) x += subgroupShuffleXor(x, step);
  return x;
}

float quad_sum(float x) {
  x += subgroupShuffleXor(x, 1);
  return x + subgroupShuffleXor(x, 2);
}

// Some drivers' packHalf2x16 rounds toward zero, and such errors add up.
#if HALF_ARITHMETIC
#define pack_halves(x) packFloat2x16(f16vec2(x))
#else
#define pack_halves(x) packHalf2x16(x)
#endif
