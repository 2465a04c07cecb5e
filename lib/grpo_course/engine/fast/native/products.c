// Linear layers with their LoRA adapters. The weights keep their order. It is the input that is
// rearranged, with a token in each lane, so no token's result depends on any other's.
#include "rowwise.h"

#define STRIP 32                   // outputs that a thread takes at a time
#define SPAN 128                   // inputs that are rearranged at a time
#define DEPTH 1536                 // inputs that are summed at a time, so that both factors stay in the cache
#define MOST_VECTORS (768 / LANES)  // of tokens, that are multiplied by a strip while it is there
#define MOST_BYTES 16e6            // that those tokens' inputs may take

// One block of a product: outputs[output:][:outputs] += scale * weight @ inputs[input:][:inputs].
typedef struct {
    Matrix weight;
    long output, outputs, input, inputs;
    double scale;
} Term;

// The terms that go `down` give `ranks` more inputs, numbered after the real ones, for those that go `up`.
typedef struct {
    const Term *frozen, *down, *up;
    const float *bias;  // or NULL
    long layers, adapters, inputs, ranks, outputs, narrow;
} Product;

// What a product is called on, with a row for each token. All but x may be NULL.
typedef struct {
    const float *x;         // the inputs or, if `gated`, a gate for each and then what it gates
    const float *norm;      // the weights of an RMS norm that x goes through first
    const float *residual;  // is added to y
    float *y, *inner;       // the outputs, and the adapters' inner values
    double epsilon;
    long gated;
} Operands;

// Whether bf16 is worth doing here. With AMX, torch's own product has the better instructions.
int has_bf16(void) {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
    return 1;
#else
    return 0;
#endif
}

// Two vectors in bf16, interleaved.
INLINE vec narrowed(vec first, vec second) {
#ifdef __AVX512BF16__
    ints order = lane_numbers() * 0x10001 + (LANES << 16);
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    abort();
#endif
}

// Up to LANES numbers, and zeros after them.
INLINE vec some_of(const float *from, long count) {
    if (count >= LANES) return VEC(from);
    vec some = {0};
    for (int i = 0; i < count; i++) some[i] = from[i];
    return some;
}

// A weight matrix from input `first` on, ready for `multiply`. Only a transposed one needs the `copy`.
// If `narrow`, one that is not transposed is in bf16 already.
static Matrix prepared(Matrix w, long first, long rows, long depth, bool narrow, float *copy) {
    if (w.across == 1) return corner(w, 0, first >> narrow);
    w = corner(w, 0, first);
    for (long k = 0; k < depth; k += 1 + narrow)
        for (long i = 0; i < rows; i += LANES) {
            const float *from = w.at + k * w.across + i;
            __builtin_prefetch(from + 24 * w.across, 0, 2);
            if (narrow) __builtin_prefetch(from + 25 * w.across, 0, 2);
            vec some = some_of(from, rows - i);
            if (narrow) some = narrowed(some, some_of(from + w.across, rows - i));
            VEC(copy + (k >> narrow) * STRIP + i) = some;
        }
    return (Matrix){copy, 1, STRIP};
}

// Add a term's share of the strip that begins at `output` to the sums.
static void add_term(Matrix sums, long output, const Term *term, bool narrow, Matrix inputs, long vectors) {
    long first = output > term->output ? output : term->output;
    long rows = least(output + STRIP, term->output + term->outputs) - first;
    if (rows <= 0) return;
    float copy[STRIP * DEPTH] ALIGNED;
    Matrix w = corner(term->weight, first - term->output, 0), c = corner(sums, first - output, 0);
    // The next strip follows this one in memory, and is fetched while this one is multiplied.
    Ahead ahead = {(const char *)corner(w, rows, 0).at, 0};
    if (w.across == 1) ahead.step = parts(sizeof(float) * HIGH, parts(vectors, WIDE));
    for (long k = 0; k < term->inputs; k += DEPTH, ahead.at += sizeof(float) * rows * DEPTH >> narrow) {
        long depth = least(DEPTH, term->inputs - k);
        Matrix a = prepared(w, k, rows, depth, narrow, copy);
        Matrix b = corner(inputs, (term->input + k) >> narrow, 0);
        if (narrow) multiply(true, true, c, a, b, rows, vectors, depth / 2, ahead);
        else multiply(false, true, c, a, b, rows, vectors, depth, ahead);
    }
}

// Put inputs `first` to `last` of up to LANES rows in the lanes of a vector each, and in bf16 if there are `halves`.
static void lay_out(const Product *p, const Operands *o, long row, long rows, long first, long last, float *lanes,
                    float *halves) {
    long down = p->inputs << o->gated;
    const float *x = o->x + row * down;
    float r[LANES], staged[LANES * SPAN] ALIGNED;
    for (long i = 0; o->norm && i < rows; i++) r[i] = inverse_rms(x + i * down, down, o->epsilon);
    for (long k = first; k < last; k += SPAN) {
        long count = least(SPAN, last - k);
        for (long i = 0; i < rows; i++) {
            const float *from = x + i * down + k;
            if (o->norm) norm_row(staged + i * SPAN, from, r[i], o->norm + k, count);
            else if (o->gated) gate_row(staged + i * SPAN, from, from + p->inputs, count);
        }
        if (o->norm || o->gated) to_lanes(lanes + k * LANES, LANES, staged, SPAN, rows, count);
        else to_lanes(lanes + k * LANES, LANES, x + k, down, rows, count);
        for (long i = k; halves && i < k + count; i += 2)
            VEC(halves + i / 2 * LANES) = narrowed(VEC(lanes + i * LANES), VEC(lanes + (i + 1) * LANES));
    }
}

// Fill `inputs` from the rows that begin at `start`, and after them the adapters' inner values. All threads call this.
static void read_in(const Product *p, const Operands *o, long start, long rows, Matrix inputs, Matrix halves) {
    long vectors = parts(rows, LANES), threads = omp_get_num_threads();
    long share = LANES * parts(p->inputs, LANES * (vectors < 4 * threads ? threads : 1));
#pragma omp for collapse(2)
    for (long v = 0; v < vectors; v++)
        for (long k = 0; k < p->inputs; k += share)
            lay_out(p, o, start + v * LANES, least(LANES, rows - v * LANES), k, least(k + share, p->inputs),
                    corner(inputs, 0, v).at, halves.at ? corner(halves, 0, v).at : NULL);
    if (!p->adapters) return;
#pragma omp for collapse(2)
    for (long v = 0; v < vectors; v += WIDE)
        for (long number = 0; number < p->adapters; number++) {
            const Term *term = p->down + number;
            long wide = least(WIDE, vectors - v);
            Matrix c = corner(inputs, p->inputs + term->output, v);
            times(false, c, term->weight, corner(inputs, term->input, v), term->outputs, wide, term->inputs);
            for (long u = 0, row = v * LANES; u < wide; u++, row += LANES) {
                for (long i = 0; i < term->outputs; i++) VEC(corner(c, i, u).at) *= (float)term->scale;
                if (o->inner)
                    from_lanes(o->inner + (start + row) * p->ranks + term->output, p->ranks, corner(c, 0, u).at, LANES,
                               least(LANES, rows - row), term->outputs);
            }
        }
}

// Work out those rows of y. All threads call this, and none waits for the others at the end.
static void sum_up(const Product *p, const Operands *o, long start, long rows, Matrix inputs, Matrix halves) {
    long vectors = parts(rows, LANES);
    float memory[MOST_VECTORS * STRIP * LANES] ALIGNED;
    Matrix sums = {memory, LANES, STRIP * LANES};
    // With few rows the time goes on fetching weights, so each thread reads one unbroken run of them.
    long run = vectors <= WIDE ? parts(p->outputs, STRIP * omp_get_num_threads()) : 1;
#pragma omp for schedule(guided, run) nowait
    for (long output = 0; output < p->outputs; output += STRIP) {
        memset(memory, 0, vectors * sums.across * sizeof(float));
        for (long i = 0; i < p->layers; i++)
            add_term(sums, output, p->frozen + i, p->narrow, p->narrow ? halves : inputs, vectors);
        for (long i = 0; i < p->adapters; i++) add_term(sums, output, p->up + i, false, inputs, vectors);
        for (long v = 0; v < vectors; v++) {
            long at = (start + v * LANES) * p->outputs + output;
            long high = least(LANES, rows - v * LANES), wide = least(STRIP, p->outputs - output);
            for (long i = 0; p->bias && i < wide; i++) VEC(corner(sums, i, v).at) += p->bias[output + i];
            for (long row = 0; row < high; row++)  // where the next strip's results go
                for (long i = at + row * p->outputs + STRIP, end = i + STRIP; i < end; i += 16) {
                    __builtin_prefetch(o->y + i, 1, 2);
                    if (o->residual) __builtin_prefetch(o->residual + i, 0, 2);
                }
            from_lanes(o->y + at, p->outputs, corner(sums, 0, v).at, LANES, high, wide);
            for (long row = 0; o->residual && row < high; row++, at += p->outputs)
                for (long i = at; i < at + wide; i += LANES) VEC(o->y + i) += VEC(o->residual + i);
        }
    }
}

// The arguments are those of `Operands`. With a norm, a gate or a residual, widths are whole vectors.
// Like every kernel, it returns 1 if there is no memory.
int project(const Product *p, long rows, const float *x, const float *norm, double epsilon, long gated,
            const float *residual, float *y, float *inner) {
    if (!rows) return 0;
    Operands o = {x, norm, residual, y, inner, epsilon, gated};
    bool narrow = p->narrow && y;
    long wide = (p->inputs + p->ranks) * LANES, each = wide + narrow * p->inputs / 2 * LANES + LANES;
    long most = least(MOST_VECTORS, WIDE + MOST_BYTES / (sizeof(float) * each));
    long vectors = parts(rows, LANES * parts(rows, most * LANES));
    float *memory = floats(vectors * each);
    if (!memory) return 1;
    Matrix inputs = {memory, LANES, each}, halves = {narrow ? memory + wide : NULL, LANES, each};
#pragma omp parallel
    for (long row = 0; row < rows; row += vectors * LANES) {
        long count = least(vectors * LANES, rows - row);
        if (row) {
#pragma omp barrier
        }
        read_in(p, &o, row, count, inputs, halves);
        if (y) sum_up(p, &o, row, count, inputs, halves);
    }
    free(memory);
    return 0;
}

// An adapter's gradient: y = inner' x, from (rows, ranks) and (rows, width). Each has rows `down` numbers apart.
int correlate(float *inner, long inner_down, float *x, long x_down, long rows, long ranks, long width, float *y) {
    const long depth = 32;  // rows of x that are read side by side
    Matrix c = {y, width, LANES}, a = {inner, 1, inner_down}, b = {x, x_down, LANES};
#pragma omp parallel
    {
        long each = parts(width / LANES, omp_get_num_threads()), v = each * omp_get_thread_num();
        for (long k = 0; k < rows; k += depth)
            times(k > 0, corner(c, 0, v), corner(a, 0, k), corner(b, k, v), ranks, least(each, width / LANES - v),
                  least(depth, rows - k));
    }
    return 0;
}
