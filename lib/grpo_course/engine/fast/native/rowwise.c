// The operations between the products, each in one sweep over its rows. rowwise.py says what they compute.
#include "rowwise.h"

#define EACH_ROW _Pragma("omp parallel for if (rows * width > 8192)") for (long row = 0; row < rows; row++)

int normed(const float *x, const float *weight, double epsilon, long rows, long width, float *y) {
    EACH_ROW norm_row(y + row * width, x + row * width, inverse_rms(x + row * width, width, epsilon), weight, width);
    return 0;
}

int norm_backward(const float *x, const float *weight, double epsilon, long rows, long width, float *dy,
                  const float *d_residual) {
    EACH_ROW {
        long at = row * width;
        float r = inverse_rms(x + at, width, epsilon);
        vec products = {0};
        EACH_VECTOR products += (VEC(dy + at + i) *= VEC(weight + i)) * VEC(x + at + i);
        float along = total(products) * r * r / width;
        EACH_VECTOR VEC(dy + at + i) = r * (VEC(dy + at + i) - along * VEC(x + at + i)) + VEC(d_residual + at + i);
    }
    return 0;
}

int gated(const float *gate_and_up, long rows, long width, float *y) {
    EACH_ROW gate_row(y + row * width, gate_and_up + 2 * row * width, gate_and_up + (2 * row + 1) * width, width);
    return 0;
}

int gated_backward(const float *gate_and_up, long rows, long width, const float *dy, float *d_both) {
    EACH_ROW {
        long at = 2 * row * width;
        EACH_VECTOR {
            vec gate = VEC(gate_and_up + at + i), up = VEC(gate_and_up + at + width + i), open = sigmoid(gate);
            vec d = VEC(dy + row * width + i) * open;
            VEC(d_both + at + i) = d * up * (1 + gate * (1 - open));
            VEC(d_both + at + width + i) = d * gate;
        }
    }
    return 0;
}
