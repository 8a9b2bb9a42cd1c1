// As much of Metal as the kernels use, for a C++ compiler. The 32 lanes of a SIMD group are
// coroutines, which take turns at each operation that they share.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iterator>

using uint = unsigned;
using ushort = unsigned short;
using uchar = unsigned char;
using half = _Float16;
using std::clamp, std::exp, std::fabs, std::floor, std::fma, std::log, std::max, std::min, std::rint;
struct uint3 { uint x, y, z; };
#define device
#define constant const

template <typename To, typename From> To as_type(From value) { return std::bit_cast<To>(value); }

namespace lanes {
struct Lane { void* resume; bool done; uint turns; alignas(16) void* stack[1 << 14]; };
static Lane all[32];
static void* scheduler;
static uint current, posted[2][32];
static void (*body)(uint);

// Leaves this stack, noting where in `from`, for another.
[[gnu::naked, gnu::noipa]] static void swap(void** from, void* to) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void start() {
    body(current);
    all[current].done = true;
    swap(&all[current].resume, scheduler);
}

// Returns false if the lanes did not all reach the same shared operations.
static bool run(uint count) {
    for (current = 0; current < count; current++) {
        Lane& lane = all[current];
        lane.done = false;
        lane.turns = 0;
        void** top = std::end(lane.stack) - 2;
        *top = (void*)start;
        swap(&scheduler, top - 6);
    }
    while (true) {
        uint done = 0;
        for (uint i = 0; i < count; i++) done += all[i].done;
        if (done) return done == count;
        if (count < 32) return false;
        for (current = 0; current < count; current++) swap(&scheduler, all[current].resume);
    }
}

template <typename T> const uint* exchange(T value) {
    uint* values = posted[all[current].turns++ % 2];
    values[current] = as_type<uint>(value);
    swap(&all[current].resume, scheduler);
    return values;
}
}  // namespace lanes

template <typename T> T simd_shuffle(T value, ushort lane) { return as_type<T>(lanes::exchange(value)[lane]); }
template <typename T> T simd_shuffle_xor(T value, ushort mask) { return simd_shuffle(value, ushort(lanes::current ^ mask)); }

inline float simd_sum(float value) {
    const uint* values = lanes::exchange(value);
    float sum = 0;
    for (uint i = 0; i < 32; i++) sum += as_type<float>(values[i]);
    return sum;
}

inline float simd_max(float value) {
    const uint* values = lanes::exchange(value);
    for (uint i = 0; i < 32; i++) value = std::fmax(value, as_type<float>(values[i]));
    return value;
}

static void kernel_body(void** buffers, uint3 position, uint3 grid, uint lane);

// Threadgroups at the grid's edge are smaller, and are cut into SIMD groups in order of x, y, z.
extern "C" bool launch(void** buffers, const uint* sizes) {
    static void** arguments;
    static uint3 grid, corner, extent;
    static uint first;
    arguments = buffers;
    grid = {sizes[0], sizes[1], sizes[2]};
    lanes::body = [](uint lane) {
        uint i = first + lane;
        uint3 at = {i % extent.x, i / extent.x % extent.y, i / extent.x / extent.y};
        kernel_body(arguments, {corner.x + at.x, corner.y + at.y, corner.z + at.z}, grid, lane);
    };
    for (corner.z = 0; corner.z < grid.z; corner.z += sizes[5])
        for (corner.y = 0; corner.y < grid.y; corner.y += sizes[4])
            for (corner.x = 0; corner.x < grid.x; corner.x += sizes[3]) {
                extent = {min(sizes[3], grid.x - corner.x), min(sizes[4], grid.y - corner.y), min(sizes[5], grid.z - corner.z)};
                uint threads = extent.x * extent.y * extent.z;
                for (first = 0; first < threads; first += 32)
                    if (!lanes::run(min(32u, threads - first))) return false;
            }
    return true;
}
