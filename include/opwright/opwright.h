/* Opwright: the operators of current language models, on any CPU. Include this header alone. */
#ifndef OPWRIGHT_OPWRIGHT_H
#define OPWRIGHT_OPWRIGHT_H

#include "by_name.h"
#include "core.h"
#include "ops.h"
#include "program.h"

#endif
