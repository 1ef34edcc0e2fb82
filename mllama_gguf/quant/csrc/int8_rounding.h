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
inline void hadamard(float* values, int64_t length) {
  constexpr int count = kRotated / kLanes;
  for (float* block = values; block < values + length; block += kRotated) {
    Floats x[count];
    UNROLL for (int i = 0; i < count; ++i) x[i] = hadamard_in_lanes(read<Floats>(block + i * kLanes));
    UNROLL for (int bit = 0; 1 << bit < count; ++bit) {
      UNROLL for (int pair = 0; pair < count / 2; ++pair) {
        const int low = pair + (pair >> bit << bit), high = low + (1 << bit);
        const Floats a = x[low], b = x[high];
        x[low] = a + b, x[high] = a - b;
      }
    }
    UNROLL for (int i = 0; i < count; ++i) write(block + i * kLanes, x[i]);
  }
}

// The largest size of a value, and with `Pairs` also of the sum of an even one and the next. As bits, NaN and infinity
// are the largest, and they reach the result through the scale.
template <bool OfPairs>
INLINE float peak_of(const float* x, int64_t length) {
  Ints peaks = {};
  const auto include = [&](Floats values) LAMBDA {
    const Ints sizes = Ints(values) & INT32_MAX;
    peaks = sizes > peaks ? sizes : peaks;
  };
  for (int64_t at = 0; at < length; at += kLanes) {
    const Floats values = read<Floats>(x + at);
    include(values);
    if (OfPairs) include(values + swap_lanes<1>(values));
  }
  int32_t peak = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  return read<float>(&peak);
}

// Rounds a row or a column with one scale, as the `place`-th of a tile's `Count`. `length` is a multiple of kUnit.
template <int Count, int Zero, bool OfPairs>
struct Rounded {
  float scale;
  int32_t start;  // What a row's sums begin with, to cancel the columns' kVectorZero.

  Rounded() = default;

  Rounded(const float* x, int64_t length, int8_t* tile, int place) : scale(peak_of<OfPairs>(x, length) / 127) {
    const float inverse = scale > 1e-38f ? 1 / scale : 0;
    const int run = run_length();
    int32_t sum = 0;
    tile += place * run;
    for (int64_t at = 0; at < length; at += kRotated) {
      int8_t bytes[kRotated];
      const int count = std::min<int64_t>(length - at, kRotated);
      for (int i = 0; i < count; ++i) {
        const float shifted = x[at + i] * inverse + (kToInteger + Zero);
        sum += bytes[i] = int8_t(read<uint32_t>(&shifted));
      }
      for (int i = 0; i < count; i += run, tile += Count * run) {
        run == 4 ? write(tile, read<uint32_t>(bytes + i)) : write(tile, read<uint64_t>(bytes + i));
      }
    }
    start = -kVectorZero * sum;
  }
};

constexpr int kUnit = 16;  // A multiple of every kLanes, run_length() and kTileRows.

// Where pairs saturate, no pair of a row adds up to more than 128. Then 255 times it still fits in 16 bits.
using Row = Rounded<kTileRows, 0, kPairsSaturate>;
using Column = Rounded<kTileColumns, kVectorZero, false>;

// The integer products of a tile's rows and columns. Inlined, these two would share their registers with the caller,
// and both compilers would keep some of the sums in memory.
__attribute__((noinline)) inline void multiply_bytes(const Row* rows, const int8_t* row_bytes, const int8_t* columns,
                                                     int64_t depth, const void* next, TileSums& out) {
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
