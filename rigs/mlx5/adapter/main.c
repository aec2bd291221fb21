/* usage: adapter SHIM COMMAND [ARG...]. Runs the command with the shim preloaded, and serves it and its
 * descendants until it ends. As their ancestor it may read and write their memory. */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "adapter.h"

enum { SIGNALS = DEVICES, FIRST_CLIENT, MOST_WATCHED = 4096 }; /* the listeners come first */

struct settings settings;
struct mlx5rig_controls *controls;
static struct pollfd watched[MOST_WATCHED];
static struct context *contexts[MOST_WATCHED];
static size_t watched_count = FIRST_CLIENT;
static uint64_t next_wake = NEVER;
static unsigned faults;
static char root[80];

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void wake_by(uint64_t time)
{
    next_wake = time < next_wake ? time : next_wake;
}

/* A forked child can keep a context open after its process has ended and its id has gone to another. */
bool is_alive(struct context *context)
{
    context->dead =
        context->dead || poll(&(struct pollfd){.fd = context->process, .events = POLLIN}, 1, 0) == 1;
    return !context->dead;
}

/* Reports a broken rule. The context then does nothing more, and its process is aborted. */
int fault(struct context *context, const char *format, ...)
{
    char text[400];
    va_list rest;
    if (!is_alive(context))
        return EIO;
    va_start(rest, format);
    vsnprintf(text, sizeof text, format, rest);
    va_end(rest);
    fprintf(stderr, "mlx5 rig: FAULT in process %d on %s: %s\n", context->pid,
            model_of(context->device)->name, text);
    context->dead = true;
    faults++;
    kill(context->pid, SIGABRT);
    return EIO;
}

static void read_settings(void)
{
    const char *in_order = getenv("MLX5_RIG_IN_ORDER") ?: "", *devx = getenv("MLX5_RIG_DEVX") ?: "";
    const char *lag = getenv("MLX5_RIG_LAG_US") ?: "", *dump = getenv("MLX5_RIG_DUMP") ?: "";
    settings = (struct settings){.in_order = strcmp(in_order, "0"),
                                 .devx = strcmp(devx, "0"),
                                 .lag_ns = strtoull(lag, NULL, 10) * 1000,
                                 .dump = -1,
                                 .relaxed_only = getenv("MLX5_RIG_RELAXED_ONLY")};
    models_plug(getenv("MLX5_RIG_DEVICES") ?: "mlx5_0,mlx5_1");
    if (*dump && (settings.dump = open(dump, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) < 0)
        err(EXIT_RIG, "cannot write %s", dump);
}

static void remove_root(void)
{
    sysfs_remove(root);
}

static void create_controls(void)
{
    char path[sizeof root + 16];
    snprintf(path, sizeof path, "%s/controls", root);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof *controls) ||
        (controls = mmap(NULL, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
        err(EXIT_RIG, "cannot create %s", path);
    close(fd);
}

static void create_devices(void)
{
    const char *temporary = getenv("TMPDIR") ?: "";
    bool fits_a_socket = temporary[0] == '/' && strlen(temporary) < 60;
    snprintf(root, sizeof root, "%s/mlx5-rig.XXXXXX", fits_a_socket ? temporary : "/tmp");
    if (!mkdtemp(root))
        err(EXIT_RIG, "cannot create %s", root);
    atexit(remove_root);
    sysfs_create(root);
    create_controls();
    for (int device = 0; device < DEVICES; device++) {
        watched[device].fd = -1;
        if (!model_of(device) || model_of(device)->denied)
            continue;
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        snprintf(address.sun_path, sizeof address.sun_path, SOCKET_PATH, root, device);
        int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, SOMAXCONN))
            err(EXIT_RIG, "cannot listen at %s", address.sun_path);
        watched[device] = (struct pollfd){.fd = fd, .events = POLLIN};
    }
}

static pid_t start(const char *shim, char **command)
{
    sigset_t taken, before;
    sigemptyset(&taken);
    for (const int *number = (const int[]){SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE, 0}; *number; number++)
        sigaddset(&taken, *number);
    sigprocmask(SIG_BLOCK, &taken, &before);
    sigdelset(&taken, SIGPIPE);
    watched[SIGNALS] = (struct pollfd){.fd = signalfd(-1, &taken, SFD_CLOEXEC), .events = POLLIN};
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    pid_t child = fork();
    if (child < 0)
        err(EXIT_RIG, "cannot fork");
    if (child)
        return child;
    char *preload, *sysfs;
    if (asprintf(&preload, "%s %s", getenv("LD_PRELOAD") ?: "", shim) < 0 ||
        asprintf(&sysfs, "%s/sys", root) < 0)
        _exit(EXIT_RIG);
    setenv("LD_PRELOAD", preload, 1);
    setenv("SYSFS_PATH", sysfs, 1); /* libibverbs then gives out paths that need no redirection */
    setenv(ROOT_VARIABLE, root, 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &before, NULL);
    execvp(command[0], command);
    warn("cannot run %s", command[0]);
    _exit(EXIT_NOT_RUN);
}

/* Passes signals on to the command, and exits when it has. */
static void take_signal(pid_t command)
{
    struct signalfd_siginfo info;
    int status;
    if (read(watched[SIGNALS].fd, &info, sizeof info) == sizeof info && info.ssi_signo != SIGCHLD)
        kill(command, info.ssi_signo);
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
        if (ended == command)
            exit(faults ? EXIT_FAULT : WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void admit(int device)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    int fd = accept4(watched[device].fd, NULL, NULL, SOCK_CLOEXEC);
    struct context *context = calloc(1, sizeof *context);
    if (fd < 0 || !context || watched_count == MOST_WATCHED ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        err(EXIT_RIG, "cannot take another client");
    *context = (struct context){.socket = fd, .device = device, .pid = peer.pid};
    context->process = syscall(SYS_pidfd_open, peer.pid, 0);
    contexts[watched_count] = context;
    watched[watched_count++] = (struct pollfd){.fd = fd, .events = POLLIN};
}

static void dismiss(size_t index)
{
    objects_release(contexts[index]);
    close(contexts[index]->socket);
    close(contexts[index]->process);
    free(contexts[index]);
    contexts[index] = contexts[--watched_count];
    watched[index] = watched[watched_count];
}

static int answer(struct context *context, const struct request *request, struct reply *reply)
{
    const struct uar *uar;
    switch (request->kind) {
    case REQUEST_IOCTL:
        return ioctl_handle(context, request->value, request->pipe);
    case REQUEST_MAP:
        if (!(uar = object_of(context, UAR, request->value / UAR_BYTES)))
            return EINVAL;
        reply->uar = uar->object.handle, reply->blueflame = uar->blueflame;
        return 0;
    case REQUEST_DOORBELL:
        return doorbell_ring(context, request, reply);
    case REQUEST_ARM:
        return cq_arm(context, request->value);
    case REQUEST_FENCE:
        doorbell_note_fence(context->pid);
        return 0;
    case REQUEST_FAULT:
        return fault(context, "%.*s", (int)sizeof request->text, request->text);
    }
    return EINVAL;
}

/* False once the client has closed the device. */
static bool serve(struct context *context)
{
    struct request request;
    struct reply reply = {0};
    if (recv(context->socket, &request, sizeof request, 0) != sizeof request)
        return false;
    int outcome = context->dead ? EIO : answer(context, &request, &reply);
    reply.wants_pipe = outcome == WANTS_PIPE;
    reply.error = reply.wants_pipe ? 0 : outcome;
    return send(context->socket, &reply, sizeof reply, MSG_NOSIGNAL) == sizeof reply;
}

static void wait_for_work(void)
{
    uint64_t now = now_ns(), left = next_wake > now ? next_wake - now : 0;
    struct timespec timeout = {left / 1000000000, left % 1000000000};
    while (ppoll(watched, watched_count, next_wake == NEVER ? NULL : &timeout, NULL) < 0)
        if (errno != EINTR)
            err(EXIT_RIG, "cannot wait");
}

int main(int argc, char **argv)
{
    struct rlimit files;
    if (argc < 3)
        errx(EXIT_RIG, "usage: adapter SHIM COMMAND [ARG...]");
    read_settings();
    create_devices();
    pid_t command = start(argv[1], argv + 2);
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    for (;;) {
        wait_for_work();
        changes_apply(root);
        for (size_t i = watched_count; i-- > FIRST_CLIENT;)
            if (watched[i].revents && !serve(contexts[i]))
                dismiss(i);
        for (int device = 0; device < DEVICES; device++)
            if (watched[device].revents)
                admit(device);
        if (watched[SIGNALS].revents)
            take_signal(command);
        if (next_wake <= now_ns()) {
            struct object *qp;
            next_wake = NEVER;
            LIST_FOREACH(qp, &objects[QP], link)
                requester_run((struct qp *)qp);
        }
    }
}
