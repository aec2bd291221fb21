/* Makes libibverbs look as it did in rdma-core 27 to a program that opens it at run time. */
#include <stdio.h>
#include <stdlib.h>

#include "shim.h"

EXPORT void *dlvsym(void *library, const char *name, const char *version)
{
    enum { NEWEST = 7 };
    int minor;
    if (getenv("MLX5_RIG_OLD_LIBRARY") && sscanf(version, "IBVERBS_1.%d", &minor) == 1 && minor > NEWEST)
        return NULL;
    return REAL(dlvsym)(library, name, version);
}
