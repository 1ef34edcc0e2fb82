// What the build for each instruction set offers, and what those builds share. Python checks all arguments.
#pragma once

// Every standard header is included here, ahead of any instruction set's pragma, so that the library loads on
// every processor.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#ifdef _WIN32
#include <malloc.h>

#define EXPORT extern "C" __declspec(dllexport)
inline void* allocate_aligned(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
inline void free_aligned(void* data) { _aligned_free(data); }
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
inline void* allocate_aligned(size_t bytes, size_t alignment) {
  void* data;
  return posix_memalign(&data, alignment, bytes) ? nullptr : data;
}
inline void free_aligned(void* data) { std::free(data); }
#endif

constexpr int64_t kF32 = 0, kF16 = 1;  // GGML's numbers.

// out[tokens, rows] = x[tokens, length] times the transpose of packed[rows, length]. `type` is GGML's number.
struct Product {
  int64_t threads, type;
  const uint8_t* packed;
  const float* x;
  float* out;
  int64_t rows, length, tokens;
};

// [batch, slots, heads, size], with the last axis dense. Strides count bytes.
struct Heads {
  uint8_t* data;
  int64_t batch_stride, slot_stride, head_stride;

  uint8_t* at(int64_t batch, int64_t slot, int64_t head) const {
    return data + batch * batch_stride + slot * slot_stride + head * head_stride;
  }
};

struct Attention {
  int64_t threads;
  Heads q, k, v;           // q is float32.
  int64_t type;            // Of k and v: GGML's number for F32, F16 or BF16.
  const uint8_t* visible;  // [batch, queries, keys], or null for all.
  const float* bias;       // [batch, keys], or null for zeros.
  float* out;              // [batch, queries, heads, size]
  int64_t batch, queries, keys, heads, key_heads, size;
};

struct Matrix {
  int64_t type;
  const uint8_t* packed;
};

struct Norm {
  const float* weight;
  double epsilon;
};

struct Layer {
  Matrix q, k, v, output, gate, up, down;
  Norm attention_norm;
  Heads keys;  // float32, as are the values.
  Norm ffn_norm;
  Heads values;
};

// In memory, `layers` Layers follow it.
struct Step {
  int64_t threads;
  float* x;                  // [batch, width], changed in place.
  const float* rotation;     // [batch, 2, size]: what multiplies each feature, and what multiplies its partner.
  const int64_t* positions;  // [batch]: the slots that the new keys and values go into.
  const uint8_t* visible;    // [batch, window]
  int64_t batch, width, ffn_width, heads, key_heads, size, window, layers;
};

// The fields of a `Grid` and of a `Found`, in quantizing/search.py.
struct Search {
  int64_t threads;
  const float* x;  // [blocks, weights], with at most 256 weights in at most 16 groups.
  int64_t blocks, weights, group, lowest_level, highest_level, lowest_scale, highest_scale;
  const float* ends;  // [tries, 2]
  int64_t tries, refinements;
  double emphasis;
  float *d, *dmin;
  int8_t *scales, *mins, *levels;
};

struct Reading {
  int64_t threads;
  const uint8_t* bytes;
  int64_t count, streams;
};

// Each returns whether it got its memory and its threads.
struct Kernels {
  bool (*supports)(int64_t type);
  bool (*linear)(const Product&);
  bool (*expand)(const Product&);  // out[rows, length] = packed, which is F16 or BF16.
  bool (*attend)(const Attention&);
  bool (*step)(const Step&);
  bool (*quantize)(const Search&);
};

// Null where this build or this processor lacks the instructions.
const Kernels* vnni_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

// The `gguf` package's tables for the codebook formats. A row is 8, 4 or 1 signed bytes.
inline struct Tables {
  const uint64_t *iq1_s, *iq2_xxs, *iq2_xs, *iq2_s;
  const uint32_t *iq3_xxs, *iq3_s;
  const int8_t *iq4_nl, *mxfp4;
} tables;

// The address of torch_parallel_for, through which all work runs on torch's own threads.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
inline ParallelFor parallel_for;
