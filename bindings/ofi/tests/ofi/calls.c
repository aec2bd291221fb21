/* Messages and control calls through libfabric's own interface: what MPI does not reach, and wrong use. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

#include "ends.h"
#include <rdma/providers/fi_prov.h>

static char text[16];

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
    const uint64_t lacking[] = {FI_FENCE, FI_COLLECTIVE, FI_MULTICAST, FI_HMEM, FI_TRIGGER};
    for (size_t at = 0; at < COUNT_OF(lacking); at++)
        CHECK(!ask(hints_for(FI_MSG | lacking[at])));
    struct fi_info *hints, *info;
#define REFUSED(field, value) CHECK((hints = hints_for(FI_MSG), hints->field = value, !ask(hints)))
    REFUSED(ep_attr->type, FI_EP_MSG);
    REFUSED(ep_attr->mem_tag_format, UINT64_MAX);
    REFUSED(tx_attr->inject_size, 8193);
    REFUSED(tx_attr->iov_limit, 2);
    REFUSED(tx_attr->op_flags, FI_COMMIT_COMPLETE);
    REFUSED(rx_attr->msg_order, FI_ORDER_SAW);
    REFUSED(ep_attr->max_order_waw_size, 8161);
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
    CHECK(info->ep_attr->mem_tag_format >> 63 && !(info->caps & (FI_MSG | FI_RMA | FI_DIRECTED_RECV)));
    fi_freeinfo(info);

    /* MPICH asks for exactly what comes without hints. */
    const uint64_t needed = FI_MSG | FI_MULTI_RECV | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_ATOMIC;
    CHECK((info = ask(NULL)) && (info->caps & needed) == needed && info->src_addr);
    CHECK(info->ep_attr->mem_tag_format >> 62 == 1 && info->domain_attr->mr_mode == 0);
    CHECK((info = ask(info)));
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

static void delivery_is_complete_once_the_peer_has_the_message_and_needs_no_receive(void)
{
    static char message[65536];
    struct fi_info *hints = hints_for(FI_TAGGED);
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    struct end c = open_end_with(ask(hints), 0, NULL, 0);
    for (size_t len = 1; len <= sizeof message; len *= 16) {
        CHECK(fi_tsend(c.ep, message, len, NULL, b.address, 11, &second) == 0 && next(c).err == 0);
        CHECK(recv_with(11, FI_PEEK | FI_DISCARD).len == len);
    }
    close_end(c);
    for (uint64_t inject = 0; inject <= FI_INJECT; inject += FI_INJECT) {
        RETRY(send_with(11, FI_COMPLETION | FI_TRANSMIT_COMPLETE | inject));
        CHECK(next(a).err == 0 && recv_with(11, FI_PEEK | FI_DISCARD).len == 6);
        CHECK(recv_with(11, FI_PEEK).err == FI_ENOMSG);
    }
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

static void a_peek_that_finds_nothing_writes_through_no_pointer_of_the_error_entry(void)
{
    struct fi_msg_tagged message = {.addr = FI_ADDR_UNSPEC, .tag = 9, .context = &first};
    struct fi_cq_err_entry error;
    memset(&error, 0x5a, sizeof error);
    CHECK(fi_trecvmsg(b.ep, &message, FI_PEEK) == 0 && fi_cq_readerr(b.cq, &error, 0) == 1);
    CHECK(error.err == FI_ENOMSG && error.err_data_size == 0);
    CHECK(strstr(fi_cq_strerror(b.cq, error.prov_errno, error.err_data, NULL, 0), "no message"));
}

static ssize_t post_for_many(char *buffer, size_t len, void *context)
{
    struct iovec iov = {buffer, len};
    struct fi_msg message = {&iov, NULL, 1, FI_ADDR_UNSPEC, context, 0};
    return fi_recvmsg(b.ep, &message, FI_MULTI_RECV);
}

static void multi_receive_buffers_fill_in_the_order_posted_and_say_when_they_are_released(void)
{
    static char buffers[2][30000], message[10000];
    const size_t lens[] = {5, 0, 9000, 10000, 1001, 10000, 10000, 1, 3};
    size_t least = 10000, got = 0, len = sizeof got, used = 0, filling = 0;
    CHECK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, len) == 0);
    CHECK(fi_getopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &got, &len) == 0 && got == least);
    CHECK(post_for_many(buffers[0], 30000, buffers[0]) == 0);
    CHECK(post_for_many(buffers[1], 30000, buffers[1]) == 0);
    CHECK(fi_recv(b.ep, text, sizeof text, NULL, a.address, text) == 0);
    for (size_t at = 0; at < COUNT_OF(lens); at++) {
        struct iovec iov = {memset(message, at + 1, sizeof message), lens[at]};
        struct fi_msg sent = {&iov, NULL, 1, b.address, &first, 0};
        CHECK(fi_sendmsg(a.ep, &sent, FI_COMPLETION) == 0 && next(a).err == 0);
    }
    for (size_t at = 0; filling < 2; at++) {
        struct fi_cq_err_entry entry = next(b);
        CHECK(!entry.err && entry.op_context == buffers[filling] && entry.len == lens[at]);
        CHECK(entry.buf == buffers[filling] + used);
        CHECK(!memcmp(entry.buf, memset(message, at + 1, sizeof message), entry.len));
        used += entry.len;
        int is_released = 30000 - used < least;
        CHECK(entry.flags == (FI_MSG | FI_RECV | (is_released ? FI_MULTI_RECV : 0)));
        if (is_released)
            filling++, used = 0;
    }
    CHECK(next(b).op_context == text && text[0] == 9);

    CHECK(post_for_many(buffers[0], 30000, &first) == 0 && post_for_many(buffers[1], 4, &second) == 0);
    CHECK(post_for_many(text, sizeof text, text) == 0 && fi_cancel(&b.ep->fid, text) == 0);
    CHECK(fi_cancel(&b.ep->fid, &first) == 0);
    for (int at = 0; at < 2; at++) {
        struct fi_cq_err_entry error = next(b);
        CHECK(error.err == FI_ECANCELED && error.flags & FI_MULTI_RECV);
        CHECK(error.op_context == (at ? (void *)&first : text));
    }
    RETRY(fi_inject(a.ep, "too long", 9, b.address));
    struct fi_cq_err_entry error = next(b);
    CHECK(error.err == FI_ETRUNC && error.flags & FI_MULTI_RECV && error.len == 4 && error.olen == 5);
}

static void a_receive_never_waits_for_a_multi_receive_buffer_that_was_posted_after_it(void)
{
    static char buffers[2][30000];
    struct iovec iov = {buffers[0], 1};
    struct fi_msg directed = {&iov, NULL, 1, a.address, &first, 0};
    CHECK(fi_recvmsg(b.ep, &directed, FI_MULTI_RECV | FI_COMPLETION) == 0);
    CHECK(fi_recv(b.ep, text, sizeof text, NULL, a.address, text) == 0);
    CHECK(post_for_many(buffers[1], 30000, &second) == 0);
    void *takers[] = {&first, &second, text};
    for (size_t at = 0; at < COUNT_OF(takers); at++) {
        RETRY(fi_inject(a.ep, "", 1, b.address));
        CHECK(next(b).op_context == takers[at]);
    }
    CHECK(fi_cancel(&b.ep->fid, &second) == 0 && next(b).err == FI_ECANCELED);
}

static void a_lost_peer_is_forgotten_with_its_address_but_its_messages_are_not(void)
{
    struct end c = open_end(FI_MSG | FI_TAGGED, 0);
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    RETRY(fi_tinject(c.ep, "left", 5, b.address, 21));
    CHECK(fi_trecv(b.ep, NULL, 0, NULL, c.address, 22, 0, &first) == 0);
    close_end(c);
    CHECK(next(b).err && fi_av_lookup(av, c.address, name, &len) == 0);
    for (int is_drained = 0; is_drained < 2; is_drained++) {
        CHECK(fi_av_remove(av, &c.address, 1, 0) == 0 && fi_av_insert(av, name, 1, &c.address, 0, NULL) == 1);
        CHECK(fi_trecv(b.ep, text, sizeof text, NULL, c.address, 21, 0, &first) == 0);
        /* A peer that is met anew is found to be gone, where the old one had closed. */
        struct fi_cq_err_entry entry = next(b);
        CHECK(is_drained ? entry.err == FI_EHOSTUNREACH : !entry.err && entry.len == 5);
    }
}

static void a_counter_counts_what_has_no_entry_and_an_error_ends_its_wait(void)
{
    struct fid_cntr *counter = open_counter();
    struct end c = open_end_with(ask(hints_for(FI_MSG)), FI_SELECTIVE_COMPLETION, counter, FI_SEND | FI_RECV);
    CHECK(fi_cntr_wait(counter, 1, 0) == -FI_ETIMEDOUT && fi_cntr_wait(counter, 1, 5) == -FI_ETIMEDOUT);
    CHECK(fi_recv(c.ep, text, sizeof text, NULL, 0, &first) == 0);
    RETRY(fi_inject(c.ep, "counted", 8, c.address));
    CHECK(fi_cntr_wait(counter, 2, -1) == 0 && fi_cntr_read(counter) == 2 && stays_empty(c));
    CHECK(fi_recv(c.ep, text, 1, NULL, 0, &first) == 0);
    RETRY(fi_inject(c.ep, "cut", 4, c.address));
    CHECK(fi_cntr_wait(counter, 4, -1) == -FI_EAVAIL && next(c).err == FI_ETRUNC);
    CHECK(fi_cntr_add(counter, 4) == 0 && fi_cntr_read(counter) == 7 && fi_cntr_readerr(counter) == 1);
    CHECK(fi_cntr_set(counter, 1) == 0 && fi_cntr_seterr(counter, 5) == 0);
    CHECK(fi_cntr_adderr(counter, 1) == 0 && fi_cntr_read(counter) == 1 && fi_cntr_readerr(counter) == 6);
    CHECK(fi_close(&counter->fid) == -FI_EBUSY);
    close_end(c);
    CHECK(fi_close(&counter->fid) == 0);
}

static fi_addr_t sender_to(struct end c)
{
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    CHECK(fi_recv(c.ep, NULL, 0, NULL, 0, &first) == 0);
    RETRY(fi_inject(b.ep, NULL, 0, c.address));
    CHECK(fi_cq_sreadfrom(c.cq, &entry, 1, &source, NULL, -1) == 1);
    return source;
}

static void a_completion_names_its_source_while_the_address_vector_has_it(void)
{
    struct end c = open_end(FI_MSG | FI_SOURCE, 0);
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    CHECK(sender_to(c) == b.address && sender_to(c) == b.address);
    CHECK(fi_av_lookup(av, b.address, name, &len) == 0 && fi_av_remove(av, &b.address, 1, 0) == 0);
    CHECK(sender_to(c) == FI_ADDR_NOTAVAIL);
    CHECK(fi_av_insert(av, name, 1, &b.address, 0, NULL) == 1 && sender_to(c) == b.address);
    close_end(c);
}

static void a_node_and_a_service_lead_to_the_endpoint_that_was_opened_with_them(const char *port)
{
    struct fi_info *hints = hints_for(FI_MSG), *server, *client;
    fi_addr_t found[2];
    CHECK(fi_getinfo(fi_version(), "127.0.0.1", "none", 0, hints, &client) == -FI_ENODATA);
    CHECK(fi_getinfo(fi_version(), "127.0.0.1", port, FI_SOURCE, hints, &server) == 0);
    CHECK(fi_getinfo(fi_version(), "127.0.0.1", port, 0, hints, &client) == 0);
    struct end c = open_end_with(server, 0, NULL, 0);
    CHECK(fi_av_insert(av, client->dest_addr, 1, &found[0], 0, NULL) == 1);
    CHECK(fi_av_insertsvc(av, "127.0.0.1", port, &found[1], 0, NULL) == 1);
    for (int at = 0; at < 2; at++) {
        CHECK(fi_recv(c.ep, text, sizeof text, NULL, 0, &first) == 0);
        RETRY(fi_inject(a.ep, "by name", 8, found[at]));
        CHECK(next(c).len == 8);
    }
    close_end(c);
    fi_freeinfo(hints), fi_freeinfo(client);
}

static atomic_int control_rounds;

/* Each of these moves a table that the other thread's data calls use. */
static void *make_control_calls(void *name)
{
    static struct fid_cq *queues[300];
    struct fi_cq_attr attr = {0};
    for (size_t at = 0; at < COUNT_OF(queues); at++, control_rounds++) {
        fi_addr_t address;
        CHECK(fi_cq_open(domain, &attr, &queues[at], NULL) == 0);
        CHECK(fi_av_insert(av, name, 1, &address, 0, NULL) == 1 && fi_av_remove(av, &address, 1, 0) == 0);
        if (at % 50 == 0)
            close_end(open_end(FI_MSG, 0));
    }
    for (size_t at = 0; at < COUNT_OF(queues); at++)
        CHECK(fi_close(&queues[at]->fid) == 0);
    control_rounds = -1;
    CHECK(fi_cq_signal(b.cq) == 0);
    return NULL;
}

static void another_thread_may_make_control_calls_under_fi_thread_domain(void)
{
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    pthread_t thread;
    struct fi_cq_tagged_entry entry;
    CHECK(fi_getname(&a.ep->fid, name, &len) == 0);
    CHECK(pthread_create(&thread, NULL, make_control_calls, name) == 0);
    for (int sent = 0, got; control_rounds >= 0; sent++) {
        CHECK(fi_trecv(b.ep, &got, sizeof got, NULL, a.address, 10, 0, &first) == 0);
        RETRY(fi_tinject(a.ep, &sent, sizeof sent, b.address, 10));
        CHECK(next(b).op_context == &first && got == sent);
    }
    CHECK(fi_cq_sread(b.cq, &entry, 1, NULL, -1) == -FI_EAGAIN && pthread_join(thread, NULL) == 0);
    CHECK(fi_cq_sread(b.cq, &entry, 1, NULL, 5) == -FI_EAGAIN);
}

static void wrong_arguments_are_refused_and_missing_calls_say_so(void)
{
    static char big[8193], name[FI_NAME_MAX];
    struct iovec two[2] = {{text, 1}, {text, 1}};
    struct fi_cq_attr waiting = {.wait_obj = FI_WAIT_FD};
    struct fid_cq *cq;
    fi_addr_t address;
    CHECK(fi_tsend(a.ep, NULL, 1, NULL, b.address, 0, &first) == -FI_EINVAL);
    CHECK(fi_recv(a.ep, NULL, 1, NULL, b.address, &first) == -FI_EINVAL);
    CHECK(fi_tsend(a.ep, text, 1, NULL, FI_ADDR_UNSPEC, 0, &first) == -FI_EINVAL);
    CHECK(fi_sendv(a.ep, two, NULL, 2, b.address, &first) == -FI_EINVAL);
    CHECK(fi_inject(a.ep, big, sizeof big, b.address) == -FI_EMSGSIZE);
    CHECK(send_with(0, FI_FENCE) == -FI_EBADFLAGS);
    CHECK(fi_av_insert(av, name, 1, &address, 0, NULL) == 0 && address == FI_ADDR_NOTAVAIL);
    CHECK(fi_cq_open(domain, &waiting, &cq, NULL) == -FI_ENOSYS);
    CHECK(fi_write(a.ep, text, 1, NULL, b.address, 0, 0, &first) == -FI_EOPNOTSUPP);
    CHECK(fi_shutdown(a.ep, 0) == -FI_ENOSYS);
    size_t option = 0, len = sizeof option;
    CHECK(fi_getopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &option, &len) == -FI_ENOPROTOOPT);
    CHECK(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &option, 1) == -FI_EINVAL);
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

/* The argument is a free TCP port. */
int main(int argc, char **argv)
{
    CHECK(argc == 2);
    the_provider_is_not_hidden_from_open_mpi_5_or_libfabric_2();
    getinfo_offers_only_what_works();
    open_domain();
    a = open_end(FI_MSG | FI_TAGGED, FI_SELECTIVE_COMPLETION);
    b = open_end(FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, 0);
    CHECK(a.address == 0 && b.address == 1);
    tagged_and_untagged_messages_stay_apart();
    without_fi_msg_a_tag_has_64_bits_and_without_directed_receive_any_source_matches();
    a_selective_sender_hears_only_what_it_asks_for();
    delivery_is_complete_once_the_peer_has_the_message_and_needs_no_receive();
    a_peek_leaves_a_claim_hides_and_a_discard_drops();
    receives_match_in_the_order_posted_on_a_busy_connection();
    truncation_and_cancellation_come_by_the_error_queue();
    a_peek_that_finds_nothing_writes_through_no_pointer_of_the_error_entry();
    multi_receive_buffers_fill_in_the_order_posted_and_say_when_they_are_released();
    a_receive_never_waits_for_a_multi_receive_buffer_that_was_posted_after_it();
    a_lost_peer_is_forgotten_with_its_address_but_its_messages_are_not();
    a_counter_counts_what_has_no_entry_and_an_error_ends_its_wait();
    a_completion_names_its_source_while_the_address_vector_has_it();
    a_node_and_a_service_lead_to_the_endpoint_that_was_opened_with_them(argv[1]);
    another_thread_may_make_control_calls_under_fi_thread_domain();
    wrong_arguments_are_refused_and_missing_calls_say_so();
    a_receive_from_a_closed_peer_ends_with_the_cause();
    close_end(b);
    close_domain();
    return 0;
}
