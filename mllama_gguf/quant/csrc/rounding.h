// Activations as 8-bit integers, for the matmuls with block formats.

// The spans that start at row[at], for weights whose quant `zero` stands for 0. Past `length` they are zeros.
template <bool Mins, int Span>
NO_INLINE void round_activations(const float* row, int64_t at, int64_t length, int zero, Activations<Span>& out) {
  Floats values[Span / kLanes][kLanes];  // Once transposed, each vector has a value of every span.
  Ints peaks = {};                       // As bits, NaN and infinity are the largest. They pass on through the scale.
  NO_UNROLL for (int part = 0; part < Span / kLanes; ++part) {
    Floats square[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t start = at + span_in<Span>(lane) * Span;
      square[lane] = start < length ? read<Floats>(row + start + part * kLanes) : Floats{};
    }
    transpose_square(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      const Ints sizes = Ints(values[part][i] = square[i]) & INT32_MAX;
      peaks = sizes > peaks ? sizes : peaks;
    }
  }
  const Floats scales = Floats(peaks) / 127, inverses = scales > 1e-38f ? 1 / scales : Floats{};

  Ints sums = {};
  NO_UNROLL for (int word = 0; word < Span / 4; ++word) {
    Words quants = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      // The nearest integer is in the low bits of this sum.
      const Words top = Words(values[4 * word / kLanes][4 * word % kLanes + i] * inverses + 0x1.8p23f) << 24;
      quants = quants >> 8 | top, sums += Ints(top) >> 24;
    }
    out.quants[word] = Bytes(quants);
  }
  out.scales = scales;
  if (Mins) out.minus_sums = -scales * to_floats(sums);
  else out.starts = kEmptySum - zero * sums;
}
