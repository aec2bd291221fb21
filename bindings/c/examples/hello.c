/* Two processes meet, exchange a message, and then one works on the other's window.
 *
 *     cc hello.c $(pkg-config --cflags --libs eagerlink) -o hello && ./hello
 *
 * They swap addresses over a socket pair. An MPI runtime would use its launcher for that. */
#include <eagerlink.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GREETING, WINDOW_KEY, FINISHED };
enum { TIMEOUT_MS = 30000 };

static void check(eagerlink_result result)
{
    if (result != EAGERLINK_OK) {
        fprintf(stderr, "hello: %s\n", eagerlink_last_error());
        exit(1);
    }
}

static eagerlink_peer meet(eagerlink_endpoint *endpoint, int socket)
{
    char address[EAGERLINK_ADDRESS_LEN];
    check(eagerlink_address(endpoint, address));
    if (send(socket, address, sizeof address, 0) != sizeof address ||
        recv(socket, address, sizeof address, MSG_WAITALL) != sizeof address) {
        fprintf(stderr, "hello: the other process is gone\n");
        exit(1);
    }
    eagerlink_peer peer;
    check(eagerlink_add_peer(endpoint, address, sizeof address, &peer));
    return peer;
}

static void host(eagerlink_endpoint *endpoint, eagerlink_peer guest)
{
    char text[64];
    eagerlink_status status = EAGERLINK_INIT(eagerlink_status);
    check(eagerlink_recv(endpoint, guest, GREETING, EAGERLINK_EXACT_TAG, text, sizeof text,
                         TIMEOUT_MS, &status));
    printf("received %zu bytes: %.*s\n", status.len, (int)status.len, text);

    eagerlink_window *window;
    char key[EAGERLINK_WINDOW_KEY_LEN];
    check(eagerlink_window_create(endpoint, 4096, &window));
    check(eagerlink_window_key(window, key));
    check(eagerlink_send(endpoint, guest, WINDOW_KEY, key, sizeof key));
    check(eagerlink_recv(endpoint, guest, FINISHED, EAGERLINK_EXACT_TAG, NULL, 0, TIMEOUT_MS, NULL));

    uint64_t word;
    check(eagerlink_window_read(window, 0, &word, sizeof word));
    printf("the window holds %" PRIu64 "\n", word);
    eagerlink_window_free(window);
}

static void guest(eagerlink_endpoint *endpoint, eagerlink_peer host)
{
    char key[EAGERLINK_WINDOW_KEY_LEN];
    check(eagerlink_send(endpoint, host, GREETING, "hello", 5));
    check(eagerlink_recv(endpoint, host, WINDOW_KEY, EAGERLINK_EXACT_TAG, key, sizeof key,
                         TIMEOUT_MS, NULL));

    eagerlink_remote_window *window;
    uint64_t word = 40;
    check(eagerlink_remote_window_open(endpoint, key, sizeof key, &window, NULL));
    check(eagerlink_put(endpoint, window, 0, &word, sizeof word));
    check(eagerlink_flush(endpoint, window));
    check(eagerlink_fetch_add(endpoint, window, 0, 2, NULL));
    eagerlink_remote_window_free(window);
    check(eagerlink_send(endpoint, host, FINISHED, NULL, 0));
}

int main(void)
{
    int sockets[2];
    pid_t child;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0 || (child = fork()) < 0) {
        perror("hello");
        return 1;
    }
    close(sockets[child == 0]);

    /* Each opens its own endpoint: one does not survive a fork. */
    eagerlink_endpoint *endpoint;
    check(eagerlink_open(NULL, &endpoint));
    eagerlink_peer peer = meet(endpoint, sockets[child != 0]);
    if (child == 0)
        guest(endpoint, peer);
    else
        host(endpoint, peer);
    check(eagerlink_close(endpoint, TIMEOUT_MS));

    int outcome = 0;
    return child != 0 && (waitpid(child, &outcome, 0) != child || outcome != 0);
}
