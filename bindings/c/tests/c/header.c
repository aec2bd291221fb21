/* The header and its macros, in what C99 and C++11 have in common. */
#include <eagerlink.h>

int main(void)
{
    eagerlink_status status = EAGERLINK_INIT(eagerlink_status);
    return status.size != sizeof status || status.len != 0 || !*eagerlink_version();
}
