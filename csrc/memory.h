// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <memory>
#include <vector>

#include "common.h"

namespace ringserve {

// An anonymous mapping, aligned to a cache line at least. A large one asks for huge pages.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes);  // throws std::bad_alloc

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  struct Release {
    size_t bytes;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Release> mapping_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// Working memory that knows how much of it has been used, so that wiping it is cheap.
class Scratch {
 public:
  // Makes room for `bytes` without touching them. Growing loses the contents.
  void reserve(size_t bytes);

  // Room for `count` elements, which the next wipe will zero.
  template <class T = std::byte>
  T* use(size_t count) {
    reserve(count * sizeof(T));
    if (count * sizeof(T) > used_) used_ = count * sizeof(T);
    return reinterpret_cast<T*>(memory_.data());
  }

  void wipe();
  const Memory& memory() const { return memory_; }

 private:
  Memory memory_;
  size_t used_ = 0;
};

// Allocates weights back to back, so that small matrices get the benefit of huge pages too.
class Arena {
 public:
  void* allocate(size_t bytes);
  size_t allocated_bytes() const { return allocated_; }

 private:
  std::vector<Memory> chunks_;
  size_t used_ = 0;  // of the last chunk
  size_t allocated_ = 0;
};

}  // namespace ringserve
