#include "harness.h"

int main(void) {
    EXPECT(opw_device_name((opw_device){OPW_DEVICE_CUDA, 0}));
    return 0;
}
