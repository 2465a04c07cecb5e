// A norm and a gate, for one row or part of one. Widths are whole vectors.
#pragma once
#include "tiles.h"

#define EACH_VECTOR for (long i = 0; i < width; i += LANES)

INLINE float total(vec v) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

INLINE float inverse_rms(const float *x, long width, double epsilon) {
    vec squares = {0};
    EACH_VECTOR squares += VEC(x + i) * VEC(x + i);
    return 1 / sqrt((double)total(squares) / width + epsilon);
}

INLINE vec sigmoid(vec x) {
    vec small = exponential(either(x < 0, x, -x));
    return either(x < 0, small, (vec){0} + 1) / (1 + small);
}

INLINE void norm_row(float *y, const float *x, float r, const float *weight, long width) {
    EACH_VECTOR VEC(y + i) = VEC(x + i) * r * VEC(weight + i);
}

INLINE void gate_row(float *y, const float *gate, const float *up, long width) {
    EACH_VECTOR VEC(y + i) = VEC(gate + i) * sigmoid(VEC(gate + i)) * VEC(up + i);
}
