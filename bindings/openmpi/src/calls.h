/* The point-to-point calls of the module, as ompi/mca/pml/pml.h describes them. */
#ifndef PML_EAGERLINK_CALLS_H
#define PML_EAGERLINK_CALLS_H

#include "pml.h"

#define DECLARE(name) __typeof__(*(mca_pml_base_module_##name##_fn_t)NULL) pml_##name

/* send.c */
DECLARE(send);
DECLARE(isend);
DECLARE(isend_init);

/* recv.c */
DECLARE(recv);
DECLARE(irecv);
DECLARE(irecv_init);
DECLARE(mrecv);
DECLARE(imrecv);

/* probe.c */
DECLARE(probe);
DECLARE(iprobe);
DECLARE(mprobe);
DECLARE(improbe);

#undef DECLARE

#endif
