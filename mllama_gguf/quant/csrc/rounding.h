// Activations as 8-bit integers, for the matmuls with block formats.

// The Spans that start at row[at]. Past `length` they are zeros. The loops are plain ones over integers, which
// compilers vectorise.
template <int Span>
void round_activations(const float* row, int64_t at, int64_t length, Spans<Span>& out) {
  int8_t quants[kLanes * Span] = {};
  float scales[kLanes] = {}, offsets[kLanes] = {};
  for (int lane = 0; lane < kLanes && at < length; ++lane, at += Span) {
    const float* x = row + at;
    int32_t peak = 0;  // As bits, NaN and infinity are the largest. They reach the result through the scale.
    NO_UNROLL for (int i = 0; i < Span; ++i) peak = std::max(peak, read<int32_t>(x + i) & INT32_MAX);
    const float scale = read<float>(&peak) / 127, inverse = scale > 1e-38f ? 1 / scale : 0;

    int32_t sum = 0;
    NO_UNROLL for (int i = 0; i < Span; ++i) {
      const float shifted = x[i] * inverse + 0x1.8p23f;  // The nearest integer is now in the low bits.
      sum += quants[lane * Span + i] = int8_t(read<uint32_t>(&shifted));
    }
    scales[lane] = scale, offsets[lane] = -scale * sum;
  }
  out.set_quants([&](int i) { return read<Bytes>(quants + i); });
  out.scales = read<Floats>(scales), out.offsets = read<Floats>(offsets);
}
