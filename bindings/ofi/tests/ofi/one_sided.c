/* RMA and atomics through libfabric's own interface. `a` initiates, and `b` is the target. */
#include <complex.h>
#include <math.h>

#include "ends.h"

enum { KEY = 7, OTHER_KEY, ORDERED = 8160, LONGEST = 1 << 20, MARGIN = 64 };
#define BOTH (FI_REMOTE_READ | FI_REMOTE_WRITE)

/* The region lies between two margins. */
static _Alignas(16) unsigned char memory[MARGIN + LONGEST + MARGIN], out[LONGEST], in[LONGEST + 1];
static unsigned char *const region = memory + MARGIN;
static struct fid_cntr *started, *served;

static struct fid_mr *expose(void *start, size_t len, uint64_t access, uint64_t key)
{
    struct fid_mr *mr;
    struct iovec iov = {start, len};
    struct fi_mr_attr attr = {.mr_iov = &iov, .iov_count = 1, .access = access, .requested_key = key};
    CHECK(fi_mr_regattr(domain, &attr, 0, &mr) == 0 && fi_mr_key(mr) == key);
    return mr;
}

static int is_zero(const unsigned char *bytes, size_t len)
{
    return len == 0 || (bytes[0] == 0 && !memcmp(bytes, bytes + 1, len - 1));
}

static int completes(uint64_t flags)
{
    struct fi_cq_err_entry entry = next(a);
    return !entry.err && entry.op_context == &first && entry.flags == flags;
}

static int is_refused(int err, const char *why)
{
    struct fi_cq_err_entry error = next(a);
    return error.err == err && error.op_context == &first && strstr(error.err_data, why);
}

static void writes_and_reads_of_every_size_touch_their_bytes_alone(void)
{
    const size_t lens[] = {0, 1, ORDERED, ORDERED + 1, 8192, 8193, 65536, 65537, LONGEST - 3};
    for (size_t at = 0; at < COUNT_OF(lens); at++) {
        size_t len = lens[at];
        memset(memory, 0, sizeof memory), memset(in, 0, sizeof in);
        CHECK(fi_write(a.ep, out + at % 3, len, NULL, b.address, 3, KEY, &first) == 0);
        CHECK(completes(FI_RMA | FI_WRITE) && !memcmp(region + 3, out + at % 3, len));
        CHECK(is_zero(memory, MARGIN + 3) && is_zero(region + 3 + len, LONGEST - 3 - len + MARGIN));
        CHECK(fi_read(a.ep, in, len, NULL, b.address, 3, KEY, &first) == 0);
        CHECK(completes(FI_RMA | FI_READ) && !memcmp(in, out + at % 3, len) && in[len] == 0);
    }
    CHECK(fi_cntr_read(started) == 2 * COUNT_OF(lens) && fi_cntr_wait(served, 2 * COUNT_OF(lens), -1) == 0);
    CHECK(stays_empty(b));
}

static void remote_cq_data_comes_once_the_bytes_are_there(void)
{
    for (size_t len = 8; len <= LONGEST; len *= 256) {
        memset(region, 0, len);
        CHECK(fi_writedata(a.ep, out, len, NULL, len + 1, b.address, 0, KEY, &first) == 0);
        struct fi_cq_err_entry entry = next(b);
        CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && !entry.op_context);
        CHECK(entry.data == len + 1 && entry.len == len && !memcmp(region, out, len));
        CHECK(completes(FI_RMA | FI_WRITE));
    }
}

static void an_inject_frees_its_buffer_at_once_and_is_only_counted(void)
{
    CHECK(fi_cntr_set(started, 0) == 0);
    for (size_t at = 0; at < 100; at++) {
        RETRY(fi_inject_write(a.ep, memcpy(in, out + at * 8192, 8192), 8192, b.address, at * 8192, KEY));
        memset(in, 0, 8192);
    }
    CHECK(fi_cntr_wait(started, 100, -1) == 0 && !memcmp(region, out, 100 * 8192) && stays_empty(a));
    CHECK(fi_inject_write(a.ep, out, 8193, b.address, 0, KEY) == -FI_EMSGSIZE);
}

/* There are more than may be under way, and than the peer has credits for. */
static void short_accesses_take_effect_in_the_order_started(void)
{
    static uint64_t seen[1000][2];
    const uint64_t one = 1;
    for (uint64_t round = 0; round < COUNT_OF(seen); round++) {
        uint64_t value = round * 10;
        RETRY(fi_inject_write(a.ep, &value, 8, b.address, 0, KEY));
        RETRY(fi_fetch_atomic(a.ep, &one, 1, NULL, &seen[round][0], NULL, b.address, 0, KEY,
                              FI_UINT64, FI_SUM, &first));
        RETRY(fi_read(a.ep, &seen[round][1], 8, NULL, b.address, 0, KEY, &first));
    }
    for (size_t left = 2 * COUNT_OF(seen); left > 0; left--)
        CHECK(next(a).err == 0);
    for (uint64_t round = 0; round < COUNT_OF(seen); round++)
        CHECK(seen[round][0] == round * 10 && seen[round][1] == round * 10 + 1);
}

static void a_refused_access_changes_nothing_and_fails_alone(void)
{
    struct fid_mr *mr, *read_only = expose(region, LONGEST, FI_REMOTE_READ, OTHER_KEY);
    struct end c = open_end(FI_MSG, 0);
    memset(memory, 0, sizeof memory);
    for (size_t len = 8; len <= LONGEST; len *= 50) {
        const uint64_t outside[] = {LONGEST - len + 1, LONGEST + 1, UINT64_MAX, -len};
        for (size_t at = 0; at < COUNT_OF(outside); at++) {
            CHECK(fi_write(a.ep, out, len, NULL, b.address, outside[at], KEY, &first) == 0);
            CHECK(is_refused(FI_EACCES, "not all inside"));
            CHECK(fi_read(a.ep, in, len, NULL, b.address, outside[at], KEY, &first) == 0);
            CHECK(is_refused(FI_EACCES, "not all inside"));
        }
        CHECK(fi_write(a.ep, out, len, NULL, b.address, 0, 99, &first) == 0);
        CHECK(is_refused(FI_EACCES, "key 0x63: no open memory region"));
        CHECK(fi_write(a.ep, out, len, NULL, b.address, 0, OTHER_KEY, &first) == 0);
        CHECK(is_refused(FI_EACCES, "without that access"));
        CHECK(fi_write(a.ep, out, len, NULL, c.address, 0, KEY, &first) == 0);
        CHECK(is_refused(FI_EOPNOTSUPP, "without the capability"));
    }
    CHECK(fi_fetch_atomic(a.ep, out, 8, NULL, in, NULL, b.address, 0, OTHER_KEY, FI_UINT8, FI_SUM, &first) == 0);
    CHECK(is_refused(FI_EACCES, "without that access"));
    CHECK(is_zero(memory, sizeof memory) && fi_cntr_readerr(started) == 4 * 11 + 1);
    CHECK(fi_fetch_atomic(a.ep, NULL, 8, NULL, in, NULL, b.address, 0, OTHER_KEY, FI_UINT8,
                          FI_ATOMIC_READ, &first) == 0);
    CHECK(completes(FI_ATOMIC | FI_READ));

    CHECK(fi_mr_reg(domain, in, 1, BOTH, 0, OTHER_KEY, 0, &mr, NULL) == -FI_ENOKEY);
    CHECK(fi_close(&expose(in, 1, FI_SEND, KEY)->fid) == 0 && fi_close(&read_only->fid) == 0);
    CHECK(fi_read(a.ep, in, 1, NULL, b.address, 0, OTHER_KEY, &first) == 0);
    CHECK(is_refused(FI_EACCES, "no open memory region"));
    CHECK(fi_read(a.ep, in, 1, NULL, b.address, 0, KEY, &first) == 0 && completes(FI_RMA | FI_READ));
    CHECK(fi_write(a.ep, NULL, 1, NULL, b.address, 0, KEY, &first) == -FI_EINVAL);
    close_end(c);
}

/* The close comes at each stage of the transfer in turn. */
static void a_region_is_left_alone_once_its_close_has_returned(void)
{
    for (int polls = 0; polls < 24; polls++) {
        struct fid_mr *mr = expose(memset(region, 0, LONGEST), LONGEST, BOTH, OTHER_KEY);
        int reads = polls % 2;
        CHECK((reads ? fi_read(a.ep, in, LONGEST, NULL, b.address, 0, OTHER_KEY, &first)
                     : fi_write(a.ep, out, LONGEST, NULL, b.address, 0, OTHER_KEY, &first)) == 0);
        for (int left = polls / 2; left > 0; left--)
            fi_cq_read(b.cq, NULL, 0);
        CHECK(fi_close(&mr->fid) == 0);
        int is_written = !memcmp(region, out, LONGEST);
        memset(region, reads, LONGEST);
        int err = next(a).err;
        CHECK(err == 0 || err == FI_EACCES);
        CHECK(reads ? err || is_zero(in, LONGEST) : is_zero(region, LONGEST) && is_written == !err);
    }
}

/* As MPICH does for a dynamic window. */
static void a_region_may_be_the_whole_address_space(void)
{
    struct fid_mr *mr = expose(NULL, UINTPTR_MAX, BOTH, OTHER_KEY);
    CHECK(fi_read(a.ep, in, 100, NULL, b.address, (uintptr_t)out, OTHER_KEY, &first) == 0);
    CHECK(completes(FI_RMA | FI_READ) && !memcmp(in, out, 100));
    CHECK(fi_read(a.ep, in, 1, NULL, b.address, 0, OTHER_KEY, &first) == 0);
    CHECK(is_refused(FI_EACCES, "not all inside") && fi_close(&mr->fid) == 0);
}

/* Runs one atomic by each call that has it, and compares with what C computed. */
static void try_atomic(int datatype, int op, size_t size, size_t count, const void *held,
                       const void *operands, const void *compares, const void *expected)
{
    size_t len = size * count, most;
    for (int fetches = op == FI_ATOMIC_READ || op >= FI_CSWAP; fetches < 2; fetches++) {
        /* An odd offset has no atomic of the processor's. */
        for (int offset = 0; offset < 2; offset++) {
            memcpy(region + offset, held, len);
            if (op >= FI_CSWAP)
                CHECK(fi_compare_atomicvalid(a.ep, datatype, op, &most) == 0 &&
                      fi_compare_atomic(a.ep, operands, count, NULL, compares, NULL, in, NULL,
                                        b.address, offset, KEY, datatype, op, &first) == 0);
            else if (fetches)
                CHECK(fi_fetch_atomicvalid(a.ep, datatype, op, &most) == 0 &&
                      fi_fetch_atomic(a.ep, operands, count, NULL, in, NULL, b.address, offset, KEY,
                                      datatype, op, &first) == 0);
            else
                CHECK(fi_atomicvalid(a.ep, datatype, op, &most) == 0 &&
                      fi_atomic(a.ep, operands, count, NULL, b.address, offset, KEY, datatype, op,
                                &first) == 0);
            CHECK(most >= count && completes(FI_ATOMIC | (fetches ? FI_READ : FI_WRITE)));
            if (memcmp(region + offset, expected, len) || (fetches && memcmp(in, held, len))) {
                fprintf(stderr, "operation %d on datatype %d is wrong\n", op, datatype);
                exit(1);
            }
        }
    }
}

/* `h` is held, `o` the operand and `c` the value to compare, in every combination of `values`. */
#define TRY(op, result)                                                       \
    do {                                                                      \
        for (size_t at = 0; at < COUNT_OF(held); at++) {                      \
            element h = held[at] = values[at % 6], o = operands[at] = values[at / 6 % 6]; \
            element c = compares[at] = values[at / 36];                       \
            expected[at] = (result), (void)h, (void)o, (void)c;               \
        }                                                                     \
        try_atomic(datatype, op, sizeof(element), COUNT_OF(held), held, operands, compares, expected); \
    } while (0)
#define ANY_NUMBER                                                            \
    TRY(FI_SUM, h + o); TRY(FI_PROD, h * o); TRY(FI_LOR, h || o); TRY(FI_LAND, h && o); \
    TRY(FI_LXOR, !h != !o); TRY(FI_ATOMIC_READ, h); TRY(FI_ATOMIC_WRITE, o);  \
    TRY(FI_CSWAP, c == h ? o : h); TRY(FI_CSWAP_NE, c != h ? o : h)
#define ORDERED_NUMBER                                                        \
    ANY_NUMBER; TRY(FI_MIN, o < h ? o : h); TRY(FI_MAX, o > h ? o : h);       \
    TRY(FI_CSWAP_LE, c <= h ? o : h); TRY(FI_CSWAP_LT, c < h ? o : h);        \
    TRY(FI_CSWAP_GE, c >= h ? o : h); TRY(FI_CSWAP_GT, c > h ? o : h)
#define INTEGER                                                               \
    ORDERED_NUMBER; TRY(FI_BOR, h | o); TRY(FI_BAND, h & o); TRY(FI_BXOR, h ^ o); \
    TRY(FI_MSWAP, (o & c) | (h & ~c))
#define ON(number, type, operations, ...)                                     \
    do {                                                                      \
        typedef type element;                                                 \
        const int datatype = number;                                          \
        const element values[6] = {__VA_ARGS__};                              \
        element held[216], operands[216], compares[216], expected[216];       \
        operations;                                                           \
    } while (0)
#define ON_INTEGER(number, type) ON(number, type, INTEGER, 0, 1, -1, 100, -77, (type)1 << (8 * sizeof(type) - 2))

static void every_atomic_computes_what_c_does(void)
{
    ON_INTEGER(FI_INT8, int8_t);
    ON_INTEGER(FI_UINT8, uint8_t);
    ON_INTEGER(FI_INT16, int16_t);
    ON_INTEGER(FI_UINT16, uint16_t);
    ON_INTEGER(FI_INT32, int32_t);
    ON_INTEGER(FI_UINT32, uint32_t);
    ON_INTEGER(FI_INT64, int64_t);
    ON_INTEGER(FI_UINT64, uint64_t);
    ON_INTEGER(FI_INT128, __int128);
    ON_INTEGER(FI_UINT128, unsigned __int128);
    ON(FI_FLOAT, float, ORDERED_NUMBER, 0, -0.0, 0.1, -3e30, 1e-40, NAN);
    ON(FI_DOUBLE, double, ORDERED_NUMBER, 0, -0.0, 0.1, -3e300, 1e-310, NAN);
    ON(FI_FLOAT_COMPLEX, float complex, ANY_NUMBER, 0, I, 1, 0.1 + 0.7 * I, -3.3 + I, 0.1 - 9 * I);
    ON(FI_DOUBLE_COMPLEX, double complex, ANY_NUMBER, 0, I, 1, 0.1 + 0.7 * I, -3.3 + I, 0.1 - 9 * I);
}

static void an_atomic_may_be_as_long_as_its_query_says_and_others_are_refused(void)
{
    struct fi_atomic_attr limits;
    size_t most;
    CHECK(fi_query_atomic(domain, FI_UINT32, FI_MSWAP, &limits, FI_COMPARE_ATOMIC) == 0 && limits.size == 4);
    try_atomic(FI_UINT32, FI_CSWAP, 4, limits.count, out, out + 1, out, out + 1);
    CHECK(fi_atomicvalid(a.ep, FI_UINT8, FI_ATOMIC_WRITE, &most) == 0);
    try_atomic(FI_UINT8, FI_ATOMIC_WRITE, 1, most, out, out + 1, NULL, out + 1);
    CHECK(fi_inject_atomic(a.ep, out, most + 1, b.address, 0, KEY, FI_UINT8, FI_SUM) == -FI_EMSGSIZE);
    CHECK(fi_inject_atomic(a.ep, out, 1, b.address, 0, KEY, FI_FLOAT, FI_BOR) == -FI_EOPNOTSUPP);
    CHECK(fi_atomicvalid(a.ep, FI_FLOAT_COMPLEX, FI_MIN, &most) == -FI_EOPNOTSUPP);
    CHECK(fi_atomicvalid(a.ep, FI_UINT8, FI_CSWAP, &most) == -FI_EOPNOTSUPP);
    CHECK(fi_atomicvalid(a.ep, FI_LONG_DOUBLE, FI_SUM, &most) == -FI_EOPNOTSUPP);
}

static void a_new_target_serves_an_access_within_a_few_polls(void)
{
    struct end c = open_end(FI_RMA | FI_TAGGED, 0);
    CHECK(fi_trecv(c.ep, NULL, 0, NULL, 0, 0, 0, &second) == 0);
    RETRY(fi_tinject(a.ep, NULL, 0, c.address, 0));
    CHECK(next(c).op_context == &second);
    region[0] = 0;
    CHECK(fi_write(a.ep, out, 1, NULL, c.address, 0, KEY, &first) == 0);
    for (int polls = 0; polls < 3; polls++)
        fi_cq_read(c.cq, NULL, 0);
    CHECK(region[0] == out[0] && completes(FI_RMA | FI_WRITE));
    close_end(c);
}

static void a_wildcard_receive_takes_no_part_of_an_access(void)
{
    CHECK(fi_trecv(a.ep, in, 8, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, &second) == 0);
    CHECK(fi_trecv(b.ep, in, 8, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, &second) == 0);
    CHECK(fi_write(a.ep, out, LONGEST, NULL, b.address, 0, KEY, &first) == 0);
    CHECK(completes(FI_RMA | FI_WRITE) && stays_empty(a) && stays_empty(b));
}

static void an_access_that_its_target_never_serves_ends_when_that_closes(void)
{
    CHECK(fi_write(a.ep, out, LONGEST, NULL, b.address, 0, KEY, &first) == 0);
    close_end(b);
    CHECK(is_refused(FI_ECONNRESET, "closed"));
}

int main(void)
{
    for (size_t at = 0; at < sizeof out; at++)
        out[at] = 1 + at % 251;
    open_domain();
    started = open_counter(), served = open_counter();
    const uint64_t caps = FI_RMA | FI_ATOMIC | FI_TAGGED;
    a = open_end_with(ask(hints_for(caps)), 0, started, FI_READ | FI_WRITE);
    b = open_end_with(ask(hints_for(caps | FI_RMA_EVENT)), 0, served, BOTH);
    struct fid_mr *mr = expose(region, LONGEST, BOTH, KEY);

    writes_and_reads_of_every_size_touch_their_bytes_alone();
    remote_cq_data_comes_once_the_bytes_are_there();
    an_inject_frees_its_buffer_at_once_and_is_only_counted();
    short_accesses_take_effect_in_the_order_started();
    a_refused_access_changes_nothing_and_fails_alone();
    a_region_is_left_alone_once_its_close_has_returned();
    a_region_may_be_the_whole_address_space();
    every_atomic_computes_what_c_does();
    an_atomic_may_be_as_long_as_its_query_says_and_others_are_refused();
    a_new_target_serves_an_access_within_a_few_polls();
    a_wildcard_receive_takes_no_part_of_an_access();
    an_access_that_its_target_never_serves_ends_when_that_closes();

    close_end(a);
    CHECK(fi_close(&started->fid) == 0 && fi_close(&served->fid) == 0);
    CHECK(fi_close(&domain->fid) == -FI_EBUSY && fi_close(&mr->fid) == 0);
    close_domain();
    return 0;
}
