// How the integer matmuls' sums begin and end. vnni_sums.h has another way.

// What is added to signed quants before `accumulate` sees them, and the Top for which it then needs to be built.
constexpr int kSignedZero = 0;
constexpr int top_for(int top) { return std::is_same_v<Partial, Ints> ? kSigned : top; }

// Sums start from kEmptySum. This adds what they have gained, times both scales, to the total.
constexpr int32_t kEmptySum = 0;
INLINE Floats add_scaled(Floats total, Ints sums, Floats weight_scales, Floats activation_scales) {
  return fma(to_floats(sums), weight_scales * activation_scales, total);
}
