// From floats to the int8 operands of a register tile.

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kRotated = 128;            // Channels that are mixed with each other.
constexpr float kToInteger = 0x1.8p23f;  // Adding it leaves the nearest integer in a float's low bits.

template <int Bit, size_t... Lane>
INLINE Floats swap_lanes(Floats x, std::index_sequence<Lane...>) {
  return Floats{x[Lane ^ Bit]...};
}

// Each lane gets the one whose number differs in this bit.
template <int Bit>
INLINE Floats swap_lanes(Floats x) {
  return swap_lanes<Bit>(x, std::make_index_sequence<kLanes>());
}

template <size_t... Lane>
INLINE Ints lane_numbers(std::index_sequence<Lane...>) {
  return Ints{int32_t(Lane)...};
}

template <int Bit = 1>
INLINE Floats hadamard_in_lanes(Floats x) {
  if constexpr (Bit == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers(std::make_index_sequence<kLanes>()) & Bit) != 0 ? splat(-1) : splat(1);
    return hadamard_in_lanes<2 * Bit>(fma(x, signs, swap_lanes<Bit>(x)));
  }
}

// Multiplies each kRotated values by a Hadamard matrix of ones and minus ones, which spreads an outlier over them all.
// value(at) gives the vector that starts there.
template <class Value>
INLINE void hadamard(Value value, int64_t length, float* out) {
  constexpr int count = kRotated / kLanes;
  for (int64_t at = 0; at < length; at += kRotated) {
    Floats x[count];
    UNROLL for (int i = 0; i < count; ++i) x[i] = hadamard_in_lanes(value(at + i * kLanes));
    UNROLL for (int bit = 0; 1 << bit < count; ++bit) {
      UNROLL for (int pair = 0; pair < count / 2; ++pair) {
        const int low = pair + (pair >> bit << bit), high = low + (1 << bit);
        const Floats a = x[low], b = x[high];
        x[low] = a + b, x[high] = a - b;
      }
    }
    UNROLL for (int i = 0; i < count; ++i) write(out + at + i * kLanes, x[i]);
  }
}

// The whole vectors of `x`, and then what is left of it, with zeros.
INLINE Floats read_upto(const float* x, int64_t left) {
  return __builtin_expect(left >= kLanes, 1) ? read<Floats>(x) : widen_last<F32>(x, std::max<int64_t>(left, 0));
}

INLINE void write_upto(float* out, int64_t left, Floats values) {
  if (__builtin_expect(left >= kLanes, 1)) return write(out, values);
  const Floats last = values;
  std::memcpy(out, &last, left * sizeof(float));
}

// Sizes are compared as bits, among which NaN and infinity are the largest. So those reach a result through its scale.
INLINE Ints with_size(Ints peaks, Floats values) {
  const Ints sizes = Ints(values) & INT32_MAX;
  return sizes > peaks ? sizes : peaks;
}

template <int Bit = 1>
INLINE float largest(Ints sizes) {
  if constexpr (Bit == kLanes) return Floats(sizes)[0];
  else return largest<2 * Bit>(with_size(sizes, swap_lanes<Bit>(Floats(sizes))));
}

// The low bytes of four vectors, side by side in each lane.
INLINE Ints bytes_of(Ints a, Ints b, Ints c, Ints d) {
  return Ints((Words(a) & 255) | (Words(b) << 8 & 0xff00) | (Words(c) << 16 & 0xff0000) | Words(d) << 24);
}

constexpr int kUnit = 16;  // A multiple of every kLanes, run_length() and kTileRows.

// A row or a column in int8, with one scale.
struct Rounded {
  float scale;
  float squares;  // Of its integers.
  int32_t start;  // What a row's sums begin with, to cancel the columns' kVectorZero.
};

// Rounds the rows or the columns of one tile. Their length is a multiple of kUnit.
template <int Count, int Zero, bool OfPairs>
class TileRounder {
 public:
  explicit TileRounder(int64_t longest) : stride_(round_up(longest / 4, kLanes) | kLanes), words_(Count * stride_) {}
  explicit operator bool() const { return words_; }

  // A word takes one value from each quarter of `x`, which needs no shuffle. Both sides of a product have that order.
  Rounded round(const float* x, int64_t length, int place) const {
    const int64_t quarter = length / 4;
    const auto part = [&](int i, int64_t at) LAMBDA {
      if (__builtin_expect(at + kLanes <= quarter, 1)) return read<Floats>(x + i * quarter + at);
      const Ints lanes = lane_numbers(std::make_index_sequence<kLanes>());  // `x` has room for a vector more.
      return lanes < int32_t(quarter - at) ? read<Floats>(x + i * quarter + at) : Floats{};
    };
    Ints peaks = {};
    for (int64_t at = 0; at < quarter; at += kLanes) {
      const Floats a = part(0, at), b = part(1, at), c = part(2, at), d = part(3, at);
      Ints own = with_size(with_size(with_size(with_size(Ints{}, a), b), c), d);
      if (OfPairs) own = with_size(with_size(own, a + b), c + d);
      peaks = own > peaks ? own : peaks;
    }
    const float scale = largest(peaks) / 127, inverse = scale > 1e-38f ? 1 / scale : 0;
    Floats sums = {}, squares = {};
    int32_t* const words = words_ + place * stride_;
    for (int64_t at = 0; at < quarter; at += kLanes) {
      Floats shifted[4], own_sums = {}, own_squares = {};
      UNROLL for (int i = 0; i < 4; ++i) {
        shifted[i] = fma(part(i, at), splat(inverse), splat(kToInteger + Zero));
        const Floats integers = shifted[i] - (kToInteger + Zero);
        own_sums += integers, own_squares = fma(integers, integers, own_squares);
      }
      write(words + at, bytes_of(Ints(shifted[0]), Ints(shifted[1]), Ints(shifted[2]), Ints(shifted[3])));
      sums += own_sums, squares += own_squares;
    }
    const float sum = Zero ? 0 : sum_lanes(sums);
    return {scale, sum_lanes(squares), std::abs(sum) < 0x1p24f ? -kVectorZero * int32_t(sum) : 0};
  }

  // Lays them all out as [length][Count], in runs.
  void store(int64_t length, int8_t* tile) const {
    const int32_t* const words = words_;
    const int64_t stride = stride_, quarter = length / 4;
    int64_t at = 0;
    if (run_length() == 8) {
      for (; at < quarter; at += 2) {
        for (int i = 0; i < Count; ++i) write(tile + 4 * (at * Count + 2 * i), read<uint64_t>(words + i * stride + at));
      }
    }
    for (; Count % kLanes == 0 && at + kLanes <= quarter; at += kLanes) {
      for (int first = 0; first < Count; first += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read<Floats>(words + (first + i) * stride + at);
        transpose_square(square);
        UNROLL for (int i = 0; i < kLanes; ++i) write(tile + 4 * ((at + i) * Count + first), square[i]);
      }
    }
    for (; at < quarter; ++at) {
      UNROLL for (int i = 0; i < Count; ++i) write(tile + 4 * (at * Count + i), words[i * stride + at]);
    }
  }

 private:
  const int64_t stride_;  // An odd number of vectors, or the rows would compete for a few sets of the cache.
  const Scratch<int32_t> words_;
};

// Where pairs saturate, no pair of a row adds up to more than 128. Then 255 times it still fits in 16 bits.
using RowRounder = TileRounder<kTileRows, 0, kPairsSaturate>;
using ColumnRounder = TileRounder<kTileColumns, kVectorZero, false>;

// The integer products of a tile's rows and columns. Inlined, these two would share their registers with the caller,
// and both compilers would keep some of the sums in memory.
__attribute__((noinline)) inline void multiply_bytes(const Rounded* rows, const int8_t* row_bytes,
                                                     const int8_t* columns, int64_t depth, const void* next,
                                                     TileSums& out) {
  TileSums sums;
  UNROLL for (int n = 0; n < kTileRows; ++n) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) sums[n][v] = (kVectorZero ? rows[n].start : 0) + Ints{};
  }
  add_bytes(sums, row_bytes, reinterpret_cast<const Ints*>(columns), depth, next);
  UNROLL for (int n = 0; n < kTileRows; ++n) { UNROLL for (int v = 0; v < kTileVectors; ++v) out[n][v] = sums[n][v]; }
}

__attribute__((noinline)) inline void multiply_shorts(const int16_t* rows, const Ints* columns, int64_t pairs,
                                                      TileSums& out) {
  TileSums sums = {};
  add_shorts(sums, rows, columns, pairs);
  UNROLL for (int n = 0; n < kTileRows; ++n) { UNROLL for (int v = 0; v < kTileVectors; ++v) out[n][v] = sums[n][v]; }
}
