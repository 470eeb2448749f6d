// A GEMM for a few rows of 16-bit floats, at the speed of reading the weights. skinny.py declares the constants.
//
// Each warp streams its own weight rows through a ring buffer in shared memory, dequantises them in registers, and
// gives them the MMA's M side. A dot product does not depend on the order of its inputs, so a thread takes 16
// consecutive bytes of a weight row and the inputs that go with them, and nothing is ever transposed.

#include "instructions.cuh"

constexpr bool FOUR_BIT = KIND == NVFP4 || KIND == MXFP4 || KIND == INT4, EIGHT_BIT = KIND == FP8 || KIND == MXFP8;
constexpr int LINE = 128;  // A step of the loop takes this many bytes of each weight row.
constexpr int CHUNK_INPUTS = FOUR_BIT ? 32 : EIGHT_BIT ? 16 : 8;
constexpr int ROW_CHUNKS = K / CHUNK_INPUTS, ROW_BYTES = 16 * ROW_CHUNKS;
constexpr int STEPS = (ROW_BYTES + LINE * SPLITS - 1) / (LINE * SPLITS);
constexpr bool RAGGED = STEPS * SPLITS * LINE != ROW_BYTES;
constexpr int WARP_OUTPUTS = 16 * OUTPUT_TILES, OUTPUTS = GROUPS * WARP_OUTPUTS, ROWS = 8 * ROW_TILES;
constexpr int THREADS = 32 * GROUPS * SPLITS;
constexpr int STAGE_BYTES = WARP_OUTPUTS * LINE;
constexpr int BLOCK_BYTES = SCALE_BYTES * BLOCK / K;  // Of one scale, and its zero point if it has one.
constexpr int SCALE_PITCH = SCALE_BYTES % 32 ? SCALE_BYTES : SCALE_BYTES + 16;  // Avoids bank conflicts.
// The steps whose inputs are loaded together.
constexpr int AHEAD = DEPTH == STEPS && STEPS * ROW_TILES * CHUNK_INPUTS <= 64 ? STEPS : 1;
// Allows 128 registers. With fewer, the compiler puts off each load until its use.
constexpr int LEAST_BLOCKS = 512 / THREADS;
constexpr bool HAS_EPILOGUE = HAS_ROW_SCALES || HAS_BIAS;
constexpr int SUM_PITCH = WARP_OUTPUTS + 4;
static_assert(OUTPUTS <= THREADS && DEPTH * STAGE_BYTES <= RING_BYTES && ROWS * SUM_PITCH * 4 <= RING_BYTES);

// These weights enter the MMA 2^32 times too small, so that one multiplication both converts and scales them.
constexpr float GAIN = KIND == NVFP4 || KIND == MXFP4 || KIND == MXFP8 ? 4294967296.0f : 1.0f;
// An INT4 code in the low bits of this (1024 or 128) reads as their sum.
constexpr u32 INT4_BASE = FLOAT16 ? 0x64006400 : 0x43004300;
constexpr u32 TWO_TO_120 = 0x7B807B80, TWO_TO_94 = 0x6E806E80;

struct alignas(16) Chunk {
    u32 words[4];
};

// A float's magnitude bits, placed across the lower border of bfloat16's exponent, read as its value times a power of
// two: 2^-120 for e4m3 and 2^-126 for e2m1. Four-bit codes are in the order that `regroup_codes` leaves.
__device__ inline void widen(const Chunk chunk, const u8* scale, bool exists, u32 (&pairs)[CHUNK_INPUTS / 2]) {
    u32 factors[2] = {TWO_TO_120}, offset = INT4_BASE + 0x00080008;
    if constexpr (KIND == MXFP8) factors[0] = (min(*scale, 166) + 88) * 0x00800080;
    if constexpr (KIND == INT4) {
        const u32 both = BLOCK_BYTES == 4 ? *(const u32*)scale : *(const u16*)scale;
        factors[0] = exists ? (both & 0xFFFF) * 0x00010001 : 0;  // A cleared code is not a weight of zero.
        if (BLOCK_BYTES == 4) offset = plus<FLOAT16>(offset, (both >> 16) * 0x00010001);
    }
    if constexpr (KIND == MXFP4) factors[0] = factors[1] = (min(*scale, 160) + 94) * 0x00800080;
    if constexpr (KIND == NVFP4) {
        u32 both = *(const u16*)scale;
        factors[0] = times(times((both & 0x007F) * 0x00100010, TWO_TO_120), TWO_TO_94);
        factors[1] = times(times((both >> 8 & 0x007F) * 0x00100010, TWO_TO_120), TWO_TO_94);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 word = chunk.words[i];
        if constexpr (KIND == PLAIN) pairs[i] = word;
        if constexpr (EIGHT_BIT) {
            pairs[2 * i] = times(spread<0>(word) << 4 & 0x87F087F0, factors[0]);
            pairs[2 * i + 1] = times(spread<2>(word) << 4 & 0x87F087F0, factors[0]);
        }
        if constexpr (KIND == INT4) {
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const u32 codes = masked_or(word >> 4 * n, 0x000F000F, INT4_BASE);
                pairs[4 * n + i] = times<FLOAT16>(plus<FLOAT16>(codes, offset | 0x80008000), factors[0]);
            }
        } else if constexpr (FOUR_BIT) {
#pragma unroll
            for (int n = 0; n < 4; n++) {
                u32 codes = word >> n / 2 * 8 & 0x000F000F << n % 2 * 4;
                pairs[4 * n + i] = times(codes * (0x1040 >> n % 2 * 4) & 0x81C081C0, factors[n / 2]);
            }
        }
    }
}

__device__ inline float activate(float gate, float up) {
    gate = fminf(gate, LIMIT);
    return __fdividef(gate, 1 + __expf(-ALPHA * gate)) * (fminf(fmaxf(up, -LIMIT), LIMIT) + UP_OFFSET);
}

// LINEAR: blockIdx.y counts tiles of `tokens`. For experts it counts the `tiles` of sort.py: GATE_UP goes from
// token rows to rows sorted by expert, and DOWN from those to rows in pair order. Unless SORTED, each pair is a tile.
// In a batched GEMM, a token has BATCH rows of inputs: one for each equal part of the outputs.
extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) skinny_gemm(
    const u16* x, const u8* values, const u8* scales, const float* row_scales, const u16* bias, void* out,
    const int* members, const int4* tiles, const int* tile_count, const short* ids, int first, int tokens
) {
    u8* const rings = shared_memory();
    float2* const epilogue = (float2*)(rings + GROUPS * SPLITS * RING_BYTES);  // Each output's scale and bias.
    u8* const kept_scales = (u8*)(epilogue + OUTPUTS);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = warp / SPLITS, quad = lane / 4;
    const int first_output = blockIdx.x * OUTPUTS, own_output = first_output + group * WARP_OUTPUTS;
    const int first_step = warp % SPLITS * STEPS;

    // GATE_UP calls pdl_wait before pdl_trigger, so DOWN may read the tiles, and fetch its weights, before it waits.
    if (ROLE == GATE_UP) pdl_wait();
    pdl_trigger();
    int matrix = 0, start = blockIdx.y * ROWS, end = tokens;
    if (ROLE != LINEAR) {
        const int pair = blockIdx.y;
        const int4 tile = SORTED ? tiles[pair] : int4{ids[pair] - first, pair, pair + 1};
        if (SORTED ? pair >= *tile_count : u32(tile.x) >= LOCAL) {
            if (ROLE == DOWN && blockIdx.y == 0) pdl_wait();  // The next kernel's wait must cover the last one.
            return;
        }
        matrix = tile.x, start = tile.y, end = tile.z;
    }
    const int count = ROLE == LINEAR || SORTED ? min(end - start, ROWS) : 1;
    auto pair_in = [&](int row) { return SORTED ? members[row] : row; };

    if constexpr (SCALE_BYTES > 0) {
        const u8* source = scales + ((long long)matrix * N + first_output) * SCALE_BYTES;
#pragma unroll 1
        for (int at = threadIdx.x * 16; at < OUTPUTS * SCALE_BYTES; at += THREADS * 16) {
            const bool exists = N % OUTPUTS == 0 || at < (N - first_output) * SCALE_BYTES;
            const int padding = at / SCALE_BYTES * (SCALE_PITCH - SCALE_BYTES);
            copy_or_clear(kept_scales + at + padding, source + exists * at, exists);
        }
    }
    // Odd rows have their halves swapped in the ring, so that two rows can be read at once.
    u8* const ring = rings + warp * RING_BYTES;
    const u8* const weights = values + ((long long)matrix * N + own_output + lane / 8) * ROW_BYTES + lane % 8 * 16;
    auto fetch = [&](int step) {
        const int line = (first_step + step) * LINE;
#pragma unroll
        for (int row = 0; row < WARP_OUTPUTS; row += 4) {
            const bool exists = (N % OUTPUTS == 0 || own_output + row + lane / 8 < N) &&
                                (!RAGGED || line + lane % 8 * 16 < ROW_BYTES);
            u8* target = ring + step % DEPTH * STAGE_BYTES + row * LINE + (lane ^ lane / 2 & 4) * 16;
            copy_or_clear(target, exists ? weights + row * ROW_BYTES + line : values, exists);
        }
    };
#pragma unroll
    for (int step = 0; step < DEPTH; step++) {
        fetch(step);
        end_copies();
    }
    const int scale_row = min(own_output, N - 1) / (ROLE == GATE_UP ? 256 : 128);
    const float* const block_scales = (const float*)scales + K / 128 *
        (matrix * ((N + 127) / 128) + (ROLE == GATE_UP ? 2 * scale_row + quad % 2 : scale_row));
    if (KIND == FP8) prefetch(block_scales + min(first_step, K / 128 - 1));

    // Absent rows repeat the last one. Their sums are never read.
    const Chunk* inputs[ROW_TILES];
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
        const int row = start + min(8 * tile + quad, count - 1);
        const int source = ROLE == GATE_UP ? pair_in(row) / TOP_K : row;
        const int part = BATCH > 1 ? first_output / (N / BATCH) : 0;
        inputs[tile] = (const Chunk*)(x + (long long)(source * BATCH + part) * K);
    }
    // Past the end of a row the weights are zeros, so any finite inputs will do.
    auto chunk_at = [&](int half_step) {
        const int chunk = first_step * 8 + half_step * 4 + lane % 4;
        return RAGGED ? min(chunk, ROW_CHUNKS - 1) : chunk;
    };
    Chunk own[2 * AHEAD][ROW_TILES][CHUNK_INPUTS / 8];
    auto load_inputs = [&](int step) {
#pragma unroll
        for (int half = 0; half < 2 * AHEAD; half++)
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
#pragma unroll
                for (int i = 0; i < CHUNK_INPUTS / 8; i++)
                    own[half][tile][i] = inputs[tile][chunk_at(2 * step + half) * (CHUNK_INPUTS / 8) + i];
    };
    if (ROLE == GATE_UP) load_inputs(0);
    // These come from memory too, so they load beside the weights and not after the sums.
    if (HAS_EPILOGUE && threadIdx.x < OUTPUTS) {
        const int at = matrix * N + min(first_output + int(threadIdx.x), N - 1);
        epilogue[threadIdx.x] =
            make_float2(HAS_ROW_SCALES ? row_scales[at] : 1, HAS_BIAS ? widened<FLOAT16>(bias[at]) : 0);
    }
    await_copies<DEPTH == STEPS ? 0 : DEPTH - 1>();
    __syncthreads();
    if (ROLE != GATE_UP) {
        pdl_wait();
        load_inputs(0);
    }

    float totals[OUTPUT_TILES][ROW_TILES][4] = {};
#pragma unroll(DEPTH == STEPS ? STEPS : 1)
    for (int step = 0; step < STEPS; step++) {
        Chunk loaded[2][2 * OUTPUT_TILES];
        const Chunk* stage = (const Chunk*)(ring + step % DEPTH * STAGE_BYTES + quad * LINE) + lane % 4;
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int i = 0; i < 2 * OUTPUT_TILES; i++) loaded[half][i] = stage[i * 64 + (half ^ quad % 2) * 4];
        const float factor = KIND == FP8 ? block_scales[min(first_step + step, K / 128 - 1)] : 0;
        if (DEPTH < STEPS) {
            __syncwarp();
            if (step + DEPTH < STEPS) fetch(step + DEPTH);
            end_copies();
        }
        float unscaled[OUTPUT_TILES][ROW_TILES][4] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int o = 0; o < OUTPUT_TILES; o++) {
                const u8* scale = kept_scales + (group * WARP_OUTPUTS + 16 * o + quad) * SCALE_PITCH +
                                  u32(chunk_at(2 * step + half)) * CHUNK_INPUTS / BLOCK * BLOCK_BYTES;
                const bool exists = !RAGGED || first_step * 8 + (2 * step + half) * 4 + lane % 4 < ROW_CHUNKS;
                u32 upper[CHUNK_INPUTS / 2], lower[CHUNK_INPUTS / 2];
                widen(loaded[half][2 * o], scale, exists, upper);
                widen(loaded[half][2 * o + 1], scale + 8 * SCALE_PITCH, exists, lower);
#pragma unroll
                for (int i = 0; i < CHUNK_INPUTS / 2; i += 2)
#pragma unroll
                    for (int tile = 0; tile < ROW_TILES; tile++) {
                        const u32* pairs = own[step % AHEAD * 2 + half][tile][i / 4].words + i % 4;
                        multiply_add<FLOAT16>((KIND == FP8 ? unscaled : totals)[o][tile], upper + i, lower + i, pairs);
                    }
            }
        }
        if constexpr (KIND == FP8) {
#pragma unroll
            for (int i = 0; i < OUTPUT_TILES * ROW_TILES * 4; i++)
                (&totals[0][0][0])[i] += (&unscaled[0][0][0])[i] * factor;
        }
        if (AHEAD == 1 && step + 1 < STEPS) load_inputs(step + 1);
        if (DEPTH < STEPS) {
            await_copies<DEPTH - 1>();
            __syncwarp();
        }
    }

    // The ring buffers now hold the partial sums, and each thread finishes two outputs of a row.
    __syncwarp();
#pragma unroll
    for (int o = 0; o < OUTPUT_TILES; o++)
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int row = 8 * tile + lane % 4 * 2 + i % 2, column = 16 * o + i / 2 * 8 + quad;
                ((float*)ring)[row * SUM_PITCH + column] = totals[o][tile][i];
            }
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < count * (OUTPUTS / 2); item += THREADS) {
        const int row = item / (OUTPUTS / 2), column = item % (OUTPUTS / 2) * 2, output = first_output + column;
        if (N % OUTPUTS && output >= N) continue;
        const long long target = ROLE == DOWN ? pair_in(start + row) : start + row;
        const float* sums = (const float*)(rings + column / WARP_OUTPUTS * SPLITS * RING_BYTES);
        sums += row * SUM_PITCH + column % WARP_OUTPUTS;
        float both[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
#pragma unroll
            for (int split = 0; split < SPLITS; split++) both[i] += sums[split * RING_BYTES / 4 + i];
            both[i] *= GAIN;
            if (HAS_EPILOGUE) both[i] = both[i] * epilogue[column + i].x + epilogue[column + i].y;
        }
        const long long place = (target * N + output) / 2;
        if (ROLE == GATE_UP) ((u16*)out)[place] = rounded<FLOAT16>(activate(both[0], both[1]), 0);
        else if (WIDE_OUT) ((float2*)out)[place] = make_float2(both[0], both[1]);
        else ((u32*)out)[place] = rounded<FLOAT16>(both[0], both[1]);
    }
}
