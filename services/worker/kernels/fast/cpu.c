// What a decode step spends its time on: products of a few rows with large weights, and attention.
// Compiled with BITS of 32 (float32) or 16 (bfloat16). Sums and results are float32.
#include <math.h>
#include <stdint.h>

// TILE weight rows meet up to ROWS input rows, and all those sums fit in the registers.
#ifdef __AVX512F__
enum { LANES = 16, TILE = 4, ROWS = 5 };
#elif defined(__AVX__)
enum { LANES = 8, TILE = 4, ROWS = 2 };
#else
enum { LANES = 4, TILE = 4, ROWS = 4 };
#endif
enum { TILES_PER_TURN = 16 };

#define INLINE static inline __attribute__((always_inline))
typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

#if BITS == 32
typedef float Value;
INLINE Floats widen(const Value *at) { return *(const Floats *)at; }
#else
typedef uint16_t Value;
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
INLINE Floats widen(const Value *at) {
  Words words;
  for (int lane = 0; lane < LANES; lane++) words[lane] = at[lane];
  return (Floats)(words << 16);
}
#endif

// A product takes STRIDE inputs at a time, of which only the first LANES may be `left`.
#if BITS == 16 && defined(__AVX512BF16__)
#include <immintrin.h>
enum { STRIDE = 2 * LANES };
typedef __m512bh Factors;
INLINE Factors load(const Value *at, int64_t left) {
  return (Factors)_mm512_maskz_loadu_epi32(left < STRIDE ? 0xFF : 0xFFFF, at);
}
INLINE Floats add_product(Floats sum, Factors a, Factors b) { return _mm512_dpbf16_ps(sum, a, b); }
#else
enum { STRIDE = LANES };
typedef Floats Factors;
INLINE Factors load(const Value *at, int64_t left) { return widen(at); }
INLINE Floats add_product(Floats sum, Factors a, Factors b) { return sum + a * b; }
#endif

INLINE float total(Floats lanes) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
  return sum;
}

// `rows` is a constant wherever this is inlined, so the loops over it unroll.
INLINE void tile(const int rows, const Value *x, const Value *weight, float *out, int64_t inputs, int64_t outputs) {
  Floats sums[ROWS][TILE] = {0};
  for (int64_t input = 0; input < inputs; input += STRIDE) {
    Factors weights[TILE];
    for (int column = 0; column < TILE; column++) {
      weights[column] = load(weight + column * inputs + input, inputs - input);
      __builtin_prefetch(weight + TILE * inputs + TILE * input + column * STRIDE, 0, 2);  // The next tile, in order.
    }
    for (int row = 0; row < rows; row++) {
      Factors values = load(x + row * inputs + input, inputs - input);
      for (int column = 0; column < TILE; column++)
        sums[row][column] = add_product(sums[row][column], weights[column], values);
    }
  }
  for (int row = 0; row < rows; row++)
    for (int column = 0; column < TILE; column++) out[row * outputs + column] = total(sums[row][column]);
}

// The rows of `x` from bounds[g] to bounds[g + 1] meet matrix g of `weights`, which is [groups, outputs, inputs].
// `inputs` is a multiple of 16, and `outputs` is at least TILE.
void grouped_product(const Value *x, const Value *weights, float *out, const int64_t *bounds, int64_t groups,
                     int64_t outputs, int64_t inputs, int64_t threads) {
  int64_t used[groups], count = 0, turns = outputs / (TILE * TILES_PER_TURN);
  for (int64_t group = 0; group < groups; group++)
    if (bounds[group] < bounds[group + 1]) used[count++] = group;
  turns += !turns;
#pragma omp parallel for schedule(guided) num_threads(threads) if (count * turns > 4)
  for (int64_t task = 0; task < count * turns; task++) {
    int64_t group = used[task / turns], turn = task % turns, end = bounds[group + 1];
    int64_t stop = turn + 1 == turns ? outputs : (turn + 1) * TILE * TILES_PER_TURN;
    for (int64_t next = turn * TILE * TILES_PER_TURN; next < stop; next += TILE) {
      int64_t first = next + TILE > stop ? stop - TILE : next;  // A partial last tile overlaps the one before.
      const Value *weight = weights + (group * outputs + first) * inputs;
      for (int64_t row = bounds[group]; row < end; row += ROWS) {
#define CASE(rows) \
  if (rows <= ROWS && (end - row < ROWS ? end - row : ROWS) == rows) \
    tile(rows, x + row * inputs, weight, out + row * outputs + first, inputs, outputs);
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
      }
    }
  }
}

// One query token for each sequence. `cache` is [pages, page_tokens, kv_heads, 2, dim], and `dim` a multiple of 16.
void decode_attention(const Value *query, const Value *cache, float *out, const int32_t *page_table,
                      const int32_t *slots, const int32_t *positions, int64_t table_width, int64_t sequences,
                      int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_tokens, int64_t threads, float scale) {
  int64_t members = heads / kv_heads, vectors = dim / LANES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < sequences * kv_heads; task++) {
    int64_t sequence = task / kv_heads, kv_head = task % kv_heads;
    const int32_t *pages = page_table + slots[sequence] * table_width;
    const Value *queries = query + task * members * dim;
    Floats *sums = (Floats *)(out + task * members * dim);
    float best[members], mass[members];
    for (int64_t member = 0; member < members; member++) best[member] = -INFINITY, mass[member] = 0;
    for (int64_t vector = 0; vector < members * vectors; vector++) sums[vector] = (Floats){0};
    for (int64_t position = 0; position <= positions[sequence]; position++) {
      int64_t row = pages[position / page_tokens] * page_tokens + position % page_tokens;
      const Value *key = cache + (row * kv_heads + kv_head) * 2 * dim, *value = key + dim;
      for (int64_t member = 0; member < members; member++) {
        Floats products = {0}, *sum = sums + member * vectors;
        for (int64_t at = 0; at < dim; at += STRIDE)
          products = add_product(products, load(queries + member * dim + at, dim - at), load(key + at, dim - at));
        // Weights are relative to the best score so far, so a better one fades all before it.
        float score = scale * total(products), fade = 1, weight = 1;
        if (score > best[member]) fade = expf(best[member] - score), best[member] = score;
        else weight = expf(score - best[member]);
        mass[member] = mass[member] * fade + weight;
        for (int64_t vector = 0; vector < vectors; vector++)
          sum[vector] = sum[vector] * fade + weight * widen(value + vector * LANES);
      }
    }
    for (int64_t vector = 0; vector < members * vectors; vector++) sums[vector] /= mass[vector / vectors];
  }
}
