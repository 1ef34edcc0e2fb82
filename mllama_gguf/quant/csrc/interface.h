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
#include <numeric>
#include <type_traits>
#include <utility>

#include "allocation.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// quant/structs.py reads the structures below. Raise this after a change to one, so that an old build is refused.
constexpr int kInterfaceVersion = 5;

constexpr int64_t kF32 = 0, kF16 = 1, kBF16 = 30;  // GGML's numbers.

// out[tokens, rows] = x[tokens, length] times the transpose of packed[rows, length]. `type` is GGML's number.
struct Matmul {
  int64_t threads, type;
  const uint8_t* packed;
  const float* x;
  float* out;
  int64_t rows, length, tokens;
  int64_t gemv;        // For the float types, whose GEMV and GEMM sum in different orders: whether to use the first.
  int64_t transposed;  // Whether `packed` is float32 [length, rows] instead, as in a backward pass.
};

// [batch, slots, heads, size], with the last axis dense. Strides count bytes.
struct Heads {
  uint8_t* data;
  int64_t batch_stride, slot_stride, head_stride;

  uint8_t* at(int64_t batch, int64_t slot, int64_t head) const {
    return data + batch * batch_stride + slot * slot_stride + head * head_stride;
  }
};

// The keys and values that a batch attends to. Each row has `window` of them.
struct KVCache {
  Heads keys, values;
  int64_t type;            // GGML's number for F32, F16 or BF16.
  const int64_t* slots;    // [batch, window]: where each is stored. Null if they are stored in order.
  const uint8_t* visible;  // [batch, queries, window], or null for all.
  int64_t window, key_heads;

  int64_t slot(int64_t batch, int64_t key) const { return slots ? slots[batch * window + key] : key; }
};

struct Attention {
  int64_t threads;
  Heads q;  // float32
  KVCache cache;
  const float* bias;  // [batch, window], or null for zeros.
  float* out;         // [batch, queries, heads, size]
  int64_t batch, queries, heads, size;
};

// It adds scale * up * down to a matrix.
struct Lora {
  const float *down, *up;  // [rank, length] and [rows, rank]
  int64_t rank;
  double scale;
  const Lora* next;  // Another on the same matrix, or null.
};

struct Matrix {
  int64_t type;
  const uint8_t* packed;
  const Lora* lora;  // Or null.
};

struct Norm {
  const float* weight;
  double epsilon;
};

// The tokens that pass through decoder layers, and the layers' work space. Each array begins [batch, queries].
struct Residual {
  int64_t threads;
  float* x;             // [width], changed in place.
  float* hidden;        // [width]
  float *q, *attended;  // [heads, size]
  float *gate, *up;     // [ffn_width]
  int64_t batch, queries, width, ffn_width, heads, size;
};

struct DecoderLayer {
  Norm attention_norm, ffn_norm;
  Matrix q, output, gate, up, down;
};

struct SelfAttentionLayer {
  Residual residual;
  KVCache cache;  // float32. The new keys and values are written into it.
  DecoderLayer layer;
  Matrix k, v;
  const int64_t* positions;      // [batch, queries]: each token's place in its row's window.
  const float* rotation;         // [batch, queries, 2, size]: the factors of each feature, and those of its partner.
  float *new_keys, *new_values;  // [batch, queries, key_heads, size], as work space.
};

struct CrossAttentionLayer {
  Residual residual;
  KVCache cache;
  DecoderLayer layer;
  Norm q_norm;
  const float *attention_gate, *ffn_gate;
};

struct Projection {
  Matrix matrix;
  int64_t rows;
  const Projection* next;  // Or null. Its rows follow these, so that the two share the rounding of their input.
};

inline int64_t all_rows(const Projection& p) { return p.rows + (p.next ? all_rows(*p.next) : 0); }

// out = residual + gate * down(gelu(up(layer_norm(x)))), less each part whose pointer is null. GELU goes with `down`.
struct Int8Linear {
  int64_t threads;
  const float* x;  // [tokens, length]
  float* out;
  uint8_t* inexact;  // [tokens], zeros. It gets 1 where `out` must be computed in another way.
  int64_t tokens, length;
  double tolerance;  // For a token's relative error.
  Norm norm;
  const float* norm_bias;
  Projection up, down;
  const float *up_bias, *down_bias, *gate, *residual;
  int64_t tanh_gelu;  // Whether GELU is its approximation by tanh.
};

// For one entry of a batch.
struct Int8Attention {
  int64_t threads;
  Heads q, k, v;            // float32
  const float* bias;        // [groups, keys]
  const int64_t* group_of;  // [queries]: each one's row of `bias`.
  float* out;               // [queries, heads, size]
  uint8_t* inexact;         // [heads], zeros. It gets 1 where `out` must be computed in another way.
  int64_t queries, keys, heads, key_heads, size, groups;
  double scale, tolerance;  // Of the scores, and for a query's relative error.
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
  int64_t count, streams;  // 1, 2 or 4 streams.
};

// Each returns whether it got its memory and its threads.
struct Kernels {
  bool (*supports)(int64_t type);
  bool (*linear)(const Matmul&);
  bool (*expand)(const Matmul&);  // out[rows, length] = packed
  bool (*attend)(const Attention&);
  bool (*self_attention_layer)(const SelfAttentionLayer&);
  bool (*cross_attention_layer)(const CrossAttentionLayer&);
  bool (*quantize)(const Search&);
  bool (*read)(const Reading&);
  bool (*int8_linear)(const Int8Linear&);  // The portable build lacks these two, in which it would gain nothing.
  bool (*int8_attention)(const Int8Attention&);
};

// Null where this build or this processor lacks the instructions.
const Kernels* vnni_kernels();
const Kernels* avx_vnni_kernels();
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
