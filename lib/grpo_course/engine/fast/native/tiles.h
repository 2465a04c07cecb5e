// What the kernels share: a matrix product held in registers, a transposition, and exp.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A tile is HIGH rows by WIDE vectors of LANES numbers: as many sums as the processor has registers for.
#if defined(__AVX512F__)
#define LANES 16
#define HIGH 8
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define HIGH 4
#else
#error "The kernels need AVX2."
#endif
#define WIDE 3

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define VEC(address) (*(unaligned *)(address))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

// Element (i, k) is at[i * down + k * across]. In the result and the right factor of a product, an element is
// a whole vector.
typedef struct {
    float *at;
    long down, across;
} Matrix;

// Memory that will be wanted soon. A product asks for `step` more bytes of it at each step of its sums.
typedef struct {
    const char *at;
    long step;
} Ahead;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long whole, long part) { return (whole + part - 1) / part; }
INLINE float *floats(long count) { return aligned_alloc(64, 64 * parts(count + 1, 16)); }
INLINE vec either(ints which, vec yes, vec no) { return (vec)((which & (ints)yes) | (~which & (ints)no)); }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// With `narrow`, each 32 bits hold two bf16 numbers, and both are multiplied.
INLINE vec multiply_add(bool narrow, vec sum, const float *a, vec b) {
#ifdef __AVX512BF16__
    if (narrow) return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)_mm512_set1_ps(*a));
#endif
    return sum + *a * b;
}

INLINE Matrix corner(Matrix m, long i, long k) { return (Matrix){m.at + i * m.down + k * m.across, m.down, m.across}; }

INLINE void tile(int vectors, bool narrow, bool add, Matrix c, Matrix a, Matrix b, long rows, long depth, Ahead ahead) {
    const float *row[HIGH];
    vec sums[HIGH][WIDE];
    UNROLLED for (int i = 0; i < HIGH; i++) {
        row[i] = corner(a, least(i, rows - 1), 0).at;
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (vec){0};
    }
#pragma GCC unroll 2
    for (long k = 0; k != depth * a.across; k += a.across, b.at += b.down, ahead.at += ahead.step) {
        if (ahead.step) __builtin_prefetch(ahead.at, 0, 2);
        UNROLLED for (int i = 0; i < HIGH; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[i][v] = multiply_add(narrow, sums[i][v], row[i] + k, VEC(corner(b, 0, v).at));
    }
    UNROLLED for (int i = 0; i < HIGH; i++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (i < rows && add) sums[i][v] += VEC(corner(c, i, v).at);
            if (i < rows) VEC(corner(c, i, v).at) = sums[i][v];
        }
}

// c = a b, or with `add` c += a b. a is (rows, depth), and b is (depth, vectors).
INLINE void multiply(bool narrow, bool add, Matrix c, Matrix a, Matrix b, long rows, long vectors, long depth,
                     Ahead ahead) {
    for (long v = 0, wide; v < vectors; v += wide) {
        wide = vectors - v == WIDE + 1 ? 2 : least(WIDE, vectors - v);  // a tile of one vector is slow
        for (long i = 0; i < rows; i += HIGH, ahead.at += ahead.step * depth) {
            Matrix sums = corner(c, i, v), left = corner(a, i, 0), right = corner(b, 0, v);
            if (wide == 1) tile(1, narrow, add, sums, left, right, rows - i, depth, ahead);
            else if (wide == 2) tile(2, narrow, add, sums, left, right, rows - i, depth, ahead);
            else tile(WIDE, narrow, add, sums, left, right, rows - i, depth, ahead);
        }
    }
}

static inline void times(bool add, Matrix c, Matrix a, Matrix b, long rows, long vectors, long depth) {
    multiply(false, add, c, a, b, rows, vectors, depth, (Ahead){0});
}

// Interleaving a square's upper and lower halves, log2(LANES) times over, transposes it.
INLINE void transpose_square(vec square[LANES]) {
    ints lanes = lane_numbers(), low = lanes / 2 + (lanes & 1) * LANES, high = low + LANES / 2;
    UNROLLED for (int span = 1; span < LANES; span *= 2) {
        vec mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = __builtin_shuffle(square[i], square[i + LANES / 2], low);
            mixed[2 * i + 1] = __builtin_shuffle(square[i], square[i + LANES / 2], high);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

// From up to LANES rows to a vector for each column. The spare lanes repeat the last row.
static inline void to_lanes(float *to, long to_down, const float *from, long from_down, long rows, long columns) {
    long column = 0;
    for (; column + LANES <= columns; column += LANES) {
        vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = VEC(from + least(i, rows - 1) * from_down + column);
        transpose_square(square);
        UNROLLED for (int i = 0; i < LANES; i++) VEC(to + (column + i) * to_down) = square[i];
    }
    for (; column < columns; column++)
        for (int i = 0; i < LANES; i++) to[column * to_down + i] = from[least(i, rows - 1) * from_down + column];
}

// And back.
static inline void from_lanes(float *to, long to_down, const float *from, long from_down, long rows, long columns) {
    long column = 0;
    for (; column + LANES <= columns; column += LANES) {
        vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = VEC(from + (column + i) * from_down);
        transpose_square(square);
        UNROLLED for (int i = 0; i < LANES; i++)
            if (i < rows) VEC(to + i * to_down + column) = square[i];
    }
    for (; column < columns; column++)
        for (int i = 0; i < rows; i++) to[i * to_down + column] = from[column * from_down + i];
}

// For x <= 0: 2^n e^r, with n whole and r small enough for Taylor's series. It is 0 below -80, and keeps a NaN.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;  // adding this leaves a whole number in the lowest bits
    vec shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // log(2), in two parts
    vec series = (vec){0} + 1.0f / 5040;
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return either(x < -80, (vec){0}, series * (vec)((((ints)shifted + 127) & 255) << 23));
}
