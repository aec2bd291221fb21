/* Completion channels and asynchronous events. Each is a pipe that the client reads. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapter.h"

static const char *descriptor_path(pid_t pid, int fd)
{
    static char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    return path;
}

/* A client destroys a channel by closing it, which shows only as a pipe without a reader. */
static void reap_closed_channels(void)
{
    for (struct object *object = LIST_FIRST(&objects[CHANNEL]), *next; object; object = next) {
        struct pollfd end = {.fd = ((struct channel *)object)->pipe};
        next = LIST_NEXT(object, link);
        if (!object->users && poll(&end, 1, 0) == 1)
            object_destroy(object);
    }
}

int channel_open(struct command *command, struct channel **channel)
{
    struct stat facts;
    if (command->pipe < 0)
        return WANTS_PIPE;
    reap_closed_channels();
    int pipe = open(descriptor_path(command->context->pid, command->pipe), O_WRONLY | O_NONBLOCK);
    if (pipe < 0)
        return errno;
    if (fstat(pipe, &facts) || !(*channel = object_new(command->context, CHANNEL, sizeof **channel))) {
        close(pipe);
        return ENOMEM;
    }
    (*channel)->pipe = pipe, (*channel)->inode = facts.st_ino;
    return 0;
}

int channel_create(struct command *command)
{
    struct channel *channel;
    ((struct ib_uverbs_create_comp_channel_resp *)command->out)->fd = command->pipe;
    return channel_open(command, &channel);
}

struct channel *channel_of(const struct context *context, int fd)
{
    struct stat facts;
    struct object *object;
    if (stat(descriptor_path(context->pid, fd), &facts))
        return NULL;
    LIST_FOREACH(object, &objects[CHANNEL], link)
        if (object->context == context && ((struct channel *)object)->inode == facts.st_ino)
            return (struct channel *)object;
    return NULL;
}

void event_completion(struct cq *cq)
{
    struct ib_uverbs_comp_event_desc event = {cq->object.user_handle};
    cq->armed = UNARMED, cq->raised++;
    if (cq->channel && write(cq->channel->pipe, &event, sizeof event) > 0)
        cq->events++;
}

void event_async(struct object *object, enum ibv_event_type type)
{
    struct ib_uverbs_async_event_desc event = {.element = object->user_handle, .event_type = type};
    if (write(object->context->async->pipe, &event, sizeof event) > 0)
        object->async_events++;
}

/* Takes an object's unread events back, as the kernel does when it is destroyed, and counts them. */
static uint32_t withdraw(struct channel *channel, uint64_t user_handle, size_t event_bytes)
{
    static uint8_t unread[1 << 16];
    uint32_t withdrawn = 0;
    int reader = open(descriptor_path(getpid(), channel->pipe), O_RDONLY | O_NONBLOCK);
    ssize_t length = read(reader, unread, sizeof unread);
    for (ssize_t at = 0; at < length; at += event_bytes) {
        bool is_its = memcmp(unread + at, &user_handle, sizeof user_handle) == 0;
        withdrawn += is_its;
        if (!is_its && write(channel->pipe, unread + at, event_bytes) < 0)
            break;
    }
    close(reader);
    return withdrawn;
}

void events_withdraw_async(struct object *object)
{
    if (object->async_events)
        object->async_events -=
            withdraw(object->context->async, object->user_handle, sizeof(struct ib_uverbs_async_event_desc));
}

void events_withdraw_completions(struct cq *cq)
{
    if (cq->events)
        cq->events -= withdraw(cq->channel, cq->object.user_handle, sizeof(struct ib_uverbs_comp_event_desc));
}

/* Tells how many of the object's events were read: libibverbs waits until those are acknowledged. */
int destroy_with_events(struct object *object, uint32_t *async_events)
{
    if (object && !object->users) {
        events_withdraw_async(object);
        *async_events = object->async_events;
    }
    return object_withdraw(object);
}
