// The kernels, written once. Each instruction set's file includes this inside its own namespace, after the
// functions that vectors.h lists.
#include "work.h"
#ifdef WITH_VNNI
#include "vnni_stack.h"
#else
#include "stack.h"
#endif
#ifdef VNNI_ENCODING
#include "vnni_sums.h"
#else
#include "sums.h"
#endif
#include "blocks.h"
#include "formats.h"
#include "codebooks.h"
#include "spans.h"
#include "rounding.h"
#include "unpacking.h"
#include "runs.h"
#include "integer_gemv.h"
#include "integer_gemm.h"
#ifdef WITH_VNNI
#include "vnni_unpacking.h"
#endif
#ifdef WITH_AVX2
#include "avx2_unpacking.h"
#endif

// `wide` has the kernels for many floats, in the widest vectors that there are.
#ifdef WITH_VNNI
#include "vnni_floats.h"
#include "floats.h"
#include "attention.h"
#else
inline namespace wide {
#include "floats.h"
#include "float_gemm.h"
#include "attention.h"
}  // namespace wide
#endif

inline bool attend(const Attention& a) {
  const bool few = a.queries == 1 || a.queries * (a.heads / a.cache.key_heads) <= kLanes;
  return few ? wide::decode_attention(a) : wide::many_queries(a);
}

#include "float_gemv.h"
#include "expand.h"
#include "linear.h"
#include "decoder.h"
#include "quantize.h"
#include "reading.h"
#include "int8_kernels.h"

constexpr Kernels kKernels = {
    supports, linear,    expand,      attend,        self_attention_layer, cross_attention_layer,
    quantize, only_read, kInt8Linear, kInt8Attention};
