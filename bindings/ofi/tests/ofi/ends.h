/* What the tests of libfabric's interface share: endpoints in one process, and their completions. */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                    \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s, line %d: %s\n", __func__, __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)
/* Once is not enough while a connection is being made, or credits are under way. */
#define RETRY(call)                                  \
    do {                                             \
        ssize_t result;                              \
        while ((result = (call)) == -FI_EAGAIN)      \
            fi_cq_read(a.cq, NULL, 0);               \
        CHECK(result == 0);                          \
    } while (0)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

struct end {
    struct fid_ep *ep;
    struct fid_cq *cq;
    fi_addr_t address;
};

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct end a, b;
static struct fi_context first, second;

static inline struct fi_info *hints_for(uint64_t caps)
{
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("eagerlink");
    hints->caps = caps;
    return hints;
}

/* Frees the hints. */
static inline struct fi_info *ask(struct fi_info *hints)
{
    struct fi_info *info = NULL;
    fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    return info;
}

static inline void open_domain(void)
{
    struct fi_av_attr table = {.type = FI_AV_TABLE, .flags = FI_SYMMETRIC};
    struct fi_info *hints = hints_for(0), *info;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    CHECK((info = ask(hints)) && info->domain_attr->threading == FI_THREAD_DOMAIN);
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL) == 0);
    CHECK(fi_domain(fabric, info, &domain, NULL) == 0 && fi_av_open(domain, &table, &av, NULL) == 0);
    fi_freeinfo(info);
}

static inline void close_domain(void)
{
    CHECK(fi_close(&av->fid) == 0 && fi_close(&domain->fid) == 0 && fi_close(&fabric->fid) == 0);
}

static inline struct fid_cntr *open_counter(void)
{
    struct fid_cntr *counter;
    struct fi_cntr_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
    CHECK(fi_cntr_open(domain, &attr, &counter, NULL) == 0);
    return counter;
}

/* Frees `info`. `counter` may be null. */
static inline struct end open_end_with(struct fi_info *info, uint64_t bind_flags,
                                       struct fid_cntr *counter, uint64_t counted)
{
    struct end end;
    struct fi_cq_attr attr = {
        .format = FI_CQ_FORMAT_TAGGED, .flags = FI_AFFINITY, .wait_obj = FI_WAIT_UNSPEC};
    char name[FI_NAME_MAX];
    size_t len = 1;
    CHECK(fi_endpoint(domain, info, &end.ep, NULL) == 0);
    CHECK(fi_cq_open(domain, &attr, &end.cq, NULL) == 0);
    CHECK(fi_tinject(end.ep, NULL, 0, 0, 0) == -FI_EOPBADSTATE);
    CHECK(fi_enable(end.ep) == -FI_ENOCQ);
    CHECK(fi_ep_bind(end.ep, &end.cq->fid, FI_TRANSMIT | FI_RECV | bind_flags) == 0);
    CHECK(!counter || fi_ep_bind(end.ep, &counter->fid, counted) == 0);
    CHECK(fi_enable(end.ep) == -FI_ENOAV);
    CHECK(fi_ep_bind(end.ep, &av->fid, 0) == 0 && fi_enable(end.ep) == 0);
    CHECK(fi_getname(&end.ep->fid, name, &len) == -FI_ETOOSMALL && len <= sizeof name);
    CHECK(fi_getname(&end.ep->fid, name, &len) == 0);
    CHECK(fi_av_insert(av, name, 1, &end.address, 0, NULL) == 1);
    fi_freeinfo(info);
    return end;
}

static inline struct end open_end(uint64_t caps, uint64_t bind_flags)
{
    return open_end_with(ask(hints_for(caps)), bind_flags, NULL, 0);
}

static inline void close_end(struct end end)
{
    CHECK(fi_close(&end.ep->fid) == 0 && fi_close(&end.cq->fid) == 0);
}

/* The next completion, or the next error. */
static inline struct fi_cq_err_entry next(struct end end)
{
    struct fi_cq_err_entry entry = {0};
    ssize_t read;
    while ((read = fi_cq_read(end.cq, &entry, 1)) == -FI_EAGAIN)
        ;
    CHECK(read == 1 || (read == -FI_EAVAIL && fi_cq_readerr(end.cq, &entry, 0) == 1));
    return entry;
}

static inline int stays_empty(struct end end)
{
    struct fi_cq_tagged_entry entry;
    for (int polls = 0; polls < 200; polls++)
        if (fi_cq_read(end.cq, &entry, 1) != -FI_EAGAIN)
            return 0;
    return 1;
}
