// The integer matmuls' sums with x86's dot products, in vectors of either width. sums.h describes these names.

// The instruction takes weights from 0 to 255.
constexpr int kSignedZero = 128;
constexpr int top_for(int) { return 255; }

using Partial = StackInts;

template <int Top>
INLINE Partial accumulate(Partial sums, StackBytes weights, StackBytes activations) {
  return add_dot_products<true>(sums, weights, activations);
}

INLINE StackInts add_partial(StackInts total, Partial sums) { return total + sums; }

// These are the bits of the float 1.5 * 2^23, whose last place is worth 1, so a sum needs no conversion. No weight's
// scale has over 22 significant bits, so its product with that float is exact.
constexpr int32_t kEmptySum = 0x4b400000;
INLINE StackFloats add_scaled(StackFloats total, StackInts sums, StackFloats weight_scales,
                              StackFloats activation_scales) {
  const StackFloats scaled = fma(StackFloats(sums), weight_scales, weight_scales * -0x1.8p23f);
  // In assembly, or Clang leaves the total in the sum's register, and then must move or spill it.
  asm("vfmadd231ps %2, %1, %0" : "+" REGISTER(total) : REGISTER(scaled), REGISTER(activation_scales));
  return total;
}
