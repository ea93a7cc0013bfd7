/* Numeric loops. Each has a plain twin and a vector form, and one set is picked at start-up. */
#ifndef KERNEL_KERNEL_H
#define KERNEL_KERNEL_H

#include "base/dtype.h"

#include <stdbool.h>
#include <stddef.h>

/*
 * out[i] = in[0][i] op in[1][i] op ..., for begin <= i < end, always in that order. `out` may be
 * one of the inputs. No pointer needs any alignment.
 */
typedef void fold_kernel(void *out, const void *const *in, int inputs, size_t begin, size_t end);

typedef struct {
    const char *name;
    fold_kernel *const (*fold)[REDUCE_COUNT]; /* by dtype; NULL where the pair has no meaning */
} kernel_set;

extern const kernel_set plain_kernels;
/* NULL if this processor lacks the instructions. */
const kernel_set *vector_kernels(void);
/* The vector set if there is one, unless INSTEP_KERNELS=plain. */
const kernel_set *kernels(void);

/* NULL if `op` has no meaning for `dtype`. */
fold_kernel *fold_kernel_for(unsigned dtype, unsigned op);

/*
 * Runs a fold with the default rounding and with subnormals kept. A thread may have changed either,
 * and the bits must not depend on which rank or thread did the work.
 */
void fold_exactly(fold_kernel *fold, void *out, const void *const *in, int inputs, size_t count);

#endif
