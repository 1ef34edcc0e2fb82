// The kernels, written once. Each instruction set's file includes this inside its own namespace, after the
// functions that vectors.h lists.
#include "work.h"
#include "blocks.h"
#include "formats.h"
#include "codebooks.h"
#include "floats.h"
#include "rounding.h"
#include "integer_products.h"
#ifdef WITH_X86
#include "x86_q4_k.h"
#endif
#include "float_products.h"
#include "linear.h"
#include "attention.h"
#include "step.h"

constexpr Kernels kKernels = {supports, linear, expand, attend, step};
