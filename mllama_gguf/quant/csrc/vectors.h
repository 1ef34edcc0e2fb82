// Vectors of kWidth bytes, in the extension that GCC and Clang share. Operators work lane by lane.
//
// Each instruction set's file defines kWidth, includes this, and adds what operators cannot say:
//   fma(a, b, c)                a * b + c
//   widen_bytes(at)             kLanes int8 as floats
//   widen_halves(at)            kLanes float16 as floats
//   widen_words(at)             kLanes uint16 as uint32
//   gather_halves(at, stride)   kLanes float16 that lie 16 or more bytes apart, as floats
//   splat_half(at)              one float16 in every lane
//   from_loads<Vector>(lane)    from_lanes, for Words or Longs whose every lane is loaded from memory
//   repeat16(at)                16 bytes, over and over
//   spread_bits(word)           a byte for each bit, as many as fit: all ones where it is set
//   shuffle(table, codes)       table[code] for each byte. The table is repeat16's, and codes are under 16.
//   side_by_side(a, b, i)       the i-th 16 bytes of a, and then of b if they fit
//   transpose(four)             four vectors, as squares of 4 x 4 words in each 16 bytes
//   accumulate<Top>(sums, w, x) `sums`, of the type Partial, plus the products of weights and activations
//   add_partial(total, sums)    `total` plus what `sums` has gathered for the four bytes of each lane, unless Partial
//                               is Ints
// Activations are int8 from -127 up. Weights are 0 to Top, or any int8 if Top is kSigned.

#define INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")

constexpr int kLanes = kWidth / 4;
constexpr int kSigned = 128;

typedef uint8_t Bytes __attribute__((vector_size(kWidth)));
typedef uint16_t Pairs __attribute__((vector_size(kWidth)));
typedef int16_t Shorts __attribute__((vector_size(kWidth)));
typedef uint32_t Words __attribute__((vector_size(kWidth)));
typedef int32_t Ints __attribute__((vector_size(kWidth)));
typedef uint64_t Longs __attribute__((vector_size(kWidth)));
typedef float Floats __attribute__((vector_size(kWidth)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));
typedef uint16_t LanePairs __attribute__((vector_size(2 * kLanes)));

// At any alignment.
template <class T>
INLINE T read(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

// The vector whose i-th lane is lane(i).
template <class Vector, class Lane>
INLINE Vector from_lanes(Lane lane) {
  constexpr int lanes = sizeof(Vector) / sizeof(Vector{}[0]);
  static_assert(lanes == 2 || lanes == 4 || lanes == 8);
  using T = std::decay_t<decltype(Vector{}[0])>;
  if constexpr (lanes == 2) return Vector{T(lane(0)), T(lane(1))};
  else if constexpr (lanes == 4) return Vector{T(lane(0)), T(lane(1)), T(lane(2)), T(lane(3))};
  else return Vector{T(lane(0)), T(lane(1)), T(lane(2)), T(lane(3)), T(lane(4)), T(lane(5)), T(lane(6)), T(lane(7))};
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// A template, so that an instruction set can overload it. GCC makes several instructions of this.
template <class Vector>
INLINE LanePairs sign_extend(Vector bytes) {
  return __builtin_convertvector(bytes, LanePairs);
}

INLINE float sum_lanes(Floats values) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  write(parts, values);
  UNROLL for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }
