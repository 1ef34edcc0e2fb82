// A stack is the rows of a matrix whose weights share a vector in the integer matmuls, each in kLanes lanes. Here that
// is one row. vnni_stack.h has two.

constexpr int kStack = 1;
#ifdef VNNI_ENCODING
constexpr int kTileStacks = 2, kTileTokens = 4;  // With one stack, a GEMM's dot products would wait for their loads.
#else
constexpr int kTileStacks = kRegisters / 16, kTileTokens = 4;  // The sums and totals of a GEMM's tile fill registers.
#endif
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
