#include <opwright/core.h>

#define QUOTE(number) #number
#define DOTTED(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

const char *opw_version(void) {
    return DOTTED(OPW_VERSION_MAJOR, OPW_VERSION_MINOR, OPW_VERSION_PATCH);
}
