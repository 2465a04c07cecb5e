// Rotary encoding and attention over a tree. A block is LANES consecutive nodes, one in each lane, so a
// softmax runs down the lanes, and a key that a node can't see adds an exact zero to it.
#include "tiles.h"

// A pass over `nodes` nodes, from number `start` on. Block b reads keys[firsts[b]:firsts[b + 1]].
typedef struct {
    const float *cos, *sin;  // (nodes, size). The first half of sin is negated.
    int32_t *firsts, *keys;
    int32_t *seen_by;  // for each of those keys, a bit for each lane that sees it
    long start, nodes, heads, key_heads, size, most_keys;
    double scale;
} Pass;

// List each block's keys, by climbing from all its nodes at once. A parent comes before its children.
int find_keys(Pass *p, const int32_t *parents) {
    long count = p->firsts[0] = 0;
    for (long block = 0; block < parts(p->nodes, LANES); block++) {
        ints at = lane_numbers() + (int32_t)(block * LANES);
        at = (at + (int32_t)p->start) | (at >= (int32_t)p->nodes);
        for (;; count++) {
            int32_t key = -1, seen_by = 0;
            for (int lane = 0; lane < LANES; lane++) key = at[lane] > key ? at[lane] : key;
            if (key < 0) break;
            for (int lane = 0; lane < LANES; lane++) seen_by |= (at[lane] == key) << lane;
            at += (at == key) & (parents[key] - key);
            p->keys[count] = key;
            p->seen_by[count] = seen_by;
        }
        p->firsts[block + 1] = count;
        if (count - p->firsts[block] > p->most_keys) p->most_keys = count - p->firsts[block];
    }
    return 0;
}

// A `turn` of -1 undoes one of 1, and so gives its gradient.
INLINE void rotate(float *restrict to, const float *restrict from, const Pass *p, long node, float turn, float scale) {
    const float *cos = p->cos + node * p->size, *sin = p->sin + node * p->size;
    long half = p->size / 2;
    for (long i = 0; i < half; i++) {
        to[i] = scale * (from[i] * cos[i] + turn * from[half + i] * sin[i]);
        to[half + i] = scale * (from[half + i] * cos[half + i] + turn * from[i] * sin[half + i]);
    }
}

INLINE void copy_row(float *to, const float *from, long size) {
    for (long i = 0; i < size; i += LANES) VEC(to + i) = VEC(from + i);
}

static void store_keys_and_values(const Pass *p, const float *qkv, float *cache) {
    long size = p->size, width = p->key_heads * size;
#pragma omp for
    for (long node = 0; node < p->nodes; node++) {
        const float *from = qkv + node * (p->heads * size + 2 * width) + p->heads * size;
        float *to = cache + (p->start + node) * 2 * width;
        for (long i = 0; i < width; i += size) rotate(to + i, from + i, p, node, 1, 1);
        copy_row(to + width, from + width, width);
    }
}

// c = a b, where the rows of b and of c are `width` numbers, and lie one after another.
static void product(float *c, Matrix a, float *b, long rows, long width, long depth) {
    times(false, (Matrix){c, width, LANES}, a, (Matrix){b, width, LANES}, rows, width / LANES, depth);
}

// A thread's work on one block and one key head. A column is one node under one of the heads that share it.
typedef struct {
    long first, nodes, key_head, sharing, columns, count;
    const int32_t *keys, *seen_by;
    float *k, *v;                   // (keys, size)
    float *q, *dy;                  // (columns, size)
    float *lanes;                   // (size, columns)
    float *weights, *d_scores;      // (keys, columns)
} Work;

// Room for each thread's arrays, and for `more` numbers each. `share` gives a thread its own.
static long room(const Pass *p, long more) {
    long columns = p->heads / p->key_heads * LANES;
    return 2 * p->most_keys * (p->size + columns) + 3 * columns * p->size + more;
}

static Work share(const Pass *p, float *memory) {
    Work w = {.sharing = p->heads / p->key_heads, .columns = p->heads / p->key_heads * LANES, .k = memory};
    w.v = w.k + p->most_keys * p->size;
    w.q = w.v + p->most_keys * p->size;
    w.dy = w.q + w.columns * p->size;
    w.lanes = w.dy + w.columns * p->size;
    w.weights = w.lanes + w.columns * p->size;
    w.d_scores = w.weights + p->most_keys * w.columns;
    return w;
}

// Gather a task's queries, keys and values, and work out its attention weights.
static void weigh(const Pass *p, Work *w, long task, const float *qkv, const float *cache) {
    long block = task / p->key_heads, size = p->size, width = p->key_heads * size;
    w->key_head = task % p->key_heads;
    w->first = block * LANES;
    w->nodes = least(LANES, p->nodes - w->first);
    w->keys = p->keys + p->firsts[block];
    w->seen_by = p->seen_by + p->firsts[block];
    w->count = p->firsts[block + 1] - p->firsts[block];
    for (long i = 0; i < w->count; i++) {
        const float *from = cache + w->keys[i] * 2 * width + w->key_head * size;
        const float *later = cache + w->keys[least(i + 8, w->count - 1)] * 2 * width + w->key_head * size;
        for (long j = 0; j < size; j += 16) __builtin_prefetch(later + j), __builtin_prefetch(later + width + j);
        copy_row(w->k + i * size, from, size);
        copy_row(w->v + i * size, from + width, size);
    }
    for (long head = 0; head < w->sharing; head++) {
        float *q = w->q + head * LANES * size;
        for (long lane = 0; lane < LANES; lane++) {
            long node = w->first + least(lane, w->nodes - 1);
            const float *from = qkv + node * (p->heads * size + 2 * width);
            rotate(q + lane * size, from + (w->key_head * w->sharing + head) * size, p, node, 1, p->scale);
        }
        to_lanes(w->lanes + head * LANES, w->columns, q, size, LANES, size);
    }
    product(w->weights, (Matrix){w->k, size, 1}, w->lanes, w->count, w->columns, size);

    ints bits = 1 << lane_numbers();
    vec unseen = (vec){0} - INFINITY;
    for (float *scores = w->weights; scores < w->weights + w->columns; scores += LANES) {
        vec most = unseen, total = {0};
        for (long i = 0; i < w->count; i++) {
            vec score = either((bits & w->seen_by[i]) != 0, VEC(scores + i * w->columns), unseen);
            VEC(scores + i * w->columns) = score;
            most = either(score > most, score, most);
        }
        ints spare = lane_numbers() >= (int32_t)w->nodes;  // these lanes see nothing, and get weights of 0
        most = either(spare, (vec){0}, most);
        for (long i = 0; i < w->count; i++)
            total += VEC(scores + i * w->columns) = exponential(VEC(scores + i * w->columns) - most);
        vec inverse = either(spare, (vec){0}, 1 / total);
        for (long i = 0; i < w->count; i++) VEC(scores + i * w->columns) *= inverse;
    }
}

// From qkv, (nodes, heads + 2 key heads, size), to y, (nodes, heads, size). `cache` has a row for every node of
// the tree, (2 key heads, size), and this pass's are written.
int attend(const Pass *p, const float *qkv, float *cache, float *y) {
    long each = room(p, 0), size = p->size;
    float *memory = floats(omp_get_max_threads() * each);
    if (!memory) return 1;
#pragma omp parallel
    {
        store_keys_and_values(p, qkv, cache);
        Work w = share(p, memory + omp_get_thread_num() * each);
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < parts(p->nodes, LANES) * p->key_heads; task++) {
            weigh(p, &w, task, qkv, cache);
            product(w.lanes, (Matrix){w.v, 1, size}, w.weights, size, w.columns, w.count);
            for (long head = 0; head < w.sharing; head++)
                from_lanes(y + (w.first * p->heads + w.key_head * w.sharing + head) * size, p->heads * size,
                           w.lanes + head * LANES, w.columns, w.nodes, size);
        }
    }
    free(memory);
    return 0;
}

// Write a task's share of the queries' gradient, and add its share of the keys' and values' to `d_cache`.
static void differentiate(const Pass *p, Work *w, const float *dy, float *d_qkv, float *d_cache) {
    long size = p->size, width = p->key_heads * size, columns = w->columns;
    for (long head = 0; head < w->sharing; head++) {
        float *rows = w->dy + head * LANES * size;
        for (long lane = 0; lane < LANES; lane++) {
            long node = w->first + least(lane, w->nodes - 1);
            copy_row(rows + lane * size, dy + (node * p->heads + w->key_head * w->sharing + head) * size, size);
        }
        to_lanes(w->lanes + head * LANES, columns, rows, size, LANES, size);
    }
    product(w->d_scores, (Matrix){w->v, size, 1}, w->lanes, w->count, columns, size);
    for (long column = 0; column < columns; column += LANES) {
        vec mean = {0};
        for (long i = column; i < w->count * columns; i += columns) mean += VEC(w->weights + i) * VEC(w->d_scores + i);
        for (long i = column; i < w->count * columns; i += columns)
            VEC(w->d_scores + i) = VEC(w->weights + i) * (VEC(w->d_scores + i) - mean);
    }
    product(w->lanes, (Matrix){w->k, 1, size}, w->d_scores, size, columns, w->count);
    // The gradients of the keys and the values take their places.
    product(w->k, (Matrix){w->d_scores, columns, 1}, w->q, w->count, size, columns);
    product(w->v, (Matrix){w->weights, columns, 1}, w->dy, w->count, size, columns);
    for (long i = 0; i < w->count; i++)
        for (long j = 0; j < size; j += LANES) {
            float *to = d_cache + w->keys[i] * 2 * width + w->key_head * size + j;
            VEC(to) += VEC(w->k + i * size + j);
            VEC(to + width) += VEC(w->v + i * size + j);
        }
    for (long head = 0; head < w->sharing; head++) {
        from_lanes(w->q, size, w->lanes + head * LANES, columns, w->nodes, size);
        for (long lane = 0, node = w->first; lane < w->nodes; lane++, node++) {
            float *to = d_qkv + node * (p->heads * size + 2 * width) + (w->key_head * w->sharing + head) * size;
            rotate(to, w->q + lane * size, p, node, -1, p->scale);
        }
    }
}

// The gradient of qkv, for a pass over a whole tree. Each thread sums the keys' gradients apart, over tasks
// that are dealt out in turn, so the result is the same every time.
int attend_backward(const Pass *p, const float *qkv, const float *dy, float *d_qkv) {
    long size = p->size, width = p->key_heads * size, cached = p->nodes * 2 * width, each = room(p, cached);
    float *cache = floats(cached + omp_get_max_threads() * each);
    if (!cache) return 1;
#pragma omp parallel
    {
        float *sums = cache + cached, *d_cache = sums + omp_get_thread_num() * each;
        memset(d_cache, 0, cached * sizeof(float));
        store_keys_and_values(p, qkv, cache);
        Work w = share(p, d_cache + cached);
#pragma omp for schedule(static, 1)
        for (long task = 0; task < parts(p->nodes, LANES) * p->key_heads; task++) {
            weigh(p, &w, task, qkv, cache);
            differentiate(p, &w, dy, d_qkv, d_cache);
        }
#pragma omp for nowait
        for (long node = 0; node < p->nodes; node++) {
            float *sum = sums + node * 2 * width;
            float *to = d_qkv + node * (p->heads * size + 2 * width) + p->heads * size;
            for (long thread = 1; thread < omp_get_num_threads(); thread++)
                for (long i = 0; i < 2 * width; i += LANES) VEC(sum + i) += VEC(sum + thread * each + i);
            for (long i = 0; i < width; i += size) rotate(to + i, sum + i, p, node, -1, 1);
            copy_row(to + width, sum + width, width);
        }
    }
    free(cache);
    return 0;
}
