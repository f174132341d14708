/* The low-bit matrices of a problem. One word gives the layout of such an input, as
 * ow_lowbit_add_layout prints it, and pack_groups makes it of seeded values. */
#ifndef OW_TOOLS_GROUPS_H
#define OW_TOOLS_GROUPS_H

#include "problem/instance.h"

/* Parts in any order, joined by "-", as in u4-g128-bfloat16-zero. False for an unknown one. */
bool groups_parse(groups_spec *groups, const char *word);

/* The parts, for a message. */
extern const char groups_grammar[];

/* Gives input `index` its k, and the shape and strides that follow. `call` has the other sizes. */
opw_status groups_fit(tensor_spec *spec, const ow_call *call, int index);

/* Packs a matrix into each place of the tensor. Its codes come from the recipe. */
opw_status groups_fill(const buffer *packed, const ow_param *param, const recipe *how, rng *source);

/* Whether all of the problem's low-bit products are on integers. */
bool groups_multiply_integers(const problem *source);

#endif
