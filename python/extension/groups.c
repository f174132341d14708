/* The header of a packed low-bit matrix, which is no tensor and so no result of an op. */
#include <opwright/groups.h>

#include "native.h"

PyObject *native_groups_layout(PyObject *module, PyObject *packed) {
    (void)module;
    borrowed memory;
    opw_groups_layout layout;
    const bool fails =
        borrow(&memory, packed, (subject){"unpack_groups", "packed", false}, false) < 0 ||
        raise_on(opw_groups_layout_of(&memory.tensor, &layout)) < 0;
    release(&memory);
    if (fails)
        return NULL;
    return Py_BuildValue("sLLs(NNNN)", layout.kind, (long long)layout.group_size,
                         (long long)layout.in_features, opw_dtype_name(layout.scale_dtype),
                         PyBool_FromLong(layout.has_zero), PyBool_FromLong(layout.has_table),
                         PyBool_FromLong(layout.has_channel_scale),
                         PyBool_FromLong(layout.has_order));
}
