#include "datatype.h"

#include "opal/datatype/opal_convertor.h"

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
