// Products of a few rows with large weights, where the time goes into reading the weights.
// Compiled with WEIGHT_BITS of 32 (float32) or 16 (bfloat16). Sums are float32.
#include <stdint.h>
#include <string.h>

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

#if WEIGHT_BITS == 32
typedef float Weight;
INLINE Floats widen(const Weight *at) { return *(const Floats *)at; }
#else
typedef uint16_t Weight;
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
INLINE Floats widen(const Weight *at) {
  Words words;
  for (int lane = 0; lane < LANES; lane++) words[lane] = at[lane];
  return (Floats)(words << 16);
}
#endif

INLINE float total(Floats lanes) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
  return sum;
}

// `rows` is a constant wherever this is inlined, so the loops over it unroll.
INLINE void tile(const int rows, const float *x, const Weight *weight, float *out, int64_t inputs, int64_t outputs) {
  Floats sums[ROWS][TILE] = {0};
  for (int64_t input = 0; input < inputs; input += LANES) {
    Floats weights[TILE];
    for (int column = 0; column < TILE; column++) {
      weights[column] = widen(weight + column * inputs + input);
      __builtin_prefetch(weight + TILE * inputs + TILE * input + column * LANES, 0, 2);  // The next tile, in order.
    }
    for (int row = 0; row < rows; row++)
      for (int column = 0; column < TILE; column++)
        sums[row][column] += weights[column] * *(const Floats *)(x + row * inputs + input);
  }
  for (int row = 0; row < rows; row++)
    for (int column = 0; column < TILE; column++) out[row * outputs + column] = total(sums[row][column]);
}

// The rows of `x` from bounds[g] to bounds[g + 1] meet matrix g of `weights`, which is [groups, outputs, inputs].
// `inputs` is a multiple of 16, and `outputs` is at least TILE.
void grouped_product(const float *x, const Weight *weights, float *out, const int64_t *bounds, int64_t groups,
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
      const Weight *weight = weights + (group * outputs + first) * inputs;
      for (int64_t row = bounds[group]; row < end; row += ROWS) {
#define CASE(rows) \
  if (rows <= ROWS && (end - row < ROWS ? end - row : ROWS) == rows) \
    tile(rows, x + row * inputs, weight, out + row * outputs + first, inputs, outputs);
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
      }
    }
  }
}
