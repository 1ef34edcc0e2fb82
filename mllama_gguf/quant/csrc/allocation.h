// The kernels' work space, which starts on a cache line. A layer asks for the same sizes as the last, and fresh pages
// cost a fault each, so what is freed should stay in the process until `release_memory`.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <utility>

#if defined(_WIN32) || defined(__GLIBC__)
#include <malloc.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

// Large arrays are often fresh memory, and a fault for each small page would add a tenth to a matmul's time.
inline void want_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  const uintptr_t start = (uintptr_t(data) + page - 1) / page * page, end = (uintptr_t(data) + bytes) / page * page;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

#ifdef _WIN32

// Windows' heap gives large blocks straight back to the system, so this keeps those that glibc would.
class FreeList {
 public:
  // The list for the next power of two, or null if such a block is not kept.
  static FreeList* of(size_t bytes) {
    return bytes > size_t(1) << (kLeast - 1) && bytes <= size_t(1) << kMost ? all() + bits(bytes) - kLeast : nullptr;
  }

  void* take() {
    lock();
    void* block = first_;
    if (block) first_ = *static_cast<void**>(block);
    locked_.clear();
    return block ? block : _aligned_malloc(size_t(1) << (kLeast + (this - all())), 64);
  }

  void keep(void* block) {
    lock();
    *static_cast<void**>(block) = std::exchange(first_, block);
    locked_.clear();
  }

  static void release_all() {
    for (FreeList* list = all(); list <= all() + kMost - kLeast; ++list) {
      list->lock();
      void* block = std::exchange(list->first_, nullptr);
      list->locked_.clear();
      while (block) _aligned_free(std::exchange(block, *static_cast<void**>(block)));
    }
  }

 private:
  static constexpr int kLeast = 16, kMost = 25;  // From 64 KiB to 32 MiB.

  static int bits(size_t bytes) { return 64 - __builtin_clzll(bytes - 1); }
  static FreeList* all() {
    static FreeList lists[kMost - kLeast + 1];
    return lists;
  }

  void lock() { while (locked_.test_and_set()); }

  std::atomic_flag locked_ = ATOMIC_FLAG_INIT;
  void* first_ = nullptr;  // Each block starts with the address of the next.
};

inline void* allocate(size_t bytes) {
  FreeList* list = FreeList::of(bytes);
  return list ? list->take() : _aligned_malloc(bytes, 64);
}

inline void deallocate(void* block, size_t bytes) {
  FreeList* list = FreeList::of(bytes);
  if (list && block) list->keep(block);
  else _aligned_free(block);
}

inline void release_memory() { FreeList::release_all(); }

#else

inline void* allocate(size_t bytes) {
  void* block;
  return posix_memalign(&block, 64, bytes) ? nullptr : block;
}

inline void deallocate(void* block, size_t) { std::free(block); }

// glibc may also hold 0.5 GB that tensors freed and it cannot reuse.
inline void release_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

#endif
