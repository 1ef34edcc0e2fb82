// One row of a packed matrix as floats.

template <class F>
void expand_floats(const uint8_t* packed, int64_t row, int64_t length, float* out) {
  widen_all<F>(packed + row * length * F::bytes, length, out);
}

template <class F>
void expand_blocks(const uint8_t* packed, int64_t row, int64_t length, float* out) {
  const int64_t row_bytes = length * F::size / kBlock;
  for (int64_t first = 0; first < length; first += kBlock) {
    uint8_t spare[F::size], quants[kBlock];
    const F block(whole_block<F>(packed + row * row_bytes, row_bytes, first / kBlock, spare));
    UNROLL for (int at = 0; at < kBlock; at += kWidth) write(quants + at, block.quants(at));
    const int count = std::min<int64_t>(length - first, kBlock);
    NO_UNROLL for (int at = 0; at < count; at += kLanes) {
      const float min = F::top == kSigned ? 0 : block.mins[at / F::span];
      write(out + first + at, widen_bytes(quants + at) * block.scales[at / F::span] - min);
    }
  }
}
