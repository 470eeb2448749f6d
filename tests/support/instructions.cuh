// Stands in for the kernels' file of this name, so that a C++ compiler can run them. Each thread is a coroutine.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads, blocks)
#define __expf expf
#define __fdividef(a, b) ((a) / (b))

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
struct int4 { int x, y, z, w; };
struct float2 { float x, y; };
struct Copy { u8* target; const u8* source; };
struct Barrier { int arrived, round; };
struct Thread {
    ucontext_t context;
    std::deque<std::vector<Copy>> copies{1};  // They land as late as they may.
    u32 operands[6];
    bool ended = false;
    char stack[1 << 16];
};

static struct { int x, y; } threadIdx, blockIdx;
static ucontext_t scheduler;
static std::vector<Thread> threads;
static Barrier barriers[33];
static std::vector<u8> shared;

static void meet(Barrier& barrier, int count) {
    const int round = barrier.round;
    if (++barrier.arrived == count) barrier = {0, round + 1};
    while (barrier.round == round) swapcontext(&threads[threadIdx.x].context, &scheduler);
}
static void __syncthreads() { meet(barriers[32], threads.size()); }
static void __syncwarp() { meet(barriers[threadIdx.x / 32], 32); }
static int min(int a, int b) { return std::min(a, b); }
static float2 make_float2(float x, float y) { return {x, y}; }
static float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
template <bool HALF> float widened(u16 bits) {
    return HALF ? float(__builtin_bit_cast(_Float16, bits)) : __uint_as_float(bits << 16);
}
template <bool HALF> float half_of(u32 pair, int half) { return widened<HALF>(pair >> 16 * half); }

static u8* shared_memory() { return shared.data(); }
static void pdl_trigger() {}
static void pdl_wait() {}
static void prefetch(const void*) {}
static void end_copies() { threads[threadIdx.x].copies.emplace_back(); }
static void copy_or_clear(u8* target, const u8* source, bool copies) {
    static const u8 zeros[16] = {};
    shared.at(target + 15 - shared.data());
    threads[threadIdx.x].copies.back().push_back({target, copies ? source : zeros});
}
template <int PENDING> void await_copies() {
    for (auto& groups = threads[threadIdx.x].copies; groups.size() > PENDING + 1; groups.pop_front())
        for (Copy copy : groups.front()) memcpy(copy.target, copy.source, 16);
}
template <int FIRST> u32 spread(u32 bytes) {
    return u16((signed char)(bytes >> 8 * FIRST)) | u32((signed char)(bytes >> 8 * FIRST + 8)) << 16;
}
static u32 masked_or(u32 bits, u32 mask, u32 added) { return bits & mask | added; }
template <bool HALF> u32 rounded(float low, float high) {
    if (HALF) return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
    auto narrow = [](u32 bits) { return bits + 0x7FFF + (bits >> 16 & 1) >> 16; };
    return narrow(__builtin_bit_cast(u32, low)) | narrow(__builtin_bit_cast(u32, high)) << 16;
}
template <bool HALF = false> u32 times(u32 a, u32 b) {
    return rounded<HALF>(half_of<HALF>(a, 0) * half_of<HALF>(b, 0), half_of<HALF>(a, 1) * half_of<HALF>(b, 1));
}
template <bool HALF> u32 plus(u32 a, u32 b) {
    return rounded<HALF>(half_of<HALF>(a, 0) + half_of<HALF>(b, 0), half_of<HALF>(a, 1) + half_of<HALF>(b, 1));
}

// The fragment layouts of mma.m16n8k16, from the PTX manual.
template <bool HALF> void multiply_add(float (&sums)[4], const u32* upper, const u32* lower, const u32* inputs) {
    const u32 own[] = {upper[0], lower[0], upper[1], lower[1], inputs[0], inputs[1]};
    memcpy(threads[threadIdx.x].operands, own, sizeof own);
    __syncwarp();
    const Thread* warp = &threads[threadIdx.x / 32 * 32];
    for (int i = 0, lane = threadIdx.x % 32; i < 4; i++)
        for (int k = 0, column = lane % 4 * 2 + i % 2; k < 16; k++)
            sums[i] += half_of<HALF>(warp[lane / 4 * 4 + k % 8 / 2].operands[k / 8 * 2 + i / 2], k % 2) *
                       half_of<HALF>(warp[column * 4 + k % 8 / 2].operands[4 + k / 8], k % 2);
    __syncwarp();
}

static void launch(int columns, int rows, int count, int shared_bytes, std::function<void()> kernel) {
    static std::function<void()> body;
    body = kernel;
    threads.resize(count);
    for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) {
            shared.assign(shared_bytes, 0xFF);
            for (Thread& thread : threads) {
                getcontext(&thread.context);
                thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
                thread.context.uc_link = &scheduler;
                thread.ended = false, thread.copies = {{}};
                makecontext(&thread.context, [] { body(), threads[threadIdx.x].ended = true; }, 0);
            }
            while (std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return !thread.ended; }))
                for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
                    if (!threads[threadIdx.x].ended) swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
}
