/* From MPI's buffers to runs of bytes. Data with gaps goes through a packed copy. */
#ifndef PML_EAGERLINK_DATATYPE_H
#define PML_EAGERLINK_DATATYPE_H

#include "pml.h"

typedef struct {
    void *base;
    size_t count;
    ompi_datatype_t *datatype;
} data_t;

HOT size_t data_len(data_t data)
{
    return data.count * data.datatype->super.size;
}

/* Whether any count of its datatype is contiguous. */
HOT bool data_is_dense(data_t data)
{
    return (~data.datatype->super.flags & (OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS)) == 0;
}

HOT bool data_is_contiguous(data_t data)
{
    if (OPAL_LIKELY(data_is_dense(data)))
        return true;
    return (data.datatype->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS && data.count == 1) || data_len(data) == 0;
}

/* The first byte of contiguous data. Its base may be MPI_BOTTOM, which is null. */
HOT void *data_start(data_t data)
{
    return (void *)((uintptr_t)data.base + data.datatype->super.true_lb);
}

void data_pack(data_t data, void *packed);
/* `len` may end within an element. */
void data_unpack(data_t data, void *packed, size_t len);

/* Room for a packed copy, or NULL. */
void *copy_new(size_t len);
void copy_free(void *copy);
void copies_close(void);

#endif
