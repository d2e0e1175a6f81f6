/* The loops that vector instructions speed up. _compiled.c includes this once for each instruction
 * set, with LEVEL(name) and TARGET defined.
 *
 * No loop carries a value from one element to the next, and none is compiled with fused or
 * reordered arithmetic. So the width of the vectors changes no bit of any result.
 */

#define FLOAT_LOOPS(T)                                                                           \
    TARGET static void LEVEL(add_##T)(const void *values, const double *restrict origin,         \
                                      double *restrict sums, double *restrict squares,           \
                                      npy_intp n)                                                \
    {                                                                                            \
        const T *restrict x = values;                                                            \
        for (npy_intp i = 0; i < n; i++) {                                                       \
            double gap = x[i] - origin[i];                                                       \
            sums[i] += gap;                                                                      \
            squares[i] += gap * gap;                                                             \
        }                                                                                        \
    }                                                                                            \
                                                                                                 \
    TARGET static void LEVEL(scale_##T)(const void *values, const double *restrict origin,       \
                                        const double *restrict factor, float limit,              \
                                        float *restrict out, npy_intp n)                         \
    {                                                                                            \
        const T *restrict x = values;                                                            \
        for (npy_intp i = 0; i < n; i++) {                                                       \
            float y = (float)((x[i] - origin[i]) * factor[i]);                                   \
            y = limit < y ? limit : y; /* in this order NaN stays NaN */                         \
            out[i] = -limit > y ? -limit : y;                                                    \
        }                                                                                        \
    }                                                                                            \
                                                                                                 \
    TARGET static int LEVEL(below_##T)(const void *values, double bound, npy_intp n)             \
    {                                                                                            \
        const T *restrict x = values;                                                            \
        npy_int64 outside = 0;                                                                   \
        for (npy_intp i = 0; i < n; i++)                                                         \
            outside |= fabs(x[i]) < bound ? 0 : -1;                                              \
        return !outside;                                                                         \
    }

FLOAT_LOOPS(float)
FLOAT_LOOPS(double)
#undef FLOAT_LOOPS

TARGET static void LEVEL(factors)(const double *restrict squares, double weight,
                                  double *restrict out, npy_intp n)
{
    for (npy_intp i = 0; i < n; i++)
        out[i] = 1 / (sqrt(squares[i] * weight) + EPSILON);
}

/* The four frames of a pixel are one little-endian word, with the oldest in its low byte. */
TARGET static void LEVEL(push_bytes)(npy_uint32 *restrict frames, const npy_uint8 *restrict values,
                                     npy_uint32 *restrict out, npy_intp n)
{
    for (npy_intp i = 0; i < n; i++)
        out[i] = frames[i] = frames[i] >> 8 | (npy_uint32)values[i] << 24;
}

static const Loops LEVEL(loops) = {
    .add = {LEVEL(add_float), LEVEL(add_double)},
    .scale = {LEVEL(scale_float), LEVEL(scale_double)},
    .below = {LEVEL(below_float), LEVEL(below_double)},
    .factors = LEVEL(factors),
    .push_bytes = LEVEL(push_bytes),
};

#undef LEVEL
#undef TARGET
