// Atomics, held against C's own arithmetic.
#include <complex.h>
#include <float.h>
#include <math.h>

#include "../harness/scenario.h"

enum { KEY = 7, LIMIT = 4096, WIDEST = sizeof(long double complex), OPS = FI_MSWAP + 1 };
enum family { BASE, FETCH, COMPARE, FAMILIES };
static const uint64_t BOTH_WAYS = FI_REMOTE_READ | FI_REMOTE_WRITE;

typedef unsigned __int128 bits;

// Few distinct values, so that comparisons come out every way, and then any at all.
static bits draw_integer(size_t size) {
    bits top = (bits)1 << (8 * size - 1),
         any = (bits)random_below(UINT64_MAX) << 64 | random_below(UINT64_MAX);
    const bits choices[] = {0, 1, ~(bits)0, top, top - 1, any, any, any};
    return choices[random_below(COUNT(choices))];
}

// A third fills the mantissa of every width.
static long double draw_real(void) {
    long double any = ((long double)random_below(2000) - 1000) / 3;
    const long double choices[] = {0,       -0.0L,    1,   INFINITY, NAN, FLT_TRUE_MIN,
                                   DBL_MAX, LDBL_MIN, any, any,      any};
    return choices[random_below(COUNT(choices))];
}

// Products of these are exact, so it does not matter whether the compiler fuses a multiply with an add.
static long double complex draw_complex(void) {
    const long double choices[] = {0, 0, 1.5, -7.25};
    long double real = choices[random_below(COUNT(choices))];
    return real + choices[random_below(COUNT(choices))] * I;
}

// The definitions in fi_atomic(3): `t` is the target, `b` the operand and `c` the compared value.
#define WHEN(code, value)                                                                                    \
    if (op == (code))                                                                                        \
    return (*result = (value)), true
#define ON_ANY(Wide)                                                                                         \
    WHEN(FI_SUM, (Wide)t + (Wide)b);                                                                         \
    WHEN(FI_PROD, (Wide)t *(Wide)b);                                                                         \
    WHEN(FI_LOR, t != 0 || b != 0);                                                                          \
    WHEN(FI_LAND, t != 0 && b != 0);                                                                         \
    WHEN(FI_LXOR, (t != 0) != (b != 0));                                                                     \
    WHEN(FI_ATOMIC_READ, t);                                                                                 \
    WHEN(FI_ATOMIC_WRITE, b);                                                                                \
    WHEN(FI_CSWAP, c == t ? b : t);                                                                          \
    WHEN(FI_CSWAP_NE, c != t ? b : t)
#define ON_ORDERED(Wide)                                                                                     \
    ON_ANY(Wide);                                                                                            \
    WHEN(FI_MIN, b < t ? b : t);                                                                             \
    WHEN(FI_MAX, b > t ? b : t);                                                                             \
    WHEN(FI_CSWAP_LE, c <= t ? b : t);                                                                       \
    WHEN(FI_CSWAP_LT, c < t ? b : t);                                                                        \
    WHEN(FI_CSWAP_GE, c >= t ? b : t);                                                                       \
    WHEN(FI_CSWAP_GT, c > t ? b : t)
#define ON_BITS(Wide)                                                                                        \
    ON_ORDERED(Wide);                                                                                        \
    WHEN(FI_BOR, t | b);                                                                                     \
    WHEN(FI_BAND, t &b);                                                                                     \
    WHEN(FI_BXOR, t ^ b);                                                                                    \
    WHEN(FI_MSWAP, (b & c) | (t & ~c))

// By value, since a long double has padding and a NaN has many forms.
static bool same_real(long double x, long double y) {
    return isnan(x) ? isnan(y) : x == y && !signbit(x) == !signbit(y);
}

struct type {
    size_t size;
    void (*draw)(void *element);
    // False if C has no such operation on the type.
    bool (*apply)(enum fi_op op, void *target, const void *operand, const void *compared);
    bool (*same)(const void *left, const void *right);
};

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-narrowing-conversions): types are arguments, and results
// wrap.
#define TYPE(name, T, operations, drawn, equal)                                                              \
    static bool compute_##name(enum fi_op op, T *result, T t, T b, T c) {                                    \
        operations;                                                                                          \
        return false;                                                                                        \
    }                                                                                                        \
    static T load_##name(const void *element) {                                                              \
        T value;                                                                                             \
        memcpy(&value, element, sizeof value);                                                               \
        return value;                                                                                        \
    }                                                                                                        \
    static void draw_##name(void *element) {                                                                 \
        T value = (T)(drawn);                                                                                \
        memcpy(element, &value, sizeof value);                                                               \
    }                                                                                                        \
    static bool apply_##name(enum fi_op op, void *target, const void *operand, const void *compared) {       \
        T value = load_##name(target);                                                                       \
        bool defined = compute_##name(op, &value, value, load_##name(operand), load_##name(compared));       \
        memcpy(target, &value, sizeof value);                                                                \
        return defined;                                                                                      \
    }                                                                                                        \
    static bool same_##name(const void *left, const void *right) {                                           \
        T x = load_##name(left), y = load_##name(right);                                                     \
        return equal;                                                                                        \
    }                                                                                                        \
    static const struct type name = {sizeof(T), draw_##name, apply_##name, same_##name}
#define INTEGER(name, T) TYPE(name, T, ON_BITS(bits), draw_integer(sizeof(T)), x == y)
#define REAL(name, T) TYPE(name, T, ON_ORDERED(T), draw_real(), same_real(x, y))
#define COMPLEX(name, T) TYPE(name, T, ON_ANY(T), draw_complex(), x == y)

INTEGER(i8, int8_t);
INTEGER(u8, uint8_t);
INTEGER(i16, int16_t);
INTEGER(u16, uint16_t);
INTEGER(i32, int32_t);
INTEGER(u32, uint32_t);
INTEGER(i64, int64_t);
INTEGER(u64, uint64_t);
INTEGER(i128, __int128);
INTEGER(u128, bits);
REAL(f32, float);
REAL(f64, double);
REAL(f_long, long double);
COMPLEX(c32, float complex);
COMPLEX(c64, double complex);
COMPLEX(c_long, long double complex);
// NOLINTEND(bugprone-macro-parentheses, bugprone-narrowing-conversions)

// In the order of enum fi_datatype.
static const struct type *const types[] = {&i8,  &u8,  &i16, &u16, &i32,    &u32,    &i64,  &u64,
                                           &f32, &f64, &c32, &c64, &f_long, &c_long, &i128, &u128};

struct atomic {
    enum family family;
    enum form form;
    enum fi_datatype datatype;
    enum fi_op op;
    size_t count;
    void *operands, *compared, *results;
    fi_addr_t peer;
    uint64_t offset, key, flags, data;
};

// Cuts an array into pieces, of which some are empty if the elements are few.
static void cut(struct fi_ioc *pieces, size_t count, struct atomic a, char *array) {
    for (size_t i = 0; i < count; i++) {
        size_t first = a.count * i / count;
        pieces[i].addr = array ? array + first * types[a.datatype]->size : NULL;
        pieces[i].count = a.count * (i + 1) / count - first;
    }
}

static ssize_t issue(struct node *node, struct atomic a, void *context) {
    struct fid_ep *ep = node->ep;
    struct fi_ioc in[MAX_PIECES], compared[2], out[3];
    cut(in, COUNT(in), a, a.operands);
    cut(compared, COUNT(compared), a, a.compared);
    cut(out, COUNT(out), a, a.results);
    struct fi_rma_ioc target = {a.offset, a.count, a.key};
    struct fi_msg_atomic message = {in, NULL,       COUNT(in), a.peer,  &target,
                                    1,  a.datatype, a.op,      context, a.data};
#define WHERE_AND_WHAT a.peer, a.offset, a.key, a.datatype, a.op
    if (a.form == INJECT)
        return fi_inject_atomic(ep, a.operands, a.count, WHERE_AND_WHAT);
    if (a.form == PLAIN && a.family == BASE)
        return fi_atomic(ep, a.operands, a.count, NULL, WHERE_AND_WHAT, context);
    if (a.form == PLAIN && a.family == FETCH)
        return fi_fetch_atomic(ep, a.operands, a.count, NULL, a.results, NULL, WHERE_AND_WHAT, context);
    if (a.form == PLAIN)
        return fi_compare_atomic(ep, a.operands, a.count, NULL, a.compared, NULL, a.results, NULL,
                                 WHERE_AND_WHAT, context);
    if (a.form == VECTOR && a.family == BASE)
        return fi_atomicv(ep, in, NULL, COUNT(in), WHERE_AND_WHAT, context);
    if (a.form == VECTOR && a.family == FETCH)
        return fi_fetch_atomicv(ep, in, NULL, COUNT(in), out, NULL, COUNT(out), WHERE_AND_WHAT, context);
    if (a.form == VECTOR)
        return fi_compare_atomicv(ep, in, NULL, COUNT(in), compared, NULL, COUNT(compared), out, NULL,
                                  COUNT(out), WHERE_AND_WHAT, context);
    if (a.family == BASE)
        return fi_atomicmsg(ep, &message, a.flags);
    if (a.family == FETCH)
        return fi_fetch_atomicmsg(ep, &message, out, NULL, COUNT(out), a.flags);
    return fi_compare_atomicmsg(ep, &message, compared, NULL, COUNT(compared), out, NULL, COUNT(out),
                                a.flags);
}

// Returns NULL for an inject.
static struct transfer *begin(struct node *node, struct atomic a) {
    struct transfer *call = a.form == INJECT ? NULL : new_call();
    ssize_t result;
    WHILE_WAITING ((result = issue(node, a, call)) == -FI_EAGAIN)
        progress(node);
    OK(result);
    return call;
}

static void end(struct node *node, struct transfer *call, enum family family, int error) {
    if (call)
        finish_call(node, call, FI_ATOMIC | (family == BASE ? FI_WRITE : FI_READ), error);
}

static void perform(struct node *node, struct atomic a, int error) {
    end(node, begin(node, a), a.family, error);
}

// An operation on one uint64_t.
static struct atomic on_word(enum family family, enum fi_op op, uint64_t *operand, uint64_t *result) {
    return (struct atomic){family, PLAIN, FI_UINT64, op, 1, operand, operand, result, ranks - 1, .key = KEY};
}

// Returns once every rank's atomics on `peer` have been executed.
static void settle(struct node *node, fi_addr_t peer) {
    uint64_t ignored;
    struct atomic read = on_word(FETCH, FI_ATOMIC_READ, NULL, &ignored);
    read.peer = peer;
    perform(node, read, 0);
    barrier(node);
}

static bool is_defined(struct atomic a) {
    char scratch[WIDEST] = {0};
    bool belongs = a.family == COMPARE ? a.op >= FI_CSWAP
                                       : a.op < FI_CSWAP && (a.family == FETCH || a.op != FI_ATOMIC_READ);
    return belongs && types[a.datatype]->apply(a.op, scratch, scratch, scratch);
}

static struct atomic nth_case(enum fi_datatype datatype, size_t index) {
    return (struct atomic){.family = index / OPS, .datatype = datatype, .op = index % OPS, .key = KEY};
}

// A case under way. Every rank draws the same values, and so knows what its peer does to it.
struct trial {
    struct atomic atomic;
    struct transfer *call;
    struct buffer operands, compared, results;
    char before[LIMIT], after[LIMIT];
};

static char *draw_array(struct buffer *buffer, const struct type *type, size_t count) {
    *buffer = buffer_new(count * type->size, 1);
    char *array = buffer->pieces[0].iov_base;
    for (size_t i = 0; i < count; i++)
        type->draw(array + i * type->size);
    return array;
}

static void set_up(struct trial *trial, struct atomic a, char *target) {
    const struct type *type = types[a.datatype];
    char *operands = draw_array(&trial->operands, type, a.count),
         *compared = draw_array(&trial->compared, type, a.count);
    trial->results = buffer_new(a.count * type->size, 1);
    for (size_t at = 0; at < a.count * type->size; at += type->size) {
        type->draw(trial->before + at);
        memcpy(target + at, trial->before + at, type->size);
        memcpy(trial->after + at, trial->before + at, type->size);
        CHECK(type->apply(a.op, trial->after + at, operands + at, compared + at));
    }
    a.operands = a.op == FI_ATOMIC_READ ? NULL : operands;
    a.compared = compared;
    a.results = trial->results.pieces[0].iov_base;
    trial->atomic = a;
}

static void describe(struct atomic a) {
    note("family %d, form %d, flags %#lx, datatype %d, op %d, count %zu", a.family, a.form, a.flags,
         a.datatype, a.op, a.count);
}

static void check_trial(struct trial *trial, const char *target, size_t room) {
    struct atomic a = trial->atomic;
    const struct type *type = types[a.datatype];
    size_t length = a.count * type->size;
    describe(a);
    for (size_t at = 0; at < length; at += type->size) {
        CHECK(type->same(target + at, trial->after + at));
        CHECK(a.family == BASE || type->same((char *)a.results + at, trial->before + at));
    }
    if (a.family == BASE)
        blank_check(a.results, length);
    blank_check(target + length, room - length);
    buffer_free(&trial->operands);
    buffer_free(&trial->compared);
    buffer_free(&trial->results);
}

// Each operation has a slot in the target. Forms, counts and alignment go by chance.
static void every_operation(struct node *node, enum fi_datatype datatype) {
    enum { CASES = FAMILIES * OPS, SLOT = LIMIT + 2 * WIDEST };
    static _Alignas(WIDEST) char memory[CASES * SLOT];
    static struct trial trials[CASES];
    struct fid_mr *mr;
    buffer_blank(&(struct buffer){.pieces = {{memory, sizeof memory}}, .count = 1});
    OK(fi_mr_reg(node->domain, memory, sizeof memory, BOTH_WAYS, 0, KEY, 0, &mr, NULL));
    size_t used = 0, most = LIMIT / types[datatype]->size;
    for (size_t i = 0; i < CASES; i++) {
        struct atomic a = nth_case(datatype, i);
        if (!is_defined(a))
            continue;
        const size_t counts[] = {1, 61, 61, 61, 61, 61, 61, most};
        a.count = counts[random_below(COUNT(counts))];
        a.form = random_below(a.family == BASE ? INJECT + 1 : INJECT);
        a.flags = a.form == MESSAGE && random_below(2) ? FI_INJECT : 0;
        a.peer = ranks - 1 - rank;
        a.offset = used * SLOT + (random_below(3) ? 0 : random_below(WIDEST));
        set_up(&trials[used++], a, memory + a.offset);
    }
    barrier(node);
    for (struct trial *trial = trials; trial < trials + used; trial++) {
        describe(trial->atomic);
        trial->call = begin(node, trial->atomic);
        if (!trial->call || trial->atomic.flags & FI_INJECT) {
            buffer_blank(&trial->operands);
            buffer_blank(&trial->compared);
        }
    }
    for (size_t i = 0; i < used; i++)
        end(node, trials[i].call, trials[i].atomic.family, 0);
    settle(node, ranks - 1 - rank);
    for (size_t i = 0; i < used; i++) {
        size_t lead = trials[i].atomic.offset % SLOT;
        blank_check(memory + i * SLOT, lead);
        check_trial(&trials[i], memory + i * SLOT + lead, SLOT - lead);
    }
    OK(fi_close(&mr->fid));
}

static void every_type(int rounds) {
    struct node *node = JOIN(.with_caps = FI_ATOMIC);
    for (size_t i = 0; i < rounds * COUNT(types); i++)
        every_operation(node, i % COUNT(types));
    node_leave(node);
}

SCENARIO(agree_with_c, .ranks = 2, .lossy = true) {
    every_type(1);
}

// With no peer to wait for, there is time to meet each operation in most forms.
SCENARIO(agree_with_c_on_self, .ranks = 1, .path = "self") {
    every_type(12);
}

SCENARIO(queries_agree_with_what_works, .ranks = 1, .path = "self",
         .may_warn = "^rsfab: (an atomic on .* is over the limit|this call has no atomic operation)") {
    int (*const is_valid[])(struct fid_ep *, enum fi_datatype, enum fi_op,
                            size_t *) = {fi_atomicvalid, fi_fetch_atomicvalid, fi_compare_atomicvalid};
    const uint64_t query_flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    static char in[LIMIT + WIDEST], out[LIMIT + WIDEST];
    struct node *node = JOIN(.with_caps = FI_ATOMIC);
    struct region region = region_open(node, sizeof in, BOTH_WAYS, KEY);
    struct fi_atomic_attr attributes;
    for (size_t i = 0; i < COUNT(types) * FAMILIES * OPS; i++) {
        struct atomic a = nth_case(i % COUNT(types), i / COUNT(types));
        size_t count = 0, size = types[a.datatype]->size;
        int expected = is_defined(a) ? 0 : -FI_EOPNOTSUPP;
        a.operands = a.compared = in;
        a.results = out;
        a.form = i / COUNT(types) % INJECT;
        a.count = 1;
        describe(a);
        CHECK_EQ(is_valid[a.family](node->ep, a.datatype, a.op, &count), expected);
        CHECK_EQ(fi_query_atomic(node->domain, a.datatype, a.op, &attributes, query_flags[a.family]),
                 expected);
        if (expected) {
            CHECK_EQ(issue(node, a, NULL), expected);
            continue;
        }
        CHECK_EQ(count, LIMIT / size);
        CHECK_EQ(attributes.count, count);
        CHECK_EQ(attributes.size, size);
        a.count = count + 1;
        CHECK_EQ(issue(node, a, NULL), -FI_EMSGSIZE);
        a.count = count;
        perform(node, a, 0);
    }
    CHECK_EQ(fi_query_atomic(node->domain, FI_VOID, FI_SUM, &attributes, 0), -FI_EOPNOTSUPP);
    CHECK_EQ(fi_query_atomic(node->domain, FI_INT32, FI_NOOP, &attributes, 0), -FI_EOPNOTSUPP);
    CHECK_EQ(fi_query_atomic(node->domain, FI_INT32, FI_SUM, &attributes, FI_TAGGED), -FI_EOPNOTSUPP);
    // Or else the tag would be taken for a key.
    struct atomic tagged = {BASE, MESSAGE, FI_INT32, FI_SUM, 1, in, .key = KEY, .flags = FI_TAGGED};
    CHECK_EQ(issue(node, tagged, NULL), -FI_EOPNOTSUPP);
    CHECK(fi_query_atomic(node->domain, FI_INT32, FI_SUM, &attributes, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC) <
          0);
    region_close(region);
    node_leave(node);
}

SCENARIO(keys_bounds_and_access_are_checked, .ranks = 2, .placement = ONE_HOST) {
    enum { OPEN_TO_ALL, READ_ONLY, WRITE_ONLY, REGIONS, UNKNOWN, SIZE = 64 };
    const uint64_t access[REGIONS] = {BOTH_WAYS, FI_REMOTE_READ, FI_REMOTE_WRITE};
    const struct {
        uint64_t key, offset;
        // The families that are refused, as bits.
        int families, error;
    } cases[] = {{UNKNOWN, 0, 7, FI_ENOKEY},
                 {OPEN_TO_ALL, SIZE - 7, 7, FI_EACCES},
                 {OPEN_TO_ALL, UINT64_MAX - 3, 7, FI_EACCES},
                 {READ_ONLY, 0, 7, FI_EACCES},
                 {WRITE_ONLY, 0, 1 << FETCH | 1 << COMPARE, FI_EACCES}};
    struct node *node = JOIN(.with_caps = FI_ATOMIC, .counters = true);
    struct region regions[REGIONS];
    for (int key = 0; key < REGIONS; key++) {
        regions[key] = region_open(node, SIZE, access[key], key);
        buffer_fill(&regions[key].buffer, key);
    }
    barrier(node);
    uint64_t one = 1, result = 0, failures[2] = {0};
    for (size_t i = 0; rank == 0 && i < COUNT(cases) * FAMILIES; i++) {
        enum family family = i % FAMILIES;
        struct atomic a = on_word(family, family == COMPARE ? FI_CSWAP_NE : FI_SUM, &one, &result);
        a.key = cases[i / FAMILIES].key;
        a.offset = cases[i / FAMILIES].offset;
        if (!(cases[i / FAMILIES].families >> family & 1))
            continue;
        note("case %zu, family %d", i / FAMILIES, family);
        perform(node, a, cases[i / FAMILIES].error);
        CHECK_EQ(result, 0);
        failures[family != BASE]++;
    }
    CHECK_EQ(fi_cntr_readerr(node->counters[WRITES]), failures[0]);
    CHECK_EQ(fi_cntr_readerr(node->counters[READS]), failures[1]);
    if (rank == 0) {
        OK(fi_inject_atomic(node->ep, &one, 1, 1, 0, UNKNOWN, FI_UINT64, FI_SUM));
        struct entry entry = next_entry(node);
        CHECK_EQ(entry.cq.err, FI_ENOKEY);
        CHECK(entry.cq.op_context == NULL);

        struct atomic read = on_word(FETCH, FI_ATOMIC_READ, NULL, &result);
        read.key = READ_ONLY;
        read.offset = SIZE - sizeof result;
        perform(node, read, 0);
        pattern_check(&result, sizeof result, READ_ONLY, read.offset);
    }
    barrier(node);
    for (int key = 0; key < REGIONS; key++) {
        buffer_check(&regions[key].buffer, key, SIZE);
        region_close(regions[key]);
    }
    node_leave(node);
}

// Reads and writes of one word go out in a burst, so each must see exactly those before it. The long RMA
// writes among them back the queue up.
SCENARIO(keep_all_four_orders, .ranks = 2, .lossy = true) {
    enum { STEPS = 600, BULK_KEY = 1 };
    const uint64_t orders =
        FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    struct node *node = JOIN(.with_caps = FI_ATOMIC);
    CHECK_EQ(node->info->tx_attr->msg_order & node->info->rx_attr->msg_order & orders, orders);
    struct region region = region_open(node, sizeof(uint64_t), BOTH_WAYS, KEY),
                  bulk = region_open(node, LARGE, BOTH_WAYS, BULK_KEY);
    memset(region.bytes, 0, sizeof(uint64_t));
    barrier(node);
    static struct {
        struct transfer *call, *ballast;
        enum family family;
        uint64_t operand, result, expected;
    } steps[STEPS];
    uint64_t word = 0;
    for (size_t i = 0; i < STEPS; i++) {
        const enum fi_op ops[] = {FI_ATOMIC_WRITE, FI_SUM, FI_ATOMIC_READ};
        enum fi_op op = ops[random_below(COUNT(ops))];
        steps[i].family = op == FI_ATOMIC_READ || random_below(2) ? FETCH : BASE;
        steps[i].operand = mix(i);
        steps[i].expected = steps[i].family == FETCH ? word : 0;
        u64.apply(op, &word, &steps[i].operand, &word);
        struct atomic a = on_word(steps[i].family, op, &steps[i].operand, &steps[i].result);
        a.peer = 1 - rank;
        a.form = a.family == BASE && random_below(2) ? INJECT : PLAIN;
        steps[i].call = begin(node, a);
        if (i % 200 == 100)
            steps[i].ballast = POST(node, WRITE, .peer = a.peer, .size = LARGE, .key = BULK_KEY);
    }
    for (size_t i = 0; i < STEPS; i++) {
        note("step %zu", i);
        end(node, steps[i].call, steps[i].family, 0);
        CHECK_EQ(steps[i].result, steps[i].expected);
        if (steps[i].ballast)
            finish(node, steps[i].ballast);
    }
    settle(node, 1 - rank);
    OK(memcmp(region.bytes, &word, sizeof word));
    region_close(bulk);
    region_close(region);
    node_leave(node);
}

// The provider's thread serves the others while the target adds to the same word in a tight loop. Each rank
// counts in a field of its own, so the value that it fetches tells whether any of its additions was lost or
// doubled.
SCENARIO(contend_with_each_other_and_the_target, .ranks = 4, .placement = ONE_HOST) {
    enum { BURSTS = 20, BURST = 50, FIELD = 10, TOTAL = BURSTS * BURST };
    static _Atomic uint64_t word;
    const int target = ranks - 1;
    const uint64_t mask = (1 << FIELD) - 1;
    struct node *node =
        JOIN(.with_caps = FI_ATOMIC, .progress = rank == target ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL);
    struct fid_mr *mr;
    OK(fi_mr_reg(node->domain, (void *)&word, sizeof word, BOTH_WAYS, 0, KEY, 0, &mr, NULL));
    barrier(node);
    uint64_t unit = 1ULL << FIELD * rank, all = TOTAL | TOTAL << FIELD | TOTAL << 2 * FIELD;
    if (rank == target) {
        uint64_t own = 0;
        WHILE_WAITING (word % unit != all)
            for (int i = 0; i < 1000; i++, own += unit)
                word += unit;
        CHECK_EQ(word, own + all);
    }
    for (int done = 0; rank != target && done < TOTAL; done += BURST) {
        uint64_t seen[BURST];
        struct transfer *calls[BURST];
        for (int i = 0; i < BURST; i++)
            calls[i] = begin(node, on_word(FETCH, FI_SUM, &unit, &seen[i]));
        for (int i = 0; i < BURST; i++) {
            end(node, calls[i], FETCH, 0);
            CHECK_EQ(seen[i] / unit & mask, done + i);
        }
    }
    barrier(node);
    OK(fi_close(&mr->fid));
    node_leave(node);
}

SCENARIO(are_counted_and_carry_data, .ranks = 2, .placement = ONE_HOST) {
    struct node *node = OPEN_BARE(.with_caps = FI_ATOMIC | FI_RMA_EVENT | FI_SOURCE, .counters = true);
    struct fid_cntr *written = counter_open(node), *read = counter_open(node);
    node_add_endpoint(node);
    OK(fi_ep_bind(node->ep, &written->fid, FI_REMOTE_WRITE));
    OK(fi_ep_bind(node->ep, &read->fid, FI_REMOTE_READ));
    OK(fi_enable(node->ep));
    node_meet(node);
    struct region region = region_open(node, sizeof(uint64_t), BOTH_WAYS, KEY);
    memset(region.bytes, 0, sizeof(uint64_t));
    barrier(node);
    uint64_t five = 5, result = 0;
    if (rank == 0) {
        struct atomic a = on_word(BASE, FI_SUM, &five, &result);
        perform(node, a, 0);
        a.form = INJECT;
        perform(node, a, 0);
        perform(node, on_word(FETCH, FI_SUM, &five, &result), 0);
        CHECK_EQ(result, 10);
        perform(node, on_word(COMPARE, FI_CSWAP, &five, &result), 0);
        CHECK_EQ(result, 15);
        a.form = MESSAGE;
        a.flags = FI_REMOTE_CQ_DATA;
        a.data = mix(1);
        perform(node, a, 0);
        await_count(node->counters[WRITES], 3);
        await_count(node->counters[READS], 2);
    } else {
        struct entry entry = next_entry(node);
        OK(entry.cq.err);
        CHECK(entry.cq.op_context == NULL);
        CHECK_EQ(entry.cq.flags, FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        CHECK_EQ(entry.cq.data, mix(1));
        CHECK_EQ(entry.source, 0);
        CHECK_EQ(load_u64(region.bytes), 20);
        await_count(written, 3);
        await_count(read, 2);
    }
    barrier(node);
    region_close(region);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_close(&written->fid));
    OK(fi_close(&read->fid));
    node_close(node);
}
