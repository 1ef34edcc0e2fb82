// The kernels for many floats once more, in vectors of 64 bytes.

namespace wide {

constexpr int kWidth = 64;
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The masks, which are full, only keep GCC from warning about its own headers.
INLINE Floats widen_halves(const void* at) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(at));
}
INLINE Words widen_words(const void* at) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(at))); }

// Interleaving the two halves of a square, once for each bit of a lane's number, transposes it.
INLINE void transpose_square(Floats (&square)[kLanes]) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  UNROLL for (int bit = 0; bit < 4; ++bit) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) {
      next[i] = _mm512_permutex2var_ps(square[i / 2], __m512i(low + i % 2 * 8), square[i / 2 + 8]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

#include "floats.h"
#include "float_gemm.h"
#include "attention.h"

}  // namespace wide
