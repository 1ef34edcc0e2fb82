// The float formats, and the register tile that all matmuls of floats share.

struct F32 {
  static constexpr int bytes = 4;
  static INLINE Floats widen(const void* at) { return read<Floats>(at); }
};

struct F16 {
  static constexpr int bytes = 2;
  static INLINE Floats widen(const void* at) { return widen_halves(at); }
};

struct BF16 {
  static constexpr int bytes = 2;
  static INLINE Floats widen(const void* at) { return Floats(widen_words(at) << 16); }
};

// In the places of a float16's, its fields mean 256 times less.
struct F8_E4M3 {
  static constexpr int bytes = 1;
  static INLINE Floats widen(const void* at) {
    // The sign also lands on the exponent's top bit, which only NaN must have. Its seven ones alone carry into that.
    const LanePairs moved = sign_extend(read<LaneBytes>(at)) << 7;
    const LanePairs halves = moved ^ ((moved + 0x80) & 0x4000);
    return 256 * widen_halves(&halves);
  }
};

// Fewer than kLanes values, and zeros after them.
template <class F>
INLINE Floats widen_last(const void* at, int64_t count) {
  uint8_t spare[kLanes * F::bytes] = {};
  return F::widen(std::memcpy(spare, at, count * F::bytes));
}

template <class F>
void widen_all(const uint8_t* from, int64_t count, float* out) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) write(out + at, F::widen(from + at * F::bytes));
  if (at < count) {
    const Floats last = widen_last<F>(from + at * F::bytes, count - at);
    std::memcpy(out + at, &last, (count - at) * sizeof(float));
  }
}

// By GGML's number for F32, F16 or BF16.
inline auto widener(int64_t type) {
  return type == kF32 ? widen_all<F32> : type == kF16 ? widen_all<F16> : widen_all<BF16>;
}

// sums[n][v] += scalars[n * across + i * along] * vectors[i * V + v], over all i under `depth`.
template <int N, int V>
INLINE void add_products(Floats (&sums)[N][V], const float* scalars, int64_t across, int64_t along,
                         const Floats* vectors, int64_t depth) {
  UNROLL_4 for (int64_t i = 0; i < depth; ++i, scalars += along, vectors += V) {
    UNROLL for (int n = 0; n < N; ++n) {
      const Floats scalar = splat(scalars[n * across]);
      UNROLL for (int v = 0; v < V; ++v) sums[n][v] = fma(scalar, vectors[v], sums[n][v]);
    }
  }
}

#include "strips.h"
#include "lora.h"
