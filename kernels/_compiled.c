/* The kernels of generic.py, for NumPy memory.
 *
 * Each function first checks the type, dtype, shape and strides of every argument. Whatever it
 * does not cover, a mistake included, it hands to the generic function of the same name. So the
 * meaning of the arguments, and every error, is defined there.
 */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <math.h>
#include <numpy/arrayobject.h>
#include <string.h>

#define EPSILON 1e-6
#define TOO_LARGE 1e140
#define ANY (-1) /* a length that is not prescribed */

/* ---- Instruction sets ---- */

typedef struct { /* each pair is for float and for double */
    void (*add[2])(const void *, const double *, double *, double *, npy_intp);
    void (*scale[2])(const void *, const double *, const double *, float, float *, npy_intp);
    int (*below[2])(const void *, double, npy_intp);
    void (*factors)(const double *, double, double *, npy_intp);
    void (*push_bytes)(npy_uint32 *, const npy_uint8 *, npy_uint32 *, npy_intp);
} Loops;

#define LEVEL(name) name##_baseline
#define TARGET
#include "loops.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define WITH_AVX2
#define LEVEL(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
#include "loops.h"
#endif

static const Loops *loops = &loops_baseline;

static PyObject *levels(PyObject *module, PyObject *unused)
{
#ifdef WITH_AVX2
    if (__builtin_cpu_supports("avx2"))
        return Py_BuildValue("(ss)", "baseline", "avx2");
#endif
    return Py_BuildValue("(s)", "baseline");
}

static PyObject *level(PyObject *module, PyObject *unused)
{
    return PyUnicode_FromString(loops == &loops_baseline ? "baseline" : "avx2");
}

static PyObject *use_level(PyObject *module, PyObject *name)
{
    if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "baseline")) {
        loops = &loops_baseline;
        Py_RETURN_NONE;
    }
#ifdef WITH_AVX2
    if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "avx2") &&
        __builtin_cpu_supports("avx2")) {
        loops = &loops_avx2;
        Py_RETURN_NONE;
    }
#endif
    return PyErr_Format(PyExc_ValueError, "this processor has no instruction set %R", name);
}

/* ---- Reading arguments ---- */

#define KERNEL(name) static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t n)
#define GENERIC call_generic(__func__, args, n)
#define ARRAY(object) ((PyArrayObject *)(object))
#define DATA(object) PyArray_DATA(ARRAY(object))
#define DIM(object, axis) PyArray_DIM(ARRAY(object), axis)
#define TYPE(object) PyArray_TYPE(ARRAY(object))

static PyObject *generic_module;

static PyObject *call_generic(const char *name, PyObject *const *args, Py_ssize_t n)
{
    PyObject *function = PyObject_GetAttrString(generic_module, name);
    PyObject *result = function ? PyObject_Vectorcall(function, args, n, NULL) : NULL;
    Py_XDECREF(function);
    return result;
}

/* An ndarray itself (a subclass may be masked), aligned and in the machine's byte order. */
static int is_array(PyObject *object)
{
    return PyArray_CheckExact(object) && PyArray_ISBEHAVED_RO(ARRAY(object));
}

static int is_dense(PyObject *object, int type, int rank)
{
    return is_array(object) && TYPE(object) == type && PyArray_NDIM(ARRAY(object)) == rank &&
           PyArray_IS_C_CONTIGUOUS(ARRAY(object));
}

static int is_vector(PyObject *object, int type, npy_intp length)
{
    return is_dense(object, type, 1) && (length == ANY || DIM(object, 0) == length);
}

static int are_flags(PyObject *const *objects, Py_ssize_t count, npy_intp length)
{
    for (Py_ssize_t i = 0; i < count; i++)
        if (!is_vector(objects[i], NPY_BOOL, length))
            return 0;
    return 1;
}

static int is_reward(PyObject *object, npy_intp length)
{
    return is_vector(object, NPY_FLOAT, length) || is_vector(object, NPY_DOUBLE, length);
}

static double float_at(PyObject *array, npy_intp i)
{
    return TYPE(array) == NPY_FLOAT ? ((float *)DATA(array))[i] : ((double *)DATA(array))[i];
}

static int read_number(PyObject *object, double *number)
{
    if (!PyFloat_Check(object))
        return 0;
    *number = PyFloat_AS_DOUBLE(object);
    return 1;
}

static int read_count(PyObject *object, npy_intp *count)
{
    int overflow;
    long long value = PyLong_Check(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
    *count = (npy_intp)value;
    return value >= 0 && value < NPY_MAX_INTP / 2;
}

static PyObject *new_vector(npy_intp length, int type)
{
    return PyArray_SimpleNew(1, &length, type);
}

/* Pack new references into a tuple, or a named one. If one is NULL, release them all. */
static PyObject *pack(PyTypeObject *type, Py_ssize_t count, PyObject **items)
{
    int whole = 1;
    for (Py_ssize_t i = 0; i < count; i++)
        whole &= items[i] != NULL;
    PyObject *tuple = !whole ? NULL : type ? type->tp_alloc(type, count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (tuple)
            PyTuple_SET_ITEM(tuple, i, items[i]);
        else
            Py_XDECREF(items[i]);
    }
    return tuple;
}

/* ---- Flags and episodes ---- */

KERNEL(any_set)
{
    if (!are_flags(args, n, ANY))
        return GENERIC;
    npy_bool found = 0;
    for (Py_ssize_t k = 0; k < n && !found; k++) {
        const npy_bool *flags = DATA(args[k]);
        for (npy_intp i = 0, rows = DIM(args[k], 0); i < rows; i++)
            found |= flags[i];
    }
    return PyBool_FromLong(found);
}

KERNEL(all_set)
{
    if (n != 1 || !are_flags(args, 1, ANY))
        return GENERIC;
    return PyBool_FromLong(!memchr(DATA(args[0]), 0, DIM(args[0], 0)));
}

KERNEL(any_equal)
{
    if (n != 2 || !are_flags(args, 1, ANY) || !are_flags(args + 1, 1, DIM(args[0], 0)))
        return GENERIC;
    const npy_bool *one = DATA(args[0]), *other = DATA(args[1]);
    npy_bool found = 0;
    for (npy_intp i = 0, rows = DIM(args[0], 0); i < rows; i++)
        found |= !one[i] == !other[i];
    return PyBool_FromLong(found);
}

KERNEL(are_columns)
{
    if (n < 1 || !PyUnicode_Check(args[0]) || PyUnicode_GET_LENGTH(args[0]) != n - 1)
        return GENERIC;
    for (Py_ssize_t k = 1; k < n; k++) {
        if (!PyArray_CheckExact(args[k]))
            Py_RETURN_FALSE;
        Py_UCS4 kind = PyUnicode_READ_CHAR(args[0], k - 1);
        int type = TYPE(args[k]);
        int fits = kind == 'n' ? PyTypeNum_ISNUMBER(type) && !PyTypeNum_ISCOMPLEX(type)
                               : (kind == 'b' && type == NPY_BOOL) ||
                                     (kind == 'd' && type == NPY_DOUBLE) ||
                                     (kind == 'q' && type == NPY_INT64);
        if (!fits || !is_vector(args[k], type, k == 1 ? ANY : DIM(args[1], 0)))
            return GENERIC;
    }
    Py_RETURN_TRUE;
}

/* Count the rows that begin an episode and those that end one, given the three flags of a step. */
static void count_rows(PyObject *const *flags, npy_intp *starts, npy_intp *ends)
{
    const npy_bool *terminated = DATA(flags[0]), *truncated = DATA(flags[1]);
    const npy_bool *first = DATA(flags[2]);
    *starts = *ends = 0;
    for (npy_intp i = 0, rows = DIM(flags[0], 0); i < rows;) {
        npy_uint8 began = 0, ended = 0; /* sums as narrow as the flags fill the vectors */
        for (npy_intp stop = Py_MIN(i + 128, rows); i < stop; i++) {
            began += first[i] != 0;
            ended += ((terminated[i] | truncated[i]) != 0) & !first[i];
        }
        *starts += began;
        *ends += ended;
    }
}

KERNEL(count_transitions)
{
    if (n != 3 || !are_flags(args, 1, ANY) || !are_flags(args + 1, 2, DIM(args[0], 0)))
        return GENERIC;
    npy_intp starts, ends;
    count_rows(args, &starts, &ends);
    PyObject *moved = PyLong_FromSsize_t(DIM(args[0], 0) - starts);
    return pack(NULL, 2, (PyObject *[]){moved, PyLong_FromSsize_t(ends)});
}

KERNEL(is_increasing)
{
    if (n != 1 || !is_vector(args[0], NPY_INTP, ANY))
        return GENERIC;
    const npy_intp *slots = DATA(args[0]);
    for (npy_intp i = 1; i < DIM(args[0], 0); i++)
        if (slots[i] <= slots[i - 1])
            Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

KERNEL(clear_rows)
{
    if (n != 2 || !is_reward(args[0], ANY) || !are_flags(args + 1, 1, DIM(args[0], 0)))
        return GENERIC;
    const npy_bool *first = DATA(args[1]);
    const float *singles = DATA(args[0]);
    const double *doubles = DATA(args[0]);
    int single = TYPE(args[0]) == NPY_FLOAT, found = 0;
    for (npy_intp i = 0, rows = DIM(args[0], 0); i < rows; i++)
        found |= (first[i] != 0) & (single ? singles[i] != 0 : doubles[i] != 0);
    return found ? GENERIC : Py_NewRef(args[0]);
}

/* The indices of the `count` rows where `(one | other) & ~unless`. `unless` may be NULL. */
static PyObject *rows_where(const npy_bool *one, const npy_bool *other, const npy_bool *unless,
                            npy_intp rows, npy_intp count)
{
    PyObject *result = new_vector(count, NPY_INTP);
    npy_intp *indices = result ? DATA(result) : NULL, found = 0;
    npy_bool chosen[512]; /* both filling and searching these use vectors */
    for (npy_intp start = 0; result && found < count && start < rows; start += sizeof chosen) {
        npy_intp size = Py_MIN((npy_intp)sizeof chosen, rows - start);
        for (npy_intp i = 0; i < size; i++)
            chosen[i] = ((one[start + i] | other[start + i]) != 0) & !(unless && unless[start + i]);
        const npy_bool *at = chosen;
        while (found < count && (at = memchr(at, 1, chosen + size - at)))
            indices[found++] = start + (at++ - chosen);
    }
    return result;
}

KERNEL(advance_episodes)
{
    if (n != 5 || !is_vector(args[0], NPY_DOUBLE, ANY))
        return GENERIC;
    npy_intp rows = DIM(args[0], 0), starts, ends;
    int whole = is_vector(args[1], NPY_INT64, rows);
    if (!(whole || is_reward(args[1], rows)) || !are_flags(args + 2, 3, rows))
        return GENERIC;
    PyObject *returns = new_vector(rows, NPY_DOUBLE);
    if (!returns)
        return NULL;
    const double *before = DATA(args[0]);
    const npy_bool *terminated = DATA(args[2]), *truncated = DATA(args[3]), *first = DATA(args[4]);
    double *restrict after = DATA(returns);
    const void *reward = DATA(args[1]);
    int single = TYPE(args[1]) == NPY_FLOAT;
    for (npy_intp i = 0; i < rows; i++)
        after[i] = before[i] + (whole    ? (double)((const npy_int64 *)reward)[i]
                                : single ? ((const float *)reward)[i]
                                         : ((const double *)reward)[i]);
    count_rows(args + 2, &starts, &ends);
    PyObject *started = rows_where(first, first, NULL, rows, starts);
    for (npy_intp i = 0; started && i < starts; i++)
        after[((npy_intp *)DATA(started))[i]] = 0;
    PyObject *ended = started ? rows_where(terminated, truncated, first, rows, ends) : NULL;
    return pack(NULL, 3, (PyObject *[]){returns, started, ended});
}

KERNEL(advance_slots)
{
    if (n != 4 || !are_flags(args, 1, ANY) || !are_flags(args + 1, 3, DIM(args[0], 0)))
        return GENERIC;
    npy_intp rows = DIM(args[0], 0);
    PyObject *results[] = {new_vector(rows, NPY_BOOL), new_vector(rows, NPY_BOOL)};
    if (results[0] && results[1]) {
        const npy_bool *waited = DATA(args[0]), *terminated = DATA(args[1]);
        const npy_bool *truncated = DATA(args[2]), *first = DATA(args[3]);
        npy_bool *restrict waiting = DATA(results[0]), *restrict fresh = DATA(results[1]);
        for (npy_intp i = 0; i < rows; i++) {
            waiting[i] = ((terminated[i] | truncated[i]) != 0) & !first[i];
            fresh[i] = (waited[i] | first[i]) != 0;
        }
    }
    return pack(NULL, 2, results);
}

/* ---- Statistics ---- */

/* A `(rows, width)` array, read `block` rows at a time as one flat run. Each column then has
 * `block` lanes of its own, so that a narrow array fills the vectors too. */
typedef struct {
    const char *data;
    npy_intp rows, width, row_stride, column_stride, block, lanes;
    int type;
    int in_place; /* whether the loops can read `data`; otherwise a block is gathered first */
    int doubles;  /* whether they are given doubles */
} Table;

static int read_table(PyObject *object, Table *t)
{
    if (!is_array(object) || PyArray_NDIM(ARRAY(object)) != 2)
        return 0;
    *t = (Table){DATA(object), DIM(object, 0), DIM(object, 1), PyArray_STRIDE(ARRAY(object), 0),
                 PyArray_STRIDE(ARRAY(object), 1), .type = TYPE(object)};
    int floats = t->type == NPY_FLOAT || t->type == NPY_DOUBLE;
    /* A broadcast array may claim any width, and the lanes must fit in memory. */
    if (!(floats || t->type == NPY_UINT8) || !t->width || t->width > NPY_MAX_INTP / 64)
        return 0;
    t->in_place = floats && PyArray_IS_C_CONTIGUOUS(ARRAY(object));
    t->doubles = !t->in_place || t->type == NPY_DOUBLE;
    for (t->block = 1; t->block * t->width <= 128 && t->block * 8 <= t->rows;)
        t->block *= 2;
    t->lanes = t->block * t->width;
    return 1;
}

static double value_at(int type, const char *address)
{
    return type == NPY_FLOAT    ? *(const float *)address
           : type == NPY_DOUBLE ? *(const double *)address
                                : *(const npy_uint8 *)address;
}

/* Return at most `block` rows as one run, in the array itself or in `spare`. */
static const void *read_rows(const Table *t, npy_intp start, npy_intp rows, double *restrict spare)
{
    const char *data = t->data + start * t->row_stride;
    if (t->in_place)
        return data;
    if (rows < t->width) { /* the longer side makes the inner loop */
        for (npy_intp i = 0; i < rows; i++)
            for (npy_intp j = 0; j < t->width; j++)
                spare[i * t->width + j] =
                    value_at(t->type, data + i * t->row_stride + j * t->column_stride);
        return spare;
    }
    for (npy_intp j = 0; j < t->width; j++)
        for (npy_intp i = 0; i < rows; i++)
            spare[i * t->width + j] =
                value_at(t->type, data + i * t->row_stride + j * t->column_stride);
    return spare;
}

/* Return zeroed room for `count` vectors of lanes. */
static double *new_lanes(const Table *t, int count)
{
    double *lanes = PyMem_Calloc(count * t->lanes, sizeof(double));
    return lanes ? lanes : (double *)PyErr_NoMemory();
}

/* Give every lane the value that the first row of lanes has for its column. */
static void spread(const Table *t, double *lanes)
{
    for (npy_intp done = t->width; done < t->lanes; done *= 2)
        memcpy(lanes + done, lanes, done * sizeof(double));
}

static int rows_in_range(const Table *t, npy_intp start, npy_intp stop, double *spare)
{
    for (npy_intp row = start; row < stop; row += t->block) {
        npy_intp rows = Py_MIN(t->block, stop - row);
        if (!loops->below[t->doubles](read_rows(t, row, rows, spare), TOO_LARGE, rows * t->width))
            return 0;
    }
    return 1;
}

KERNEL(in_range)
{
    Table t;
    if (n != 1 || !read_table(args[0], &t))
        return GENERIC;
    double *spare = new_lanes(&t, 1);
    PyObject *result = spare ? PyBool_FromLong(rows_in_range(&t, 0, t.rows, spare)) : NULL;
    PyMem_Free(spare);
    return result;
}

typedef struct {
    npy_intp count;
    const double *mean, *squares; /* NULL for moments of no samples, which fit any width */
} Moments;

static int read_moments(PyObject *object, npy_intp width, Moments *m)
{
    *m = (Moments){0};
    if (!PyTuple_Check(object) || PyTuple_GET_SIZE(object) != 3 ||
        !read_count(PyTuple_GET_ITEM(object, 0), &m->count))
        return 0;
    PyObject *mean = PyTuple_GET_ITEM(object, 1), *squares = PyTuple_GET_ITEM(object, 2);
    if (is_vector(mean, NPY_DOUBLE, width) && is_vector(squares, NPY_DOUBLE, width)) {
        m->mean = DATA(mean);
        m->squares = DATA(squares);
        return 1;
    }
    return !m->count && is_vector(mean, NPY_DOUBLE, 1) && is_vector(squares, NPY_DOUBLE, 1) &&
           !float_at(mean, 0) && !float_at(squares, 0);
}

/* Return a new reference: the moments with the table's rows, or None if one is out of range. */
static PyObject *updated(PyObject *moments, const Moments *m, const Table *t, const npy_bool *skip)
{
    double *origin = new_lanes(t, 4);
    if (!origin)
        return NULL;
    double *sums = origin + t->lanes, *squares = sums + t->lanes, *spare = squares + t->lanes;
    npy_intp added = 0;
    int sound = 1;
    for (npy_intp row = 0; row < t->rows;) {
        if (skip && skip[row]) {
            sound &= rows_in_range(t, row, row + 1, spare);
            row++;
            continue;
        }
        if (!added) {
            const char *first = t->data + row * t->row_stride;
            for (npy_intp j = 0; j < t->width; j++)
                origin[j] = m->count ? m->mean[j] : value_at(t->type, first + j * t->column_stride);
            spread(t, origin);
        }
        npy_intp rows = Py_MIN(t->block, t->rows - row);
        for (npy_intp i = 1; skip && i < rows; i++)
            if (skip[row + i])
                rows = i;
        const void *values = read_rows(t, row, rows, spare);
        loops->add[t->doubles](values, origin, sums, squares, rows * t->width);
        row += rows;
        added += rows;
    }
    for (npy_intp half = t->lanes / 2; half >= t->width; half /= 2) {
        for (npy_intp j = 0; j < half; j++) {
            sums[j] += sums[half + j];
            squares[j] += squares[half + j];
        }
    }
    /* Small sums around a small origin prove every value in range, which saves a pass. */
    if (!loops->below[1](origin, TOO_LARGE / 2, t->width) ||
        !loops->below[1](squares, TOO_LARGE * TOO_LARGE / 8, t->width))
        sound &= rows_in_range(t, 0, t->rows, spare);
    if (!sound || !added) {
        PyMem_Free(origin);
        return Py_NewRef(sound ? moments : Py_None);
    }
    PyObject *parts[] = {PyLong_FromSsize_t(m->count + added), new_vector(t->width, NPY_DOUBLE),
                         new_vector(t->width, NPY_DOUBLE)};
    if (parts[1] && parts[2]) {
        double *restrict new_mean = DATA(parts[1]), *restrict new_squares = DATA(parts[2]);
        for (npy_intp j = 0; j < t->width; j++) {
            double shift = sums[j] / (double)(m->count + added);
            double gained = squares[j] - sums[j] * shift;
            new_mean[j] = origin[j] + shift;
            new_squares[j] = (m->squares ? m->squares[j] : 0) + (gained > 0 ? gained : 0);
        }
    }
    PyMem_Free(origin);
    return pack(Py_TYPE(moments), 3, parts);
}

/* Results are made in the type of the argument, which must be a named tuple and no more. */
static int is_named_tuple(PyObject *object)
{
    return PyTuple_Check(object) && PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) &&
           Py_TYPE(object)->tp_basicsize == PyTuple_Type.tp_basicsize;
}

KERNEL(update_moments)
{
    Table t;
    Moments m;
    if (n != 3 || !read_table(args[1], &t) || !is_named_tuple(args[0]) ||
        !read_moments(args[0], t.width, &m) ||
        !(args[2] == Py_None || are_flags(args + 2, 1, t.rows)))
        return GENERIC;
    return updated(args[0], &m, &t, args[2] == Py_None ? NULL : DATA(args[2]));
}

static void fill_factors(const Moments *m, double *factors, npy_intp width)
{
    if (m->squares)
        loops->factors(m->squares, m->count > 1 ? 1.0 / (m->count - 1) : 0, factors, width);
    for (npy_intp j = 0; !m->squares && j < width; j++)
        factors[j] = 1 / EPSILON;
}

KERNEL(normalize)
{
    Table t;
    Moments m;
    double limit;
    if (n != 5 || !read_table(args[1], &t) || !read_moments(args[0], t.width, &m) ||
        !PyBool_Check(args[2]) || !PyBool_Check(args[3]) || !read_number(args[4], &limit) ||
        !(limit >= 0))
        return GENERIC;
    double *origin = new_lanes(&t, 3);
    PyObject *result = origin ? PyArray_SimpleNew(2, PyArray_DIMS(ARRAY(args[1])), NPY_FLOAT) : NULL;
    if (result) {
        double *factor = origin + t.lanes, *spare = factor + t.lanes;
        if (args[2] == Py_True && m.mean)
            memcpy(origin, m.mean, t.width * sizeof(double));
        if (args[3] == Py_True)
            fill_factors(&m, factor, t.width);
        for (npy_intp j = 0; args[3] == Py_False && j < t.width; j++)
            factor[j] = 1;
        spread(&t, origin);
        spread(&t, factor);
        for (npy_intp row = 0; row < t.rows; row += t.block) {
            npy_intp rows = Py_MIN(t.block, t.rows - row);
            loops->scale[t.doubles](read_rows(&t, row, rows, spare), origin, factor, (float)limit,
                                    (float *)DATA(result) + row * t.width, rows * t.width);
        }
    }
    PyMem_Free(origin);
    return result;
}

KERNEL(scale_rewards)
{
    Moments m;
    double gamma, limit, factor;
    if (n != 7 || !is_named_tuple(args[0]) || !read_moments(args[0], 1, &m) ||
        !is_vector(args[1], NPY_DOUBLE, ANY) || !is_reward(args[2], DIM(args[1], 0)) ||
        !are_flags(args + 3, 1, DIM(args[1], 0)) || !read_number(args[4], &gamma) ||
        !read_number(args[5], &limit) || !(limit >= 0) || !PyBool_Check(args[6]))
        return GENERIC;
    PyObject *reward = args[2], *returns = new_vector(DIM(reward, 0), NPY_DOUBLE);
    if (!returns)
        return NULL;
    const npy_bool *first = DATA(args[3]);
    const double *before = DATA(args[1]);
    double *after = DATA(returns);
    npy_intp rows = DIM(reward, 0), block = rows < 64 ? 1 : 16;
    for (npy_intp i = 0; i < rows; i++)
        after[i] = before[i] * gamma + (first[i] ? 0 : float_at(reward, i));
    if (!loops->below[1](after, TOO_LARGE, rows)) {
        Py_DECREF(returns);
        Py_RETURN_NONE;
    }
    Table t = {(char *)after, rows, 1, sizeof(double), sizeof(double), block, block, NPY_DOUBLE, 1, 1};
    PyObject *moments = args[6] == Py_True ? updated(args[0], &m, &t, first) : Py_NewRef(args[0]);
    PyObject *scaled = moments ? new_vector(rows, TYPE(reward)) : NULL;
    if (scaled) {
        read_moments(moments, 1, &m);
        fill_factors(&m, &factor, 1);
        for (npy_intp i = 0; i < rows; i++) {
            double y = (first[i] ? 0 : float_at(reward, i)) * factor;
            y = y > limit ? limit : y < -limit ? -limit : y;
            if (TYPE(reward) == NPY_FLOAT)
                ((float *)DATA(scaled))[i] = (float)y;
            else
                ((double *)DATA(scaled))[i] = y;
        }
    }
    return pack(NULL, 3, (PyObject *[]){moments, returns, scaled});
}

/* ---- Frames ---- */

/* One slot has `outer` rings of `depth` pieces, each of `size` bytes. */
typedef struct {
    npy_intp outer, depth, size, oldest;
} Rings;

static void fill_rings(const Rings *r, char *frames, const char *frame)
{
    for (npy_intp i = 0; i < r->outer; i++)
        for (npy_intp k = 0; k < r->depth; k++)
            memcpy(frames + (i * r->depth + k) * r->size, frame + i * r->size, r->size);
}

/* Write over the oldest pieces. All slots must do so together, as they share `oldest`. */
static void turn_rings(const Rings *r, char *frames, const char *frame, char *window)
{
    npy_intp ring = r->depth * r->size, head = (r->oldest + 1) * r->size;
    for (npy_intp i = 0; i < r->outer; i++, frames += ring, frame += r->size, window += ring) {
        memcpy(frames + head - r->size, frame, r->size);
        memcpy(window, frames + head, ring - head);
        memcpy(window + ring - head, frames, head);
    }
}

/* Move each piece one place towards the oldest, which therefore stays where it is. */
static void shift_rings(const Rings *r, char *frames, const char *frame, char *window)
{
    npy_intp ring = r->depth * r->size, head = r->oldest * r->size;
    if (!head && r->size == 1 && r->depth == 4 && NPY_BYTE_ORDER == NPY_LITTLE_ENDIAN &&
        !(((npy_uintp)frames | (npy_uintp)window) % sizeof(npy_uint32))) {
        loops->push_bytes((npy_uint32 *)frames, (npy_uint8 *)frame, (npy_uint32 *)window, r->outer);
    }
    else if (!head) {
        /* One flat move. What spills over from the next ring lands on the newest piece. */
        char *newest = window + ring - r->size;
        memcpy(window, frames + r->size, r->outer * ring - r->size);
#define PLACE(size) \
    for (npy_intp i = 0; i < r->outer; i++) memcpy(newest + i * ring, frame + i * (size), size)
        switch (r->size) { /* a constant size makes each copy an instruction or two */
        case 1: PLACE(1); break;
        case 3: PLACE(3); break;
        case 4: PLACE(4); break;
        default: PLACE(r->size);
        }
        memcpy(frames, window, r->outer * ring);
    }
    else {
        for (npy_intp i = 0; i < r->outer; i++, frames += ring, frame += r->size, window += ring) {
            memcpy(window, frames + head + r->size, ring - head - r->size);
            memcpy(window + ring - head - r->size, frames, head);
            memcpy(window + ring - r->size, frame, r->size);
            memcpy(frames + head, window, ring - head);
            memcpy(frames, window + ring - head, head);
        }
    }
}

/* Whether this is a dense array of `items` values of the frames' dtype, outside their memory. */
static int fits_frames(PyObject *object, PyArrayObject *frames, npy_intp items)
{
    if (!is_array(object) || TYPE(object) != PyArray_TYPE(frames) ||
        !PyArray_IS_C_CONTIGUOUS(ARRAY(object)) || PyArray_SIZE(ARRAY(object)) != items)
        return 0;
    npy_uintp start = (npy_uintp)DATA(object), ring = (npy_uintp)PyArray_DATA(frames);
    return start + PyArray_NBYTES(ARRAY(object)) <= ring || ring + PyArray_NBYTES(frames) <= start;
}

static int are_slots(PyObject *object, npy_intp rows, npy_intp count)
{
    if (object == Py_None)
        return rows == count;
    if (!is_vector(object, NPY_INTP, rows))
        return 0;
    const npy_intp *slots = DATA(object);
    for (npy_intp i = 0; i < rows; i++)
        if (slots[i] < 0 || slots[i] >= count)
            return 0;
    return 1;
}

/* A ring is read out of order, so the processor does not fetch the next slots by itself. */
static void fetch(const char *read, const char *written, npy_intp size)
{
#ifdef __GNUC__
    for (npy_intp at = 0; at < size; at += 64) {
        __builtin_prefetch(read + at, 0);
        __builtin_prefetch(written + at, 1);
    }
#endif
}

KERNEL(push_frame)
{
    if (n != 6 || !is_array(args[0]) || !PyTypeNum_ISNUMBER(TYPE(args[0])) ||
        !is_dense(args[0], TYPE(args[0]), 4) || !are_flags(args + 4, 1, ANY))
        return GENERIC;
    PyArrayObject *frames = ARRAY(args[0]);
    npy_intp rows = DIM(args[4], 0), items = DIM(frames, 1) * DIM(frames, 3);
    Rings r = {DIM(frames, 1), DIM(frames, 2), DIM(frames, 3) * PyArray_ITEMSIZE(frames)};
    if (!PyArray_ISWRITEABLE(frames) || !PyArray_SIZE(frames) || !read_count(args[1], &r.oldest) ||
        r.oldest >= r.depth || rows > DIM(frames, 0) || !fits_frames(args[2], frames, rows * items) ||
        !are_slots(args[3], rows, DIM(frames, 0)) ||
        !(args[5] == Py_None || fits_frames(args[5], frames, items)))
        return GENERIC;
    npy_intp shape[] = {rows, r.outer, r.depth, DIM(frames, 3)};
    PyObject *windows = PyArray_SimpleNew(4, shape, PyArray_TYPE(frames));
    if (!windows)
        return NULL;
    const npy_intp *slots = args[3] == Py_None ? NULL : DATA(args[3]);
    const npy_bool *fresh = DATA(args[4]);
    npy_intp frame_size = r.outer * r.size, slot_size = frame_size * r.depth;
    int turns = !slots && r.size >= 32; /* small pieces move faster all at once */
    int outgrows_cache = rows * slot_size > 1 << 19;
    npy_intp ahead = turns && outgrows_cache ? 4096 / slot_size : 0; /* slots */
    for (npy_intp i = 0; i < rows; i++) {
        char *own = PyArray_BYTES(frames) + (slots ? slots[i] : i) * slot_size;
        const char *frame = (char *)DATA(args[2]) + i * frame_size;
        char *window = (char *)DATA(windows) + i * slot_size;
        if (ahead && i + ahead < rows)
            fetch(own + ahead * slot_size, window + ahead * slot_size, slot_size);
        if (fresh[i])
            fill_rings(&r, own, args[5] == Py_None ? frame : DATA(args[5]));
        (turns ? turn_rings : shift_rings)(&r, own, frame, window);
    }
    PyObject *oldest = PyLong_FromSsize_t((r.oldest + turns) % r.depth);
    return pack(NULL, 3, (PyObject *[]){Py_NewRef(args[0]), oldest, windows});
}

/* Only for windows whose frames lie one after another. NumPy interleaves the others as quickly. */
KERNEL(gather_frames)
{
    npy_intp depth;
    if (n != 5 || !is_array(args[0]) || !PyTypeNum_ISNUMBER(TYPE(args[0])) ||
        !is_dense(args[0], TYPE(args[0]), 4) || DIM(args[0], 1) != 1 || DIM(args[0], 2) != 1 ||
        !are_flags(args + 1, 1, DIM(args[0], 0)) || !is_vector(args[2], NPY_INTP, ANY) ||
        !are_slots(args[2], DIM(args[2], 0), DIM(args[0], 0)) || !read_count(args[3], &depth) ||
        !depth)
        return GENERIC;
    PyArrayObject *frames = ARRAY(args[0]);
    if (args[4] != Py_None &&
        !(fits_frames(args[4], frames, DIM(frames, 3)) && PyArray_NDIM(ARRAY(args[4])) == 3))
        return GENERIC;
    npy_intp shape[] = {DIM(args[2], 0), 1, depth, DIM(frames, 3)};
    PyObject *windows = PyArray_SimpleNew(4, shape, PyArray_TYPE(frames));
    if (!windows)
        return NULL;
    const npy_bool *first = DATA(args[1]);
    const npy_intp *rows = DATA(args[2]);
    npy_intp size = DIM(frames, 3) * PyArray_ITEMSIZE(frames);
    char *window = DATA(windows);
    for (npy_intp i = 0; i < shape[0]; i++) {
        npy_intp start = rows[i], real = 1;
        for (; real < depth && start && !first[start]; start--)
            real++;
        const char *oldest = PyArray_BYTES(frames) + start * size;
        for (npy_intp k = real; k < depth; k++, window += size)
            memcpy(window, args[4] == Py_None ? oldest : DATA(args[4]), size);
        memcpy(window, oldest, real * size);
        window += real * size;
    }
    return windows;
}

/* ---- Advantages ---- */

KERNEL(estimate_advantages)
{
    double gamma, lambda;
    if (n != 8 || !read_number(args[6], &gamma) || !read_number(args[7], &lambda))
        return GENERIC;
    for (int k = 0; k < 6; k++) {
        int fits = k < 3 ? is_dense(args[k], NPY_FLOAT, 2) || is_dense(args[k], NPY_DOUBLE, 2)
                         : is_dense(args[k], NPY_BOOL, 2);
        if (!fits || !PyArray_SAMESHAPE(ARRAY(args[k]), ARRAY(args[0])))
            return GENERIC;
    }
    PyObject *result = PyArray_SimpleNew(2, PyArray_DIMS(ARRAY(args[0])), NPY_DOUBLE);
    if (!result)
        return NULL;
    const npy_bool *terminated = DATA(args[3]), *truncated = DATA(args[4]), *first = DATA(args[5]);
    npy_intp slots = DIM(result, 1), size = PyArray_SIZE(ARRAY(result));
    double *restrict advantages = DATA(result);
    for (npy_intp i = size - 1; i >= 0; i--) {
        double later = terminated[i] ? 0 : float_at(args[2], i);
        double delta = first[i] ? 0 : later * gamma + float_at(args[0], i) - float_at(args[1], i);
        int has_next = i + slots < size;
        int goes_on = has_next && !(terminated[i] | truncated[i] | first[i] | first[i + slots]);
        advantages[i] = delta + goes_on * (gamma * lambda) * (has_next ? advantages[i + slots] : 0);
    }
    return result;
}

/* ---- The module ---- */

#define ENTRY(name) \
    {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, "See rlbus.kernels.generic." #name "."}

static PyMethodDef functions[] = {
    ENTRY(advance_episodes),
    ENTRY(advance_slots),
    ENTRY(all_set),
    ENTRY(any_equal),
    ENTRY(any_set),
    ENTRY(are_columns),
    ENTRY(clear_rows),
    ENTRY(count_transitions),
    ENTRY(estimate_advantages),
    ENTRY(gather_frames),
    ENTRY(in_range),
    ENTRY(is_increasing),
    ENTRY(normalize),
    ENTRY(push_frame),
    ENTRY(scale_rewards),
    ENTRY(update_moments),
    {"levels", levels, METH_NOARGS, "Return this processor's instruction sets, the best last."},
    {"level", level, METH_NOARGS, "Return the instruction set in use."},
    {"use_level", use_level, METH_O, "Use one of `levels()` from now on."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "rlbus.kernels._compiled", "The kernels, for NumPy memory.", -1, functions,
};

PyMODINIT_FUNC PyInit__compiled(void)
{
    import_array();
#ifdef WITH_AVX2
    if (__builtin_cpu_supports("avx2"))
        loops = &loops_avx2;
#endif
    generic_module = PyImport_ImportModule("rlbus.kernels.generic");
    return generic_module ? PyModule_Create(&definition) : NULL;
}
