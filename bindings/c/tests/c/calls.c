/* Every call of the C library, used rightly and wrongly, by two endpoints on one thread. */
#include <eagerlink.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, eagerlink_last_error()); \
            exit(1);                                                                      \
        }                                                                                 \
    } while (0)
#define OK(call) CHECK((call) == EAGERLINK_OK)
#define FAILS(call, code, words) \
    CHECK((call) == EAGERLINK_ERR_##code && strstr(eagerlink_last_error(), words))

enum { PATIENCE = 30000, LONG = 1 << 20 };
static const uint64_t EXACT = EAGERLINK_EXACT_TAG;

static eagerlink_endpoint *a, *b;
static eagerlink_peer to_a, to_b;
static eagerlink_status status = EAGERLINK_INIT(eagerlink_status);
static eagerlink_completion completion = EAGERLINK_INIT(eagerlink_completion);

static eagerlink_peer introduce(eagerlink_endpoint *to, eagerlink_endpoint *whom)
{
    char address[EAGERLINK_ADDRESS_LEN];
    eagerlink_peer peer;
    OK(eagerlink_address(whom, address));
    OK(eagerlink_add_peer(to, address, sizeof address, &peer));
    return peer;
}

static eagerlink_envelope for_b(uint64_t tag, uint64_t flags)
{
    eagerlink_envelope envelope = EAGERLINK_INIT(eagerlink_envelope);
    envelope.peer = to_b, envelope.tag = tag, envelope.flags = flags, envelope.data = 99;
    return envelope;
}

static eagerlink_result finish(eagerlink_endpoint *endpoint, eagerlink_request request)
{
    for (bool done = false; !done;) {
        OK(eagerlink_progress(endpoint == a ? b : a, NULL));
        OK(eagerlink_test(endpoint, request, &done, &completion, &status));
    }
    CHECK(completion.request == request);
    return completion.result;
}

static const char *device(void)
{
    const char *name = getenv("EAGERLINK_DEVICE");
    return name ? name : "shm";
}

static void a_configuration_refuses_a_bad_value_and_stays_usable(void)
{
    eagerlink_config *config;
    OK(eagerlink_config_new(&config));
    FAILS(eagerlink_config_set(config, "retry_cnt", "8"), INVALID, "retry_cnt");
    FAILS(eagerlink_config_set(config, NULL, "1"), INVALID, "`key` is NULL");
    FAILS(eagerlink_config_set_device(config, "\xff"), INVALID, "UTF-8");
    FAILS(eagerlink_config_set_transport(config, 7), INVALID, "transport");
    CHECK(eagerlink_last_error_peer() == EAGERLINK_ANY_PEER);
    CHECK(eagerlink_config_add_params_file(config, "absent.ini") < 0);
    CHECK(strstr(eagerlink_last_error(), "absent.ini"));
    OK(eagerlink_config_set(config, "retry_cnt", "3"));
    OK(eagerlink_config_set_default(config, "trusted_peers", "1"));
    OK(eagerlink_config_set_gid_index(config, 0));
    OK(eagerlink_config_set_yield_after(config, 5));
    OK(eagerlink_config_set_sleep_after(config, 500));
    OK(eagerlink_config_set_device(config, "absent0"));
    FAILS(eagerlink_open(config, &a), UNAVAILABLE, "absent0");
    OK(eagerlink_config_set_device(config, device()));
    OK(eagerlink_open(config, &a));
    OK(eagerlink_open(config, &b));
    eagerlink_config_free(config);
    to_a = introduce(b, a), to_b = introduce(a, b);
}

static void a_receive_reports_the_tag_the_data_and_the_true_length(void)
{
    char text[4];
    eagerlink_envelope envelope = for_b(0x1207, EAGERLINK_HAS_DATA);
    OK(eagerlink_send_with(a, &envelope, "abcdef", 6, PATIENCE));
    FAILS(eagerlink_recv(b, to_a, 8, 0xff, text, 4, 1, NULL), TIMED_OUT, "");
    FAILS(eagerlink_recv(b, EAGERLINK_ANY_PEER, 7, 0xff, text, 4, EAGERLINK_FOREVER, &status),
          TRUNCATED, "6 bytes");
    CHECK(status.peer == to_a && status.tag == 0x1207 && status.len == 6);
    CHECK(status.flags == EAGERLINK_HAS_DATA && status.data == 99 && !memcmp(text, "abcd", 4));
}

static void a_claimed_message_is_hidden_from_others(void)
{
    char text[8];
    bool sent, found = false;
    eagerlink_claim claim;
    eagerlink_envelope envelope = for_b(1, 0);
    OK(eagerlink_try_send(a, &envelope, "one", 4, &sent));
    CHECK(sent);
    while (!found)
        OK(eagerlink_probe(b, to_a, 0, EAGERLINK_ANY_TAG, &found, &status));
    CHECK(status.len == 4 && status.flags == 0);
    FAILS(eagerlink_matched_probe(b, to_a, 1, EXACT, &found, NULL, NULL), INVALID, "`claim`");
    OK(eagerlink_matched_probe(b, to_a, 1, EXACT, &found, &claim, NULL));
    CHECK(found);
    OK(eagerlink_probe(b, to_a, 1, EXACT, &found, NULL));
    CHECK(!found);
    OK(eagerlink_recv_claimed(b, claim, text, sizeof text, NULL));
    CHECK(!strcmp(text, "one"));
    eagerlink_request again;
    OK(eagerlink_start_recv_claimed(b, claim, text, sizeof text, &again));
    FAILS(finish(b, again), INVALID, "already");
}

static void requests_end_once_or_are_cancelled(void)
{
    bool done, cancelled;
    eagerlink_request send, recv;
    eagerlink_envelope envelope = for_b(2, EAGERLINK_SYNCHRONOUS);
    OK(eagerlink_start_send(a, &envelope, NULL, 0, &send));
    OK(eagerlink_start_recv(b, to_a, 3, EXACT, NULL, 0, &recv));
    FAILS(eagerlink_wait(a, send, 5, &completion, NULL), TIMED_OUT, "goes on");
    FAILS(eagerlink_wait_any(b, 1, &completion, NULL), TIMED_OUT, "1 ms");
    OK(eagerlink_cancel(b, recv, &cancelled));
    OK(eagerlink_test_any(b, &done, &completion, NULL));
    CHECK(cancelled && done && completion.result == EAGERLINK_ERR_CANCELLED);
    FAILS(eagerlink_test(b, recv, &done, &completion, NULL), INVALID, "already");
    OK(eagerlink_start_recv(b, to_a, 2, EXACT, NULL, 0, &recv));
    OK(finish(a, send));
    OK(eagerlink_wait_any(b, PATIENCE, &completion, &status));
    CHECK(completion.request == recv && status.tag == 2);
}

static void completions_come_in_batches_that_end_at_a_failure(void)
{
    eagerlink_request recvs[4];
    eagerlink_completion ended[4];
    eagerlink_status messages[4];
    eagerlink_peer self = introduce(b, b);
    size_t count;
    bool by_adapter, done;
    for (int tag = 0; tag < 4; tag++)
        OK(eagerlink_start_recv(b, self, tag, EXACT, NULL, 0, &recvs[tag]));
    CHECK(eagerlink_request_index(recvs[0]) != eagerlink_request_index(recvs[1]));
    CHECK(eagerlink_request_index(recvs[3]) < 64);
    OK(eagerlink_test_some(b, ended, messages, 4, &count));
    CHECK(count == 0);
    for (int tag = 0; tag < 4; tag++)
        OK(eagerlink_send(b, self, tag, "x", tag == 2));
    OK(eagerlink_wait(b, recvs[3], PATIENCE, &completion, NULL));
    OK(eagerlink_start_recv(b, self, 4, EXACT, NULL, 0, &recvs[3]));
    OK(eagerlink_cancel(b, recvs[3], NULL));

    OK(eagerlink_test_some(b, ended, messages, 1, &count));
    CHECK(count == 1 && ended[0].request == recvs[0]);
    OK(eagerlink_test_some(b, ended, messages, 4, &count));
    CHECK(count == 2 && messages[0].tag == 1 && ended[1].result == EAGERLINK_ERR_TRUNCATED);
    OK(eagerlink_test(b, recvs[3], &done, &completion, NULL));
    FAILS(eagerlink_test_some(b, ended, messages, 0, &count), INVALID, "room");
    OK(eagerlink_uses_adapter(b, to_a, &by_adapter));
    CHECK(done && by_adapter == (strcmp(device(), "shm") != 0));
    eagerlink_route route = EAGERLINK_INIT(eagerlink_route);
    OK(eagerlink_peer_info(b, to_a, &route));
    CHECK(!strcmp(route.device, device()) && strstr(route.local, "GID") && strstr(route.remote, "GID"));
    CHECK(strstr(route.reason, by_adapter ? "on one subnet" : "on this host"));
}

static void a_long_message_moves_between_registered_memory(void)
{
    void *from;
    char *to = malloc(LONG);
    eagerlink_memory *allocated, *registered;
    eagerlink_request send, recv;
    eagerlink_envelope envelope = for_b(4, 0);
    OK(eagerlink_alloc(a, LONG, &from, &allocated));
    OK(eagerlink_register(b, to, LONG, &registered));
    for (int at = 0; at < LONG; at++)
        ((char *)from)[at] = at % 251;
    OK(eagerlink_start_send(a, &envelope, from, LONG, &send));
    OK(eagerlink_start_recv(b, to_a, 4, EXACT, to, LONG, &recv));
    OK(finish(a, send));
    OK(finish(b, recv));
    CHECK(status.len == LONG && !memcmp(from, to, LONG));
    eagerlink_memory_free(allocated);
    eagerlink_memory_free(registered);
    free(to);

    eagerlink_traffic traffic = EAGERLINK_INIT(eagerlink_traffic);
    OK(eagerlink_count_traffic(b, to_a, EAGERLINK_PATH_RENDEZVOUS, &traffic));
    CHECK(traffic.messages_sent == 0 && traffic.bytes_received == LONG);
    FAILS(eagerlink_count_traffic(b, EAGERLINK_ANY_PEER, -1, &traffic), INVALID, "path");
}

static void a_window_takes_puts_gets_and_atomics_within_its_bounds(void)
{
    eagerlink_window *window;
    eagerlink_remote_window *remote;
    char key[EAGERLINK_WINDOW_KEY_LEN];
    uint64_t word = 5, old;
    size_t len;
    void *start;
    OK(eagerlink_window_create(b, 64, &window));
    OK(eagerlink_window_key(window, key));
    OK(eagerlink_window_write(window, 8, &word, 8));
    FAILS(eagerlink_remote_window_open(a, key, 8, &remote, NULL), INVALID, "key");
    OK(eagerlink_remote_window_open(a, key, sizeof key, &remote, &len));
    OK(eagerlink_compare_swap(a, remote, 8, 5, 6, &old));
    OK(eagerlink_get(a, remote, 8, &word, 8));
    OK(eagerlink_window_start(window, &start));
    CHECK(len == 64 && old == 5 && word == 6 && ((uint64_t *)start)[1] == 6);
    FAILS(eagerlink_put(a, remote, 60, &word, 8), INVALID, "do not fit");
    FAILS(eagerlink_flush(a, NULL), INVALID, "`window` is NULL");
    eagerlink_remote_window_free(remote);
    eagerlink_window_free(window);
}

static void the_descriptor_wakes_an_event_loop(void)
{
    struct pollfd watch = {.events = POLLIN};
    bool may_wait = false;
    OK(eagerlink_event_fd(b, &watch.fd));
    while (!may_wait)
        OK(eagerlink_prepare_to_wait(b, &may_wait));
    OK(eagerlink_send(a, to_b, 5, NULL, 0));
    CHECK(poll(&watch, 1, PATIENCE) == 1);
    OK(eagerlink_recv(b, to_a, 5, EXACT, NULL, 0, PATIENCE, NULL));
}

static void an_unknown_flag_is_refused_and_a_result_needs_no_initialising(void)
{
    eagerlink_envelope envelope = for_b(6, 4);
    FAILS(eagerlink_send_with(a, &envelope, "x", 1, PATIENCE), UNSUPPORTED, "flags");
    envelope.flags = 0;
    OK(eagerlink_send_with(a, &envelope, "y", 1, PATIENCE));

    char byte;
    struct { eagerlink_status status; uint64_t beyond; } result;
    memset(&result, 0xff, sizeof result);
    OK(eagerlink_recv(b, to_a, 6, EXACT, &byte, 1, PATIENCE, &result.status));
    CHECK(byte == 'y' && result.status.len == 1 && result.status.flags == 0);
    CHECK(result.beyond == UINT64_MAX);
}

static void null_pointers_and_strange_ids_are_refused(void)
{
    eagerlink_peer peer;
    eagerlink_request request;
    eagerlink_envelope envelope = for_b(0, 0);
    FAILS(eagerlink_open(NULL, NULL), INVALID, "`endpoint` is NULL");
    FAILS(eagerlink_progress(NULL, NULL), INVALID, "`endpoint` is NULL");
    FAILS(eagerlink_address(a, NULL), INVALID, "`address` is NULL");
    FAILS(eagerlink_add_peer(a, "short", 5, &peer), INVALID, "address");
    FAILS(eagerlink_listen(a, NULL, 0, &peer), INVALID, "`host_and_port` is NULL");
    FAILS(eagerlink_connect(a, NULL, 0, &peer), INVALID, "`host_and_port` is NULL");
    FAILS(eagerlink_send(a, to_b, 0, NULL, 3), INVALID, "3 bytes is NULL");
    FAILS(eagerlink_send(a, to_b, 0, "", SIZE_MAX), INVALID, "no buffer");
    FAILS(eagerlink_send(a, EAGERLINK_ANY_PEER, 0, "", 1), INVALID, "peer");
    FAILS(eagerlink_start_send(a, NULL, "", 1, &request), INVALID, "`envelope` is NULL");
    FAILS(eagerlink_start_send(a, &envelope, "", 1, NULL), INVALID, "`request` is NULL");
    FAILS(eagerlink_start_recv(a, to_b, 0, 0, NULL, 1, &request), INVALID, "NULL");
    FAILS(eagerlink_wait(a, 12345, 0, &completion, NULL), INVALID, "request");
    FAILS(eagerlink_wait_any(a, 0, NULL, NULL), INVALID, "`completion` is NULL");
    eagerlink_config_free(NULL), eagerlink_memory_free(NULL), eagerlink_window_free(NULL);
    OK(eagerlink_close(NULL, 0));
}

static void results_may_lie_at_odd_addresses(void)
{
    _Alignas(8) char packed[1 + sizeof(eagerlink_request) + sizeof status], byte;
    void *odd_request = packed + 1, *odd_status = packed + 1 + sizeof(eagerlink_request);
    eagerlink_request request;
    memcpy(odd_status, &status, sizeof status);
    OK(eagerlink_start_recv(b, to_a, 9, EXACT, &byte, 1, odd_request));
    OK(eagerlink_send(a, to_b, 9, "x", 1));
    memcpy(&request, odd_request, sizeof request);
    completion.reserved = 7;
    OK(eagerlink_wait(b, request, INT64_MAX, &completion, odd_status));
    memcpy(&status, odd_status, sizeof status);
    CHECK(status.tag == 9 && status.len == 1 && byte == 'x' && completion.reserved == 0);
}

static void handles_outlive_their_endpoint(void)
{
    eagerlink_config *config;
    eagerlink_endpoint *endpoint;
    eagerlink_window *window;
    eagerlink_remote_window *remote;
    eagerlink_memory *allocated, *registered;
    eagerlink_request request;
    char key[EAGERLINK_WINDOW_KEY_LEN], *own = malloc(LONG), text[5];
    void *start;
    OK(eagerlink_config_new(&config));
    OK(eagerlink_config_set_device(config, device()));
    OK(eagerlink_config_set_yield_after(config, UINT64_MAX));
    OK(eagerlink_config_set_sleep_after(config, UINT64_MAX));
    OK(eagerlink_open(config, &endpoint));
    eagerlink_config_free(config);
    eagerlink_peer self = introduce(endpoint, endpoint);
    OK(eagerlink_window_create(endpoint, 64, &window));
    OK(eagerlink_window_key(window, key));
    OK(eagerlink_remote_window_open(endpoint, key, sizeof key, &remote, NULL));
    OK(eagerlink_put(endpoint, remote, 0, "kept", 5));
    OK(eagerlink_flush(endpoint, remote));
    OK(eagerlink_alloc(endpoint, LONG, &start, &allocated));
    OK(eagerlink_register(endpoint, own, LONG, &registered));
    CHECK(eagerlink_alloc(endpoint, SIZE_MAX, &start, &allocated) < 0);
    CHECK(!strstr(eagerlink_last_error(), "a bug"));
    FAILS(eagerlink_recv(endpoint, self, 0, 0, NULL, 0, 1, NULL), TIMED_OUT, "");
    OK(eagerlink_start_recv(endpoint, self, 0, 0, start, LONG, &request));
    OK(eagerlink_close(endpoint, INT64_MAX));

    memset(start, 1, LONG);
    OK(eagerlink_window_read(window, 0, text, sizeof text));
    CHECK(!strcmp(text, "kept"));
    eagerlink_window_free(window);
    eagerlink_remote_window_free(remote);
    eagerlink_memory_free(allocated);
    eagerlink_memory_free(registered);
    free(own);
}

static void a_forked_child_is_refused_and_leaves_the_parent_connected(void)
{
    int outcome;
    pid_t child = fork();
    if (child == 0) {
        FAILS(eagerlink_send(a, to_b, 10, "child", 5), INVALID, "fork");
        FAILS(eagerlink_close(a, 0), INVALID, "fork");
        _exit(0);
    }
    CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
    OK(eagerlink_send(a, to_b, 10, NULL, 0));
    OK(eagerlink_recv(b, to_a, 10, EXACT, NULL, 0, PATIENCE, NULL));
}

static void requests_reach_memory_of_the_caller_until_it_is_given_back(void)
{
    uint64_t words[8] = {0}, source[2] = {11, 22}, got = 0;
    char key[EAGERLINK_WINDOW_KEY_LEN];
    eagerlink_window *window;
    eagerlink_remote_window *remote;
    eagerlink_request request;
    OK(eagerlink_window_expose(b, words, sizeof words, true, &window));
    OK(eagerlink_window_key(window, key));
    OK(eagerlink_remote_window_open(a, key, sizeof key, &remote, NULL));

    eagerlink_block blocks[] = {{.remote = 48, .local = 0, .len = 8}, {.remote = 16, .local = 8, .len = 8}};
    eagerlink_envelope notice = for_b(40, 0);
    OK(eagerlink_start_batch(a, remote, true, blocks, 2, source, sizeof source, &notice, &request));
    OK(finish(a, request));
    OK(eagerlink_recv(b, to_a, 40, EXACT, NULL, 0, PATIENCE, NULL));
    OK(eagerlink_start_put(a, remote, 0, source, 8, &request));
    OK(finish(a, request));
    OK(eagerlink_start_atomic(a, remote, 16, EAGERLINK_COMPARE_SWAP_32, 5, 22, &request));
    OK(finish(a, request));
    CHECK(status.data == 22);
    OK(eagerlink_start_get(a, remote, 48, &got, 8, &request));
    OK(finish(a, request));
    CHECK(got == 11);

    FAILS(eagerlink_start_atomic(a, remote, 0, 9, 0, 0, &request), INVALID, "number 9");
    FAILS(eagerlink_start_atomic(a, remote, 0, EAGERLINK_FETCH_ADD_32, UINT64_MAX, 0, &request), INVALID, "32 bits");
    FAILS(eagerlink_start_batch(a, remote, true, NULL, 2, source, 16, NULL, &request), INVALID, "NULL");
    OK(eagerlink_window_close(window));
    OK(eagerlink_start_put(a, remote, 8, source, 8, &request));
    CHECK(finish(a, request) == EAGERLINK_ERR_INVALID);
    CHECK(words[0] == 11 && words[1] == 0 && words[2] == 5 && words[6] == 11);
    eagerlink_remote_window_free(remote);
}

static void a_synchronous_send_can_be_recalled(void)
{
    eagerlink_envelope envelope = for_b(41, EAGERLINK_SYNCHRONOUS);
    eagerlink_request request;
    bool asked = false;
    OK(eagerlink_start_send(a, &envelope, "back", 4, &request));
    OK(eagerlink_recall(a, request, &asked));
    CHECK(asked && finish(a, request) == EAGERLINK_ERR_CANCELLED);
}

/* The client is a process of its own, since connecting blocks. */
static void a_server_admits_a_client_with_its_secret_and_sees_it_leave(void)
{
    eagerlink_config *config;
    eagerlink_endpoint *self;
    eagerlink_listener *listener;
    eagerlink_peer peer, about;
    uint16_t port;
    char place[32];
    OK(eagerlink_listener_new("127.0.0.1:0", "secret", &listener, &port));
    snprintf(place, sizeof place, "127.0.0.1:%u", port);
    pid_t child = fork();
    OK(eagerlink_config_new(&config));
    OK(eagerlink_config_set_device(config, "shm"));
    OK(eagerlink_config_set_peer_events(config, child != 0));
    OK(eagerlink_open(config, &self));
    eagerlink_config_free(config);
    if (child == 0) {
        CHECK(eagerlink_connect_with_secret(self, place, "guess", PATIENCE, &peer) == EAGERLINK_ERR_REJECTED);
        OK(eagerlink_connect_with_secret(self, place, "secret", PATIENCE, &peer));
        OK(eagerlink_send(self, peer, 1, "too long", 8));
        OK(eagerlink_send(self, peer, 2, "call", 4));
        OK(eagerlink_close(self, PATIENCE));
        _exit(0);
    }
    eagerlink_message *message;
    void *text;
    int event, outcome;
    OK(eagerlink_accept(self, listener, PATIENCE, &peer));
    FAILS(eagerlink_recv_new(self, peer, 0, 0, 4, PATIENCE, &message, &text, &status), TRUNCATED, "limit");
    OK(eagerlink_recv_new(self, peer, 0, 0, 4, PATIENCE, &message, &text, &status));
    CHECK(status.len == 4 && !memcmp(text, "call", 4));
    eagerlink_message_free(message);
    OK(eagerlink_next_event(self, &event, &about));
    CHECK(event == EAGERLINK_EVENT_JOINED && about == peer);
    do
        OK(eagerlink_next_event(self, &event, &about));
    while (event == EAGERLINK_EVENT_NONE);
    CHECK(event == EAGERLINK_EVENT_CLOSED && about == peer);
    CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
    eagerlink_listener_free(listener);
    OK(eagerlink_close(self, PATIENCE));
}

static void a_peer_that_closes_ends_the_wait_for_it(void)
{
    OK(eagerlink_close(a, EAGERLINK_FOREVER));
    FAILS(eagerlink_recv(b, to_a, 0, 0, NULL, 0, PATIENCE, NULL), PEER_CLOSED, "closed");
    CHECK(eagerlink_last_error_peer() == to_a);
    OK(eagerlink_remove_peer(b, to_a));
    FAILS(eagerlink_remove_peer(b, to_a), INVALID, "peer");
    OK(eagerlink_close(b, PATIENCE));
}

int main(void)
{
    CHECK(!*eagerlink_last_error());
    a_configuration_refuses_a_bad_value_and_stays_usable();
    a_receive_reports_the_tag_the_data_and_the_true_length();
    a_claimed_message_is_hidden_from_others();
    requests_end_once_or_are_cancelled();
    completions_come_in_batches_that_end_at_a_failure();
    a_long_message_moves_between_registered_memory();
    a_window_takes_puts_gets_and_atomics_within_its_bounds();
    requests_reach_memory_of_the_caller_until_it_is_given_back();
    a_synchronous_send_can_be_recalled();
    a_server_admits_a_client_with_its_secret_and_sees_it_leave();
    the_descriptor_wakes_an_event_loop();
    an_unknown_flag_is_refused_and_a_result_needs_no_initialising();
    null_pointers_and_strange_ids_are_refused();
    results_may_lie_at_odd_addresses();
    handles_outlive_their_endpoint();
    a_forked_child_is_refused_and_leaves_the_parent_connected();
    a_peer_that_closes_ends_the_wait_for_it();
    puts(eagerlink_version());
    return 0;
}
