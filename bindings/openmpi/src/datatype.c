#include "datatype.h"

#include "opal/datatype/opal_convertor.h"

#include <malloc.h>

static void convert(data_t data, void *packed, size_t len, bool packs)
{
    opal_convertor_t convertor;
    opal_datatype_t *type = &data.datatype->super;
    struct iovec bytes = {packed, len};
    uint32_t pieces = 1;

    OBJ_CONSTRUCT(&convertor, opal_convertor_t);
    if (packs) {
        opal_convertor_copy_and_prepare_for_send(ompi_mpi_local_convertor, type, data.count, data.base, 0, &convertor);
        opal_convertor_pack(&convertor, &bytes, &pieces, &len);
    } else {
        opal_convertor_copy_and_prepare_for_recv(ompi_mpi_local_convertor, type, data.count, data.base, 0, &convertor);
        opal_convertor_unpack(&convertor, &bytes, &pieces, &len);
    }
    OBJ_DESTRUCT(&convertor);
}

void data_pack(data_t data, void *packed)
{
    convert(data, packed, data_len(data), true);
}

void data_unpack(data_t data, void *packed, size_t len)
{
    if (len != 0)
        convert(data, packed, len, false);
}

/* New pages cost several times the packing, and malloc() gives long blocks back to the kernel. */
enum { SHORTEST_KEPT = 128 << 10, MOST_KEPT = 256 << 20, PLACES = 16 };

static opal_mutex_t kept_lock = OPAL_MUTEX_STATIC_INIT;
static void *kept[PLACES];
static size_t kept_len;

static void *take_kept(int at)
{
    void *copy = kept[at];
    kept[at] = NULL;
    kept_len -= malloc_usable_size(copy);
    return copy;
}

void *copy_new(size_t len)
{
    void *copy = NULL;

    if (len < SHORTEST_KEPT)
        return malloc(len);
    OPAL_THREAD_LOCK(&kept_lock);
    for (int at = 0; at < PLACES && !copy; at++) {
        size_t room = malloc_usable_size(kept[at]);
        if (room >= len && room / 2 <= len)
            copy = take_kept(at);
    }
    OPAL_THREAD_UNLOCK(&kept_lock);
    return copy ? copy : malloc(len);
}

void copy_free(void *copy)
{
    static int next;
    size_t room = malloc_usable_size(copy);

    if (room < SHORTEST_KEPT || room > MOST_KEPT)
        return free(copy);
    OPAL_THREAD_LOCK(&kept_lock);
    /* It takes an empty place, and others make way in turn. */
    for (int tries = 0; tries < PLACES && kept[next]; tries++)
        next = (next + 1) % PLACES;
    while (kept[next] || kept_len + room > MOST_KEPT)
        free(take_kept(next = (next + 1) % PLACES));
    kept[next] = copy;
    kept_len += room;
    OPAL_THREAD_UNLOCK(&kept_lock);
}

void copies_close(void)
{
    for (int at = 0; at < PLACES; at++)
        free(take_kept(at));
}
