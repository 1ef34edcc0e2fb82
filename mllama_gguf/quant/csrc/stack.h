// A stack is the rows of a matrix whose weights share a vector in the integer matmuls, each in kLanes lanes. Here that
// is one row. vnni_stack.h has two.

constexpr int kStack = 1;
constexpr int kTileStacks = kRegisters / 16, kTileTokens = 4;  // The sums and totals of a GEMM's tile fill registers.
constexpr int kCachedActivations = 128 << 10;  // So many fit the smallest second-level cache of such processors.

using StackBytes = Bytes;
using StackPairs = Pairs;
using StackInts = Ints;
using StackFloats = Floats;

// The vector that has part(row) for each row.
template <class Part>
INLINE auto stack(Part part) {
  return part(0);
}

// The vector that has the same for each row.
template <class Vector>
INLINE Vector stacked(const Vector& part) {
  return part;
}

// For each row, the 16 bytes at address(row, lane) for lane 0, and then for lane 4 if they fit.
template <class Address>
INLINE Bytes read_sixteens(Address address) {
  return side_by_side(repeat16(address(0, 0)), repeat16(address(0, kLanes - 4)), 0);
}

// What is added to signed quants before `accumulate` sees them, and the Top for which it then needs to be built.
constexpr int kSignedZero = 0;
constexpr int top_for(int top) { return std::is_same_v<Partial, Ints> ? kSigned : top; }

// Sums start from kEmptySum. This adds what they have gained, times both scales, to the total.
constexpr int32_t kEmptySum = 0;
INLINE Floats add_scaled(Floats total, Ints sums, Floats weight_scales, Floats activation_scales) {
  return fma(to_floats(sums), weight_scales * activation_scales, total);
}
