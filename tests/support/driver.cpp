// Runs the kernels in a process of their own, for an emulator or a sanitizer. Its argument names the instruction
// set. driver.py writes the requests: a function's number, a structure's words, and the memory that they point to.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "interface.h"

extern "C" {
void mllama_init(ParallelFor, const Tables*);
const Kernels* mllama_kernels(const char*);
int mllama_linear(const Kernels*, const Matmul*);
int mllama_expand(const Kernels*, const Matmul*);
int mllama_attend(const Kernels*, const Attention*);
int mllama_self_attention_layer(const Kernels*, const SelfAttentionLayer*);
int mllama_cross_attention_layer(const Kernels*, const CrossAttentionLayer*);
int mllama_quantize(const Kernels*, const Search*);
int mllama_read(const Kernels*, const Reading*);
int mllama_int8_linear(const Kernels*, const Int8Linear*);
int mllama_int8_attention(const Kernels*, const Int8Attention*);
}

static int64_t word() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

static int32_t on_threads(int64_t begin, int64_t end, int64_t, void (*work)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(work, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

int main(int, char** arguments) {
  const Kernels* kernels = mllama_kernels(arguments[1]);
  if (!kernels) return 3;
  for (;;) {
    const int64_t function = word();
    std::vector<int64_t> words(word());
    for (int64_t& each : words) each = word();
    for (int64_t links = word(); links; --links) {  // Pointers to later words.
      const int64_t index = word();
      words[index] = reinterpret_cast<int64_t>(&words[word()]);
    }

    struct Memory {
      char* start;
      size_t offset, size;
    };
    std::vector<Memory> memory(word());
    for (Memory& m : memory) {
      const int64_t index = word();
      m.offset = word(), m.size = word();
      m.start = static_cast<char*>(std::malloc(m.offset + m.size));  // Exactly, so that any overrun shows.
      if (std::fread(m.start + m.offset, 1, m.size, stdin) != m.size) return 2;
      words[index] = reinterpret_cast<int64_t>(m.start + m.offset);
    }

    const void* structure = words.data();
    int ok = 1;
    if (function == 0) mllama_init(on_threads, static_cast<const Tables*>(structure));
    if (function == 1) ok = mllama_linear(kernels, static_cast<const Matmul*>(structure));
    if (function == 2) ok = mllama_expand(kernels, static_cast<const Matmul*>(structure));
    if (function == 3) ok = mllama_attend(kernels, static_cast<const Attention*>(structure));
    if (function == 4) ok = mllama_self_attention_layer(kernels, static_cast<const SelfAttentionLayer*>(structure));
    if (function == 5) ok = mllama_cross_attention_layer(kernels, static_cast<const CrossAttentionLayer*>(structure));
    if (function == 6) ok = mllama_quantize(kernels, static_cast<const Search*>(structure));
    if (function == 7) ok = mllama_int8_linear(kernels, static_cast<const Int8Linear*>(structure));
    if (function == 8) ok = mllama_int8_attention(kernels, static_cast<const Int8Attention*>(structure));
    if (function == 9) ok = mllama_read(kernels, static_cast<const Reading*>(structure));
    if (!ok) return 4;
    for (Memory& m : memory) {
      std::fwrite(m.start + m.offset, 1, m.size, stdout);
      if (function != 0) std::free(m.start);
    }
    std::fflush(stdout);
  }
}
