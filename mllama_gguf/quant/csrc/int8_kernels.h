// The kernels for many tokens. They round a whole row or token with one scale, so their inner loops are pure integer.
//
// Those loops multiply a tile of kTileRows rows, whose values are broadcast, by kTileVectors vectors that have a column
// in each lane. An instruction set defines those two sizes, and:
//   run_length()                 so many bytes of one row or column lie together, and then as many of the next
//   kVectorZero                  the byte that stands for 0 in a column, since x86 wants one side unsigned
//   kPairsSaturate               whether two neighbouring products of bytes are added in 16 bits
//   add_bytes(sums, rows, ...)   adds the products of int8 rows and columns
//   kFetched                     meanwhile it prefetches so many bytes from `next` on, for each byte of a row
//   add_shorts(sums, rows, ...)  the same in int16, where a row's values come in pairs
//   pair_up(first, second)       one vector of such columns, from the low 16 bits of each lane of two

#if defined(WITH_VNNI) || defined(WITH_AVX2) || defined(WITH_NEON)

#ifdef WITH_VNNI
namespace wide::int8 {
#include "int8_x86.h"
#elif defined(WITH_AVX2)
namespace int8 {
#include "int8_x86.h"
#else
namespace int8 {
#include "int8_neon.h"
#endif
#include "int8_rounding.h"
#include "int8_statistics.h"
#include "int8_weights.h"
#include "int8_linear.h"
#include "int8_head.h"
#include "int8_attention.h"
}  // namespace int8

#ifdef WITH_VNNI
namespace int8 = wide::int8;
#endif
constexpr auto kInt8Linear = int8::int8_linear;
constexpr auto kInt8Attention = int8::int8_attention;

#else

constexpr std::nullptr_t kInt8Linear = nullptr, kInt8Attention = nullptr;

#endif
