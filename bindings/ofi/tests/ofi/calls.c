/* The provider through libfabric's own interface: what Open MPI does not reach, and wrong use. */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                           \
    do {                                                           \
        if (!(condition)) {                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                               \
        }                                                          \
    } while (0)
/* Once is not enough while a connection is being made, or credits are under way. */
#define RETRY(call)                                  \
    do {                                             \
        ssize_t result;                              \
        while ((result = (call)) == -FI_EAGAIN)      \
            fi_cq_read(a.cq, NULL, 0);               \
        CHECK(result == 0);                          \
    } while (0)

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
static char text[16];

static struct fi_info *hints_for(uint64_t caps)
{
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("eagerlink");
    hints->caps = caps;
    return hints;
}

/* Frees the hints. */
static struct fi_info *ask(struct fi_info *hints)
{
    struct fi_info *info = NULL;
    fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    return info;
}

static struct end open_end(uint64_t caps, uint64_t bind_flags)
{
    struct end end;
    struct fi_info *info = ask(hints_for(caps));
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .flags = FI_AFFINITY};
    char name[FI_NAME_MAX];
    size_t len = 1;
    CHECK(fi_endpoint(domain, info, &end.ep, NULL) == 0);
    CHECK(fi_cq_open(domain, &attr, &end.cq, NULL) == 0);
    CHECK(fi_tinject(end.ep, NULL, 0, 0, 0) == -FI_EOPBADSTATE);
    CHECK(fi_enable(end.ep) == -FI_ENOCQ);
    CHECK(fi_ep_bind(end.ep, &end.cq->fid, FI_TRANSMIT | FI_RECV | bind_flags) == 0);
    CHECK(fi_enable(end.ep) == -FI_ENOAV);
    CHECK(fi_ep_bind(end.ep, &av->fid, 0) == 0 && fi_enable(end.ep) == 0);
    CHECK(fi_getname(&end.ep->fid, name, &len) == -FI_ETOOSMALL && len <= sizeof name);
    CHECK(fi_getname(&end.ep->fid, name, &len) == 0);
    CHECK(fi_av_insert(av, name, 1, &end.address, 0, NULL) == 1);
    fi_freeinfo(info);
    return end;
}

static void close_end(struct end end)
{
    CHECK(fi_close(&end.ep->fid) == 0 && fi_close(&end.cq->fid) == 0);
}

/* The next completion, or the next error. */
static struct fi_cq_err_entry next(struct end end)
{
    struct fi_cq_err_entry entry = {0};
    ssize_t read;
    while ((read = fi_cq_read(end.cq, &entry, 1)) == -FI_EAGAIN)
        ;
    CHECK(read == 1 || (read == -FI_EAVAIL && fi_cq_readerr(end.cq, &entry, 0) == 1));
    return entry;
}

static int stays_empty(struct end end)
{
    struct fi_cq_tagged_entry entry;
    for (int polls = 0; polls < 200; polls++)
        if (fi_cq_read(end.cq, &entry, 1) != -FI_EAGAIN)
            return 0;
    return 1;
}

static ssize_t send_with(uint64_t tag, uint64_t flags)
{
    struct iovec iov = {"flags", 6};
    struct fi_msg_tagged message = {&iov, NULL, 1, b.address, tag, 0, &second, 77};
    return fi_tsendmsg(a.ep, &message, flags);
}

static struct fi_cq_err_entry recv_with(uint64_t tag, uint64_t flags)
{
    struct iovec iov = {text, sizeof text};
    struct fi_msg_tagged message = {&iov, NULL, 1, FI_ADDR_UNSPEC, tag, 0, &first, 0};
    CHECK(fi_trecvmsg(b.ep, &message, flags) == 0);
    return next(b);
}

/* An older libfabric refuses the request itself, so this reads what a newer one would go by. */
static void the_provider_is_not_hidden_from_open_mpi_5_or_libfabric_2(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/libeagerlink-fi.so", getenv("FI_PROVIDER_PATH"));
    struct fi_provider *(*entry)(void) = dlsym(dlopen(path, RTLD_NOW), "fi_prov_ini");
    CHECK(entry && entry()->fi_version >= FI_VERSION(2, 6));
}

static void getinfo_offers_only_what_works(void)
{
    const uint64_t lacking[] = {FI_RMA, FI_ATOMIC, FI_MULTI_RECV, FI_SOURCE, FI_HMEM, FI_TRIGGER};
    for (size_t at = 0; at < sizeof lacking / sizeof *lacking; at++)
        CHECK(!ask(hints_for(FI_MSG | lacking[at])));
    struct fi_info *hints, *info;
#define REFUSED(field, value) CHECK((hints = hints_for(FI_MSG), hints->field = value, !ask(hints)))
    REFUSED(ep_attr->type, FI_EP_MSG);
    REFUSED(ep_attr->mem_tag_format, UINT64_MAX);
    REFUSED(tx_attr->inject_size, 8193);
    REFUSED(tx_attr->iov_limit, 2);
    REFUSED(tx_attr->op_flags, FI_DELIVERY_COMPLETE);
    REFUSED(rx_attr->msg_order, FI_ORDER_RAW);
    REFUSED(domain_attr->data_progress, FI_PROGRESS_AUTO);
    REFUSED(domain_attr->name, strdup("other"));
    REFUSED(addr_format, FI_SOCKADDR_IN);
#if FI_MAJOR_VERSION >= 2
    REFUSED(domain_attr->max_group_id, 1);
    hints = hints_for(FI_TAGGED);
    hints->domain_attr->progress = FI_PROGRESS_CONTROL_UNIFIED;
    hints->ep_attr->mem_tag_format = FI_TAG_MPI;
    CHECK((info = ask(hints)) && info->ep_attr->mem_tag_format == FI_TAG_MPI);
    fi_freeinfo(info);
#endif

    hints = hints_for(FI_TAGGED);
    CHECK((info = ask(hints)) && !info->next && info->domain_attr->threading == FI_THREAD_SAFE);
    CHECK(info->ep_attr->mem_tag_format >> 63 && !(info->caps & (FI_MSG | FI_DIRECTED_RECV)));
    fi_freeinfo(info);

    struct fi_av_attr table = {.type = FI_AV_TABLE, .flags = FI_SYMMETRIC};
    hints = hints_for(0);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    CHECK((info = ask(hints)) && info->ep_attr->mem_tag_format >> 62 == 1);
    CHECK(info->domain_attr->threading == FI_THREAD_DOMAIN);
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL) == 0);
    CHECK(fi_domain(fabric, info, &domain, NULL) == 0 && fi_av_open(domain, &table, &av, NULL) == 0);
    fi_freeinfo(info);
}

static void tagged_and_untagged_messages_stay_apart(void)
{
    char plain[8];
    CHECK(fi_trecv(b.ep, text, sizeof text, NULL, a.address, 0, UINT64_MAX, &first) == 0);
    RETRY(fi_inject(a.ep, "plain", 6, b.address));
    CHECK(stays_empty(b));
    CHECK(fi_recv(b.ep, plain, sizeof plain, NULL, FI_ADDR_UNSPEC, &second) == 0);
    struct fi_cq_err_entry entry = next(b);
    CHECK(entry.op_context == &second && entry.flags == (FI_MSG | FI_RECV) && entry.len == 6);
    RETRY(fi_tinjectdata(a.ep, "tagged", 7, UINT64_MAX, b.address, INT64_MAX));
    entry = next(b);
    CHECK(entry.op_context == &first && entry.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
    CHECK(entry.tag == INT64_MAX && entry.data == UINT64_MAX);
    CHECK(!strcmp(plain, "plain") && !strcmp(text, "tagged") && stays_empty(a));
}

static void without_fi_msg_a_tag_has_64_bits_and_without_directed_receive_any_source_matches(void)
{
    struct end c = open_end(FI_TAGGED, 0);
    CHECK(fi_inject(c.ep, NULL, 0, c.address) == -FI_EOPNOTSUPP);
    CHECK(fi_trecv(c.ep, NULL, 0, NULL, a.address, UINT64_MAX, 0, &first) == 0);
    RETRY(fi_tinject(c.ep, NULL, 0, c.address, INT64_MAX));
    CHECK(stays_empty(c));
    RETRY(fi_tinject(c.ep, NULL, 0, c.address, UINT64_MAX));
    CHECK(next(c).tag == UINT64_MAX);
    close_end(c);
    CHECK(fi_av_remove(av, &c.address, 1, 0) == 0);
    CHECK(fi_tinject(a.ep, NULL, 0, c.address, 0) == -FI_EINVAL);
}

static void a_selective_sender_hears_only_what_it_asks_for(void)
{
    CHECK(send_with(1, 0) == 0 && recv_with(1, 0).flags == (FI_TAGGED | FI_RECV) && stays_empty(a));
    CHECK(send_with(2, FI_COMPLETION | FI_REMOTE_CQ_DATA) == 0);
    struct fi_cq_err_entry entry = next(a);
    CHECK(entry.op_context == &second && entry.flags == (FI_TAGGED | FI_SEND));
    CHECK(recv_with(2, 0).data == 77);
    CHECK(send_with(3, FI_COMPLETION | FI_MATCH_COMPLETE) == 0 && stays_empty(a));
    CHECK(recv_with(3, 0).len == 6 && next(a).op_context == &second);
}

static void a_peek_leaves_a_claim_hides_and_a_discard_drops(void)
{
    CHECK(recv_with(4, FI_PEEK).err == FI_ENOMSG);
    CHECK(send_with(4, 0) == 0);
    while (recv_with(4, FI_PEEK).err == FI_ENOMSG)
        ;
    CHECK(recv_with(4, FI_PEEK | FI_CLAIM).len == 6 && recv_with(4, FI_PEEK).err == FI_ENOMSG);
    memset(text, 0, sizeof text);
    CHECK(recv_with(4, FI_CLAIM).err == 0 && !strcmp(text, "flags"));
    CHECK(recv_with(4, FI_CLAIM).err == FI_EINVAL);

    CHECK(send_with(5, 0) == 0 && send_with(5, 0) == 0);
    while (recv_with(5, FI_PEEK | FI_DISCARD).err == FI_ENOMSG)
        ;
    while (recv_with(5, FI_PEEK | FI_CLAIM).err == FI_ENOMSG)
        ;
    CHECK(recv_with(5, FI_CLAIM | FI_DISCARD).err == 0 && recv_with(5, FI_PEEK).err == FI_ENOMSG);
}

static void truncation_and_cancellation_come_by_the_error_queue(void)
{
    CHECK(fi_trecv(b.ep, text, 2, NULL, a.address, 6, 0, &first) == 0);
    CHECK(fi_trecv(b.ep, text, 2, NULL, a.address, 7, 0, &second) == 0);
    CHECK(send_with(6, FI_REMOTE_CQ_DATA) == 0);
    struct fi_cq_err_entry error = next(b);
    CHECK(error.err == FI_ETRUNC && error.op_context == &first && error.tag == 6);
    CHECK(error.len == 2 && error.olen == 4 && error.data == 77);
    CHECK(strstr(fi_cq_strerror(b.cq, error.prov_errno, error.err_data, NULL, 0), "has 6 bytes"));

    CHECK(fi_cancel(&b.ep->fid, &first) == 0 && stays_empty(b));
    CHECK(fi_cancel(&b.ep->fid, &second) == 0);
    error = (struct fi_cq_err_entry){.err_data = text, .err_data_size = 4};
    CHECK(fi_cq_readerr(b.cq, &error, 0) == 1 && error.err == FI_ECANCELED);
    CHECK(error.op_context == &second && strlen(text) == 3);
    CHECK(fi_cq_readerr(b.cq, &error, 0) == -FI_EAGAIN);
}

/* By now the messages go by the ring, from which the newest receive is served directly. */
static void receives_match_in_the_order_posted_on_a_busy_connection(void)
{
    for (int round = 0; round < 100; round++) {
        int got[2] = {0}, sent[2] = {round + 1, round + 2}, both = round % 2;
        CHECK(fi_trecv(b.ep, &got[0], sizeof *got, NULL, a.address, 8, 0, &first) == 0);
        CHECK(!both || fi_trecv(b.ep, &got[1], sizeof *got, NULL, a.address, 8, 0, &second) == 0);
        for (int at = 0; at <= both; at++)
            RETRY(fi_tinjectdata(a.ep, &sent[at], sizeof *sent, round, b.address, 8));
        struct fi_cq_err_entry entry = next(b);
        CHECK(entry.op_context == &first && got[0] == sent[0]);
        CHECK(entry.len == sizeof *sent && entry.tag == 8 && entry.data == (uint64_t)round);
        CHECK(!both || (next(b).op_context == &second && got[1] == sent[1]));
    }
    /* A peek must not see the message that an earlier receive takes. */
    CHECK(fi_trecv(b.ep, text, sizeof text, NULL, a.address, 8, 0, &second) == 0);
    CHECK(send_with(8, 0) == 0);
    CHECK(recv_with(8, FI_PEEK).err + next(b).err == FI_ENOMSG);
}

static void wrong_arguments_are_refused_and_missing_calls_say_so(void)
{
    static char big[8193], name[FI_NAME_MAX];
    struct iovec two[2] = {{text, 1}, {text, 1}};
    struct fi_cq_attr waiting = {.wait_obj = FI_WAIT_FD};
    struct fid_cq *cq;
    struct fid_mr *mr;
    fi_addr_t address;
    CHECK(fi_tsend(a.ep, NULL, 1, NULL, b.address, 0, &first) == -FI_EINVAL);
    CHECK(fi_recv(a.ep, NULL, 1, NULL, b.address, &first) == -FI_EINVAL);
    CHECK(fi_tsend(a.ep, text, 1, NULL, FI_ADDR_UNSPEC, 0, &first) == -FI_EINVAL);
    CHECK(fi_sendv(a.ep, two, NULL, 2, b.address, &first) == -FI_EINVAL);
    CHECK(fi_inject(a.ep, big, sizeof big, b.address) == -FI_EMSGSIZE);
    CHECK(send_with(0, FI_FENCE) == -FI_EBADFLAGS);
    CHECK(fi_av_insert(av, name, 1, &address, 0, NULL) == 0 && address == FI_ADDR_NOTAVAIL);
    CHECK(fi_cq_open(domain, &waiting, &cq, NULL) == -FI_ENOSYS);
    CHECK(fi_mr_reg(domain, text, 1, FI_SEND, 0, 0, 0, &mr, NULL) == -FI_ENOSYS);
    CHECK(fi_write(a.ep, text, 1, NULL, b.address, 0, 0, &first) == -FI_ENOSYS);
    CHECK(fi_inject_atomic(a.ep, text, 1, b.address, 0, 0, FI_UINT8, FI_SUM) == -FI_ENOSYS);
    CHECK(fi_cq_sread(a.cq, big, 1, NULL, 0) == -FI_ENOSYS && fi_shutdown(a.ep, 0) == -FI_ENOSYS);
    size_t option = 0, len = sizeof option;
    CHECK(fi_getopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &option, &len) == -FI_ENOPROTOOPT);
    CHECK(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &option, len) == -FI_ENOPROTOOPT);
    CHECK(fi_close(&a.cq->fid) == -FI_EBUSY && fi_close(&av->fid) == -FI_EBUSY);
    CHECK(fi_close(&domain->fid) == -FI_EBUSY && fi_close(&fabric->fid) == -FI_EBUSY);
    CHECK(stays_empty(a));
}

static void a_receive_from_a_closed_peer_ends_with_the_cause(void)
{
    CHECK(fi_trecv(b.ep, NULL, 0, NULL, a.address, 0, 0, &first) == 0);
    close_end(a);
    struct fi_cq_err_entry error = next(b);
    CHECK(error.err == FI_ECONNRESET && strstr(error.err_data, "closed"));
}

int main(void)
{
    the_provider_is_not_hidden_from_open_mpi_5_or_libfabric_2();
    getinfo_offers_only_what_works();
    a = open_end(FI_MSG | FI_TAGGED, FI_SELECTIVE_COMPLETION);
    b = open_end(FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, 0);
    CHECK(a.address == 0 && b.address == 1);
    tagged_and_untagged_messages_stay_apart();
    without_fi_msg_a_tag_has_64_bits_and_without_directed_receive_any_source_matches();
    a_selective_sender_hears_only_what_it_asks_for();
    a_peek_leaves_a_claim_hides_and_a_discard_drops();
    receives_match_in_the_order_posted_on_a_busy_connection();
    truncation_and_cancellation_come_by_the_error_queue();
    wrong_arguments_are_refused_and_missing_calls_say_so();
    a_receive_from_a_closed_peer_ends_with_the_cause();
    close_end(b);
    CHECK(fi_close(&av->fid) == 0 && fi_close(&domain->fid) == 0 && fi_close(&fabric->fid) == 0);
    return 0;
}
