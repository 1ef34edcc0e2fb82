// The C functions that library.py loads. No torch header is included, so one build serves every torch version.
#include "interface.h"

EXPORT void mllama_release_memory() { release_memory(); }

// For a result of `count` floats. Memory peaks at the large ones.
static void make_room(float* out, int64_t count) {
  if (count * sizeof(float) >= 64 << 20) release_memory();
  want_huge_pages(out, count * sizeof(float));
}

EXPORT int mllama_interface_version() { return kInterfaceVersion; }

// The tables must outlive every later call.
EXPORT void mllama_init(ParallelFor torch_parallel_for, const Tables* codebooks) {
  parallel_for = torch_parallel_for;
  tables = *codebooks;
}

// The first argument of the functions below, or null if that instruction set cannot run here.
EXPORT const Kernels* mllama_kernels(const char* name) {
  if (!std::strcmp(name, "vnni")) return vnni_kernels();
  if (!std::strcmp(name, "avx_vnni")) return avx_vnni_kernels();
  if (!std::strcmp(name, "avx2")) return avx2_kernels();
  if (!std::strcmp(name, "neon")) return neon_kernels();
  return std::strcmp(name, "portable") ? nullptr : portable_kernels();
}

EXPORT int mllama_supports(const Kernels* kernels, int64_t type) { return kernels->supports(type); }

EXPORT int mllama_linear(const Kernels* kernels, const Matmul* matmul) {
  make_room(matmul->out, matmul->tokens * matmul->rows);
  return kernels->linear(*matmul);
}

EXPORT int mllama_expand(const Kernels* kernels, const Matmul* matmul) { return kernels->expand(*matmul); }
EXPORT int mllama_attend(const Kernels* kernels, const Attention* attention) { return kernels->attend(*attention); }

EXPORT int mllama_self_attention_layer(const Kernels* kernels, const SelfAttentionLayer* layer) {
  return kernels->self_attention_layer(*layer);
}

EXPORT int mllama_cross_attention_layer(const Kernels* kernels, const CrossAttentionLayer* layer) {
  return kernels->cross_attention_layer(*layer);
}

EXPORT int mllama_quantize(const Kernels* kernels, const Search* search) { return kernels->quantize(*search); }
EXPORT int mllama_read(const Kernels* kernels, const Reading* reading) { return kernels->read(*reading); }

EXPORT int mllama_int8_linear(const Kernels* kernels, const Int8Linear* linear) {
  make_room(linear->out, linear->tokens * all_rows(linear->down.matrix.packed ? linear->down : linear->up));
  return kernels->int8_linear(*linear);
}

EXPORT int mllama_int8_attention(const Kernels* kernels, const Int8Attention* attention) {
  want_huge_pages(attention->out, attention->queries * attention->heads * attention->size * sizeof(float));
  return kernels->int8_attention(*attention);
}
