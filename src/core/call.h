/* The checked arguments of a call. */
#ifndef OW_CORE_CALL_H
#define OW_CORE_CALL_H

#include "base/text.h"
#include "base/view.h"
#include "core/args.h"

struct ow_call {
    const ow_op *op;
    opw_device device;            /* of all tensors: it selects the back end */
    opw_dtype dtype;              /* of the declared `data_type`: it selects the kernel */
    uint64_t present;             /* a bit per tensor */
    opw_value attr[OW_MAX_ATTRS]; /* for a string, the index of its choice */
    int64_t symbol[OW_MAX_SYMBOLS];
    ow_view tensor[OW_MAX_TENSORS];
    /* For a reference. */
    int threads;
    ow_progress *progress;
};

/* All but the tensors. In two parts, since GCC copies over 256 bytes with `rep movs`, which is slow
 * to start. */
static inline void ow_call_copy_attrs(ow_call *to, const ow_call *from) {
    memcpy(to, from, offsetof(ow_call, symbol));
    memcpy(to->symbol, from->symbol, sizeof to->symbol);
}

static inline bool ow_same_device(opw_device a, opw_device b) {
    return a.device_type == b.device_type && a.device_id == b.device_id;
}

static inline bool ow_call_is_cuda(const ow_call *call) {
    return call->device.device_type == OPW_DEVICE_CUDA;
}

/* NULL if absent. */
static inline const ow_view *ow_call_tensor(const ow_call *call, int index) {
    return call->present >> index & 1 ? &call->tensor[index] : NULL;
}

/* For code that several ops share. `name` is one of the family's generated constants, such as
 * OW_MAMBA_dt_bias. What the op lacks is NULL or zero, as is an absent tensor. */
static inline const ow_view *ow_named_tensor(const ow_call *call, int name) {
    const int number = call->op->names[name].param;
    return number ? ow_call_tensor(call, number - 1) : NULL;
}

static inline const ow_view *ow_named_gradient(const ow_call *call, int name) {
    const int number = call->op->names[name].gradient;
    return number ? ow_call_tensor(call, number - 1) : NULL;
}

static inline opw_value ow_named_attr(const ow_call *call, int name) {
    const int number = call->op->names[name].param;
    const opw_value zero = {NULL};
    return number ? call->attr[number - 1 - ow_tensor_count(call->op)] : zero;
}

/* The text of a string attribute, for a message. */
static inline const char *ow_named_choice(const ow_call *call, int name) {
    const ow_param *attr = &call->op->params[call->op->names[name].param - 1];
    return attr->info.choices[ow_named_attr(call, name).integer];
}

/* Whether a tensor is present, not empty, and read or written. */
static inline bool ow_call_uses_data(const ow_call *call, int index) {
    return ow_call_tensor(call, index) && call->tensor[index].numel > 0 &&
           !ow_param_is(&call->op->params[index], OPW_PARAM_SHAPE_ONLY);
}

/* Of one of the call's own views. */
static inline const char *ow_call_name_of(const ow_call *call, const ow_view *view) {
    return call->op->params[view - call->tensor].info.name;
}

/* Whether a tensor given for a parameter with `packed_by` is in packed form. */
static inline bool ow_is_packed(const ow_view *view) {
    return view->dtype == OPW_UINT8 && view->rank == 1;
}

/* "the CPU", "cuda:1", or DLPack's number for another type. */
void ow_text_add_device(ow_text *text, opw_device device);

/* "int8[2,3]", and ":[1,2]" after it unless the strides are row-major. */
void ow_text_add_view(ow_text *text, const ow_view *view);

/* A problem line holds the values of index tensors up to this size, which a replay could not guess.
 */
enum { OW_TRACED_VALUES = 65 };

/* "op name=value ...": a problem line that opwright-bench can replay. */
void ow_text_add_call(ow_text *text, const ow_call *call);

#endif
