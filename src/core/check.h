/* The first phase of a call: all that can be checked without addresses or values. */
#ifndef OW_CORE_CHECK_H
#define OW_CORE_CHECK_H

#include "core/shapes.h"

/* The attributes and inputs, from which the shapes of the outputs follow. */
opw_status ow_call_take_inputs(ow_call *call, const ow_args *args, ow_shapes *shapes);

/* The outputs, which a binding can allocate in between. */
opw_status ow_call_take_outputs(ow_call *call, const ow_args *args, const ow_shapes *shapes);

/* Both. */
opw_status ow_call_init(ow_call *call, const ow_args *args);

#endif
