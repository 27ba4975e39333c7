/* A softmax over contiguous float32 rows, as a C programmer would write it. */
#include <math.h>
#include <stddef.h>

void softmax(const float *x, float *y, size_t row_count, size_t length) {
    for (size_t row = 0; row < row_count; row++, x += length, y += length) {
        float row_max = -INFINITY, total = 0;
        for (size_t i = 0; i < length; i++) row_max = fmaxf(row_max, x[i]);
        for (size_t i = 0; i < length; i++) total += y[i] = expf(x[i] - row_max);
        for (size_t i = 0; i < length; i++) y[i] /= total;
    }
}
