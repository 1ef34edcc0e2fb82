// Any little-endian processor, in whatever the compiler makes of 16-byte vectors. vectors.h describes these
// functions.
#include "interface.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace {

constexpr int kWidth = 16;
constexpr int kRegisters = 16;
#include "vectors.h"

template <class T>
INLINE Ints widen(const void* at) {
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  return __builtin_convertvector(read<Narrow>(at), Ints);
}

INLINE Floats from_halves(Words halves) {
  const Words size = halves & 0x7fff, normal = (size << 13) + (112 << 23);
  const Words subnormal = Words(to_floats(Ints(size)) * 0x1p-24f), not_finite = normal | 0x7f800000;
  return Floats((Ints(size) < 0x400 ? subnormal : Ints(size) < 0x7c00 ? normal : not_finite) | (halves ^ size) << 16);
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats widen_bytes(const void* at) { return to_floats(widen<int8_t>(at)); }
INLINE Words widen_words(const void* at) { return Words(widen<uint16_t>(at)); }
INLINE Floats widen_halves(const void* at) { return from_halves(widen_words(at)); }
INLINE Floats gather_halves(const uint8_t* at, int stride) {
  return from_halves(from_lanes<Words>([&](int lane) { return read<uint16_t>(at + lane * stride); }));
}
INLINE Floats splat_half(const void* at) { return from_halves(read<uint16_t>(at) + Words{}); }
INLINE Bytes repeat16(const void* at) { return read<Bytes>(at); }
INLINE Bytes spread_bits(uint32_t word) {
  const Longs bytes = from_lanes<Longs>([&](int i) { return (word >> 8 * i & 255) * 0x0101010101010101u; });
  return Bytes(Bytes(bytes & 0x8040201008040201u) != 0);
}

inline Bytes shuffle(Bytes table, Bytes codes) {
  for (int i = 0; i < kWidth; ++i) codes[i] = table[codes[i]];
  return codes;
}

template <class Vector, class Lane>
INLINE Vector from_loads(Lane lane) {
  return from_lanes<Vector>(lane);
}

INLINE Bytes side_by_side(Bytes a, Bytes, int) { return a; }

INLINE void transpose(Bytes* four) {
  const Words a = Words(four[0]), b = Words(four[1]), c = Words(four[2]), d = Words(four[3]);
  UNROLL for (int i = 0; i < 4; ++i) four[i] = Bytes(Words{a[i], b[i], c[i], d[i]});
}

INLINE Shorts even(Bytes bytes) { return Shorts(Pairs(bytes) << 8) >> 8; }
INLINE Shorts odd(Bytes bytes) { return Shorts(bytes) >> 8; }

using Partial = Shorts;

template <int Top>
INLINE Partial accumulate(Partial sums, Bytes weights, Bytes activations) {
  return sums + even(weights) * even(activations) + odd(weights) * odd(activations);
}

INLINE Ints add_partial(Ints total, Partial sums) {
  return total + (Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16);
}

#include "kernels.h"

}  // namespace

const Kernels* portable_kernels() { return &kKernels; }
