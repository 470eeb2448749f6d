// The ops of a decode step. Compiled with BITS of 32 (float32) or 16 (bfloat16), and sums are float32 in both.
// A token's results never depend on which others come with it.
#include <math.h>
#include <stdint.h>
#include <string.h>

// A micro-kernel multiplies TILE weight rows by up to ROWS input rows, and all its sums fit in registers.
#ifdef __AVX512F__
enum { LANES = 16, TILE = 4, ROWS = 5 };
#elif defined(__AVX__)
enum { LANES = 8, TILE = 4, ROWS = 2 };
#else
enum { LANES = 4, TILE = 4, ROWS = 4 };
#endif
enum { TILES_PER_TURN = 16, TILES_AHEAD = 2, POSITIONS_AHEAD = 6 };
enum { MIN_PARALLEL_WORK = 1 << 17 };  // With fewer values, waking a thread takes longer than reading them.

#define INLINE static inline __attribute__((always_inline))
typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4)));
typedef union {
  float real;
  uint32_t bits;
} Number;

#if BITS == 32
typedef float Value;
INLINE float to_float(Value x) { return x; }
INLINE Value to_value(float x) { return x; }
INLINE Floats widen(const Value *at) { return *(const Floats *)at; }
#else
typedef uint16_t Value;
INLINE float to_float(Value x) { return (Number){.bits = (uint32_t)x << 16}.real; }
INLINE Value to_value(float x) {
  uint32_t bits = (Number){x}.bits;
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;  // To the nearest, and ties to even.
}
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
INLINE Floats widen(const Value *at) {
  Words words;
  for (int lane = 0; lane < LANES; lane++) words[lane] = at[lane];
  return (Floats)(words << 16);
}
#endif

// A dot product takes STRIDE inputs at a time, of which only the first LANES may be `left`.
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
INLINE Factors load(const Value *at, int64_t left) {
  Floats values = widen(at);
#ifdef __AVX__
  __asm__("" : "+v"(values));  // Into a register. When GCC tunes for Zen, it would load it again for each use.
#endif
  return values;
}
INLINE Floats add_product(Floats sum, Factors a, Factors b) { return sum + a * b; }
#endif

INLINE float total(Floats lanes) {
  union {
    Floats whole;
    float __attribute__((vector_size(16))) quads[LANES / 4];
  } parts = {lanes};
  for (int half = LANES / 8; half; half /= 2)
    for (int quad = 0; quad < half; quad++) parts.quads[quad] += parts.quads[quad + half];
  return (parts.quads[0][0] + parts.quads[0][2]) + (parts.quads[0][1] + parts.quads[0][3]);
}

// Within 2e-7 of expf, and unlike it, a loop over this becomes vector code. It saturates at e to the +-87.
INLINE float exponential(float x) {
  x = x < -87 ? -87 : x, x = x > 87 ? 87 : x;
  Number shifted = {x * 1.44269504f + 0x1.8p23f};  // The power of two lands, rounded, in the lowest bits.
  float power = shifted.real - 0x1.8p23f, rest = x - power * 0.693359375f + power * 2.12194440e-4f, series = 1;
  for (int term = 7; term; term--) series = 1 + series * rest * (1.0f / term);
  return series * (Number){.bits = (shifted.bits + 127) << 23}.real;
}

// `rows` is a constant wherever this is inlined, so the loops unroll. Each load also prefetches `pace` bytes `ahead`.
INLINE void tile(const int rows, const Value *x, const Value *weight, float *out, int64_t inputs, int64_t outputs,
                 const char *ahead, int64_t pace) {
  Floats sums[ROWS][TILE] = {0};
  for (int64_t input = 0; input < inputs; input += STRIDE) {
    Factors weights[TILE];
    for (int column = 0; column < TILE; column++, ahead += pace) {
      weights[column] = load(weight + column * inputs + input, inputs - input);
      __builtin_prefetch(ahead);
    }
    for (int row = 0; row < rows; row++) {
      Factors values = load(x + row * inputs + input, inputs - input);
      for (int column = 0; column < TILE; column++)
        sums[row][column] = add_product(sums[row][column], weights[column], values);
    }
  }
  // If these two stay loops, GCC keeps the sums in memory, and the GEMM takes twice as long.
#pragma GCC unroll 8
  for (int row = 0; row < rows; row++)
#pragma GCC unroll 8
    for (int column = 0; column < TILE; column++) out[row * outputs + column] = total(sums[row][column]);
}

// The rows of `x` from bounds[g] to bounds[g + 1] are multiplied by matrix g of `weights`, which is [groups, outputs, inputs].
// `inputs` is a multiple of 16, and `outputs` is at least TILE.
void grouped_product(const Value *x, const Value *weights, float *out, const int64_t *bounds, int64_t groups,
                     int64_t outputs, int64_t inputs, int64_t threads) {
  int64_t used[groups], count = 0, turns = outputs / (TILE * TILES_PER_TURN);
  for (int64_t group = 0; group < groups; group++)
    if (bounds[group] < bounds[group + 1]) used[count++] = group;
  turns += !turns;
#pragma omp parallel for schedule(guided) num_threads(threads) if (count * outputs * inputs > MIN_PARALLEL_WORK)
  for (int64_t task = 0; task < count * turns; task++) {
    int64_t group = used[task / turns], turn = task % turns, end = bounds[group + 1];
    int64_t stop = turn + 1 == turns ? outputs : (turn + 1) * TILE * TILES_PER_TURN;
    // The passes over one tile share the fetching of a later one, so that memory is never idle.
    int64_t passes = (end - bounds[group] + ROWS - 1) / ROWS, pace = (STRIDE * sizeof(Value) + passes - 1) / passes;
    for (int64_t next = turn * TILE * TILES_PER_TURN; next < stop; next += TILE) {
      int64_t first = next + TILE > stop ? stop - TILE : next;  // A partial last tile overlaps the one before.
      const Value *weight = weights + (group * outputs + first) * inputs;
      const char *ahead = (const char *)(weight + TILES_AHEAD * TILE * inputs);
      for (int64_t row = bounds[group]; row < end; row += ROWS, ahead += pace * TILE * inputs / STRIDE) {
#define CASE(rows) \
  if (rows <= ROWS && (end - row < ROWS ? end - row : ROWS) == rows) \
    tile(rows, x + row * inputs, weight, out + row * outputs + first, inputs, outputs, ahead, pace);
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
      }
    }
  }
}

void linear(const Value *x, const Value *weight, float *out, int64_t tokens, int64_t outputs, int64_t inputs,
            int64_t threads) {
  if (tokens) grouped_product(x, weight, out, (int64_t[]){0, tokens}, 1, outputs, inputs, threads);
}

// For each pair of a token and an expert, `rows` has room for the longer input and `products` for the longer output.
void experts(const Value *x, const int16_t *ids, const float *weights, const Value *gate_up, const Value *down,
             Value *rows, float *products, int64_t *places, float *out, int64_t tokens, int64_t top_k, int64_t first,
             int64_t held, int64_t hidden, int64_t width, int64_t threads, float limit, float alpha,
             float up_offset) {
  int64_t counts[held], bounds[held + 1];
  memset(counts, 0, sizeof counts);
  for (int64_t pair = 0; pair < tokens * top_k; pair++)
    places[pair] = ids[pair] >= first && ids[pair] < first + held ? counts[ids[pair] - first]++ : -1;
  bounds[0] = 0;
  for (int64_t expert = 0; expert < held; expert++) bounds[expert + 1] = bounds[expert] + counts[expert];
  for (int64_t pair = 0; pair < tokens * top_k; pair++) {
    if (places[pair] < 0) continue;
    places[pair] += bounds[ids[pair] - first];
    memcpy(rows + places[pair] * hidden, x + pair / top_k * hidden, hidden * sizeof(Value));
  }
  grouped_product(rows, gate_up, products, bounds, held, 2 * width, hidden, threads);
#pragma omp parallel for num_threads(threads) if (bounds[held] * width > MIN_PARALLEL_WORK)
  for (int64_t at = 0; at < bounds[held] * width; at += LANES)  // Whole vectors, so that all rows round alike.
#pragma omp simd
    for (int64_t lane = at; lane < at + LANES; lane++) {
      float gate = products[2 * lane], up = products[2 * lane + 1];
      gate = gate > limit ? limit : gate, up = up > limit ? limit : up, up = up < -limit ? -limit : up;
      rows[lane] = to_value(gate / (1 + exponential(-alpha * gate)) * (up + up_offset));
    }
  grouped_product(rows, down, products, bounds, held, hidden, width, threads);
  memset(out, 0, tokens * hidden * sizeof(float));
  for (int64_t pair = 0; pair < tokens * top_k; pair++)
    if (places[pair] >= 0) {
      Floats *sum = (Floats *)(out + pair / top_k * hidden), *term = (Floats *)(products + places[pair] * hidden);
      for (int64_t vector = 0; vector < hidden / LANES; vector++) sum[vector] += weights[pair] * term[vector];
    }
}

// `width` is a multiple of 16.
INLINE void rms_norm(const Value *x, const Value *gain, Value *out, int64_t width, float eps, float norm_offset) {
  Floats squares = {0};
  for (int64_t at = 0; at < width; at += LANES) squares += widen(x + at) * widen(x + at);
  float factor = 1 / sqrtf(total(squares) / width + eps);
#pragma omp simd
  for (int64_t at = 0; at < width; at++)
    out[at] = to_value(to_float(x[at]) * factor * (to_float(gain[at]) + norm_offset));
}

void add_norm(const Value *x, Value *residual, const Value *gain, Value *out, int64_t tokens, int64_t width,
              float scale, float eps, float norm_offset) {
  for (int64_t token = 0; token < tokens; token++, x += width, residual += width, out += width) {
#pragma omp simd
    for (int64_t at = 0; at < width; at++) residual[at] = to_value(to_float(residual[at]) + scale * to_float(x[at]));
    rms_norm(residual, gain, out, width, eps, norm_offset);
  }
}

// A token's heads are its queries, each `stride` apart, then its keys, then its values. `norms` may be null.
void rope_store(const Value *qkv, const Value *norms, const float *cos_sin, const int32_t *positions,
                const int32_t *rows, Value *cache, Value *query, int64_t tokens, int64_t heads, int64_t kv_heads,
                int64_t dim, int64_t rotated, int64_t stride, float eps, float norm_offset) {
  for (int64_t token = 0; token < tokens; token++, qkv += (stride * heads + 2 * kv_heads) * dim) {
    const float *cos = cos_sin + positions[token] * rotated, *sin = cos + rotated / 2;
    for (int64_t head = 0; head < heads + kv_heads; head++) {
      int64_t key = head - heads;
      const Value *from = qkv + (key < 0 ? stride * head : stride * heads + key) * dim;
      Value *to = key < 0 ? query + (token * heads + head) * dim : cache + (rows[token] * kv_heads + key) * 2 * dim;
      if (key >= 0) memcpy(to + dim, from + kv_heads * dim, dim * sizeof(Value));
      if (norms) rms_norm(from, norms + (key >= 0) * dim, to, dim, eps, norm_offset);
      else memcpy(to, from, dim * sizeof(Value));
#pragma omp simd
      for (int64_t at = 0; at < rotated / 2; at++) {
        float low = to_float(to[at]), high = to_float(to[rotated / 2 + at]);
        to[at] = to_value(low * cos[at] - high * sin[at]);
        to[rotated / 2 + at] = to_value(high * cos[at] + low * sin[at]);
      }
    }
  }
}

INLINE int64_t row_at(const int32_t *pages, uint32_t position, uint32_t page_tokens) {
  return (int64_t)pages[position / page_tokens] * page_tokens + position % page_tokens;
}

// One query token for each sequence. `cache` is [pages, page_tokens, kv_heads, 2, dim], and `dim` a multiple of 16.
void decode_attention(const Value *query, const Value *cache, float *out, const int32_t *page_table,
                      const int32_t *slots, const int32_t *positions, int64_t table_width, int64_t sequences,
                      int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_tokens, int64_t threads, float scale) {
  int64_t members = heads / kv_heads, vectors = dim / LANES;
  int64_t seen = 0;
  for (int64_t sequence = 0; sequence < sequences; sequence++) seen += positions[sequence] + 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (2 * seen * heads * dim > MIN_PARALLEL_WORK)
  for (int64_t task = 0; task < sequences * kv_heads; task++) {
    int64_t sequence = task / kv_heads, kv_head = task % kv_heads;
    const int32_t *pages = page_table + slots[sequence] * table_width;
    const Value *queries = query + task * members * dim;
    Floats *sums = (Floats *)(out + task * members * dim);
    float best[members], mass[members];
    for (int64_t member = 0; member < members; member++) best[member] = -INFINITY, mass[member] = 0;
    for (int64_t vector = 0; vector < members * vectors; vector++) sums[vector] = (Floats){0};
    for (int64_t position = 0; position <= positions[sequence]; position++) {
      int64_t row = row_at(pages, position, page_tokens);
      const Value *key = cache + (row * kv_heads + kv_head) * 2 * dim, *value = key + dim;
      // A head's rows lie too far apart for the processor to prefetch the next.
      int64_t later = position + POSITIONS_AHEAD < positions[sequence] ? position + POSITIONS_AHEAD : position;
      const Value *ahead = key + (row_at(pages, later, page_tokens) - row) * kv_heads * 2 * dim;
      for (int64_t at = 0; at < 2 * dim; at += 64 / sizeof(Value)) __builtin_prefetch(ahead + at);
      for (int64_t member = 0; member < members; member++) {
        Floats products = {0}, *sum = sums + member * vectors;
        for (int64_t at = 0; at < dim; at += STRIDE)
          products = add_product(products, load(queries + member * dim + at, dim - at), load(key + at, dim - at));
        // Online softmax: a new maximum rescales all earlier weights.
        float score = scale * total(products), rescale = 1, weight = 1;
        if (score > best[member]) rescale = expf(best[member] - score), best[member] = score;
        else weight = expf(score - best[member]);
        mass[member] = mass[member] * rescale + weight;
        for (int64_t vector = 0; vector < vectors; vector++)
          sum[vector] = sum[vector] * rescale + weight * widen(value + vector * LANES);
      }
    }
    for (int64_t vector = 0; vector < members * vectors; vector++) sums[vector] /= mass[vector / vectors];
  }
}

INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * MIX_FIRST;
  x = (x ^ x >> 15) * MIX_SECOND;
  return x ^ x >> 16;
}

// Samples as ops/sampling.py does, among the tokens whose logit is at most `cutoff` below `top`.
int64_t draw(const float *scores, int64_t vocabulary, int64_t position, int64_t key_low, int64_t key_high, float top,
             float cutoff, float temperature) {
  uint32_t inner = mix(key_low + position * GOLDEN_RATIO), outer = mix(inner ^ key_high);
  int64_t winner = 0;
  float best = -INFINITY;
  for (int64_t token = 0; token < vocabulary; token++) {
    uint32_t bits = mix(mix(token * GOLDEN_RATIO + inner) ^ outer);
    float gap = top - scores[token], handicap = gap / temperature;
    // The noise is below -log(uniform), which the leading zeros bound. So few tokens need the logarithms.
    if ((__builtin_clz(bits | 1) + 2) * 0.7f - handicap < best || gap > cutoff) continue;
    float value = -logf(-log1pf(-fminf(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f))) - handicap;
    if (value > best) best = value, winner = token;
  }
  return winner;
}
