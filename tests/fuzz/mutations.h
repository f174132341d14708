/* A problem of any op, valid at first, and then bent by the fuzzer's choices. */
#ifndef OW_TESTS_MUTATIONS_H
#define OW_TESTS_MUTATIONS_H

#include "fuzzing.h"
#include "problem/instance.h"

void choose_problem(problem *chosen, choices *from);

/* Overwrites a few elements of the inputs: indices, packed headers or the bits of floats. */
void mutate_values(instance *made, choices *from);

#endif
