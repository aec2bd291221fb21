/* An open uverbs node is a socket to the adapter process. This makes it pass for the kernel's device. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include "shim.h"

enum { MOST_DESCRIPTORS = 1 << 16 };

/* By descriptor. The inode tells whether the number has since been closed and used again. */
static struct node {
    ino_t inode;
    pid_t opener;
    int index;
} nodes[MOST_DESCRIPTORS];
static int highest;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static THREAD_LOCAL volatile bool asking;

static const struct node *node_of(int fd)
{
    struct stat facts;
    if (fd < 0 || fd >= MOST_DESCRIPTORS || !nodes[fd].inode || syscall(SYS_fstat, fd, &facts))
        return NULL;
    return S_ISSOCK(facts.st_mode) && facts.st_ino == nodes[fd].inode ? &nodes[fd] : NULL;
}

static void after_fork(void)
{
    pthread_mutex_init(&turn, NULL);
}

__attribute__((constructor)) static void prepare(void)
{
    pthread_atfork(NULL, NULL, after_fork);
}

int device_open(const char *root, int index)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct stat facts;
    snprintf(address.sun_path, sizeof address.sun_path, SOCKET_PATH, root, index);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    if (fd >= MOST_DESCRIPTORS || connect(fd, (struct sockaddr *)&address, sizeof address) ||
        syscall(SYS_fstat, fd, &facts)) {
        int error = errno == ENOENT ? EACCES : ENODEV; /* nobody listens for a device that is denied */
        close(fd);
        errno = error;
        return -1;
    }
    pthread_mutex_lock(&turn);
    signals_install();
    nodes[fd] = (struct node){facts.st_ino, getpid(), index};
    highest = fd > highest ? fd : highest;
    pthread_mutex_unlock(&turn);
    uar_forget(fd);
    return fd;
}

/* Returns an errno value. Raw system calls, because a doorbell must not be a point of cancellation. */
int device_ask(int fd, struct request *request, struct reply *reply)
{
    long done;
    if (nodes[fd].opener != getpid())
        return EACCES;
    asking = true;
    pthread_mutex_lock(&turn);
    do
        done = syscall(SYS_sendto, fd, request, sizeof *request, MSG_NOSIGNAL, NULL, 0);
    while (done < 0 && errno == EINTR);
    if (done > 0) {
        do
            done = syscall(SYS_read, fd, reply, sizeof *reply);
        while (done < 0 && errno == EINTR);
    }
    pthread_mutex_unlock(&turn);
    asking = false;
    return done == sizeof *reply ? reply->error : EIO;
}

void device_report_fence(void)
{
    struct reply reply;
    for (int fd = 0; fd <= highest && !asking; fd++)
        if (node_of(fd) && !device_ask(fd, &(struct request){.kind = REQUEST_FENCE}, &reply))
            return;
}

static int forward_ioctl(int fd, void *header)
{
    struct request request = {.kind = REQUEST_IOCTL, .pipe = -1, .value = (uintptr_t)header};
    struct reply reply;
    int ends[2], error = device_ask(fd, &request, &reply);
    if (error || !reply.wants_pipe)
        return error;
    if (pipe2(ends, O_CLOEXEC))
        return errno;
    request.pipe = ends[0];
    error = device_ask(fd, &request, &reply);
    close(ends[1]);
    if (error)
        close(ends[0]);
    return error;
}

EXPORT int ioctl(int fd, unsigned long command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (command != RDMA_VERBS_IOCTL || !node_of(fd))
        return REAL(ioctl)(fd, command, argument);
    int error = forward_ioctl(fd, argument);
    if (error)
        errno = error;
    return error ? -1 : 0;
}

/* A UAR page is mapped without access, so that every store to it traps. */
EXPORT void *mmap(void *hint, size_t length, int protection, int flags, int fd, off_t offset)
{
    if ((flags & MAP_ANONYMOUS) || !node_of(fd))
        return (void *)syscall(SYS_mmap, hint, length, protection, flags, fd, offset);
    struct reply reply;
    int error = device_ask(fd, &(struct request){.kind = REQUEST_MAP, .value = offset}, &reply);
    if (error) {
        errno = error;
        return MAP_FAILED;
    }
    void *page = (void *)syscall(SYS_mmap, hint, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page != MAP_FAILED)
        uar_add(page, fd, &reply);
    return page;
}

EXPORT int fstat(int fd, struct stat *facts)
{
    if (syscall(SYS_fstat, fd, facts))
        return -1;
    const struct node *node = node_of(fd);
    if (node) {
        facts->st_mode = S_IFCHR | 0666;
        facts->st_rdev = makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + node->index);
    }
    return 0;
}

/* What `fstat` is in a program that was built for glibc before 2.33. */
EXPORT int __fxstat(int version, int fd, struct stat *facts)
{
    (void)version;
    return fstat(fd, facts);
}
