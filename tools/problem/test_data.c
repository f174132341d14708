#include "problem/test_data.h"

const op_test_data *test_data_of(const ow_op *op) {
    int index = 0;
    while (ow_registry[index] != op)
        index++;
    return &all_test_data[index];
}

const tensor_test_data *tensor_test_data_of(const ow_param *param) {
    static const tensor_test_data none;
    for (int index = 0; ow_registry[index]; index++)
        for (int i = 0; i < ow_tensor_count(ow_registry[index]); i++)
            if (param == &ow_registry[index]->params[i])
                return &all_test_data[index].tensors[i];
    return &none;
}
